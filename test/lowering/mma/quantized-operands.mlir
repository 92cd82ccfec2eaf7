// RUN: gemm-opt %s --convert-gemm-to-nvvm | FileCheck %s

!stages = memref<3x64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
!tile = tensor<64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
!sum = tensor<64x64xf32, #gemm.regs<{register = "2c1 2r8 8c8", lane = "4c2 8r1", warp = "4r16"}>>
!matrix = memref<?x?xf32, strided<[?, 1]>>
!scales = memref<3x1x64xf32>
!packed = memref<3x64x32xi8, #gemm.smem<{contiguous = 1, swizzle = 32}>>
!bytes = tensor<64x32xi8, #gemm.regs<{register = "4c1 2r8 2c16", lane = "4c4 8r1", warp = "4r16"}>>
!lhs = tensor<64x64xf16, #gemm.regs<{register = "2c1 2r8 2c8 4c16", lane = "4c2 8r1", warp = "4r16"}>>
#config = {atom = "wgmma.m64k16", tile = array<i64: 64, 64, 64>, warps = array<i64: 4, 1>,
    schedule = "multistage", stages = 3, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}

// Half of the threads copy a scale each. A thread then reads those of its two rows, if it may.
// CHECK-LABEL:   gpu.module @scales
// CHECK:         scf.if
// CHECK:           nvvm.cp.async.shared.global {{.*}}, 4, cache = ca, %
// CHECK:         scf.if
// CHECK-COUNT-2:   llvm.load {{.*}} !llvm.ptr<3> -> f32
// CHECK-NEXT:      scf.yield
// CHECK-NEXT:    } else {
// CHECK-NEXT:      llvm.mlir.zero
func.func @scales(%x: memref<?x?xf16, strided<[?, 1]>>, %s: !matrix, %i: i32) attributes {gemm.config = #config} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %grid:3 = "gemm.grid"(%c1) {cluster = 1, persistent = false} : (i32) -> (i32, i32, i32)
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "groups"} : () -> !gemm.pipeline
  %buffer = "gemm.shared"() {offset = 0} : () -> !stages
  "gemm.async_copy"(%pipeline, %c0, %buffer, %x, %c0, %c0) {dims = array<i64: 0, 1>, via = "plain", width = 16}
      : (!gemm.pipeline, i32, !stages, memref<?x?xf16, strided<[?, 1]>>, i32, i32) -> ()
  %scales = "gemm.shared"() {offset = 24576} : () -> !scales
  "gemm.async_copy_scales"(%pipeline, %c0, %scales, %s, %c0, %i) {dims = array<i64: 0, -1>, via = "cp_async", width = 4}
      : (!gemm.pipeline, i32, !scales, !matrix, i32, i32) -> ()
  "gemm.commit"(%pipeline, %c0) : (!gemm.pipeline, i32) -> ()
  "gemm.wait"(%pipeline, %c0) : (!gemm.pipeline, i32) -> ()
  %exists = arith.cmpi slt, %i, %c1 : i32
  %rows = "gemm.local_load_scales"(%scales, %c0, %exists) {dim = 0} : (!scales, i32, i1) -> !sum
  %a = "gemm.local_load"(%buffer, %c0) {offset = array<i64: 0, 0>} : (!stages, i32) -> !tile
  %c = "gemm.mma"(%a, %a) {atom = "wgmma.m64k16"} : (!tile, !tile) -> !sum
  "gemm.release"(%pipeline, %c0) : (!gemm.pipeline, i32) -> ()
  return
}

// One instruction makes two floats, so 16 make a thread's 32.
// CHECK-LABEL:    gpu.module @interleaved
// CHECK-COUNT-16: lop3.b32
// CHECK-NOT:      lop3.b32
// CHECK:          wgmma.mma_async
func.func @interleaved() attributes {gemm.config = #config} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %grid:3 = "gemm.grid"(%c1) {cluster = 1, persistent = false} : (i32) -> (i32, i32, i32)
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "groups"} : () -> !gemm.pipeline
  %buffer = "gemm.shared"() {offset = 0} : () -> !stages
  %a = "gemm.local_load"(%buffer, %c0) {offset = array<i64: 0, 0>} : (!stages, i32) -> !tile
  %packed = "gemm.shared"() {offset = 24576} : () -> !packed
  %bytes = "gemm.local_load"(%packed, %c0) {offset = array<i64: 0, 0>} : (!packed, i32) -> !bytes
  %w = "gemm.unpack_interleaved"(%bytes) {dim = 1} : (!bytes) -> !lhs
  %c = "gemm.mma"(%w, %a) {atom = "wgmma.m64k16"} : (!lhs, !tile) -> !sum
  return
}
