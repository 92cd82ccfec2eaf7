// relu(x @ w.T + bias) over a batch of sequences, as a compiler for PyTorch writes it in linalg.
// All of it becomes one kernel, on the bf16 tensor cores.
//
//   gemm-opt examples/linear_relu_linalg.mlir --convert-linalg-to-gemm
//   gemm-opt examples/linear_relu_linalg.mlir --emit=ptx

#matrix = affine_map<(i, j) -> (i, j)>
#column = affine_map<(i, j) -> (j)>
#cube = affine_map<(b, i, j) -> (b, i, j)>

func.func @linear_relu(%x: tensor<4x32x128xbf16>, %w: tensor<256x128xbf16>, %bias: tensor<256xf32>)
    -> tensor<4x32x256xbf16> {
  %zero = arith.constant 0.0 : f32
  %rows = tensor.collapse_shape %x [[0, 1], [2]] : tensor<4x32x128xbf16> into tensor<128x128xbf16>
  %0 = tensor.empty() : tensor<128x256xbf16>
  %wt = linalg.transpose ins(%w : tensor<256x128xbf16>) outs(%0 : tensor<128x256xbf16>) permutation = [1, 0]
  %1 = tensor.empty() : tensor<128x256xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%1 : tensor<128x256xf32>) -> tensor<128x256xf32>
  %product = linalg.matmul ins(%rows, %wt : tensor<128x128xbf16>, tensor<128x256xbf16>)
      outs(%zeros : tensor<128x256xf32>) -> tensor<128x256xf32>
  %sum = linalg.generic {indexing_maps = [#matrix, #column, #matrix], iterator_types = ["parallel", "parallel"]}
      ins(%product, %bias : tensor<128x256xf32>, tensor<256xf32>) outs(%1 : tensor<128x256xf32>) {
  ^bb0(%p: f32, %b: f32, %out: f32):
    %s = arith.addf %p, %b : f32
    linalg.yield %s : f32
  } -> tensor<128x256xf32>
  %h = tensor.expand_shape %sum [[0, 1], [2]] output_shape [4, 32, 256] : tensor<128x256xf32> into tensor<4x32x256xf32>
  %2 = tensor.empty() : tensor<4x32x256xbf16>
  %y = linalg.generic {indexing_maps = [#cube, #cube], iterator_types = ["parallel", "parallel", "parallel"]}
      ins(%h : tensor<4x32x256xf32>) outs(%2 : tensor<4x32x256xbf16>) {
  ^bb0(%in: f32, %out: bf16):
    %positive = arith.cmpf ugt, %in, %zero : f32
    %kept = arith.select %positive, %in, %zero : f32
    %narrow = arith.truncf %kept : f32 to bf16
    linalg.yield %narrow : bf16
  } -> tensor<4x32x256xbf16>
  return %y : tensor<4x32x256xbf16>
}
