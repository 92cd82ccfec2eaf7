// RUN: gemm-opt %s --split-input-file --gemm-select-atom --gemm-select-tiling --gemm-select-stages \
// RUN:   --gemm-tile-sweep --gemm-tile-sweep --gemm-split-launches | FileCheck %s

!f = tensor<?x2048xf32>

// A tile holds whole rows of a static length, so their totals take no launch of their own.
// CHECK-LABEL: func.func @rows(
// CHECK-SAME:  atom = "row_sweep"{{.*}} gemm.follows = {lane = "32c4", register = "4c1 8c128", warp = "2c1024 2r1"}
// CHECK:       "gemm.extent"(%arg0) {dim = 1 : i64, limit = 2048 : i64}
// CHECK:       "gemm.for_each_tile"
// CHECK:       %[[X:.*]] = "gemm.load"(%arg0{{.*}} -> tensor<2x2048xf32>
// CHECK:       "gemm.tile_reduce"(%[[X]]{{.*}} -> tensor<2x1xf32>
// CHECK-NOT:   gemm.partials
// CHECK:       "gemm.store"{{.*}} direct = true
// CHECK-NOT:   func.func @rows_launch
func.func @rows(%x: !f) -> !f {
  %0 = "gemm.sweep"(%x) : (!f) -> !f
  %1 = "gemm.reduce"(%0) {kind = "max", block = array<i64: 1, -1>} : (!f) -> tensor<?xf32>
  %2 = "gemm.broadcast"(%1, %0) {dims = array<i64: 0>} : (tensor<?xf32>, !f) -> !f
  %3 = arith.subf %0, %2 : !f
  return %3 : !f
}

// -----

!f = tensor<?x?xf32>

// Rows of any length cross tiles, and their totals are added up in a small launch.
// CHECK-LABEL: func.func @any(
// CHECK-SAME:  atom = "sweep"
// CHECK:       "gemm.tile_reduce"
// CHECK-LABEL: func.func @any_launch1(
// CHECK:       "gemm.grid_reduce"
// CHECK-LABEL: func.func @any_launch2(
// CHECK:       arith.subf
func.func @any(%x: !f) -> !f {
  %0 = "gemm.sweep"(%x) : (!f) -> !f
  %1 = "gemm.reduce"(%0) {kind = "max", block = array<i64: 1, -1>} : (!f) -> tensor<?xf32>
  %2 = "gemm.broadcast"(%1, %0) {dims = array<i64: 0>} : (tensor<?xf32>, !f) -> !f
  %3 = arith.subf %0, %2 : !f
  return %3 : !f
}
