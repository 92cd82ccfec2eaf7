// RUN: gemm-opt %s --gemm-delay-await --gemm-delay-await --split-input-file --verify-diagnostics | FileCheck %s

!matrix = memref<?x?xf16, strided<[?, 1]>>
!stages = memref<3x64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>

// CHECK-LABEL: @producer_finds_its_tile_first
// CHECK-NOT:   gemm.await_prior_kernel
// CHECK:       scf.for
// CHECK-NEXT:    arith.divui
// CHECK-NEXT:    "gemm.await_prior_kernel"
// CHECK-NEXT:    "gemm.acquire"
// CHECK:       label = "producer"
// CHECK:       ^bb0
// CHECK-NEXT:  "gemm.await_prior_kernel"
// CHECK-NEXT:  scf.for
// CHECK-NOT:   gemm.await_prior_kernel
func.func @producer_finds_its_tile_first(%a: !matrix, %tiles: i32, %across: i32) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %stages = "gemm.shared"() {offset = 0} : () -> !stages
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "mbarriers", offset = 24576,
      producers = ["producer"], consumers = ["consumer"]} : () -> !gemm.pipeline
  "gemm.specialize"() ({
    "gemm.role"() ({
    ^bb0(%copy: i32):
      scf.for %tile = %c0 to %tiles step %c1 : i32 {
        %row = arith.divui %tile, %across : i32
        "gemm.acquire"(%pipeline, %tile) : (!gemm.pipeline, i32) -> ()
        "gemm.async_copy"(%pipeline, %tile, %stages, %a, %row, %c0)
            {dims = array<i64: 0, 1>, via = "tma", width = 16}
            : (!gemm.pipeline, i32, !stages, !matrix, i32, i32) -> ()
        "gemm.commit"(%pipeline, %tile) : (!gemm.pipeline, i32) -> ()
      }
      "gemm.launch_dependents"() : () -> ()
      gpu.yield
    }) {label = "producer", warps = 1} : () -> ()
    "gemm.role"() ({
    ^bb0(%copy: i32):
      scf.for %tile = %c0 to %tiles step %c1 : i32 {
        "gemm.wait"(%pipeline, %tile) : (!gemm.pipeline, i32) -> ()
        "gemm.release"(%pipeline, %tile) : (!gemm.pipeline, i32) -> ()
      }
      gpu.yield
    }) {label = "consumer", warps = 4} : () -> ()
    gpu.yield
  }) : () -> ()
  return
}

// -----

// Every warp reads global memory before the roles part, so the kernel waits at its start.
// CHECK-LABEL: @load_ahead_of_the_roles
// CHECK-NOT:   gemm.await_prior_kernel
func.func @load_ahead_of_the_roles(%a: memref<?x?xf16, strided<[?, 1]>>) {
  %c0 = arith.constant 0 : i32
  %tile = "gemm.load"(%a, %c0, %c0) {dims = array<i64: 0, 1>}
      : (memref<?x?xf16, strided<[?, 1]>>, i32, i32) -> tensor<64x64xf16>
  "gemm.specialize"() ({
    "gemm.role"() ({
    ^bb0(%copy: i32):
      "gemm.launch_dependents"() : () -> ()
      gpu.yield
    }) {label = "producer", warps = 4} : () -> ()
    gpu.yield
  }) : () -> ()
  return
}

// -----

func.func @one_role_never_waits() {
  // expected-error @below {{needs 'gemm.await_prior_kernel' in all of its roles, or in none}}
  "gemm.specialize"() ({
    "gemm.role"() ({
    ^bb0(%copy: i32):
      "gemm.await_prior_kernel"() : () -> ()
      gpu.yield
    }) {label = "producer", warps = 4} : () -> ()
    "gemm.role"() ({
    ^bb0(%copy: i32):
      gpu.yield
    }) {label = "consumer", warps = 4} : () -> ()
    gpu.yield
  }) : () -> ()
  return
}
