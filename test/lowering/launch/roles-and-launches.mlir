// RUN: gemm-opt %s --convert-gemm-to-nvvm | FileCheck %s

!bytes = memref<?x?xi8, strided<[?, 1]>>
!stages = memref<3x64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
!tile = tensor<64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
!sum = tensor<64x64xf32, #gemm.regs<{register = "2c1 2r8 8c8", lane = "4c2 8r1", warp = "4r16"}>>
#config = {atom = "wgmma.m64k16", tile = array<i64: 64, 64, 64>, warps = array<i64: 4, 1>,
    schedule = "multistage", stages = 3, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}

// The first two roles share a warpgroup. A stage is full once the 32 and the 64 threads of the
// producers have arrived, and empty once the 4 and the 2 warps of the consumers have. The two roles
// that mask have a named barrier each.
// CHECK-LABEL: gpu.module @roles
// CHECK:       nvvm.maxntid = array<i32: 384, 1, 1>, nvvm.minctasm = 1
// CHECK:       nvvm.mbarrier.init %{{.*}}, %c96_i32
// CHECK:       nvvm.mbarrier.init %{{.*}}, %c6_i32
// CHECK:       nvvm.griddepcontrol wait
// CHECK:       scf.if
// CHECK-NEXT:    nvvm.setmaxregister decrease 40
// CHECK-COUNT-2: nvvm.mbarrier.arrive
// CHECK:       } else {
// CHECK:         scf.if
// CHECK-NEXT:      nvvm.setmaxregister increase 232
// CHECK:           %[[SECOND:.*]] = arith.addi %{{.*}}, %c2_i32
// CHECK-NEXT:      "bar.sync $0, 128;", "{{.*}}" %[[SECOND]]
// CHECK:           wgmma.mma_async
// CHECK:         } else {
// CHECK-NEXT:      nvvm.setmaxregister decrease 96
// CHECK:           %[[FIRST:.*]] = arith.addi %{{.*}}, %c1_i32
// CHECK-NEXT:      "bar.sync $0, 64;", "{{.*}}" %[[FIRST]]
func.func @roles(%x: memref<?x?xf16, strided<[?, 1]>>) attributes {gemm.config = #config, gemm.target = "sm_90a"} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %grid:3 = "gemm.grid"(%c1) {cluster = 1, persistent = false} : (i32) -> (i32, i32, i32)
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "mbarriers", offset = 32768,
      producers = ["a", "b"], consumers = ["c", "d"]} : () -> !gemm.pipeline
  %buffer = "gemm.shared"() {offset = 0} : () -> !stages
  "gemm.specialize"() ({
    "gemm.role"() ({
    ^bb0(%copy: i32):
      "gemm.acquire"(%pipeline, %c0) : (!gemm.pipeline, i32) -> ()
      "gemm.async_copy"(%pipeline, %c0, %buffer, %x, %c0, %c0) {dims = array<i64: 0, 1>, via = "plain", width = 16}
          : (!gemm.pipeline, i32, !stages, memref<?x?xf16, strided<[?, 1]>>, i32, i32) -> ()
      "gemm.commit"(%pipeline, %c0) : (!gemm.pipeline, i32) -> ()
      gpu.yield
    }) {label = "a", warps = 1, registers = 40} : () -> ()
    "gemm.role"() ({
    ^bb0(%copy: i32):
      "gemm.acquire"(%pipeline, %c0) : (!gemm.pipeline, i32) -> ()
      "gemm.commit"(%pipeline, %c0) : (!gemm.pipeline, i32) -> ()
      gpu.yield
    }) {label = "b", warps = 2, registers = 40} : () -> ()
    "gemm.role"() ({
    ^bb0(%copy: i32):
      "gemm.wait"(%pipeline, %c0) : (!gemm.pipeline, i32) -> ()
      "gemm.mask_stage"(%buffer, %c0, %c0, %c1) {dim = 1} : (!stages, i32, i32, i32) -> ()
      %a = "gemm.local_load"(%buffer, %c0) {offset = array<i64: 0, 0>} : (!stages, i32) -> !tile
      %c = "gemm.mma"(%a, %a) {atom = "wgmma.m64k16"} : (!tile, !tile) -> !sum
      "gemm.release"(%pipeline, %c0) : (!gemm.pipeline, i32) -> ()
      gpu.yield
    }) {label = "c", warps = 4, registers = 232} : () -> ()
    "gemm.role"() ({
    ^bb0(%copy: i32):
      "gemm.wait"(%pipeline, %c0) : (!gemm.pipeline, i32) -> ()
      "gemm.mask_stage"(%buffer, %c0, %c0, %c1) {dim = 1} : (!stages, i32, i32, i32) -> ()
      "gemm.release"(%pipeline, %c0) : (!gemm.pipeline, i32) -> ()
      gpu.yield
    }) {label = "d", warps = 2, registers = 96} : () -> ()
    gpu.yield
  }) : () -> ()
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
