// RUN: gemm-opt %s --gemm-pipeline-copies --gemm-pipeline-copies | FileCheck %s

!matrix = memref<?x?xf16, strided<[?, 1]>>
!stages = memref<3x64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
!lhs = tensor<16x16xf16, #gemm.regs<{register = "2c1 2r8 2c8", lane = "4c2 8r1"}>>
!rhs = tensor<16x8xf16, #gemm.regs<{register = "2r1 2r8", lane = "4r2 8c1"}>>
!sum = tensor<16x8xf32, #gemm.regs<{register = "2c1 2r8", lane = "4c2 8r1"}>>
#multistage = {atom = "mma.m16n8k16", tile = array<i64: 16, 8, 16>, warps = array<i64: 1, 1>,
    schedule = "multistage", stages = 3, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}
#cooperative = {atom = "mma.m16n8k16", tile = array<i64: 16, 8, 16>, warps = array<i64: 1, 1>,
    schedule = "cooperative", stages = 3, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}

// Copies run on past the end of K, where they read nothing. The waits make acquiring needless.
// CHECK-LABEL: @groups
// CHECK:       scf.for %[[EARLY:.*]] = %c0{{.*}} to %c2_i32 step
// CHECK-NEXT:    "gemm.async_copy"(%[[PIPELINE:.*]], %[[EARLY]], %{{.*}}, %arg0, %c0_i32, %[[EARLY]])
// CHECK-NEXT:    "gemm.commit"(%[[PIPELINE]], %[[EARLY]])
// CHECK-NEXT:  }
// CHECK-NEXT:  scf.for %[[K:.*]] = %c0_i32 to %arg2
// CHECK-NEXT:    "gemm.wait"(%[[PIPELINE]], %[[K]]) {pending = 1 : i64}
// CHECK:         "gemm.mma"
// CHECK:         %[[AHEAD:.*]] = arith.addi %[[K]], %c2_i32
// CHECK-NEXT:    "gemm.async_copy"(%[[PIPELINE]], %[[AHEAD]], %{{.*}}, %arg0, %c0_i32, %[[AHEAD]])
// CHECK-NEXT:    "gemm.commit"(%[[PIPELINE]], %[[AHEAD]])
// CHECK-NEXT:    scf.yield {{.*}}
// CHECK-NEXT:  }
// CHECK-NEXT:  "gemm.wait"(%[[PIPELINE]], %arg2) :
func.func @groups(%x: !matrix, %zero: !sum, %steps: i32) -> !sum attributes {gemm.config = #multistage} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %buffer = "gemm.shared"() {offset = 0} : () -> !stages
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "groups"} : () -> !gemm.pipeline
  %sum = scf.for %k = %c0 to %steps step %c1 iter_args(%acc = %zero) -> !sum : i32 {
    "gemm.acquire"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
    "gemm.async_copy"(%pipeline, %k, %buffer, %x, %c0, %k) {dims = array<i64: 0, 1>, via = "cp_async", width = 16}
        : (!gemm.pipeline, i32, !stages, !matrix, i32, i32) -> ()
    "gemm.commit"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
    "gemm.wait"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
    %a0 = "gemm.local_load"(%buffer, %k) {offset = array<i64: 0, 0>} : (!stages, i32) -> !lhs
    %b0 = "gemm.local_load"(%buffer, %k) {offset = array<i64: 0, 0>} : (!stages, i32) -> !rhs
    %next = "gemm.mma"(%a0, %b0, %acc) {atom = "mma.m16n8k16"} : (!lhs, !rhs, !sum) -> !sum
    "gemm.release"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
    scf.yield %next : !sum
  } {gemm.mainloop}
  return %sum : !sum
}

// A stage that is filled must be consumed, so none is past the end.
// CHECK-LABEL: @mbarriers
// CHECK:       %[[COUNT:.*]] = arith.minsi %arg2, %c2_i32
// CHECK:       scf.for %{{.*}} to %[[COUNT]]
// CHECK-NEXT:    "gemm.acquire"
// CHECK-NEXT:    "gemm.async_copy"
// CHECK-NEXT:    "gemm.commit"
// CHECK:       scf.for %[[K:.*]] = %c0_i32 to %arg2
// CHECK-NEXT:    "gemm.wait"(%{{.*}}, %[[K]]) :
// CHECK:         "gemm.release"(%{{.*}}, %[[K]])
// CHECK:         %[[AHEAD:.*]] = arith.addi %[[K]], %c2_i32
// CHECK-NEXT:    %[[EXISTS:.*]] = arith.cmpi slt, %[[AHEAD]], %arg2
// CHECK-NEXT:    scf.if %[[EXISTS]]
// CHECK-NEXT:      "gemm.acquire"(%{{.*}}, %[[AHEAD]])
// CHECK-NEXT:      "gemm.async_copy"(%{{.*}}, %[[AHEAD]],
// CHECK-NEXT:      "gemm.commit"(%{{.*}}, %[[AHEAD]])
func.func @mbarriers(%x: !matrix, %zero: !sum, %steps: i32) -> !sum attributes {gemm.config = #multistage} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %buffer = "gemm.shared"() {offset = 0} : () -> !stages
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "mbarriers"} : () -> !gemm.pipeline
  %sum = scf.for %k = %c0 to %steps step %c1 iter_args(%acc = %zero) -> !sum : i32 {
    "gemm.acquire"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
    "gemm.async_copy"(%pipeline, %k, %buffer, %x, %c0, %k) {dims = array<i64: 0, 1>, via = "tma", width = 16}
        : (!gemm.pipeline, i32, !stages, !matrix, i32, i32) -> ()
    "gemm.commit"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
    "gemm.wait"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
    %a0 = "gemm.local_load"(%buffer, %k) {offset = array<i64: 0, 0>} : (!stages, i32) -> !lhs
    %b0 = "gemm.local_load"(%buffer, %k) {offset = array<i64: 0, 0>} : (!stages, i32) -> !rhs
    %next = "gemm.mma"(%a0, %b0, %acc) {atom = "mma.m16n8k16"} : (!lhs, !rhs, !sum) -> !sum
    "gemm.release"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
    scf.yield %next : !sum
  } {gemm.mainloop}
  return %sum : !sum
}

// CHECK-LABEL: @a_producer_runs_ahead_by_itself
// CHECK:       scf.for
// CHECK-NEXT:    "gemm.acquire"
// CHECK-NEXT:    "gemm.async_copy"
// CHECK-NEXT:    "gemm.commit"
// CHECK-NEXT:    "gemm.wait"
// CHECK-NOT:   "gemm.async_copy"
func.func @a_producer_runs_ahead_by_itself(%x: !matrix, %zero: !sum, %steps: i32) -> !sum attributes {gemm.config = #cooperative} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %buffer = "gemm.shared"() {offset = 0} : () -> !stages
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "mbarriers"} : () -> !gemm.pipeline
  %sum = scf.for %k = %c0 to %steps step %c1 iter_args(%acc = %zero) -> !sum : i32 {
    "gemm.acquire"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
    "gemm.async_copy"(%pipeline, %k, %buffer, %x, %c0, %k) {dims = array<i64: 0, 1>, via = "tma", width = 16}
        : (!gemm.pipeline, i32, !stages, !matrix, i32, i32) -> ()
    "gemm.commit"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
    "gemm.wait"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
    %a0 = "gemm.local_load"(%buffer, %k) {offset = array<i64: 0, 0>} : (!stages, i32) -> !lhs
    %b0 = "gemm.local_load"(%buffer, %k) {offset = array<i64: 0, 0>} : (!stages, i32) -> !rhs
    %next = "gemm.mma"(%a0, %b0, %acc) {atom = "mma.m16n8k16"} : (!lhs, !rhs, !sum) -> !sum
    "gemm.release"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
    scf.yield %next : !sum
  } {gemm.mainloop}
  return %sum : !sum
}
