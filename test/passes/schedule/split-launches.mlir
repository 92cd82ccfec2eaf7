// RUN: gemm-opt %s --gemm-split-launches --gemm-split-launches | FileCheck %s

!out = memref<?x?xf32, strided<[?, 1]>>
!partials = memref<?x?x?xf32, strided<[?, ?, 1]>>
!operand = tensor<64x64xf16>
!sum = tensor<64x64xf32>
!rows = tensor<64x1xf32>
#config = {atom = "wgmma.m64k16", tile = array<i64: 64, 64, 64>, warps = array<i64: 4, 1>,
    schedule = "pingpong", stages = 2, cluster = array<i64: 2, 1>, raster = 1, split_k = 1, swap_ab = false}

// CHECK-LABEL: func.func @f(
// CHECK-SAME:  gemm.launch_of = "f"
// CHECK:       "gemm.mma"
// CHECK:       "gemm.partials"{{.*}} {number = 0
// CHECK-NOT:   "gemm.grid_reduce"

// It visits each run of rows once.
// CHECK-LABEL: func.func @f_launch1(
// CHECK-SAME:  cluster = array<i64: 1, 1>{{.*}} schedule = "multistage"{{.*}} gemm.follows = {lane = "4c2 8r1"
// CHECK:       "gemm.for_each_tile"(%c1_i32{{.*}}, %arg4, %c1_i32
// CHECK-NOT:   "gemm.mma"
// CHECK:       %[[TOP:.*]] = "gemm.grid_reduce"
// CHECK:       %[[T:.*]] = "gemm.partials"{{.*}} {number = -1
// CHECK-NEXT:  "gemm.store"(%[[TOP]], %[[T]],

// The second reduction takes over the first one's buffer.
// CHECK-LABEL: func.func @f_launch2(
// CHECK:       "gemm.mma"
// CHECK:       %[[T:.*]] = "gemm.partials"{{.*}} {number = -1
// CHECK-NEXT:  "gemm.load"(%[[T]],
// CHECK:       "gemm.store"(%{{.*}}, %arg2,
// CHECK:       "gemm.partials"{{.*}} {number = 0

// CHECK-LABEL: func.func @f_launch3(
// CHECK-NOT:   "gemm.mma"
// CHECK:       %[[SUM:.*]] = "gemm.grid_reduce"
// CHECK-NEXT:  "gemm.store"(%[[SUM]], %arg3,
// CHECK-NOT:   func.func
func.func @f(%a: !operand, %b: !operand, %y: !out, %sums: memref<?xf32>, %m: i32, %n: i32, %slots: i32)
    attributes {gemm.config = #config} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c64 = arith.constant 64 : i32
  %zero = arith.constant 0.0 : f32
  "gemm.for_each_tile"(%c1, %m, %n) ({
  ^bb0(%batch: i32, %row: i32, %column: i32):
    %zeros = "gemm.splat"(%zero) : (f32) -> !sum
    %x = scf.for %step = %c0 to %c1 step %c1 iter_args(%acc = %zeros) -> !sum : i32 {
      %next = "gemm.mma"(%a, %b, %acc) {atom = "wgmma.m64k16"} : (!operand, !operand, !sum) -> !sum
      scf.yield %next : !sum
    } {gemm.mainloop}
    %slot = arith.divui %column, %c64 : i32
    %own = "gemm.tile_reduce"(%x) {kind = "max", dims = array<i64>} : (!sum) -> !rows
    %p = "gemm.partials"(%c1, %slots, %m, %c1) {number = 0} : (i32, i32, i32, i32) -> !partials
    "gemm.store"(%own, %p, %slot, %row, %c0) {dims = array<i64: -1, 0, 1>} : (!rows, !partials, i32, i32, i32) -> ()
    %top = "gemm.grid_reduce"(%p, %slots, %c0, %row, %c0) {kind = "max"} : (!partials, i32, i32, i32, i32) -> !rows
    %spread = "gemm.repeat"(%top) : (!rows) -> !sum
    %gap = arith.subf %x, %spread : !sum
    "gemm.store"(%gap, %y, %row, %column) {dims = array<i64: 0, 1>} : (!sum, !out, i32, i32) -> ()
    %part = "gemm.tile_reduce"(%gap) {kind = "sum", dims = array<i64>} : (!sum) -> !rows
    %q = "gemm.partials"(%c1, %slots, %m, %c1) {number = 2} : (i32, i32, i32, i32) -> !partials
    "gemm.store"(%part, %q, %slot, %row, %c0) {dims = array<i64: -1, 0, 1>} : (!rows, !partials, i32, i32, i32) -> ()
    %all = "gemm.grid_reduce"(%q, %slots, %c0, %row, %c0) {kind = "sum"} : (!partials, i32, i32, i32, i32) -> !rows
    "gemm.store"(%all, %sums, %row) {dims = array<i64: 0>} : (!rows, memref<?xf32>, i32) -> ()
    gpu.yield
  }) {tile = array<i64: 64, 64>} : (i32, i32, i32) -> ()
  return
}
