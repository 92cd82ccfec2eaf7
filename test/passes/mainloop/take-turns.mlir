// RUN: gemm-opt %s --gemm-overlap-mma --gemm-take-turns --gemm-take-turns --gemm-rest-warps | FileCheck %s

!tile = tensor<64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
!rows = tensor<128x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
!sum = tensor<128x64xf32, #gemm.regs<{register = "2c1 2r8 8c8", lane = "4c2 8r1", warp = "4r16 2r64"}>>

// The first warpgroup begins, and takes the turn that is left over at the end.
// CHECK-LABEL: @promotes
// CHECK:       "gemm.pass_turn"() {only = 1 : i64}
// CHECK-NEXT:  scf.for
// CHECK-NEXT:    "gemm.wait"
// CHECK-NEXT:    "gemm.await_turn"() :
// CHECK-NEXT:    "gemm.mma"
// CHECK-NEXT:    "gemm.pass_turn"() :
// CHECK-NEXT:    "gemm.mma_wait"
// CHECK:       } {gemm.mainloop}
// CHECK-NEXT:  "gemm.await_turn"() {only = 0 : i64}
func.func @promotes(%a: !rows, %b: !tile, %zero: !sum, %used: i32, %steps: i32) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "mbarriers"} : () -> !gemm.pipeline
  "gemm.specialize"() ({
    "gemm.role"() ({
    ^bb0(%copy: i32):
      %sum = scf.for %k = %c0 to %steps step %c1 iter_args(%acc = %zero) -> !sum : i32 {
        "gemm.wait"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
        %part = "gemm.mma"(%a, %b) {atom = "wgmma.m64k16"} : (!rows, !tile) -> !sum
        %next = arith.addf %acc, %part : !sum
        "gemm.release"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
        scf.yield %next : !sum
      } {gemm.mainloop}
      gpu.yield
    }) {label = "consumer", warps = 8} : () -> ()
    gpu.yield
  }) : () -> ()
  return
}

// A warpgroup that rests must not keep the other waiting.
// CHECK-LABEL: @rests
// CHECK:       "gemm.release"
// CHECK-NEXT:  "gemm.await_turn"() :
// CHECK-NEXT:  "gemm.pass_turn"() :
// CHECK:       "gemm.mma"
func.func @rests(%a: !rows, %b: !tile, %zero: !sum, %used: i32, %steps: i32) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "mbarriers"} : () -> !gemm.pipeline
  "gemm.specialize"() ({
    "gemm.role"() ({
    ^bb0(%copy: i32):
      "gemm.used_rows"(%used) : (i32) -> ()
      %sum = scf.for %k = %c0 to %steps step %c1 iter_args(%acc = %zero) -> !sum : i32 {
        "gemm.wait"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
        %part = "gemm.mma"(%a, %b) {atom = "wgmma.m64k16"} : (!rows, !tile) -> !sum
        %next = arith.addf %acc, %part : !sum
        "gemm.release"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
        scf.yield %next : !sum
      } {gemm.mainloop}
      gpu.yield
    }) {label = "consumer", warps = 8} : () -> ()
    gpu.yield
  }) : () -> ()
  return
}

// These MMAs run on from one k-tile to the next.
// CHECK-LABEL: @accumulates
// CHECK-NOT:   _turn
func.func @accumulates(%a: !rows, %b: !tile, %zero: !sum, %used: i32, %steps: i32) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "mbarriers"} : () -> !gemm.pipeline
  "gemm.specialize"() ({
    "gemm.role"() ({
    ^bb0(%copy: i32):
      %sum = scf.for %k = %c0 to %steps step %c1 iter_args(%acc = %zero) -> !sum : i32 {
        "gemm.wait"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
        %next = "gemm.mma"(%a, %b, %acc) {atom = "wgmma.m64k16"} : (!rows, !tile, !sum) -> !sum
        "gemm.release"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
        scf.yield %next : !sum
      } {gemm.mainloop}
      gpu.yield
    }) {label = "consumer", warps = 8} : () -> ()
    gpu.yield
  }) : () -> ()
  return
}
