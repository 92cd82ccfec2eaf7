// RUN: gemm-opt %s --gemm-tile | FileCheck %s

!half = tensor<?x?xf16>
!matrix = tensor<?x?xf32>
!vector = tensor<?xf32>
#config = {atom = "wgmma.m64k16", tile = array<i64: 64, 64, 64>, warps = array<i64: 4, 1>,
    schedule = "multistage", stages = 2, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}

// What follows a window has smaller tiles. A window that divides the shape holds no padding.
// CHECK-LABEL: @windows
// CHECK:       ^bb0(%{{.*}}: i32, %[[ROW:.*]]: i32, %[[COLUMN:.*]]: i32):
// CHECK:       %[[SUM:.*]] = scf.for
// CHECK:       "gemm.tile_reduce"(%[[SUM]]) {dims = array<i64>, kind = "max"} {{.*}} -> tensor<32x16xf32>
// CHECK-NEXT:  "gemm.pick"(%[[SUM]]) {offset = array<i64: 1, 3>} {{.*}} -> tensor<32x16xf32>
// CHECK:       %[[R:.*]] = arith.divui %[[ROW]], %c2_i32
// CHECK:       %[[C:.*]] = arith.divui %[[COLUMN]], %c4_i32
// CHECK-NEXT:  "gemm.load"(%arg2, %[[R]], %[[C]]) {{.*}} -> tensor<32x16xf32>
func.func @windows(%a: !half, %b: !half, %c: !matrix) -> !matrix attributes {gemm.config = #config} {
  %x = "gemm.matmul"(%a, %b) : (!half, !half) -> !matrix
  %top = "gemm.reduce"(%x) {kind = "max", block = array<i64: 2, 4>, exact = true} : (!matrix) -> !matrix
  %last = "gemm.slice"(%x) {offset = array<i64: 1, 3>, step = array<i64: 2, 4>} : (!matrix) -> !matrix
  %gap = arith.subf %top, %last : !matrix
  %y = arith.addf %gap, %c : !matrix
  return %y : !matrix
}

// The last block may be short.
// CHECK-LABEL: @blocks
// CHECK:       %[[LEFT:.*]] = arith.subi
// CHECK-NEXT:  %[[TOP:.*]] = "gemm.tile_reduce"(%{{.*}}, %[[LEFT]]) {dims = array<i64: 1>, kind = "max"}
// CHECK-NEXT:  "gemm.repeat"(%[[TOP]]) : (tensor<64x2xf32>) -> tensor<64x64xf32>
func.func @blocks(%a: !half, %b: !half) -> !matrix attributes {gemm.config = #config} {
  %x = "gemm.matmul"(%a, %b) : (!half, !half) -> !matrix
  %top = "gemm.reduce"(%x) {kind = "max", block = array<i64: 1, 32>} : (!matrix) -> !matrix
  %spread = "gemm.broadcast"(%top, %x) {dims = array<i64: 0, 1>, block = array<i64: 1, 32>}
      : (!matrix, !matrix) -> !matrix
  %y = arith.divf %x, %spread : !matrix
  return %y : !matrix
}

// A whole row is never the tile's own.
// CHECK-LABEL: @rows
// CHECK:       %[[OWN:.*]] = "gemm.tile_reduce"{{.*}} kind = "sum"} {{.*}} -> tensor<64x1xf32>
// CHECK:       "gemm.chunk"{{.*}} {axis = 2 : i64, size = 64 : i64}
// CHECK:       %[[P:.*]] = "gemm.partials"
// CHECK:       %[[SHARED:.*]] = "gemm.accumulate"(%[[P]], {{.*}} {kind = "sum"}
// CHECK:       "gemm.store"(%[[OWN]], %[[SHARED]],
// CHECK:       %[[ALL:.*]] = "gemm.grid_reduce"(%[[P]],
// CHECK:       %[[MEAN:.*]] = arith.divf %[[ALL]],
// CHECK:       "gemm.store"(%[[MEAN]], %arg2, %{{.*}}) {dims = array<i64: 0>}
func.func @rows(%a: !half, %b: !half) -> !vector attributes {gemm.config = #config} {
  %x = "gemm.matmul"(%a, %b) : (!half, !half) -> !matrix
  %y = "gemm.reduce"(%x) {kind = "mean", block = array<i64: 1, -1>} : (!matrix) -> !vector
  return %y : !vector
}

// A block of 1x128 spans two tiles. Each has a slot, and a last block may fill only the first.
// CHECK-LABEL: @wide_blocks
// CHECK:       %[[OWN:.*]] = "gemm.tile_reduce"{{.*}} kind = "max"} {{.*}} -> tensor<64x1xf32>
// CHECK-NOT:   "gemm.chunk"
// CHECK:       %[[LEFT:.*]] = arith.minsi %{{.*}}, %c2_i32
// CHECK:       %[[FILLED:.*]] = arith.maxsi %[[LEFT]],
// CHECK:       %[[P:.*]] = "gemm.partials"(%c1_i32{{.*}}, %c2_i32
// CHECK:       "gemm.store"(%[[OWN]],
// CHECK:       %[[TOP:.*]] = "gemm.grid_reduce"(%[[P]], %[[FILLED]],
// CHECK:       "gemm.store"(%[[TOP]], %arg2,
func.func @wide_blocks(%a: !half, %b: !half) -> !matrix attributes {gemm.config = #config} {
  %x = "gemm.matmul"(%a, %b) : (!half, !half) -> !matrix
  %top = "gemm.reduce"(%x) {kind = "max", block = array<i64: 1, 128>} : (!matrix) -> !matrix
  return %top : !matrix
}
