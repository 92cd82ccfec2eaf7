// RUN: gemm-opt %s --split-input-file --gemm-fold-sums --gemm-fold-sums | FileCheck %s

!h = tensor<?x?xbf16>
!f = tensor<?x?xf32>

// The factor moves ahead of the adapter's cast, and the bias takes its shape from the new product.
// CHECK-LABEL: func.func @lora(
// CHECK:       %[[LOW:.*]] = "gemm.matmul"(%arg0, %arg2)
// CHECK:       %[[FACTOR:.*]] = "gemm.broadcast"(%arg4, %[[LOW]])
// CHECK:       %[[SCALED:.*]] = arith.mulf %[[LOW]], %[[FACTOR]]
// CHECK:       %[[T:.*]] = arith.truncf %[[SCALED]]
// CHECK:       %[[LHS:.*]] = "gemm.append"(%arg0, %[[T]]) {axis = 1 : i64}
// CHECK:       %[[RHS:.*]] = "gemm.append"(%arg1, %arg3) {axis = 0 : i64}
// CHECK:       %[[SUM:.*]] = "gemm.matmul"(%[[LHS]], %[[RHS]])
// CHECK-NEXT:  %[[BIAS:.*]] = "gemm.broadcast"(%arg5, %[[SUM]])
// CHECK-NEXT:  %[[Y:.*]] = arith.addf %[[SUM]], %[[BIAS]]
// CHECK-NEXT:  return %[[Y]]
func.func @lora(%x: !h, %w: !h, %a: !h, %b: !h, %s: f32, %bias: tensor<?xf32>) -> !f {
  %0 = "gemm.matmul"(%x, %w) : (!h, !h) -> !f
  %1 = "gemm.broadcast"(%bias, %0) {dims = array<i64: 1>} : (tensor<?xf32>, !f) -> !f
  %2 = arith.addf %0, %1 : !f
  %3 = "gemm.matmul"(%x, %a) : (!h, !h) -> !f
  %4 = arith.truncf %3 : !f to !h
  %5 = "gemm.matmul"(%4, %b) : (!h, !h) -> !f
  %6 = "gemm.broadcast"(%s, %5) {dims = array<i64>} : (f32, !f) -> !f
  %7 = arith.mulf %5, %6 : !f
  %8 = arith.addf %2, %7 : !f
  return %8 : !f
}

// -----

!f = tensor<4x8xf32>

// CHECK-LABEL: func.func @longest_first(
// CHECK-NEXT:  "gemm.append"(%arg2, %arg0) {{.*}} -> tensor<4x?xf16>
// CHECK-NEXT:  "gemm.append"(%arg3, %arg1) {{.*}} -> tensor<?x8xf16>
// CHECK-NEXT:  "gemm.matmul"
// CHECK-NEXT:  return
func.func @longest_first(%t: tensor<4x8xf16>, %b: tensor<8x8xf16>,
                         %x: tensor<4x64xf16>, %w: tensor<64x8xf16>) -> !f {
  %0 = "gemm.matmul"(%t, %b) : (tensor<4x8xf16>, tensor<8x8xf16>) -> !f
  %1 = "gemm.matmul"(%x, %w) : (tensor<4x64xf16>, tensor<64x8xf16>) -> !f
  %2 = arith.addf %0, %1 : !f
  return %2 : !f
}

// -----

!h = tensor<?x?xf16>
!f = tensor<?x?xf32>

// CHECK-LABEL: func.func @unaligned(
// CHECK-NOT:   gemm.append
func.func @unaligned(%x: !h, %w: !h, %t: !h {gemm.align = 8}, %b: !h) -> !f {
  %0 = "gemm.matmul"(%x, %w) : (!h, !h) -> !f
  %1 = "gemm.matmul"(%t, %b) : (!h, !h) -> !f
  %2 = arith.addf %0, %1 : !f
  return %2 : !f
}
