// RUN: gemm-opt %s --gemm-split-epilogue | FileCheck %s

!out = memref<?x?xf32, strided<[?, 1]>>
!tile = tensor<64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
!sum = tensor<64x64xf32, #gemm.regs<{register = "2c1 2r8 8c8", lane = "4c2 8r1", warp = "4r16"}>>
!top = tensor<1x1xf32, #gemm.regs<{lane = "4c0 8r0", warp = "4r0"}>>
#config = {atom = "wgmma.m64k16", tile = array<i64: 64, 64, 64>, warps = array<i64: 4, 1>,
    schedule = "pingpong", stages = 2, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}
#plan = {copies = [], roles = {consumer = {warps = 8, registers = 240}},
    shared = {scratch = {offset = 4096, bytes = 2048}}}

// The block spans two subtiles of each of four warps. Its users wait for all of them.
// CHECK-LABEL: @f(
// CHECK:       %[[SCRATCH:.*]] = "gemm.shared"() {offset = 4096 : i64} : () -> memref<1x8x256xi8>
// CHECK:       %[[S0:.*]] = "gemm.subtile"
// CHECK-NEXT:  %[[LEFT:.*]] = arith.subi %arg5,
// CHECK-NEXT:  %[[P0:.*]] = "gemm.tile_reduce"(%[[S0]], %[[LEFT]])
// CHECK-NEXT:  %[[S1:.*]] = "gemm.subtile"
// CHECK:       %[[P1:.*]] = "gemm.tile_reduce"(%[[S1]],
// CHECK-NEXT:  %[[OWN:.*]] = arith.maximumf %[[P0]], %[[P1]]
// CHECK-NEXT:  %[[TOP:.*]] = "gemm.cta_reduce"(%[[OWN]], %[[SCRATCH]]) {kind = "max", warps = 3
// CHECK-NEXT:  "gemm.repeat"(%[[TOP]])
// CHECK-NEXT:  arith.divf %[[S0]],
// CHECK:       "gemm.store"(%{{.*}}, %arg3, {{.*}} via = "tma"
// CHECK:       scf.if
// CHECK-NEXT:  "gemm.store"(%[[TOP]], %arg4, %arg5, %arg5) {{.*}} direct = true
// CHECK:       "gemm.repeat"(%[[TOP]])
// CHECK-NEXT:  arith.divf %[[S1]],
// CHECK-NOT:   direct
func.func @f(%a: !tile, %b: !tile, %zero: !sum, %y: !out, %scales: !out, %i: i32)
    attributes {gemm.config = #config, gemm.plan = #plan} {
  %sum = scf.for %step = %i to %i step %i iter_args(%acc = %zero) -> !sum : i32 {
    %next = "gemm.mma"(%a, %b, %acc) {atom = "wgmma.m64k16"} : (!tile, !tile, !sum) -> !sum
    scf.yield %next : !sum
  } {gemm.mainloop}
  %top = "gemm.tile_reduce"(%sum, %i) {kind = "max", dims = array<i64: 1>} : (!sum, i32) -> !top
  %spread = "gemm.repeat"(%top) : (!top) -> !sum
  %q = arith.divf %sum, %spread : !sum
  "gemm.store"(%q, %y, %i, %i) {dims = array<i64: 0, 1>, via = "tma", width = 16} : (!sum, !out, i32, i32) -> ()
  "gemm.store"(%top, %scales, %i, %i) {dims = array<i64: 0, 1>, via = "plain", width = 4} : (!top, !out, i32, i32) -> ()
  return
}
