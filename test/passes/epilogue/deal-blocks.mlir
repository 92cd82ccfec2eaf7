// RUN: gemm-opt %s --gemm-deal-blocks --gemm-deal-blocks --mlir-print-local-scope | FileCheck %s

!out = memref<?x?xf32, strided<[?, 1]>>
!fine = tensor<16x64xf32, #gemm.regs<{register = "2c1 2r8 8c8", lane = "4c2 8r1"}>>
!coarse = tensor<8x32xf32, #gemm.regs<{register = "2r4 8c4", lane = "4c1 2r0 4r1"}>>

// CHECK-LABEL: @stored
// CHECK-NEXT:  "gemm.tile_reduce"{{.*}} -> [[DEALT:tensor<8x32xf32, #gemm.regs<{lane = "8c1 4r1", register = "2r4 4c8"}>>]]
// CHECK-NEXT:  "gemm.load"{{.*}} -> [[DEALT]]
// CHECK-NEXT:  arith.addf {{.*}} : [[DEALT]]
func.func @stored(%x: !fine, %y: !out, %i: i32) {
  %p = "gemm.tile_reduce"(%x) {kind = "sum", dims = array<i64>} : (!fine) -> !coarse
  %c = "gemm.load"(%y, %i, %i) {dims = array<i64: 0, 1>, via = "plain", width = 16} : (!out, i32, i32) -> !coarse
  %d = arith.addf %p, %c : !coarse
  "gemm.store"(%d, %y, %i, %i) {dims = array<i64: 0, 1>} : (!coarse, !out, i32, i32) -> ()
  return
}

// CHECK-LABEL: @spread_back
// CHECK-NOT:   "8c1 4r1"
func.func @spread_back(%x: !fine) {
  %p = "gemm.pick"(%x) {offset = array<i64: 1, 0>} : (!fine) -> !coarse
  %n = arith.negf %p : !coarse
  %r = "gemm.repeat"(%n) : (!coarse) -> !fine
  return
}
