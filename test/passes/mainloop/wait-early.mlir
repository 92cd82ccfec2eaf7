// RUN: gemm-opt %s --gemm-overlap-mma --gemm-wait-early --gemm-wait-early | FileCheck %s

!tile = tensor<64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
!sum = tensor<64x64xf32, #gemm.regs<{register = "2c1 2r8 8c8", lane = "4c2 8r1", warp = "4r16"}>>
!scales = memref<3x1x64xf32>
!stages = memref<3x64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>

// The loop goes round while an MMA runs, and only the promotion lies between that and the next.
// CHECK-LABEL: @early_wait
// CHECK:       %[[ANY:.*]] = arith.cmpi slt, %c0_i32, %arg2
// CHECK-NEXT:  scf.if %[[ANY]]
// CHECK-NEXT:    "gemm.wait"(%{{.*}}, %c0_i32)
// CHECK-NEXT:    %[[FIRST:.*]] = "gemm.mma"
// CHECK-NEXT:    %[[FIRST_SCALE:.*]] = "gemm.local_load_scales"(%{{.*}}, %c0_i32)
// CHECK:         %[[LOOP:.*]]:3 = scf.for %[[K:.*]] = %{{.*}} iter_args(%{{.*}} = %arg1,
// CHECK-SAME:        %[[STARTED:.*]] = %[[FIRST]], %[[SCALE:.*]] = %[[FIRST_SCALE]])
// CHECK:           %[[BEFORE:.*]] = arith.subi %[[K]]
// CHECK-NEXT:      "gemm.wait"(%{{.*}}, %[[K]])
// CHECK-NEXT:      %[[NEXT_SCALE:.*]] = "gemm.local_load_scales"(%{{.*}}, %[[K]])
// CHECK-NEXT:      %[[DONE:.*]] = "gemm.mma_wait"(%[[STARTED]]) {pending = 0 : i64}
// CHECK-NEXT:      "gemm.release"(%{{.*}}, %[[BEFORE]])
// CHECK-NEXT:      arith.mulf %[[DONE]], %[[SCALE]]
// CHECK-NEXT:      %[[TOTAL:.*]] = arith.addf
// CHECK-NEXT:      %[[NEXT:.*]] = "gemm.mma"(%arg0, %arg0, %[[DONE]]) {{.*}} overwrites = true
// CHECK-NEXT:      scf.yield %[[TOTAL]], %[[NEXT]], %[[NEXT_SCALE]]
// CHECK-NEXT:    } {gemm.mainloop}
// CHECK:         %[[LAST:.*]] = arith.subi %arg2
// CHECK-NEXT:    "gemm.mma_wait"(%[[LOOP]]#1)
// CHECK-NEXT:    "gemm.release"(%{{.*}}, %[[LAST]])
// CHECK:       } else {
// CHECK-NEXT:    scf.yield %arg1
func.func @early_wait(%a: !tile, %zero: !sum, %steps: i32) -> !sum {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %scales = "gemm.shared"() {offset = 64} : () -> !scales
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "mbarriers"} : () -> !gemm.pipeline
  %sum = scf.for %k = %c0 to %steps step %c1 iter_args(%acc = %zero) -> !sum : i32 {
    "gemm.wait"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
    %part = "gemm.mma"(%a, %a) {atom = "wgmma.m64k16"} : (!tile, !tile) -> !sum
    %s = "gemm.local_load_scales"(%scales, %k) {dim = 0} : (!scales, i32) -> !sum
    "gemm.release"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
    %term = arith.mulf %part, %s : !sum
    %next = arith.addf %acc, %term : !sum
    scf.yield %next : !sum
  } {gemm.mainloop}
  return %sum : !sum
}

// A loop that makes its own copies would wait for one that it has yet to start.
// CHECK-LABEL: @own_copies
// CHECK-NOT:   scf.if
func.func @own_copies(%x: memref<?x?xf16, strided<[?, 1]>>, %a: !tile, %zero: !sum, %steps: i32) -> !sum {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %stages = "gemm.shared"() {offset = 1024} : () -> !stages
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "mbarriers"} : () -> !gemm.pipeline
  %sum = scf.for %k = %c0 to %steps step %c1 iter_args(%acc = %zero) -> !sum : i32 {
    "gemm.async_copy"(%pipeline, %k, %stages, %x, %c0, %k) {dims = array<i64: 0, 1>, via = "tma", width = 16}
        : (!gemm.pipeline, i32, !stages, memref<?x?xf16, strided<[?, 1]>>, i32, i32) -> ()
    "gemm.wait"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
    %part = "gemm.mma"(%a, %a) {atom = "wgmma.m64k16"} : (!tile, !tile) -> !sum
    "gemm.release"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
    %next = arith.addf %acc, %part : !sum
    scf.yield %next : !sum
  } {gemm.mainloop}
  return %sum : !sum
}

// Two k-tiles would leave no loop, and ptxas would confuse their sums.
// CHECK-LABEL: @short
// CHECK-NOT:   scf.if
func.func @short(%a: !tile, %zero: !sum) -> !sum {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %steps = arith.constant 2 : i32
  %scales = "gemm.shared"() {offset = 64} : () -> !scales
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "mbarriers"} : () -> !gemm.pipeline
  %sum = scf.for %k = %c0 to %steps step %c1 iter_args(%acc = %zero) -> !sum : i32 {
    "gemm.wait"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
    %part = "gemm.mma"(%a, %a) {atom = "wgmma.m64k16"} : (!tile, !tile) -> !sum
    %s = "gemm.local_load_scales"(%scales, %k) {dim = 0} : (!scales, i32) -> !sum
    "gemm.release"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
    %term = arith.mulf %part, %s : !sum
    %next = arith.addf %acc, %term : !sum
    scf.yield %next : !sum
  } {gemm.mainloop, gemm.short}
  return %sum : !sum
}
