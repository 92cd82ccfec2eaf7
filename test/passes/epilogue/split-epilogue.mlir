// RUN: gemm-opt %s --gemm-split-epilogue --gemm-split-epilogue --mlir-print-local-scope | FileCheck %s

!out = memref<?x?xf32, strided<[?, 1]>>
!tile = tensor<64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
!wide = tensor<64x80xf16, #gemm.smem<{contiguous = 0, swizzle = 128}>>
!sum = tensor<64x80xf32, #gemm.regs<{register = "2c1 2r8 10c8", lane = "4c2 8r1", warp = "4r16"}>>
#config = {atom = "wgmma.m64k16", tile = array<i64: 64, 80, 64>, warps = array<i64: 4, 1>,
    schedule = "multistage", stages = 2, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}
#plan = {copies = [], roles = {consumer = {warps = 4, registers = 255}}, shared = {}}

// A line holds 32 f32, so 80 columns are 32 + 32 + 16. Each bias is loaded one subtile ahead.
// CHECK-LABEL: @f(
// CHECK:       %[[SUM:.*]] = scf.for
// CHECK:       %[[ORIGIN:.*]]:2 = "gemm.warp_origin"(%[[SUM]])
// CHECK:       %[[B0:.*]] = "gemm.load"(%arg3, {{.*}} -> tensor<16x32xf32, #gemm.regs<{lane = "4c2 8r1", register = "2c1 2r8 4c8"}>>
// CHECK:       %[[B1:.*]] = "gemm.load"(%arg3,
// CHECK-NEXT:  %[[S0:.*]] = "gemm.subtile"(%[[SUM]]) {offset = array<i64: 0, 0>}
// CHECK-NEXT:  %[[Y0:.*]] = arith.addf %[[S0]], %[[B0]]
// CHECK-NEXT:  %[[R0:.*]] = arith.addi %arg5, %[[ORIGIN]]#0
// CHECK-NEXT:  %[[C0:.*]] = arith.addi %arg6, %[[ORIGIN]]#1
// CHECK-NEXT:  "gemm.store"(%[[Y0]], %arg4, %[[R0]], %[[C0]])
// CHECK:       %[[B2:.*]] = "gemm.load"(%arg3, {{.*}} -> tensor<16x16xf32,
// CHECK-NEXT:  %[[S1:.*]] = "gemm.subtile"(%[[SUM]]) {offset = array<i64: 0, 32>}
// CHECK-NEXT:  %[[Y1:.*]] = arith.addf %[[S1]], %[[B1]]
// CHECK:       %[[C1:.*]] = arith.addi %{{.*}}, %c32_i32
// CHECK-NEXT:  "gemm.store"(%[[Y1]], %arg4, %{{.*}}, %[[C1]])
// CHECK-NEXT:  %[[S2:.*]] = "gemm.subtile"(%[[SUM]]) {offset = array<i64: 0, 64>}
// CHECK-NEXT:  %[[Y2:.*]] = arith.addf %[[S2]], %[[B2]]
// CHECK:       "gemm.store"(%[[Y2]],
// CHECK-NEXT:  return
func.func @f(%a: !tile, %b: !wide, %zero: !sum, %bias: memref<?xf32>, %y: !out,
             %row: i32, %column: i32, %steps: i32) attributes {gemm.config = #config, gemm.plan = #plan} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %sum = scf.for %step = %c0 to %steps step %c1 iter_args(%acc = %zero) -> !sum : i32 {
    %next = "gemm.mma"(%a, %b, %acc) {atom = "wgmma.m64k16"} : (!tile, !wide, !sum) -> !sum
    scf.yield %next : !sum
  } {gemm.mainloop}
  %v = "gemm.load"(%bias, %column) {dims = array<i64: 1>, via = "plain", width = 16}
      : (memref<?xf32>, i32) -> !sum
  %d = arith.addf %sum, %v : !sum
  "gemm.store"(%d, %y, %row, %column) {dims = array<i64: 0, 1>, via = "tma", width = 16}
      : (!sum, !out, i32, i32) -> ()
  return
}

// Results may overwrite an input, so a subtile's loads all precede its stores.
// CHECK-LABEL:   @loads_precede_stores
// CHECK:         "gemm.subtile"
// CHECK-NEXT:    arith.addf
// CHECK-NOT:     "gemm.load"
// CHECK:         "gemm.store"({{.*}}, %arg3,
// CHECK-NOT:     "gemm.load"
// CHECK:         "gemm.store"({{.*}}, %arg4,
func.func @loads_precede_stores(%a: !tile, %b: !wide, %zero: !sum, %y: !out, %z: !out, %i: i32)
    attributes {gemm.config = #config, gemm.plan = #plan} {
  %sum = scf.for %step = %i to %i step %i iter_args(%acc = %zero) -> !sum : i32 {
    %next = "gemm.mma"(%a, %b, %acc) {atom = "wgmma.m64k16"} : (!tile, !wide, !sum) -> !sum
    scf.yield %next : !sum
  } {gemm.mainloop}
  "gemm.store"(%sum, %y, %i, %i) {dims = array<i64: 0, 1>, via = "tma", width = 16}
      : (!sum, !out, i32, i32) -> ()
  %input = "gemm.load"(%y, %i, %i) {dims = array<i64: 0, 1>, via = "plain", width = 16}
      : (!out, i32, i32) -> !sum
  %d = arith.addf %sum, %input : !sum
  "gemm.store"(%d, %z, %i, %i) {dims = array<i64: 0, 1>, via = "tma", width = 16}
      : (!sum, !out, i32, i32) -> ()
  return
}
