// RUN: gemm-opt %s --convert-linalg-to-gemm --gemm-swap-operands --gemm-tile | FileCheck %s

!f16 = tensor<?x?xf16>
!f32 = tensor<?x?xf32>
#plain = {atom = "mma.m16n8k16", tile = array<i64: 32, 64, 32>, warps = array<i64: 2, 2>, triangle = true,
    schedule = "multistage", stages = 2, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}
#swapped = {atom = "mma.m16n8k16", tile = array<i64: 32, 64, 32>, warps = array<i64: 2, 2>,
    schedule = "multistage", stages = 2, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = true}

// Both operands are one argument, and the vector is added along both axes.
// CHECK-LABEL: @found
// CHECK:       ^bb0(%{{.*}}: i32, %[[ROW:.*]]: i32, %[[COLUMN:.*]]: i32):
// CHECK:         %[[Y:.*]] = arith.subf
// CHECK-NEXT:    "gemm.store"(%[[Y]], %arg2, %[[ROW]], %[[COLUMN]]) {dims = array<i64: 0, 1>, triangle = "lower"}
// CHECK-NEXT:    "gemm.store"(%[[Y]], %arg2, %[[COLUMN]], %[[ROW]]) {dims = array<i64: 1, 0>, triangle = "upper"}
// CHECK:       {tile = array<i64: 32, 64>, triangle = "lower"}
func.func @found(%x: !f16, %v: tensor<?xf32>) -> !f32 attributes {gemm.config = #plain} {
  %t = "gemm.transpose"(%x) : (!f16) -> !f16
  %p = "gemm.matmul"(%x, %t) : (!f16, !f16) -> !f32
  %down = "gemm.broadcast"(%v, %p) {dims = array<i64: 0>} : (tensor<?xf32>, !f32) -> !f32
  %across = "gemm.broadcast"(%v, %p) {dims = array<i64: 1>} : (tensor<?xf32>, !f32) -> !f32
  %both = arith.addf %down, %across : !f32
  %y = arith.subf %both, %p : !f32
  return %y : !f32
}

// A preset cannot make a triangle of what is not symmetric.
// CHECK-LABEL: @biased
// CHECK:       "gemm.store"({{.*}}) {dims = array<i64: 0, 1>}
// CHECK-NEXT:  gpu.yield
// CHECK-NEXT:  {tile = array<i64: 32, 64>}
func.func @biased(%x: !f16, %v: tensor<?xf32>) -> !f32 attributes {gemm.config = #plain} {
  %t = "gemm.transpose"(%x) : (!f16) -> !f16
  %p = "gemm.matmul"(%x, %t) : (!f16, !f16) -> !f32
  %across = "gemm.broadcast"(%v, %p) {dims = array<i64: 1>} : (tensor<?xf32>, !f32) -> !f32
  %y = arith.addf %p, %across : !f32
  return %y : !f32
}

// The caller's lower triangle is the upper one of the transposed product.
// CHECK-LABEL: @vouched
// CHECK:       ^bb0(%{{.*}}: i32, %[[ROW:.*]]: i32, %[[COLUMN:.*]]: i32):
// CHECK:         "gemm.store"(%{{.*}}, %arg3, %[[COLUMN]], %[[ROW]]) {dims = array<i64: 1, 0>, triangle = "lower"}
// CHECK-NEXT:    "gemm.store"(%{{.*}}, %arg3, %[[ROW]], %[[COLUMN]]) {dims = array<i64: 0, 1>, triangle = "upper"}
// CHECK:       {tile = array<i64: 32, 64>, triangle = "upper"}
func.func @vouched(%a: !f16, %b: !f16, %c: !f32) -> !f32 attributes {gemm.config = #swapped} {
  %p = "gemm.matmul"(%a, %b) {symmetric = true} : (!f16, !f16) -> !f32
  %y = arith.addf %p, %c : !f32
  return %y : !f32
}

// CHECK-LABEL: @from_linalg
// CHECK:       {tile = array<i64: 32, 64>, triangle = "lower"}
func.func @from_linalg(%x: tensor<256x64xf16>) -> tensor<256x256xf32> attributes {gemm.config = #plain} {
  %zero = arith.constant 0.0 : f32
  %0 = tensor.empty() : tensor<64x256xf16>
  %t = linalg.transpose ins(%x : tensor<256x64xf16>) outs(%0 : tensor<64x256xf16>) permutation = [1, 0]
  %1 = tensor.empty() : tensor<256x256xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%1 : tensor<256x256xf32>) -> tensor<256x256xf32>
  %p = linalg.matmul ins(%x, %t : tensor<256x64xf16>, tensor<64x256xf16>)
      outs(%zeros : tensor<256x256xf32>) -> tensor<256x256xf32>
  return %p : tensor<256x256xf32>
}
