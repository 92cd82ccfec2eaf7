// RUN: gemm-opt %s --gemm-assign-layouts --mlir-print-local-scope | FileCheck %s

!matrix = memref<?x?xf16, strided<[?, 1]>>
!out = memref<?x?xf32, strided<[?, 1]>>
!bytes = memref<?x?xi8, strided<[?, 1]>>
!tile = tensor<64x64xf16>
!sum = tensor<64x64xf32>
#mma = {atom = "mma.m16n8k16", tile = array<i64: 64, 64, 64>, warps = array<i64: 2, 2>,
    schedule = "multistage", stages = 2, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}
#wgmma = {atom = "wgmma.m64k16", tile = array<i64: 64, 64, 64>, warps = array<i64: 4, 1>,
    schedule = "multistage", stages = 2, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}
#threads = {copies = [{via = "cp_async", width = 8, swizzle = 128}, {via = "plain", width = 2, swizzle = 128}],
    roles = {}, shared = {}}
#tma = {copies = [{via = "tma", width = 16, swizzle = 128}, {via = "tma", width = 16, swizzle = 128}],
    roles = {}, shared = {}}
#narrow = {copies = [{via = "tma", width = 16, swizzle = 32}, {via = "tma", width = 16, swizzle = 128}],
    roles = {}, shared = {}}

// Operands pass through shared memory to registers. The plan says how they get there.
// CHECK-LABEL: @mma
// CHECK-NEXT:  via = "cp_async", width = 8 {{.*}} -> tensor<64x64xf16, #gemm.smem<{contiguous = 1 : i64, swizzle = 128 : i64}>>
// CHECK-NEXT:  via = "plain", width = 2 {{.*}} -> tensor<64x64xf16, #gemm.smem<{contiguous = 0 : i64, swizzle = 128 : i64}>>
// CHECK-NEXT:  "gemm.extract"{{.*}} -> tensor<64x16xf16, #gemm.regs<{lane = "4c2 8r1", register = "2c1 2r8 2c8 2r32", warp = "2r16 2r0"}>>
// CHECK-NEXT:  "gemm.extract"{{.*}} -> tensor<16x64xf16, #gemm.regs<{lane = "4r2 8c1", register = "2r1 2r8 4c8", warp = "2r0 2c32"}>>
// CHECK-NEXT:  "gemm.mma"{{.*}} -> tensor<64x64xf32, #gemm.regs<{lane = "4c2 8r1", register = "2c1 2r8 4c8 2r32", warp = "2r16 2c32"}>>
// CHECK-NEXT:  "gemm.store"{{.*}} via = "plain", width = 16
func.func @mma(%a: !matrix {gemm.align = 8}, %b: !matrix {gemm.align = 2}, %y: !out, %i: i32)
    attributes {gemm.config = #mma, gemm.plan = #threads, gemm.target = "sm_80"} {
  %ta = "gemm.load"(%a, %i, %i) {dims = array<i64: 0, 1>} : (!matrix, i32, i32) -> !tile
  %tb = "gemm.load"(%b, %i, %i) {dims = array<i64: 1, 0>} : (!matrix, i32, i32) -> !tile
  %lhs = "gemm.extract"(%ta) {offset = array<i64: 0, 0>} : (!tile) -> tensor<64x16xf16>
  %rhs = "gemm.extract"(%tb) {offset = array<i64: 0, 0>} : (!tile) -> tensor<16x64xf16>
  %c = "gemm.mma"(%lhs, %rhs) {atom = "mma.m16n8k16"} : (tensor<64x16xf16>, tensor<16x64xf16>) -> !sum
  "gemm.store"(%c, %y, %i, %i) {dims = array<i64: 0, 1>} : (!sum, !out, i32, i32) -> ()
  return
}

// Operands stay in shared memory, and the whole epilogue takes the accumulator's layout.
// CHECK-LABEL:   @wgmma
// CHECK-COUNT-2: "gemm.load"{{.*}} via = "tma", width = 16
// CHECK-COUNT-2: "gemm.extract"{{.*}} -> tensor<64x64xf16, #gemm.smem<{contiguous = 1 : i64, swizzle = 128 : i64}>>
// CHECK-NEXT:    "gemm.mma"{{.*}} -> [[SUM:tensor<64x64xf32, #gemm.regs<{lane = "4c2 8r1", register = "2c1 2r8 8c8", warp = "4r16"}>>]]
// CHECK-NEXT:    "gemm.load"{{.*}} granule = 64 : i64, via = "plain", width = 4 {{.*}} -> [[SUM]]
// CHECK-NEXT:    arith.mulf {{.*}} : [[SUM]]
// CHECK:         "gemm.splat"{{.*}} -> [[SUM]]
// CHECK-NEXT:    arith.addf {{.*}} : [[SUM]]
// CHECK-NEXT:    "gemm.store"{{.*}} via = "tma", width = 16
func.func @wgmma(%a: !matrix, %b: !matrix, %scales: memref<?xf32>, %y: !out, %i: i32)
    attributes {gemm.config = #wgmma, gemm.plan = #tma} {
  %ta = "gemm.load"(%a, %i, %i) {dims = array<i64: 0, 1>} : (!matrix, i32, i32) -> !tile
  %tb = "gemm.load"(%b, %i, %i) {dims = array<i64: 0, 1>} : (!matrix, i32, i32) -> !tile
  %lhs = "gemm.extract"(%ta) {offset = array<i64: 0, 0>} : (!tile) -> !tile
  %rhs = "gemm.extract"(%tb) {offset = array<i64: 0, 0>} : (!tile) -> !tile
  %c = "gemm.mma"(%lhs, %rhs) {atom = "wgmma.m64k16"} : (!tile, !tile) -> !sum
  %s = "gemm.load"(%scales, %i) {dims = array<i64: 1>, block = 128} : (memref<?xf32>, i32) -> !sum
  %scaled = arith.mulf %c, %s : !sum
  %ones = arith.constant dense<1.0> : !sum
  %d = arith.addf %scaled, %ones : !sum
  "gemm.store"(%d, %y, %i, %i) {dims = array<i64: 0, 1>} : (!sum, !out, i32, i32) -> ()
  return
}

// A chain that converts works in the instruction's layout, on bytes that each thread unpacks.
// CHECK-LABEL: @converted
// CHECK-NEXT:  "gemm.load"{{.*}} -> tensor<64x32xi8, #gemm.smem<{contiguous = 1 : i64, swizzle = 32 : i64}>>
// CHECK-NEXT:  "gemm.extract"{{.*}} -> tensor<64x32xi8, #gemm.regs<{lane = "4c1 8r1", register = "2r8 2c4 4c8", warp = "4r16"}>>
// CHECK-NEXT:  "gemm.unpack"{{.*}} -> tensor<64x64xi8, [[LHS:#gemm.regs<{lane = "4c2 8r1", register = "2c1 2r8 2c8 4c16", warp = "4r16"}>]]>
// CHECK-NEXT:  "gemm.convert"{{.*}} -> tensor<64x64xf16, [[LHS]]>
func.func @converted(%a: !bytes, %b: !matrix, %i: i32)
    attributes {gemm.config = #wgmma, gemm.plan = #narrow} {
  %ta = "gemm.load"(%a, %i, %i) {dims = array<i64: 0, 1>} : (!bytes, i32, i32) -> tensor<64x32xi8>
  %bytes = "gemm.extract"(%ta) {offset = array<i64: 0, 0>} : (tensor<64x32xi8>) -> tensor<64x32xi8>
  %values = "gemm.unpack"(%bytes) {packed = "i4", dim = 1} : (tensor<64x32xi8>) -> tensor<64x64xi8>
  %lhs = "gemm.convert"(%values) : (tensor<64x64xi8>) -> !tile
  %tb = "gemm.load"(%b, %i, %i) {dims = array<i64: 0, 1>} : (!matrix, i32, i32) -> !tile
  %rhs = "gemm.extract"(%tb) {offset = array<i64: 0, 0>} : (!tile) -> !tile
  %c = "gemm.mma"(%lhs, %rhs) {atom = "wgmma.m64k16"} : (!tile, !tile) -> !sum
  return
}
