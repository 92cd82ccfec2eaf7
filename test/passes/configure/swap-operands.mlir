// RUN: gemm-opt %s --gemm-swap-operands --gemm-swap-operands | FileCheck %s

!x = tensor<16x64xf16>
!w = tensor<32x64xf16>
!wt = tensor<64x32xf16>
!y = tensor<16x32xf32>
!index = tensor<16x32xi32>
#swap = {swap_ab = true}

// The transpose of %w cancels, and the bias and the row index change axes.
// CHECK-LABEL: @epilogue
// CHECK-SAME:  gemm.swapped = true
// CHECK-NEXT:  %[[XT:.*]] = "gemm.transpose"(%arg0)
// CHECK-NEXT:  %[[C:.*]] = "gemm.matmul"(%arg1, %[[XT]]) {fast_accum = false} {{.*}} -> tensor<32x16xf32>
// CHECK-NEXT:  %[[BIAS:.*]] = "gemm.broadcast"(%arg2, %[[C]]) {dims = array<i64: 0>}
// CHECK-NEXT:  %[[SUM:.*]] = arith.addf %[[C]], %[[BIAS]] : tensor<32x16xf32>
// CHECK-NEXT:  %[[ROWS:.*]] = "gemm.iota"(%[[C]]) {axis = 1 : i64}
// CHECK-NEXT:  %[[FIRST:.*]] = "gemm.transpose"(%[[SUM]])
// CHECK-NEXT:  %[[SECOND:.*]] = "gemm.transpose"(%[[ROWS]])
// CHECK-NEXT:  return %[[FIRST]], %[[SECOND]] : tensor<16x32xf32>, tensor<16x32xi32>
func.func @epilogue(%x: !x, %w: !w, %bias: tensor<32xf32>) -> (!y, !index)
    attributes {gemm.config = #swap} {
  %wt = "gemm.transpose"(%w) : (!w) -> !wt
  %c = "gemm.matmul"(%x, %wt) {fast_accum = false} : (!x, !wt) -> !y
  %b = "gemm.broadcast"(%bias, %c) {dims = array<i64: 1>} : (tensor<32xf32>, !y) -> !y
  %sum = arith.addf %c, %b : !y
  %rows = "gemm.iota"(%c) {axis = 0} : (!y) -> !index
  return %sum, %rows : !y, !index
}

// CHECK-LABEL: @matrix_input_and_column_major_result
// CHECK:       %[[C:.*]] = "gemm.matmul"
// CHECK-NEXT:  %[[INPUT:.*]] = "gemm.transpose"(%arg2)
// CHECK-NEXT:  %[[D:.*]] = arith.subf %[[C]], %[[INPUT]]
// CHECK-NEXT:  return %[[D]]
func.func @matrix_input_and_column_major_result(%x: !x, %w: !wt, %input: !y) -> tensor<32x16xf32>
    attributes {gemm.config = #swap} {
  %c = "gemm.matmul"(%x, %w) : (!x, !wt) -> !y
  %d = arith.subf %c, %input : !y
  %dt = "gemm.transpose"(%d) : (!y) -> tensor<32x16xf32>
  return %dt : tensor<32x16xf32>
}

// CHECK-LABEL: @not_asked_to
// CHECK-NOT:   gemm.swapped
// CHECK-NEXT:  %[[C:.*]] = "gemm.matmul"(%arg0, %arg1)
// CHECK-NEXT:  return %[[C]]
func.func @not_asked_to(%x: !x, %w: !wt) -> !y attributes {gemm.config = {swap_ab = false}} {
  %c = "gemm.matmul"(%x, %w) : (!x, !wt) -> !y
  return %c : !y
}
