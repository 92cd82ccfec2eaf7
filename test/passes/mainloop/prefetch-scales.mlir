// RUN: gemm-opt %s --gemm-prefetch-scales --gemm-prefetch-scales | FileCheck %s

!scales = memref<?x?xf32, strided<[?, 1]>>
!tile = tensor<64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
!sum = tensor<64x64xf32, #gemm.regs<{register = "2c1 2r8 8c8", lane = "4c2 8r1", warp = "4r16"}>>

// A thread holds two rows, so this carries two registers.
// CHECK-LABEL: @per_row
// CHECK:       %[[FIRST:.*]] = "gemm.load"(%arg1, %c0_i32, %c0_i32)
// CHECK-NEXT:  scf.for %[[K:.*]] = %c0_i32 {{.*}}, %[[SCALE:.*]] = %[[FIRST]])
// CHECK-NEXT:    %[[FOLLOWING:.*]] = arith.addi %[[K]], %c1_i32
// CHECK-NEXT:    %[[NEXT:.*]] = "gemm.load"(%arg1, %c0_i32, %[[FOLLOWING]])
// CHECK-NEXT:    "gemm.wait"
// CHECK-NEXT:    %[[PART:.*]] = "gemm.mma"
// CHECK-NEXT:    arith.mulf %[[PART]], %[[SCALE]]
// CHECK:         scf.yield %{{.*}}, %[[NEXT]]
func.func @per_row(%a: !tile, %scales: !scales, %zero: !sum, %steps: i32) -> !sum {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %pipeline = "gemm.make_pipeline"() {stages = 2, sync = "mbarriers"} : () -> !gemm.pipeline
  %sum = scf.for %k = %c0 to %steps step %c1 iter_args(%acc = %zero) -> !sum : i32 {
    "gemm.wait"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
    %s = "gemm.load"(%scales, %c0, %k) {dims = array<i64: 0, -1>, via = "plain", width = 4}
        : (!scales, i32, i32) -> !sum
    %part = "gemm.mma"(%a, %a) {atom = "wgmma.m64k16"} : (!tile, !tile) -> !sum
    %term = arith.mulf %part, %s : !sum
    %next = arith.addf %acc, %term : !sum
    scf.yield %next : !sum
  } {gemm.mainloop}
  return %sum : !sum
}

// CHECK-LABEL: @too_many_registers
// CHECK:       "gemm.make_pipeline"
// CHECK-NEXT:  scf.for
// CHECK-NEXT:    "gemm.wait"
// CHECK-NEXT:    "gemm.load"
func.func @too_many_registers(%a: !tile, %scales: !scales, %zero: !sum, %steps: i32) -> !sum {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %pipeline = "gemm.make_pipeline"() {stages = 2, sync = "mbarriers"} : () -> !gemm.pipeline
  %sum = scf.for %k = %c0 to %steps step %c1 iter_args(%acc = %zero) -> !sum : i32 {
    "gemm.wait"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
    %s = "gemm.load"(%scales, %c0, %k) {dims = array<i64: 0, 1>, via = "plain", width = 4}
        : (!scales, i32, i32) -> !sum
    %part = "gemm.mma"(%a, %a) {atom = "wgmma.m64k16"} : (!tile, !tile) -> !sum
    %term = arith.mulf %part, %s : !sum
    %next = arith.addf %acc, %term : !sum
    scf.yield %next : !sum
  } {gemm.mainloop}
  return %sum : !sum
}
