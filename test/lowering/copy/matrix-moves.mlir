// RUN: gemm-opt %s --convert-gemm-to-nvvm | FileCheck %s

!matrix = memref<?x?xf16, strided<[?, 1]>>
!stages = memref<3x64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
!slots = memref<1x2x2048xi8>
!lhs = tensor<16x16xf16, #gemm.regs<{register = "2c1 2r8 2c8", lane = "4c2 8r1"}>>
!rhs = tensor<16x8xf16, #gemm.regs<{register = "2r1 2r8", lane = "4r2 8c1"}>>
!sum = tensor<16x8xf16, #gemm.regs<{register = "2c1 2r8", lane = "4c2 8r1"}>>
#config = {atom = "mma.m16n8k16", tile = array<i64: 16, 8, 16>, warps = array<i64: 1, 1>,
    schedule = "multistage", stages = 3, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}

// The right operand's K is not contiguous, so it is transposed on the way.
// CHECK-LABEL:   gpu.module @ampere
// CHECK:         nvvm.ldmatrix {{.*}} layout = #nvvm.mma_layout<row>, num = 4
// CHECK:         nvvm.ldmatrix {{.*}} layout = #nvvm.mma_layout<col>, num = 2
// CHECK:         nvvm.mma.sync
// CHECK:         nvvm.bar.warp.sync
// CHECK-COUNT-2: llvm.store {{.*}} : vector<2xf16>, !llvm.ptr<3>
// CHECK:         nvvm.bar.warp.sync
// CHECK:         st.global.v4
func.func @ampere(%y: !matrix) attributes {gemm.config = #config, gemm.target = "sm_80"} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %grid:3 = "gemm.grid"(%c1) {cluster = 1, persistent = false} : (i32) -> (i32, i32, i32)
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "groups"} : () -> !gemm.pipeline
  %buffer = "gemm.shared"() {offset = 0} : () -> !stages
  %slots = "gemm.shared"() {offset = 24576} : () -> !slots
  %a = "gemm.local_load"(%buffer, %c0) {offset = array<i64: 0, 0>} : (!stages, i32) -> !lhs
  %b = "gemm.local_load"(%buffer, %c0) {offset = array<i64: 0, 0>} : (!stages, i32) -> !rhs
  %c = "gemm.mma"(%a, %b) {atom = "mma.m16n8k16"} : (!lhs, !rhs) -> !sum
  "gemm.staged_store"(%c, %slots, %y, %c0, %c0)
      {dims = array<i64: 0, 1>, stage = 0, via = "plain", width = 16}
      : (!sum, !slots, !matrix, i32, i32) -> ()
  return
}

// CHECK-LABEL: gpu.module @hopper
// CHECK:       nvvm.cp.async.bulk.wait_group 1 {read}
// CHECK:       nvvm.bar.warp.sync
// CHECK:       nvvm.stmatrix
// CHECK-NEXT:  nvvm.fence.proxy
// CHECK:       nvvm.bar.warp.sync
// CHECK:       nvvm.cp.async.bulk.tensor.global.shared.cta
// CHECK:       nvvm.cp.async.bulk.commit.group
// CHECK:       nvvm.cp.async.bulk.wait_group 0 {read}
func.func @hopper(%y: !matrix) attributes {gemm.config = #config, gemm.target = "sm_90a"} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %grid:3 = "gemm.grid"(%c1) {cluster = 1, persistent = false} : (i32) -> (i32, i32, i32)
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "mbarriers", offset = 32768} : () -> !gemm.pipeline
  %buffer = "gemm.shared"() {offset = 0} : () -> !stages
  %slots = "gemm.shared"() {offset = 24576} : () -> !slots
  %a = "gemm.local_load"(%buffer, %c0) {offset = array<i64: 0, 0>} : (!stages, i32) -> !lhs
  %b = "gemm.local_load"(%buffer, %c0) {offset = array<i64: 0, 0>} : (!stages, i32) -> !rhs
  %c = "gemm.mma"(%a, %b) {atom = "mma.m16n8k16"} : (!lhs, !rhs) -> !sum
  "gemm.staged_store"(%c, %slots, %y, %c0, %c0)
      {dims = array<i64: 0, 1>, stage = 0, via = "tma", width = 16, pending = 1}
      : (!sum, !slots, !matrix, i32, i32) -> ()
  "gemm.await_stores"() : () -> ()
  return
}
