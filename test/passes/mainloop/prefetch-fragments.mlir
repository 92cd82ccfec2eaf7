// RUN: gemm-opt %s --gemm-prefetch-fragments --gemm-prefetch-fragments | FileCheck %s

!stages = memref<3x64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
!lhs = tensor<16x16xf16, #gemm.regs<{register = "2c1 2r8 2c8", lane = "4c2 8r1"}>>
!rhs = tensor<16x8xf16, #gemm.regs<{register = "2r1 2r8", lane = "4r2 8c1"}>>
!sum = tensor<16x8xf32, #gemm.regs<{register = "2c1 2r8", lane = "4c2 8r1"}>>

// CHECK-LABEL: @pipelined
// CHECK:       "gemm.wait"(%[[PIPELINE:.*]], %c0_i32)
// CHECK-NEXT:  %[[FIRST_A:.*]] = "gemm.local_load"(%{{.*}}, %c0_i32) {offset = array<i64: 0, 0>}
// CHECK-NEXT:  %[[FIRST_B:.*]] = "gemm.local_load"(%{{.*}}, %c0_i32) {offset = array<i64: 0, 0>}
// CHECK-NEXT:  scf.for %[[K:.*]] = %c0_i32 {{.*}}, %[[A0:.*]] = %[[FIRST_A]], %[[B0:.*]] = %[[FIRST_B]])
// CHECK-NEXT:    %[[A1:.*]] = "gemm.local_load"(%{{.*}}, %[[K]]) {offset = array<i64: 0, 16>}
// CHECK-NEXT:    %[[B1:.*]] = "gemm.local_load"(%{{.*}}, %[[K]]) {offset = array<i64: 16, 0>}
// CHECK-NEXT:    %[[HALF:.*]] = "gemm.mma"(%[[A0]], %[[B0]],
// CHECK-NEXT:    "gemm.commit"
// CHECK-NEXT:    "gemm.release"(%[[PIPELINE]], %[[K]])
// CHECK-NEXT:    %[[FOLLOWING:.*]] = arith.addi %[[K]], %c1_i32
// CHECK-NEXT:    "gemm.wait"(%[[PIPELINE]], %[[FOLLOWING]])
// CHECK-NEXT:    %[[NEXT_A:.*]] = "gemm.local_load"(%{{.*}}, %[[FOLLOWING]]) {offset = array<i64: 0, 0>}
// CHECK-NEXT:    %[[NEXT_B:.*]] = "gemm.local_load"(%{{.*}}, %[[FOLLOWING]]) {offset = array<i64: 0, 0>}
// CHECK-NEXT:    %[[SUM:.*]] = "gemm.mma"(%[[A1]], %[[B1]], %[[HALF]])
// CHECK-NEXT:    scf.yield %[[SUM]], %[[NEXT_A]], %[[NEXT_B]]
func.func @pipelined(%zero: !sum, %steps: i32) -> !sum {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %buffer = "gemm.shared"() {offset = 0} : () -> !stages
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "groups"} : () -> !gemm.pipeline
  %sum = scf.for %k = %c0 to %steps step %c1 iter_args(%acc = %zero) -> !sum : i32 {
    "gemm.wait"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
    %a0 = "gemm.local_load"(%buffer, %k) {offset = array<i64: 0, 0>} : (!stages, i32) -> !lhs
    %b0 = "gemm.local_load"(%buffer, %k) {offset = array<i64: 0, 0>} : (!stages, i32) -> !rhs
    %half = "gemm.mma"(%a0, %b0, %acc) {atom = "mma.m16n8k16"} : (!lhs, !rhs, !sum) -> !sum
    "gemm.commit"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
    %a1 = "gemm.local_load"(%buffer, %k) {offset = array<i64: 0, 16>} : (!stages, i32) -> !lhs
    %b1 = "gemm.local_load"(%buffer, %k) {offset = array<i64: 16, 0>} : (!stages, i32) -> !rhs
    %next = "gemm.mma"(%a1, %b1, %half) {atom = "mma.m16n8k16"} : (!lhs, !rhs, !sum) -> !sum
    "gemm.release"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
    scf.yield %next : !sum
  } {gemm.mainloop}
  return %sum : !sum
}

// In these two, the stage after the last would never be filled.
// CHECK-LABEL: @not_pipelined
// CHECK:       "gemm.make_pipeline"
// CHECK-NEXT:  scf.for
func.func @not_pipelined(%zero: !sum, %steps: i32) -> !sum {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %buffer = "gemm.shared"() {offset = 0} : () -> !stages
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "groups"} : () -> !gemm.pipeline
  %sum = scf.for %k = %c0 to %steps step %c1 iter_args(%acc = %zero) -> !sum : i32 {
    "gemm.commit"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
    "gemm.wait"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
    %a0 = "gemm.local_load"(%buffer, %k) {offset = array<i64: 0, 0>} : (!stages, i32) -> !lhs
    %b0 = "gemm.local_load"(%buffer, %k) {offset = array<i64: 0, 0>} : (!stages, i32) -> !rhs
    %half = "gemm.mma"(%a0, %b0, %acc) {atom = "mma.m16n8k16"} : (!lhs, !rhs, !sum) -> !sum
    %a1 = "gemm.local_load"(%buffer, %k) {offset = array<i64: 0, 16>} : (!stages, i32) -> !lhs
    %b1 = "gemm.local_load"(%buffer, %k) {offset = array<i64: 16, 0>} : (!stages, i32) -> !rhs
    %next = "gemm.mma"(%a1, %b1, %half) {atom = "mma.m16n8k16"} : (!lhs, !rhs, !sum) -> !sum
    "gemm.release"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
    scf.yield %next : !sum
  } {gemm.mainloop}
  return %sum : !sum
}

// CHECK-LABEL: @mbarriers
// CHECK:       "gemm.make_pipeline"
// CHECK-NEXT:  scf.for
func.func @mbarriers(%zero: !sum, %steps: i32) -> !sum {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %buffer = "gemm.shared"() {offset = 0} : () -> !stages
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "mbarriers"} : () -> !gemm.pipeline
  %sum = scf.for %k = %c0 to %steps step %c1 iter_args(%acc = %zero) -> !sum : i32 {
    "gemm.wait"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
    %a0 = "gemm.local_load"(%buffer, %k) {offset = array<i64: 0, 0>} : (!stages, i32) -> !lhs
    %b0 = "gemm.local_load"(%buffer, %k) {offset = array<i64: 0, 0>} : (!stages, i32) -> !rhs
    %half = "gemm.mma"(%a0, %b0, %acc) {atom = "mma.m16n8k16"} : (!lhs, !rhs, !sum) -> !sum
    "gemm.commit"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
    %a1 = "gemm.local_load"(%buffer, %k) {offset = array<i64: 0, 16>} : (!stages, i32) -> !lhs
    %b1 = "gemm.local_load"(%buffer, %k) {offset = array<i64: 16, 0>} : (!stages, i32) -> !rhs
    %next = "gemm.mma"(%a1, %b1, %half) {atom = "mma.m16n8k16"} : (!lhs, !rhs, !sum) -> !sum
    "gemm.release"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
    scf.yield %next : !sum
  } {gemm.mainloop}
  return %sum : !sum
}
