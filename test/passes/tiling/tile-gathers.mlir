// RUN: gemm-opt %s --gemm-cut-kernels --gemm-select-atom --gemm-select-tiling --gemm-select-stages \
// RUN:   --gemm-tile-sweep | FileCheck %s

!h = tensor<?x?xf16>
!f = tensor<?x?xf32>

// The product is stored. A sweep loads its rows through a view, and its tile holds all that it adds.
// CHECK-LABEL: func.func private @combine_kernel0(
// CHECK:       "gemm.matmul"
// CHECK-LABEL: func.func private @combine_kernel1(
// CHECK-SAME:  atom = "column_sweep"
// CHECK:       %[[ROWS:.*]] = "gemm.take"(%arg1, %arg0) {axis = 0 : i64} {{.*}} -> memref<?x4x?xf32
// CHECK:       "gemm.extent"(%[[ROWS]]) {dim = 1 : i64, limit = 4 : i64}
// CHECK:       %[[TILE:.*]] = "gemm.load"(%[[ROWS]]{{.*}} -> tensor<4x1024xf32>
// CHECK:       "gemm.tile_reduce"(%[[TILE]]{{.*}} -> tensor<1x1024xf32>
// CHECK-NOT:   gemm.partials
// CHECK:       "gemm.store"
func.func @combine(%x: !h, %w: !h, %place: tensor<?x4xi32>) -> !f {
  %0 = "gemm.matmul"(%x, %w) : (!h, !h) -> !f
  %1 = "gemm.take"(%0, %place) {axis = 0} : (!f, tensor<?x4xi32>) -> tensor<?x4x?xf32>
  %2 = "gemm.reduce"(%1) {kind = "sum", block = array<i64: -1, 1>} : (tensor<?x4x?xf32>) -> !f
  return %2 : !f
}
