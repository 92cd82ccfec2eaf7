// RUN: gemm-opt %s --gemm-prefetch-inputs --gemm-prefetch-inputs --gemm-split-epilogue | FileCheck %s

!matrix = memref<?x?xf32, strided<[?, 1]>>
!tile = tensor<64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
!wide = tensor<64x256xf16, #gemm.smem<{contiguous = 0, swizzle = 128}>>
!sum = tensor<64x256xf32, #gemm.regs<{register = "2c1 2r8 32c8", lane = "4c2 8r1", warp = "4r16"}>>
#config = {atom = "wgmma.m64k16", tile = array<i64: 64, 256, 64>, warps = array<i64: 4, 1>,
    schedule = "multistage", stages = 2, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}
#plan = {copies = [], roles = {consumer = {warps = 4, registers = 255}}, shared = {}}

// The matrix is prefetched once, between the mainloop and the first subtile. The vector is not.
// CHECK-LABEL: @f(
// CHECK-NOT:   "gemm.prefetch"
// CHECK:       gemm.mainloop
// CHECK-NEXT:  "gemm.prefetch"(%arg4, %arg7, %arg6) {dims = array<i64: 1, 0>, tile = array<i64: 64, 256>}
// CHECK-NOT:   "gemm.prefetch"
// CHECK:       "gemm.load"
// CHECK-NOT:   "gemm.prefetch"
func.func @f(%a: !tile, %b: !wide, %zero: !sum, %bias: memref<?xf32>, %residual: !matrix, %y: !matrix,
             %row: i32, %column: i32) attributes {gemm.config = #config, gemm.plan = #plan} {
  %sum = scf.for %step = %row to %row step %row iter_args(%acc = %zero) -> !sum : i32 {
    %next = "gemm.mma"(%a, %b, %acc) {atom = "wgmma.m64k16"} : (!tile, !wide, !sum) -> !sum
    scf.yield %next : !sum
  } {gemm.mainloop}
  %v = "gemm.load"(%bias, %column) {dims = array<i64: 1>, via = "plain", width = 16}
      : (memref<?xf32>, i32) -> !sum
  %r = "gemm.load"(%residual, %column, %row) {dims = array<i64: 1, 0>, via = "plain", width = 16}
      : (!matrix, i32, i32) -> !sum
  %c = arith.addf %sum, %v : !sum
  %d = arith.addf %c, %r : !sum
  "gemm.store"(%d, %y, %row, %column) {dims = array<i64: 0, 1>, via = "tma", width = 16}
      : (!sum, !matrix, i32, i32) -> ()
  return
}
