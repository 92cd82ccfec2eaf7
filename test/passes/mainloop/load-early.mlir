// RUN: gemm-opt %s --gemm-overlap-mma --gemm-load-early --gemm-load-early | FileCheck %s

#operand = #gemm.regs<{register = "4c1 2r8 2c16", lane = "4c4 8r1", warp = "4r16"}>
!bytes = tensor<64x16xi8, #gemm.regs<{register = "8c1 2r8", lane = "2c8 2c0 8r1", warp = "4r16"}>>
!halves = tensor<64x32xf16, #operand>
!a = tensor<64x32xf8E5M2, #operand>
!b = tensor<32x64xf8E4M3FN, #gemm.smem<{contiguous = 0, swizzle = 32}>>
!sum = tensor<64x64xf32, #gemm.regs<{register = "2c1 2r8 8c8", lane = "4c2 8r1", warp = "4r16"}>>
!stages = memref<3x64x64xi8, #gemm.smem<{contiguous = 1, swizzle = 64}>>

// The first slice comes from the k-tile before, and the others' loads follow the first MMA.
// CHECK-LABEL: @three_slices
// CHECK:       %[[ANY:.*]] = arith.cmpi slt, %c0_i32, %arg2
// CHECK:       %[[FIRST:.*]] = "gemm.local_load"(%{{.*}}, %c0_i32, %[[ANY]]) {offset = array<i64: 0, 0>}
// CHECK:       scf.for %[[K:.*]] = %c0_i32 {{.*}}, %[[BYTES:.*]] = %[[FIRST]])
// CHECK-NEXT:    "gemm.unpack_interleaved"(%[[BYTES]])
// CHECK:         "gemm.mma"
// CHECK-NEXT:    "gemm.local_load"(%{{.*}}, %[[K]]) {offset = array<i64: 0, 16>}
// CHECK-NEXT:    "gemm.local_load"(%{{.*}}, %[[K]]) {offset = array<i64: 0, 32>}
// CHECK:         %[[BEFORE:.*]] = arith.subi %[[K]], %c1_i32
// CHECK-NEXT:    "gemm.release"(%{{.*}}, %[[BEFORE]])
// CHECK:         "gemm.wait"(%{{.*}}, %[[FOLLOWING:.*]]) :
// CHECK:         %[[NEXT:.*]] = "gemm.local_load"(%{{.*}}, %[[FOLLOWING]], %{{.*}}) {offset = array<i64: 0, 0>}
// CHECK-NEXT:    "gemm.mma_wait"
// CHECK-NOT:     gemm.release
// CHECK:         scf.yield %{{.*}}, %[[NEXT]]
// CHECK:       %[[LAST:.*]] = arith.subi %arg2, %c1_i32
// CHECK-NEXT:  "gemm.release"(%{{.*}}, %[[LAST]])
func.func @three_slices(%b: !b, %zero: !sum, %steps: i32) -> !sum {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %stages = "gemm.shared"() {offset = 1024} : () -> !stages
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "mbarriers"} : () -> !gemm.pipeline
  %sum = scf.for %k = %c0 to %steps step %c1 iter_args(%acc = %zero) -> !sum : i32 {
    "gemm.wait"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
    %q0 = "gemm.local_load"(%stages, %k) {offset = array<i64: 0, 0>} : (!stages, i32) -> !bytes
    %h0 = "gemm.unpack_interleaved"(%q0) {dim = 1} : (!bytes) -> !halves
    %a0 = "gemm.narrow"(%h0) : (!halves) -> !a
    %p0 = "gemm.mma"(%a0, %b) {atom = "wgmma.m64k32.fp8"} : (!a, !b) -> !sum
    %q1 = "gemm.local_load"(%stages, %k) {offset = array<i64: 0, 16>} : (!stages, i32) -> !bytes
    %h1 = "gemm.unpack_interleaved"(%q1) {dim = 1} : (!bytes) -> !halves
    %a1 = "gemm.narrow"(%h1) : (!halves) -> !a
    %p1 = "gemm.mma"(%a1, %b, %p0) {atom = "wgmma.m64k32.fp8"} : (!a, !b, !sum) -> !sum
    %q2 = "gemm.local_load"(%stages, %k) {offset = array<i64: 0, 32>} : (!stages, i32) -> !bytes
    %h2 = "gemm.unpack_interleaved"(%q2) {dim = 1} : (!bytes) -> !halves
    %a2 = "gemm.narrow"(%h2) : (!halves) -> !a
    %p2 = "gemm.mma"(%a2, %b, %p1) {atom = "wgmma.m64k32.fp8"} : (!a, !b, !sum) -> !sum
    "gemm.release"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
    %next = arith.addf %acc, %p2 : !sum
    scf.yield %next : !sum
  } {gemm.mainloop}
  return %sum : !sum
}
