// RUN: gemm-opt %s --convert-gemm-to-nvvm | FileCheck %s

!stages = memref<3x64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
!tile = tensor<64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
!sum = tensor<64x64xf32, #gemm.regs<{register = "2c1 2r8 8c8", lane = "4c2 8r1", warp = "4r16"}>>
!matrix = memref<?x?xf32, strided<[?, 1]>>
#config = {atom = "wgmma.m64k16", tile = array<i64: 64, 64, 64>, warps = array<i64: 4, 1>,
    schedule = "multistage", stages = 3, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}

// A block finds its problem by bisection, and reads that one's parameters from the table.
// CHECK-LABEL: gpu.module @table
// CHECK-SAME:  blocks = "total_items * 1"
// CHECK-SAME:  items = "arg0_size0"
// CHECK:       llvm.func @gemmc_table(%arg0: !llvm.ptr<1>, %arg1: i32, %arg2: i32)
// CHECK:       llvm.intr.ctlz
// CHECK:       scf.for
// CHECK:         llvm.load {{.*}} !llvm.ptr<1> -> i32
func.func @table(%x: !matrix) attributes {gemm.config = #config, gemm.table = true} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %rows = "gemm.extent"(%x) {dim = 0} : (!matrix) -> i32
  %grid:3 = "gemm.grid"(%rows) {cluster = 1, persistent = false} : (i32) -> (i32, i32, i32)
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "groups"} : () -> !gemm.pipeline
  %buffer = "gemm.shared"() {offset = 0} : () -> !stages
  %a = "gemm.local_load"(%buffer, %c0) {offset = array<i64: 0, 0>} : (!stages, i32) -> !tile
  %c = "gemm.mma"(%a, %a) {atom = "wgmma.m64k16"} : (!tile, !tile) -> !sum
  return
}
