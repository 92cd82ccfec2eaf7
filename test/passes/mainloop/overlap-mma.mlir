// RUN: gemm-opt %s --gemm-overlap-mma --gemm-overlap-mma | FileCheck %s

!tile = tensor<64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
!sum = tensor<64x64xf32, #gemm.regs<{register = "2c1 2r8 8c8", lane = "4c2 8r1", warp = "4r16"}>>
#config = {atom = "wgmma.m64k16", tile = array<i64: 64, 64, 64>, warps = array<i64: 4, 1>,
    schedule = "cooperative", stages = 3, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}

// The last wait follows all that does not need the sum.
// CHECK-LABEL: @across_steps
// CHECK:       %[[SUM:.*]] = scf.for %[[K:.*]] = %c0
// CHECK:         %[[STARTED:.*]] = "gemm.mma"{{.*}} {asynchronous = true
// CHECK-NEXT:    %[[NEXT:.*]] = "gemm.mma_wait"(%[[STARTED]]) {pending = 1 : i64}
// CHECK-NEXT:    %[[HAS_ONE_BEFORE:.*]] = arith.cmpi sgt, %[[K]], %c0
// CHECK-NEXT:    scf.if %[[HAS_ONE_BEFORE]]
// CHECK:           %[[BEFORE:.*]] = arith.subi %[[K]], %c1
// CHECK-NEXT:      "gemm.release"(%{{.*}}, %[[BEFORE]])
// CHECK-NEXT:    }
// CHECK-NEXT:    scf.yield %[[NEXT]]
// CHECK:       arith.negf
// CHECK-NEXT:  %[[DONE:.*]] = "gemm.mma_wait"(%[[SUM]]) {pending = 0 : i64}
// CHECK-NEXT:  arith.cmpi sgt, %arg2, %c0
// CHECK:         %[[LAST:.*]] = arith.subi %arg2, %c1
// CHECK-NEXT:    "gemm.release"(%{{.*}}, %[[LAST]])
// CHECK:       arith.addf %[[DONE]],
func.func @across_steps(%a: !tile, %zero: !sum, %steps: i32) -> !sum {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %pipeline = "gemm.make_pipeline"() {stages = 2, sync = "mbarriers"} : () -> !gemm.pipeline
  %sum = scf.for %k = %c0 to %steps step %c1 iter_args(%acc = %zero) -> !sum : i32 {
    "gemm.wait"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
    %next = "gemm.mma"(%a, %a, %acc) {atom = "wgmma.m64k16"} : (!tile, !tile, !sum) -> !sum
    "gemm.release"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
    scf.yield %next : !sum
  } {gemm.mainloop}
  %input = arith.negf %zero : !sum
  %y = arith.addf %sum, %input : !sum
  return %y : !sum
}

// Holding the only stage into the next step would deadlock.
// CHECK-LABEL: @one_stage
// CHECK:       "gemm.mma"
// CHECK-NEXT:  "gemm.mma_wait"{{.*}} {pending = 0 : i64}
// CHECK-NEXT:  "gemm.release"
// CHECK-NOT:   mma_wait
func.func @one_stage(%a: !tile, %zero: !sum, %steps: i32) -> !sum attributes {gemm.config = #config} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %pipeline = "gemm.make_pipeline"() {stages = 1, sync = "mbarriers"} : () -> !gemm.pipeline
  %sum = scf.for %k = %c0 to %steps step %c1 iter_args(%acc = %zero) -> !sum : i32 {
    "gemm.wait"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
    %next = "gemm.mma"(%a, %a, %acc) {atom = "wgmma.m64k16"} : (!tile, !tile, !sum) -> !sum
    "gemm.release"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
    scf.yield %next : !sum
  } {gemm.mainloop}
  %input = arith.negf %zero : !sum
  %y = arith.addf %sum, %input : !sum
  return %y : !sum
}

// The sum that is promoted must have arrived.
// CHECK-LABEL: @within_a_step
// CHECK:       "gemm.mma"{{.*}} {asynchronous = true, atom
// CHECK-NEXT:  %[[STARTED:.*]] = "gemm.mma"{{.*}} {asynchronous = true, atom
// CHECK-NEXT:  %[[DONE:.*]] = "gemm.mma_wait"(%[[STARTED]]) {pending = 0 : i64}
// CHECK-NEXT:  arith.addf %{{.*}}, %[[DONE]]
// CHECK-NEXT:  "gemm.release"
// CHECK-NOT:   mma_wait
func.func @within_a_step(%a: !tile, %zero: !sum, %steps: i32) -> !sum attributes {gemm.config = #config} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %pipeline = "gemm.make_pipeline"() {stages = 2, sync = "mbarriers"} : () -> !gemm.pipeline
  %sum = scf.for %k = %c0 to %steps step %c1 iter_args(%acc = %zero) -> !sum : i32 {
    "gemm.wait"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
    %first = "gemm.mma"(%a, %a) {atom = "wgmma.m64k16"} : (!tile, !tile) -> !sum
    %second = "gemm.mma"(%a, %a, %first) {atom = "wgmma.m64k16"} : (!tile, !tile, !sum) -> !sum
    %next = arith.addf %acc, %second : !sum
    "gemm.release"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
    scf.yield %next : !sum
  } {gemm.mainloop}
  %input = arith.negf %zero : !sum
  %y = arith.addf %sum, %input : !sum
  return %y : !sum
}

// A warpgroup's warps may take different arms, and must come to the same wait.
// CHECK-LABEL: @in_a_branch
// CHECK:       %[[STARTED:.*]] = "gemm.mma"{{.*}} {asynchronous = true
// CHECK-NEXT:  %[[DONE:.*]] = "gemm.mma_wait"(%[[STARTED]]) {pending = 0 : i64}
// CHECK-NEXT:  scf.if
// CHECK-NEXT:    arith.subf %{{.*}}, %[[DONE]]
// CHECK-NOT:   mma_wait
func.func @in_a_branch(%a: !tile, %zero: !sum, %steps: i32, %negates: i1) -> !sum {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %pipeline = "gemm.make_pipeline"() {stages = 2, sync = "mbarriers"} : () -> !gemm.pipeline
  %sum = scf.for %k = %c0 to %steps step %c1 iter_args(%acc = %zero) -> !sum : i32 {
    "gemm.wait"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
    %part = "gemm.mma"(%a, %a) {atom = "wgmma.m64k16"} : (!tile, !tile) -> !sum
    %next = scf.if %negates -> !sum {
      %less = arith.subf %acc, %part : !sum
      scf.yield %less : !sum
    } else {
      %more = arith.addf %acc, %part : !sum
      scf.yield %more : !sum
    }
    "gemm.release"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
    scf.yield %next : !sum
  } {gemm.mainloop}
  return %sum : !sum
}

// Each marked loop is rewritten, and no other.
// CHECK-LABEL:   @two_mainloops
// CHECK-COUNT-2: "gemm.mma"{{.*}} {asynchronous = true
// CHECK:         "gemm.mma"({{.*}}) {atom
func.func @two_mainloops(%a: !tile, %zero: !sum, %steps: i32) -> !sum {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %pipeline = "gemm.make_pipeline"() {stages = 2, sync = "mbarriers"} : () -> !gemm.pipeline
  %first = scf.for %k = %c0 to %steps step %c1 iter_args(%acc = %zero) -> !sum : i32 {
    %next = "gemm.mma"(%a, %a, %acc) {atom = "wgmma.m64k16"} : (!tile, !tile, !sum) -> !sum
    "gemm.release"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
    scf.yield %next : !sum
  } {gemm.mainloop}
  %second = scf.for %k = %c0 to %steps step %c1 iter_args(%acc = %first) -> !sum : i32 {
    %next = "gemm.mma"(%a, %a, %acc) {atom = "wgmma.m64k16"} : (!tile, !tile, !sum) -> !sum
    "gemm.release"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
    scf.yield %next : !sum
  } {gemm.mainloop}
  %third = scf.for %k = %c0 to %steps step %c1 iter_args(%acc = %second) -> !sum : i32 {
    %next = "gemm.mma"(%a, %a, %acc) {atom = "wgmma.m64k16"} : (!tile, !tile, !sum) -> !sum
    "gemm.release"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
    scf.yield %next : !sum
  }
  return %third : !sum
}
