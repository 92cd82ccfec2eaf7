// RUN: gemm-opt %s --convert-gemm-to-nvvm | FileCheck %s

!matrix = memref<?x?xf16, strided<[?, 1]>>
!stages = memref<3x64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
!tile = tensor<64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
!sum = tensor<64x64xf32, #gemm.regs<{register = "2c1 2r8 8c8", lane = "4c2 8r1", warp = "4r16"}>>
#config = {atom = "wgmma.m64k16", tile = array<i64: 64, 64, 64>, warps = array<i64: 4, 1>,
    schedule = "multistage", stages = 3, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}

// 128 threads move 8 KB in four accesses each, and the guard says what that assumes.
// CHECK-LABEL:   gpu.module @whole_chunks
// CHECK-SAME:    arg0_address % 16 == 0
// CHECK:         nvvm.barrier0
// CHECK-COUNT-4: nvvm.cp.async.shared.global %{{.*}}, %{{.*}}, 16, cache = cg, %
// CHECK-NEXT:    nvvm.cp.async.commit.group
// CHECK-NEXT:    nvvm.cp.async.commit.group
// CHECK-NEXT:    nvvm.cp.async.wait.group 1
// CHECK-NEXT:    nvvm.barrier0
func.func @whole_chunks(%x: !matrix) attributes {gemm.config = #config, gemm.target = "sm_90a"} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %grid:3 = "gemm.grid"(%c1) {cluster = 1, persistent = false} : (i32) -> (i32, i32, i32)
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "groups"} : () -> !gemm.pipeline
  %buffer = "gemm.shared"() {offset = 0} : () -> !stages
  "gemm.acquire"(%pipeline, %c0) : (!gemm.pipeline, i32) -> ()
  "gemm.async_copy"(%pipeline, %c0, %buffer, %x, %c0, %c0) {dims = array<i64: 0, 1>, via = "cp_async", width = 16}
      : (!gemm.pipeline, i32, !stages, !matrix, i32, i32) -> ()
  "gemm.commit"(%pipeline, %c0) : (!gemm.pipeline, i32) -> ()
  "gemm.commit"(%pipeline, %c1) : (!gemm.pipeline, i32) -> ()
  "gemm.wait"(%pipeline, %c0) {pending = 1} : (!gemm.pipeline, i32) -> ()
  %a = "gemm.local_load"(%buffer, %c0) {offset = array<i64: 0, 0>} : (!stages, i32) -> !tile
  %c = "gemm.mma"(%a, %a) {atom = "wgmma.m64k16"} : (!tile, !tile) -> !sum
  "gemm.release"(%pipeline, %c0) : (!gemm.pipeline, i32) -> ()
  return
}

// The barrier hears of the copies when they land, and wgmma must be shown them.
// CHECK-LABEL:   gpu.module @half_chunks
// CHECK-COUNT-8: nvvm.cp.async.shared.global %{{.*}}, %{{.*}}, 8, cache = ca, %
// CHECK:         nvvm.cp.async.mbarrier.arrive
// CHECK:         nvvm.mbarrier.try_wait.parity
// CHECK-NEXT:    nvvm.fence.proxy
func.func @half_chunks(%x: !matrix) attributes {gemm.config = #config, gemm.target = "sm_90a"} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %grid:3 = "gemm.grid"(%c1) {cluster = 1, persistent = false} : (i32) -> (i32, i32, i32)
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "mbarriers", offset = 32768} : () -> !gemm.pipeline
  %buffer = "gemm.shared"() {offset = 0} : () -> !stages
  "gemm.acquire"(%pipeline, %c0) : (!gemm.pipeline, i32) -> ()
  "gemm.async_copy"(%pipeline, %c0, %buffer, %x, %c0, %c0) {dims = array<i64: 0, 1>, via = "cp_async", width = 8}
      : (!gemm.pipeline, i32, !stages, !matrix, i32, i32) -> ()
  "gemm.commit"(%pipeline, %c0) : (!gemm.pipeline, i32) -> ()
  "gemm.wait"(%pipeline, %c0) : (!gemm.pipeline, i32) -> ()
  %a = "gemm.local_load"(%buffer, %c0) {offset = array<i64: 0, 0>} : (!stages, i32) -> !tile
  %c = "gemm.mma"(%a, %a) {atom = "wgmma.m64k16"} : (!tile, !tile) -> !sum
  "gemm.release"(%pipeline, %c0) : (!gemm.pipeline, i32) -> ()
  return
}

// CHECK-LABEL: gpu.module @through_registers
// CHECK-NOT:   nvvm.cp.async
// CHECK:       ld.global{{.*}}16
// CHECK:       llvm.store {{.*}} : i16, !llvm.ptr<3>
// CHECK:       nvvm.mbarrier.arrive
func.func @through_registers(%x: !matrix) attributes {gemm.config = #config, gemm.target = "sm_90a"} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %grid:3 = "gemm.grid"(%c1) {cluster = 1, persistent = false} : (i32) -> (i32, i32, i32)
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "mbarriers", offset = 32768} : () -> !gemm.pipeline
  %buffer = "gemm.shared"() {offset = 0} : () -> !stages
  "gemm.acquire"(%pipeline, %c0) : (!gemm.pipeline, i32) -> ()
  "gemm.async_copy"(%pipeline, %c0, %buffer, %x, %c0, %c0) {dims = array<i64: 0, 1>, via = "plain", width = 2}
      : (!gemm.pipeline, i32, !stages, !matrix, i32, i32) -> ()
  "gemm.commit"(%pipeline, %c0) : (!gemm.pipeline, i32) -> ()
  "gemm.wait"(%pipeline, %c0) : (!gemm.pipeline, i32) -> ()
  %a = "gemm.local_load"(%buffer, %c0) {offset = array<i64: 0, 0>} : (!stages, i32) -> !tile
  %c = "gemm.mma"(%a, %a) {atom = "wgmma.m64k16"} : (!tile, !tile) -> !sum
  "gemm.release"(%pipeline, %c0) : (!gemm.pipeline, i32) -> ()
  return
}
