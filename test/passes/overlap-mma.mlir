// RUN: gemm-opt %s --gemm-overlap-mma --gemm-overlap-mma | FileCheck %s

!tile = tensor<64x64xf16, {contiguous = 1, swizzle = 128}>
!sum = tensor<64x64xf32, {register = "2c1 2r8 8c8", lane = "4c2 8r1", warp = "4r16"}>
!scales = memref<3x1x64xf32>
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
  %ring = "gemm.make_ring"() {stages = 2, sync = "mbarriers"} : () -> !gemm.ring
  %sum = scf.for %k = %c0 to %steps step %c1 iter_args(%acc = %zero) -> !sum : i32 {
    "gemm.wait"(%ring, %k) : (!gemm.ring, i32) -> ()
    %next = "gemm.mma"(%a, %a, %acc) {atom = "wgmma.m64k16"} : (!tile, !tile, !sum) -> !sum
    "gemm.release"(%ring, %k) : (!gemm.ring, i32) -> ()
    scf.yield %next : !sum
  }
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
  %ring = "gemm.make_ring"() {stages = 1, sync = "mbarriers"} : () -> !gemm.ring
  %sum = scf.for %k = %c0 to %steps step %c1 iter_args(%acc = %zero) -> !sum : i32 {
    "gemm.wait"(%ring, %k) : (!gemm.ring, i32) -> ()
    %next = "gemm.mma"(%a, %a, %acc) {atom = "wgmma.m64k16"} : (!tile, !tile, !sum) -> !sum
    "gemm.release"(%ring, %k) : (!gemm.ring, i32) -> ()
    scf.yield %next : !sum
  }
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
  %ring = "gemm.make_ring"() {stages = 2, sync = "mbarriers"} : () -> !gemm.ring
  %sum = scf.for %k = %c0 to %steps step %c1 iter_args(%acc = %zero) -> !sum : i32 {
    "gemm.wait"(%ring, %k) : (!gemm.ring, i32) -> ()
    %first = "gemm.mma"(%a, %a) {atom = "wgmma.m64k16"} : (!tile, !tile) -> !sum
    %second = "gemm.mma"(%a, %a, %first) {atom = "wgmma.m64k16"} : (!tile, !tile, !sum) -> !sum
    %next = arith.addf %acc, %second : !sum
    "gemm.release"(%ring, %k) : (!gemm.ring, i32) -> ()
    scf.yield %next : !sum
  }
  %input = arith.negf %zero : !sum
  %y = arith.addf %sum, %input : !sum
  return %y : !sum
}

// With a producer and a stage to spare, the next step's wait and scales come while the MMA runs.
// CHECK-LABEL: @early_wait
// CHECK:       %[[ANY:.*]] = arith.cmpi slt, %c0_i32, %arg2
// CHECK:       scf.if %[[ANY]]
// CHECK-NEXT:    "gemm.wait"(%{{.*}}, %c0_i32)
// CHECK:       %[[FIRST:.*]] = "gemm.fetch_vector"(%{{.*}}, %c0_i32, %[[ANY]])
// CHECK:       scf.for %[[K:.*]] = %c0_i32 {{.*}}, %[[SCALE:.*]] = %[[FIRST]])
// CHECK-NEXT:    %[[STARTED:.*]] = "gemm.mma"
// CHECK:         %[[FOLLOWING:.*]] = arith.addi %[[K]], %c1_i32
// CHECK-NEXT:    %[[EXISTS:.*]] = arith.cmpi slt, %[[FOLLOWING]], %arg2
// CHECK-NEXT:    scf.if %[[EXISTS]]
// CHECK-NEXT:      "gemm.wait"(%{{.*}}, %[[FOLLOWING]])
// CHECK:         %[[NEXT:.*]] = "gemm.fetch_vector"(%{{.*}}, %[[FOLLOWING]], %[[EXISTS]])
// CHECK-NEXT:    %[[DONE:.*]] = "gemm.mma_wait"(%[[STARTED]]) {pending = 0 : i64}
// CHECK-NEXT:    "gemm.release"(%{{.*}}, %[[K]])
// CHECK-NEXT:    arith.mulf %[[DONE]], %[[SCALE]]
// CHECK:         scf.yield %{{.*}}, %[[NEXT]]
func.func @early_wait(%a: !tile, %zero: !sum, %steps: i32) -> !sum attributes {gemm.config = #config} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %scales = "gemm.shared"() {offset = 64} : () -> !scales
  %ring = "gemm.make_ring"() {stages = 3, sync = "mbarriers"} : () -> !gemm.ring
  %sum = scf.for %k = %c0 to %steps step %c1 iter_args(%acc = %zero) -> !sum : i32 {
    "gemm.wait"(%ring, %k) : (!gemm.ring, i32) -> ()
    %part = "gemm.mma"(%a, %a) {atom = "wgmma.m64k16"} : (!tile, !tile) -> !sum
    %s = "gemm.fetch_vector"(%scales, %k) {dim = 0} : (!scales, i32) -> !sum
    "gemm.release"(%ring, %k) : (!gemm.ring, i32) -> ()
    %term = arith.mulf %part, %s : !sum
    %next = arith.addf %acc, %term : !sum
    scf.yield %next : !sum
  }
  return %sum : !sum
}
