// RUN: gemm-opt %s --convert-gemm-to-nvvm | FileCheck %s

!matrix = memref<?x?xf16, strided<[?, 1]>>
!stages = memref<3x64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
!tile = tensor<64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
!lhs = tensor<64x64xf16, #gemm.regs<{register = "2c1 2r8 2c8 4c16", lane = "4c2 8r1", warp = "4r16"}>>
!sum = tensor<64x64xf32, #gemm.regs<{register = "2c1 2r8 8c8", lane = "4c2 8r1", warp = "4r16"}>>
#config = {atom = "wgmma.m64k16", tile = array<i64: 64, 64, 64>, warps = array<i64: 4, 1>,
    schedule = "multistage", stages = 3, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}

// CHECK-LABEL:   gpu.module @load
// CHECK-SAME:    box = array<i64: 64, 64>
// CHECK:         llvm.func @gemmc_load(%[[MAP:.*]]: !llvm.ptr {{.*}} nvvm.grid_constant})
// CHECK-COUNT-6: nvvm.mbarrier.init
// CHECK:         nvvm.prefetch tensormap, %[[MAP]]
// CHECK:         nvvm.barrier0
// CHECK:         nvvm.griddepcontrol wait
// CHECK:         nvvm.mbarrier.try_wait.parity
// CHECK:         nvvm.elect.sync
// CHECK:         nvvm.cp.async.bulk.tensor.shared.cluster.global %{{.*}}, %[[MAP]],
// CHECK-NOT:     multicast_mask
// CHECK:         nvvm.mbarrier.arrive.expect_tx %{{.*}}, %c8192_i32
// CHECK:         nvvm.mbarrier.try_wait.parity
// CHECK-NOT:     nvvm.fence.proxy
// CHECK:         nvvm.wgmma.wait.group
// CHECK:         nvvm.mbarrier.arrive
func.func @load(%x: !matrix) attributes {gemm.config = #config, gemm.target = "sm_90a"} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %grid:3 = "gemm.grid"(%c1) {cluster = 1, persistent = false} : (i32) -> (i32, i32, i32)
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "mbarriers", offset = 32768} : () -> !gemm.pipeline
  %buffer = "gemm.shared"() {offset = 0} : () -> !stages
  "gemm.acquire"(%pipeline, %c0) : (!gemm.pipeline, i32) -> ()
  "gemm.async_copy"(%pipeline, %c0, %buffer, %x, %c0, %c0) {dims = array<i64: 0, 1>, via = "tma", width = 16}
      : (!gemm.pipeline, i32, !stages, !matrix, i32, i32) -> ()
  "gemm.commit"(%pipeline, %c0) : (!gemm.pipeline, i32) -> ()
  "gemm.wait"(%pipeline, %c0) : (!gemm.pipeline, i32) -> ()
  %a = "gemm.local_load"(%buffer, %c0) {offset = array<i64: 0, 0>} : (!stages, i32) -> !tile
  %c = "gemm.mma"(%a, %a) {atom = "wgmma.m64k16"} : (!tile, !tile) -> !sum
  "gemm.release"(%pipeline, %c0) : (!gemm.pipeline, i32) -> ()
  return
}

// Each block loads half of the rows for both, releases to both, and outlives the other's arrivals.
// CHECK-LABEL: gpu.module @multicast
// CHECK-SAME:  box = array<i64: 64, 32>
// CHECK:       nvvm.cluster_dim = array<i32: 2, 1, 1>
// CHECK:       nvvm.cluster.wait
// CHECK:       nvvm.cp.async.bulk.tensor.shared.cluster.global {{.*}} multicast_mask
// CHECK:       nvvm.mbarrier.arrive.expect_tx %{{.*}}, %c8192_i32
// CHECK:       %[[REMOTE:.*]] = nvvm.mapa
// CHECK-NEXT:  nvvm.mbarrier.arrive %[[REMOTE]]
// CHECK:       nvvm.cluster.wait
// CHECK-NEXT:  llvm.return
func.func @multicast(%x: !matrix) attributes {gemm.config = #config, gemm.target = "sm_90a"} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %grid:3 = "gemm.grid"(%c1) {cluster = 2, persistent = false} : (i32) -> (i32, i32, i32)
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "mbarriers", offset = 32768} : () -> !gemm.pipeline
  %buffer = "gemm.shared"() {offset = 0} : () -> !stages
  "gemm.acquire"(%pipeline, %c0) : (!gemm.pipeline, i32) -> ()
  "gemm.async_copy"(%pipeline, %c0, %buffer, %x, %c0, %c0) {dims = array<i64: 0, 1>, via = "tma", width = 16, multicast = array<i64: 2, 1>}
      : (!gemm.pipeline, i32, !stages, !matrix, i32, i32) -> ()
  "gemm.commit"(%pipeline, %c0) : (!gemm.pipeline, i32) -> ()
  "gemm.wait"(%pipeline, %c0) : (!gemm.pipeline, i32) -> ()
  %a = "gemm.local_load"(%buffer, %c0) {offset = array<i64: 0, 0>} : (!stages, i32) -> !tile
  %c = "gemm.mma"(%a, %a) {atom = "wgmma.m64k16"} : (!tile, !tile) -> !sum
  "gemm.release"(%pipeline, %c0) : (!gemm.pipeline, i32) -> ()
  return
}

// The edge has a map of its own, and the barrier expects only the rows that are copied.
// CHECK-LABEL: gpu.module @trimmed
// CHECK-SAME:  rows = "arg0_size0 % 64"
// CHECK-SAME:  rows = "min(arg0_size0 // 64, 1) * 64"
// CHECK:       %[[MAP:.*]] = llvm.select {{.*}} : i1, !llvm.ptr
// CHECK:       nvvm.cp.async.bulk.tensor.shared.cluster.global %{{.*}}, %[[MAP]],
// CHECK:       %[[BYTES:.*]] = arith.subi %c8192_i32,
// CHECK:       nvvm.mbarrier.arrive.expect_tx %{{.*}}, %[[BYTES]]
func.func @trimmed(%x: !matrix) attributes {gemm.config = #config, gemm.target = "sm_90a"} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %grid:3 = "gemm.grid"(%c1) {cluster = 1, persistent = false} : (i32) -> (i32, i32, i32)
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "mbarriers", offset = 32768} : () -> !gemm.pipeline
  %buffer = "gemm.shared"() {offset = 0} : () -> !stages
  "gemm.acquire"(%pipeline, %c0) : (!gemm.pipeline, i32) -> ()
  "gemm.async_copy"(%pipeline, %c0, %buffer, %x, %c0, %c0) {dims = array<i64: 0, 1>, via = "tma", width = 16, trimmed = true}
      : (!gemm.pipeline, i32, !stages, !matrix, i32, i32) -> ()
  "gemm.commit"(%pipeline, %c0) : (!gemm.pipeline, i32) -> ()
  "gemm.wait"(%pipeline, %c0) : (!gemm.pipeline, i32) -> ()
  %a = "gemm.local_load"(%buffer, %c0) {offset = array<i64: 0, 0>} : (!stages, i32) -> !tile
  %c = "gemm.mma"(%a, %a) {atom = "wgmma.m64k16"} : (!tile, !tile) -> !sum
  "gemm.release"(%pipeline, %c0) : (!gemm.pipeline, i32) -> ()
  return
}

// Each thread that loads from a stage fences its loads against TMA, and then arrives itself.
// CHECK-LABEL: gpu.module @read_into_registers
// CHECK:       nvvm.mbarrier.init %{{.*}}, %c128_i32
// CHECK:       nvvm.ldmatrix
// CHECK:       nvvm.fence.proxy
// CHECK-NOT:   scf.if
// CHECK:       nvvm.mbarrier.arrive
func.func @read_into_registers(%x: !matrix) attributes {gemm.config = #config, gemm.target = "sm_90a"} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %grid:3 = "gemm.grid"(%c1) {cluster = 1, persistent = false} : (i32) -> (i32, i32, i32)
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "mbarriers", offset = 32768} : () -> !gemm.pipeline
  %buffer = "gemm.shared"() {offset = 0} : () -> !stages
  "gemm.acquire"(%pipeline, %c0) : (!gemm.pipeline, i32) -> ()
  "gemm.async_copy"(%pipeline, %c0, %buffer, %x, %c0, %c0) {dims = array<i64: 0, 1>, via = "tma", width = 16}
      : (!gemm.pipeline, i32, !stages, !matrix, i32, i32) -> ()
  "gemm.commit"(%pipeline, %c0) : (!gemm.pipeline, i32) -> ()
  "gemm.wait"(%pipeline, %c0) : (!gemm.pipeline, i32) -> ()
  %a = "gemm.local_load"(%buffer, %c0) {offset = array<i64: 0, 0>} : (!stages, i32) -> !lhs
  %b = "gemm.local_load"(%buffer, %c0) {offset = array<i64: 0, 0>} : (!stages, i32) -> !tile
  %c = "gemm.mma"(%a, %b) {atom = "wgmma.m64k16"} : (!lhs, !tile) -> !sum
  "gemm.release"(%pipeline, %c0) : (!gemm.pipeline, i32) -> ()
  return
}
