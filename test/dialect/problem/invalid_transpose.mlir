// RUN: gemm-opt %s --split-input-file --verify-diagnostics

func.func @f(%x: tensor<?xf32>) {
  // expected-error @below {{needs a tensor of rank 2 to 3 as its source, not tensor<?xf32>}}
  %0 = "gemm.transpose"(%x) : (tensor<?xf32>) -> tensor<?xf32>
  return
}

// -----

func.func @f(%x: tensor<?x?xf16>) {
  // expected-error @below {{keeps the element type, so gives f16, not f32}}
  %0 = "gemm.transpose"(%x) : (tensor<?x?xf16>) -> tensor<?x?xf32>
  return
}

// -----

func.func @f(%x: tensor<2x3x4xf32>) {
  // expected-error @below {{gives tensor<2x4x3xf32>, not tensor<4x3x2xf32>}}
  %0 = "gemm.transpose"(%x) : (tensor<2x3x4xf32>) -> tensor<4x3x2xf32>
  return
}
