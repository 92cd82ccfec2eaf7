// RUN: %readable-opt %s | %readable-opt | FileCheck %s
// RUN: gemm-opt %s --mlir-print-local-scope | FileCheck %s --check-prefix=LOCAL

// CHECK:      #regs = #gemm.regs<{lane = "4c2 8r1", register = "2c1 2r8"}>
// CHECK-NEXT: #regs1 = #gemm.regs<{lane = "4c2 8r1", register = "2c1"}>
// CHECK-NEXT: #smem = #gemm.smem<{contiguous = 1 : i64, swizzle = 128 : i64}>
// CHECK-NEXT: module
// CHECK:      -> tensor<16x8xf32, #regs>
// CHECK-NEXT: -> tensor<8x8xf32, #regs1>
// CHECK-NEXT: -> tensor<16x8xf32, #regs>
// CHECK-NEXT: -> memref<2x64x64xf16, #smem>

// LOCAL-NOT:  #regs
// LOCAL:      -> tensor<16x8xf32, #gemm.regs<{lane = "4c2 8r1", register = "2c1 2r8"}>>
func.func @f(%x: f32) {
  %0 = "gemm.splat"(%x) : (f32) -> tensor<16x8xf32, #gemm.regs<{register = "2c1 2r8", lane = "4c2 8r1"}>>
  %1 = "gemm.splat"(%x) : (f32) -> tensor<8x8xf32, #gemm.regs<{register = "2c1", lane = "4c2 8r1"}>>
  %2 = "gemm.splat"(%x) : (f32) -> tensor<16x8xf32, #gemm.regs<{register = "2c1 2r8", lane = "4c2 8r1"}>>
  %3 = "gemm.shared"() {offset = 0} : () -> memref<2x64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
  return
}
