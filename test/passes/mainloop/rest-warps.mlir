// RUN: gemm-opt %s --gemm-rest-warps --gemm-rest-warps | FileCheck %s

!tile = tensor<64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
!rows64 = tensor<64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
!rows128 = tensor<128x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
!sum64 = tensor<64x64xf32, #gemm.regs<{register = "2c1 2r8 8c8", lane = "4c2 8r1", warp = "4r16"}>>
!sum128 = tensor<128x64xf32, #gemm.regs<{register = "2c1 2r8 8c8", lane = "4c2 8r1", warp = "4r16 2r64"}>>

// A warpgroup with no used row only passes the stages on.
// CHECK-LABEL: @two_warpgroups
// CHECK-NOT:   gemm.used_rows
// CHECK:       "gemm.warp_origin"
// CHECK:       %[[IS_BUSY:.*]] = arith.cmpi slt, %{{.*}}, %arg3
// CHECK:       %[[RESTED:.*]] = arith.select %[[IS_BUSY]], %c0_i32{{.*}}, %arg5
// CHECK:       scf.for %[[K:.*]] = %{{.*}} to %[[RESTED]]
// CHECK-NEXT:    "gemm.wait"(%{{.*}}, %[[K]])
// CHECK-NEXT:    "gemm.release"(%{{.*}}, %[[K]])
// CHECK-NEXT:  }
// CHECK:       %[[OWN:.*]] = arith.select %[[IS_BUSY]], %arg5, %c0_i32
// CHECK-NEXT:  scf.for %{{.*}} to %[[OWN]]
// CHECK:         "gemm.mma"
func.func @two_warpgroups(%a: !rows128, %b: !tile, %zero: !sum128, %used: i32, %items: i32, %steps: i32) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "mbarriers"} : () -> !gemm.pipeline
  "gemm.specialize"() ({
    "gemm.role"() ({
    ^bb0(%copy: i32):
      scf.for %item = %c0 to %items step %c1 : i32 {
        "gemm.used_rows"(%used) : (i32) -> ()
        %sum = scf.for %k = %c0 to %steps step %c1 iter_args(%acc = %zero) -> !sum128 : i32 {
          "gemm.wait"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
          %next = "gemm.mma"(%a, %b, %acc) {atom = "wgmma.m64k16"} : (!rows128, !tile, !sum128) -> !sum128
          "gemm.release"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
          scf.yield %next : !sum128
        } {gemm.mainloop}
      }
      gpu.yield
    }) {label = "consumer", warps = 8} : () -> ()
    gpu.yield
  }) : () -> ()
  return
}

// Its warps issue each MMA together, so none can rest.
// CHECK-LABEL: @one_warpgroup
// CHECK-NOT:   gemm.used_rows
// CHECK-NOT:   arith.select
func.func @one_warpgroup(%a: !rows64, %b: !tile, %zero: !sum64, %used: i32, %items: i32, %steps: i32) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "mbarriers"} : () -> !gemm.pipeline
  "gemm.specialize"() ({
    "gemm.role"() ({
    ^bb0(%copy: i32):
      scf.for %item = %c0 to %items step %c1 : i32 {
        "gemm.used_rows"(%used) : (i32) -> ()
        %sum = scf.for %k = %c0 to %steps step %c1 iter_args(%acc = %zero) -> !sum64 : i32 {
          "gemm.wait"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
          %next = "gemm.mma"(%a, %b, %acc) {atom = "wgmma.m64k16"} : (!rows64, !tile, !sum64) -> !sum64
          "gemm.release"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
          scf.yield %next : !sum64
        } {gemm.mainloop}
      }
      gpu.yield
    }) {label = "consumer", warps = 4} : () -> ()
    gpu.yield
  }) : () -> ()
  return
}
