// RUN: gemm-opt %s --convert-gemm-to-nvvm | FileCheck %s

#along_k = #gemm.smem<{contiguous = 1, swizzle = 64}>
#down_k = #gemm.smem<{contiguous = 0, swizzle = 64}>
!matrix = memref<?x?xf16, strided<[?, 1]>>
!left = memref<1x128x32xf16, #along_k>
!right = memref<1x32x16xf16, #down_k>
!sums = memref<2x128x32xf32, #gemm.tmem<{lanes = 0}>>
!sum = tensor<128x32xf32, #gemm.regs<{register = "2c1 2r8 2r16 4c8", lane = "4c2 8r1", warp = "4r32"}>>
!lhs = tensor<128x32xf16, #along_k>
!rhs = tensor<32x16xf16, #down_k>
#config = {atom = "tcgen05.m128k16.pair", tile = array<i64: 128, 32, 32>, warps = array<i64: 4, 1>,
    schedule = "cooperative", stages = 2, cluster = array<i64: 2, 1>, raster = 1, split_k = 1, swap_ab = false}

// Every hand-over of tensor memory has the ISA's fences on its two sides.
// CHECK-LABEL:   gpu.module @pair
// CHECK:         nvvm.tcgen05.alloc {{.*}}<cta_2>
// CHECK-NEXT:    nvvm.tcgen05.relinquish_alloc_permit
// CHECK:         nvvm.tcgen05.fence <before>
// CHECK:         nvvm.barrier
// CHECK-NEXT:    nvvm.tcgen05.fence <after>

// CHECK-COUNT-2: cp.async.bulk.tensor{{.*}}cta_{{(group::)?}}2
// CHECK:         nvvm.mbarrier.try_wait.parity
// CHECK-NEXT:    nvvm.tcgen05.fence <after>
// CHECK:         nvvm.mbarrier.try_wait.parity
// CHECK-NEXT:    nvvm.tcgen05.fence <after>
// CHECK-COUNT-2: tcgen05.mma.cta_group::2.kind::f16
// CHECK-NOT:     tcgen05.mma
// CHECK-COUNT-2: nvvm.tcgen05.commit {{.*}} multicast_mask

// CHECK:         nvvm.mbarrier.try_wait.parity
// CHECK-NEXT:    nvvm.tcgen05.fence <after>
// CHECK-COUNT-2: nvvm.tcgen05.ld {{.*}}<shape_16x256b>{{.*}} : vector<16xi32>
// CHECK:         nvvm.tcgen05.wait <load>
// CHECK:         nvvm.tcgen05.fence <before>
// CHECK:         nvvm.mapa
// CHECK-NEXT:    nvvm.mbarrier.arrive

// CHECK:         nvvm.tcgen05.fence <before>
// CHECK-NEXT:    nvvm.cluster.arrive
// CHECK-NEXT:    nvvm.cluster.wait
// CHECK-NEXT:    nvvm.tcgen05.fence <after>
// CHECK:         nvvm.tcgen05.dealloc {{.*}}<cta_2>
func.func @pair(%x: !matrix {gemm.align = 16})
    attributes {gemm.config = #config, gemm.target = "sm_100a"} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %false = arith.constant false
  %grid:3 = "gemm.grid"(%c1) {cluster = 2, persistent = false} : (i32) -> (i32, i32, i32)
  %left = "gemm.shared"() {offset = 0} : () -> !left
  %right = "gemm.shared"() {offset = 8192} : () -> !right
  %slot = "gemm.shared"() {offset = 9216} : () -> memref<1x1x4xi32>
  %pipeline = "gemm.make_pipeline"() {stages = 2, sync = "mbarriers", offset = 9232, producers = ["issuer"], consumers = ["consumer"]}
      : () -> !gemm.pipeline
  %operands = "gemm.make_pipeline"() {stages = 1, sync = "mbarriers", offset = 9264, producers = ["producer"], consumers = ["issuer"]}
      : () -> !gemm.pipeline
  %memory = "gemm.tensor_alloc"(%slot) {columns = 64, ctas = 2} : (memref<1x1x4xi32>) -> i32
  %sums = "gemm.tensor_buffer"(%memory) {column = 0} : (i32) -> !sums
  "gemm.specialize"() ({
    "gemm.role"() ({
    ^bb0(%copy: i32):
      "gemm.acquire"(%operands, %c0) : (!gemm.pipeline, i32) -> ()
      "gemm.async_copy"(%operands, %c0, %left, %x, %c0, %c0) {dims = array<i64: 0, 1>, via = "tma", width = 16}
          : (!gemm.pipeline, i32, !left, !matrix, i32, i32) -> ()
      "gemm.async_copy"(%operands, %c0, %right, %x, %c0, %c0) {dims = array<i64: 1, 0>, via = "tma", width = 16}
          : (!gemm.pipeline, i32, !right, !matrix, i32, i32) -> ()
      "gemm.commit"(%operands, %c0) : (!gemm.pipeline, i32) -> ()
      gpu.yield
    }) {label = "producer", warps = 1} : () -> ()
    "gemm.role"() ({
    ^bb0(%copy: i32):
      "gemm.wait"(%operands, %c0) : (!gemm.pipeline, i32) -> ()
      %a = "gemm.local_load"(%left, %c0) {offset = array<i64: 0, 0>} : (!left, i32) -> !lhs
      %b = "gemm.local_load"(%right, %c0) {offset = array<i64: 0, 0>} : (!right, i32) -> !rhs
      "gemm.acquire"(%pipeline, %c0) : (!gemm.pipeline, i32) -> ()
      "gemm.mma_into"(%pipeline, %c0, %sums, %a, %b, %false) {atom = "tcgen05.m128k16.pair"}
          : (!gemm.pipeline, i32, !sums, !lhs, !rhs, i1) -> ()
      "gemm.release"(%operands, %c0) : (!gemm.pipeline, i32) -> ()
      "gemm.commit"(%pipeline, %c0) : (!gemm.pipeline, i32) -> ()
      gpu.yield
    }) {label = "issuer", warps = 1, leads = true} : () -> ()
    "gemm.role"() ({
    ^bb0(%copy: i32):
      "gemm.wait"(%pipeline, %c0) : (!gemm.pipeline, i32) -> ()
      %sum = "gemm.tensor_load"(%sums, %c0) : (!sums, i32) -> !sum
      "gemm.release"(%pipeline, %c0) : (!gemm.pipeline, i32) -> ()
      gpu.yield
    }) {label = "consumer", warps = 4} : () -> ()
    gpu.yield
  }) : () -> ()
  "gemm.tensor_free"(%memory) : (i32) -> ()
  return
}
