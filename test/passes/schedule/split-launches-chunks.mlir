// RUN: gemm-opt %s --gemm-split-launches | FileCheck %s

!partials = memref<?x?x?xf32, strided<[?, ?, 1]>>
!operand = tensor<64x64xf16>
!sum = tensor<64x64xf32>
!rows = tensor<64x1xf32>
#config = {atom = "wgmma.m64k16", tile = array<i64: 64, 64, 64>, warps = array<i64: 4, 1>,
    schedule = "pingpong", stages = 2, cluster = array<i64: 1, 2>, raster = 1, split_k = 1, swap_ab = false}

// The product visits one chunk of columns, which holds whole clusters.
// CHECK-LABEL: func.func @f(
// CHECK:       %[[CHUNK:.*]]:2 = "gemm.chunk"(%arg5) {axis = 2 : i64, size = 64 : i64, unit = 2 : i64}
// CHECK:       %[[START:.*]] = arith.muli %[[CHUNK]]#0,
// CHECK:       %[[COLUMNS:.*]] = arith.minsi
// CHECK-NEXT:  "gemm.for_each_tile"(%{{.*}}, %arg3, %[[COLUMNS]])
// CHECK-NEXT:  ^bb0(%{{.*}}: i32, %{{.*}}: i32, %[[OWN:.*]]: i32):
// CHECK-NEXT:  arith.addi %[[OWN]], %[[START]]

// The total reads as many partials as a chunk is wide, and runs once.
// CHECK-LABEL: func.func @f_launch1(
// CHECK:       %[[CHUNK:.*]]:2 = "gemm.chunk"
// CHECK-NOT:   %[[CHUNK]]#0
// CHECK:       "gemm.partials"(%{{.*}}, %[[CHUNK]]#1,
func.func @f(%a: !operand, %b: !operand, %sums: memref<?xf32>, %m: i32, %n: i32, %count: i32)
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
    %own = "gemm.tile_reduce"(%x) {kind = "sum", dims = array<i64>} : (!sum) -> !rows
    %first, %width = "gemm.chunk"(%count) {axis = 2, size = 64} : (i32) -> (i32, i32)
    %index = arith.divui %column, %c64 : i32
    %slot = arith.subi %index, %first : i32
    %p = "gemm.partials"(%c1, %width, %m, %c1) {number = 0} : (i32, i32, i32, i32) -> !partials
    %is_later = arith.cmpi sgt, %first, %c0 : i32
    %shared = "gemm.accumulate"(%p, %is_later) {kind = "sum"} : (!partials, i1) -> !partials
    "gemm.store"(%own, %shared, %slot, %row, %c0) {dims = array<i64: -1, 0, 1>} : (!rows, !partials, i32, i32, i32) -> ()
    %all = "gemm.grid_reduce"(%p, %width, %c0, %row, %c0) {kind = "sum"} : (!partials, i32, i32, i32, i32) -> !rows
    "gemm.store"(%all, %sums, %row) {dims = array<i64: 0>} : (!rows, memref<?xf32>, i32) -> ()
    gpu.yield
  }) {tile = array<i64: 64, 64>} : (i32, i32, i32) -> ()
  return
}
