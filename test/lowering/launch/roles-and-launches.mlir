// RUN: gemm-opt %s --convert-gemm-to-nvvm | FileCheck %s

!bytes = memref<?x?xi8, strided<[?, 1]>>
!stages = memref<3x64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
!tile = tensor<64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
!sum = tensor<64x64xf32, #gemm.regs<{register = "2c1 2r8 8c8", lane = "4c2 8r1", warp = "4r16"}>>
#config = {atom = "wgmma.m64k16", tile = array<i64: 64, 64, 64>, warps = array<i64: 4, 1>,
    schedule = "multistage", stages = 3, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}

// CHECK-LABEL: gpu.module @roles
// CHECK:       nvvm.maxntid = array<i32: 384, 1, 1>, nvvm.minctasm = 1
// CHECK:       nvvm.griddepcontrol wait
// CHECK:       scf.if
// CHECK-NEXT:    nvvm.setmaxregister decrease 40
// CHECK:         scf.if
// CHECK:           nvvm.mbarrier.try_wait.parity
// CHECK:       } else {
// CHECK-NEXT:    nvvm.setmaxregister increase 232
// CHECK:         wgmma.mma_async
func.func @roles() attributes {gemm.config = #config, gemm.target = "sm_90a"} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %grid:3 = "gemm.grid"(%c1) {cluster = 1, persistent = false} : (i32) -> (i32, i32, i32)
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "mbarriers", offset = 32768} : () -> !gemm.pipeline
  %buffer = "gemm.shared"() {offset = 0} : () -> !stages
  "gemm.specialize"() ({
    "gemm.produce"() ({
    ^bb0(%crew: i32):
      "gemm.acquire"(%pipeline, %c0) : (!gemm.pipeline, i32) -> ()
      gpu.yield
    }) {crews = 1, warps = 1} : () -> ()
    gpu.yield
  }, {
  ^bb0(%team: i32):
    %a = "gemm.local_load"(%buffer, %c0) {offset = array<i64: 0, 0>} : (!stages, i32) -> !tile
    %c = "gemm.mma"(%a, %a) {atom = "wgmma.m64k16"} : (!tile, !tile) -> !sum
    gpu.yield
  }) {teams = 2, registers = array<i64: 40, 232>} : () -> ()
  return
}

// The counts come from a launch of their own, through the workspace.
// CHECK-LABEL:   gpu.module @counts
// CHECK-SAME:    entry = "gemmc_counts_bits0"{{.*}} entry = "gemmc_counts"
// CHECK-SAME:    gemm.workspace_bytes = "{{.*}}arg0_size0 * 4"
// CHECK:         llvm.func @gemmc_counts_bits0(
// CHECK:           math.ctpop
// CHECK-COUNT-5:   nvvm.shfl.sync bfly
// CHECK:           llvm.store
// CHECK:         llvm.func @gemmc_counts(
// CHECK-NOT:       math.ctpop
func.func @counts(%x: !bytes) attributes {gemm.config = #config, gemm.target = "sm_90a"} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %grid:3 = "gemm.grid"(%c1) {cluster = 1, persistent = false} : (i32) -> (i32, i32, i32)
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "groups"} : () -> !gemm.pipeline
  %counts = "gemm.count_bits"(%x) {dim = 1} : (!bytes) -> memref<?xi32>
  %buffer = "gemm.shared"() {offset = 0} : () -> !stages
  %a = "gemm.local_load"(%buffer, %c0) {offset = array<i64: 0, 0>} : (!stages, i32) -> !tile
  %c = "gemm.mma"(%a, %a) {atom = "wgmma.m64k16"} : (!tile, !tile) -> !sum
  return
}
