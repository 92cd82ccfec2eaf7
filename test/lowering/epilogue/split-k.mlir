// RUN: gemm-opt %s --convert-gemm-to-nvvm | FileCheck %s

!stages = memref<3x64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
!tile = tensor<64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
!sum = tensor<64x64xf32, #gemm.regs<{register = "2c1 2r8 8c8", lane = "4c2 8r1", warp = "4r16"}>>
!slots = memref<?x16384xi8, strided<[?, 1]>>
#config = {atom = "wgmma.m64k16", tile = array<i64: 64, 64, 64>, warps = array<i64: 4, 1>,
    schedule = "multistage", stages = 3, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}

// A thread's 32 sums move 16 bytes at a time. They are read from L2, as L1 may be stale.
// CHECK-LABEL:   gpu.module @split
// CHECK-SAME:    "counters"
// CHECK-SAME:    gemm.workspace_bytes = "{{.*}}1 * 16384"
// CHECK-COUNT-8: llvm.store {{.*}} : vector<4xf32>, !llvm.ptr<1>
// CHECK:         {{nvvm.barrier|bar.sync}}
// CHECK:         scf.if
// CHECK:           atom.acq_rel.gpu{{.*}}.inc
// CHECK:         {{bar(rier)?}}.red.or
// CHECK:         scf.{{for|while}}
// CHECK-COUNT-8:   ld.{{.*(cg|relaxed.gpu).*}}.v4
// CHECK:           arith.addf
func.func @split(%i: i32) attributes {gemm.config = #config} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %grid:3 = "gemm.grid"(%c1) {cluster = 1, persistent = false} : (i32) -> (i32, i32, i32)
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "groups"} : () -> !gemm.pipeline
  %buffer = "gemm.shared"() {offset = 0} : () -> !stages
  %a = "gemm.local_load"(%buffer, %c0) {offset = array<i64: 0, 0>} : (!stages, i32) -> !tile
  %c = "gemm.mma"(%a, %a) {atom = "wgmma.m64k16"} : (!tile, !tile) -> !sum
  %slots = "gemm.partial_sums"(%c1) : (i32) -> !slots
  "gemm.put_partial"(%c, %slots, %i) {offset = 0} : (!sum, !slots, i32) -> ()
  %is_last = "gemm.arrive"(%c0, %i) : (i32, i32) -> i1
  %total = "gemm.splitk_reduce"(%c, %slots, %c0, %i, %i) {offset = 0} : (!sum, !slots, i32, i32, i32) -> !sum
  return
}
