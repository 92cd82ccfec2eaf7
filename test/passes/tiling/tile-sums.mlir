// RUN: gemm-opt %s --gemm-select-atom --gemm-select-tiling --gemm-select-stages --gemm-tile \
// RUN:   | FileCheck %s

!h = tensor<?x?xf16>
!f = tensor<?x?xf32>

// One mainloop runs over both depths, and only the source of each load depends on the k-tile.
// CHECK-LABEL: func.func @two_terms(
// CHECK:       "gemm.extent"(%arg0) {dim = 1 : i64, limit =
// CHECK:       "gemm.extent"(%arg2) {dim = 1 : i64, limit =
// CHECK:       scf.for
// CHECK:       %[[LHS:.*]] = "gemm.either"(%{{.*}}, %arg0, %arg2)
// CHECK:       "gemm.load"(%[[LHS]],
// CHECK:       %[[RHS:.*]] = "gemm.either"(%{{.*}}, %arg1, %arg3)
// CHECK:       "gemm.load"(%[[RHS]],
// CHECK-NOT:   scf.for
func.func @two_terms(%x: !h, %w: !h, %t: !h, %b: !h) -> !f
    attributes {gemm.config = {swap_ab = false}} {
  %0 = "gemm.append"(%x, %t) {axis = 1} : (!h, !h) -> !h
  %1 = "gemm.append"(%w, %b) {axis = 0} : (!h, !h) -> !h
  %2 = "gemm.matmul"(%0, %1) : (!h, !h) -> !f
  return %2 : !f
}
