// RUN: gemm-opt %s --gemm-stage-copies --gemm-stage-copies --mlir-print-local-scope | FileCheck %s

!matrix = memref<?x?xf16, strided<[?, 1]>>
!out = memref<?x?xf32, strided<[?, 1]>>
!a = tensor<16x32xf16, #gemm.smem<{contiguous = 1, swizzle = 64}>>
!b = tensor<32x8xf16, #gemm.smem<{contiguous = 0, swizzle = 64}>>
!lhs = tensor<16x16xf16, #gemm.regs<{register = "2c1 2r8 2c8", lane = "4c2 8r1"}>>
!rhs = tensor<16x8xf16, #gemm.regs<{register = "2r1 2r8", lane = "4r2 8c1"}>>
!sum = tensor<16x8xf32, #gemm.regs<{register = "2c1 2r8", lane = "4c2 8r1"}>>
#config = {atom = "mma.m16n8k16", tile = array<i64: 16, 8, 32>, warps = array<i64: 1, 1>,
    schedule = "multistage", stages = 3, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}
#roles = {consumer = {warps = 1, registers = 255}}
#groups = {copies = [], roles = #roles, shared = {operands = {offset = 0, bytes = 5120},
    epilogue = {offset = 5120, bytes = 2048}, scales = {offset = 7168, bytes = 192}}}
#mbarriers = {copies = [], roles = #roles, shared = {operands = {offset = 0, bytes = 5120},
    epilogue = {offset = 5120, bytes = 8192}, barriers = {offset = 13312, bytes = 48}}}

// The second buffer's 1536 bytes are rounded up, as swizzling needs.
// CHECK-LABEL: @groups
// CHECK:       %[[A:.*]] = "gemm.shared"() {offset = 0 : i64} : () -> memref<3x16x32xf16, #gemm.smem<{contiguous = 1
// CHECK-NEXT:  %[[B:.*]] = "gemm.shared"() {offset = 3072 : i64} : () -> memref<3x32x8xf16, #gemm.smem<{contiguous = 0
// CHECK-NEXT:  %[[SLOTS:.*]] = "gemm.shared"() {offset = 5120 : i64} : () -> memref<1x1x2048xi8>
// CHECK-NEXT:  %[[PIPELINE:.*]] = "gemm.make_pipeline"() {stages = 3 : i64, sync = "groups"}
// CHECK:       scf.for %[[ITEM:.*]] = {{.*}} iter_args(%[[FIRST:.*]] = %c0
// CHECK-NEXT:    %[[SUM:.*]] = scf.for %[[K:.*]] = %c0
// CHECK-NEXT:      %[[P:.*]] = arith.addi %[[FIRST]], %[[K]]
// CHECK-NEXT:      "gemm.acquire"(%[[PIPELINE]], %[[P]])
// CHECK-NEXT:      "gemm.async_copy"(%[[PIPELINE]], %[[P]], %[[A]], %arg0, %[[ITEM]], %[[K]]) {dims = array<i64: 0, 1>, via = "cp_async"
// CHECK-NEXT:      "gemm.async_copy"(%[[PIPELINE]], %[[P]], %[[B]], %arg1, %[[ITEM]], %[[K]]) {dims = array<i64: 1, 0>, via = "cp_async"
// CHECK-NEXT:      "gemm.commit"(%[[PIPELINE]], %[[P]])
// CHECK-NEXT:      "gemm.wait"(%[[PIPELINE]], %[[P]])
// CHECK-NEXT:      %[[LHS:.*]] = "gemm.local_load"(%[[A]], %[[P]]) {offset = array<i64: 0, 16>}
// CHECK-NEXT:      %[[RHS:.*]] = "gemm.local_load"(%[[B]], %[[P]]) {offset = array<i64: 16, 0>}
// CHECK-NEXT:      "gemm.mma"(%[[LHS]], %[[RHS]],
// CHECK-NEXT:      "gemm.release"(%[[PIPELINE]], %[[P]])
// CHECK-COUNT-2: "gemm.staged_store"(%[[SUM]], %[[SLOTS]], %arg2, {{.*}}) {dims = array<i64: 0, 1>, stage = 0 : i64, via = "plain"
// CHECK-NEXT:    %[[LAST:.*]] = arith.addi %[[FIRST]], %arg5
// CHECK-NEXT:    scf.yield %[[LAST]]
// CHECK-NEXT:  }
// CHECK-NEXT:  return
func.func @groups(%a: !matrix, %b: !matrix, %y: !out, %zero: !sum, %items: i32, %steps: i32)
    attributes {gemm.config = #config, gemm.plan = #groups, gemm.target = "sm_80"} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %index, %count, %rank = "gemm.grid"(%items) {cluster = 1, persistent = false}
      : (i32) -> (i32, i32, i32)
  scf.for %item = %index to %items step %count : i32 {
    %sum = scf.for %k = %c0 to %steps step %c1 iter_args(%acc = %zero) -> !sum : i32 {
      %ta = "gemm.load"(%a, %item, %k) {dims = array<i64: 0, 1>, via = "cp_async", width = 16}
          : (!matrix, i32, i32) -> !a
      %tb = "gemm.load"(%b, %item, %k) {dims = array<i64: 1, 0>, via = "cp_async", width = 16}
          : (!matrix, i32, i32) -> !b
      %lhs = "gemm.extract"(%ta) {offset = array<i64: 0, 16>} : (!a) -> !lhs
      %rhs = "gemm.extract"(%tb) {offset = array<i64: 16, 0>} : (!b) -> !rhs
      %next = "gemm.mma"(%lhs, %rhs, %acc) {atom = "mma.m16n8k16"} : (!lhs, !rhs, !sum) -> !sum
      scf.yield %next : !sum
    } {gemm.mainloop}
    "gemm.store"(%sum, %y, %item, %c0) {dims = array<i64: 0, 1>, via = "plain", width = 16}
        : (!sum, !out, i32, i32) -> ()
    "gemm.store"(%sum, %y, %item, %c1) {dims = array<i64: 0, 1>, via = "plain", width = 16}
        : (!sum, !out, i32, i32) -> ()
  }
  return
}

// Stores by TMA take a slot each, so one may still be in flight when the other starts.
// CHECK-LABEL: @mbarriers
// CHECK:       "gemm.shared"() {offset = 5120 : i64} : () -> memref<1x4x2048xi8>
// CHECK-NEXT:  "gemm.make_pipeline"() {offset = 13312 : i64, stages = 3 : i64, sync = "mbarriers"}
// CHECK-COUNT-2: "gemm.async_copy"{{.*}} trimmed = true, via = "tma"
// CHECK:         "gemm.staged_store"{{.*}} pending = 1 : i64, stage = 0 : i64, via = "tma"
// CHECK-NEXT:    "gemm.staged_store"{{.*}} pending = 1 : i64, stage = 1 : i64, via = "tma"
// CHECK:         scf.yield
// CHECK-NEXT:  }
// CHECK-NEXT:  "gemm.await_stores"
// CHECK-NEXT:  return
func.func @mbarriers(%a: !matrix, %b: !matrix, %y: !out, %zero: !sum, %items: i32, %steps: i32)
    attributes {gemm.config = #config, gemm.plan = #mbarriers, gemm.target = "sm_90a"} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %index, %count, %rank = "gemm.grid"(%items) {cluster = 1, persistent = false}
      : (i32) -> (i32, i32, i32)
  scf.for %item = %index to %items step %count : i32 {
    %sum = scf.for %k = %c0 to %steps step %c1 iter_args(%acc = %zero) -> !sum : i32 {
      %ta = "gemm.load"(%a, %item, %k) {dims = array<i64: 0, 1>, via = "tma", width = 16}
          : (!matrix, i32, i32) -> !a
      %tb = "gemm.load"(%b, %item, %k) {dims = array<i64: 1, 0>, via = "tma", width = 16}
          : (!matrix, i32, i32) -> !b
      %lhs = "gemm.extract"(%ta) {offset = array<i64: 0, 16>} : (!a) -> !lhs
      %rhs = "gemm.extract"(%tb) {offset = array<i64: 16, 0>} : (!b) -> !rhs
      %next = "gemm.mma"(%lhs, %rhs, %acc) {atom = "mma.m16n8k16"} : (!lhs, !rhs, !sum) -> !sum
      scf.yield %next : !sum
    } {gemm.mainloop}
    "gemm.store"(%sum, %y, %item, %c0) {dims = array<i64: 0, 1>, via = "tma", width = 16}
        : (!sum, !out, i32, i32) -> ()
    "gemm.store"(%sum, %y, %item, %c1) {dims = array<i64: 0, 1>, via = "tma", width = 16}
        : (!sum, !out, i32, i32) -> ()
  }
  return
}

// Scales that are marked go through the pipeline too. A window masks its stage once, before any fetch.
// CHECK-LABEL: @scales_and_windows
// CHECK:       %[[A:.*]] = "gemm.shared"() {offset = 0 : i64}
// CHECK:       %[[SCALES:.*]] = "gemm.shared"() {offset = 7168 : i64} : () -> memref<3x1x16xf32>
// CHECK:       "gemm.acquire"(%[[PIPELINE:.*]], %[[P:.*]]) :
// CHECK:       "gemm.async_copy_scales"(%[[PIPELINE]], %[[P]], %[[SCALES]], %arg2, {{.*}}) {dims = array<i64: 0, -1>, via = "cp_async", width = 4
// CHECK-NEXT:  "gemm.commit"
// CHECK-NEXT:  "gemm.wait"
// CHECK-NEXT:  "gemm.mask_stage"(%[[A]], %[[P]], %c1_i32, %arg5) {dim = 1 : i64}
// CHECK-NEXT:  "gemm.local_load"(%[[A]],
// CHECK:       %[[PART:.*]] = "gemm.mma"
// CHECK-NEXT:  %[[SCALE:.*]] = "gemm.local_load_scales"(%[[SCALES]], %[[P]]) {dim = 0 : i64}
// CHECK-NEXT:  "gemm.release"
// CHECK-NEXT:  arith.mulf %[[PART]], %[[SCALE]]
func.func @scales_and_windows(%a: !matrix, %b: !matrix, %y: !out, %zero: !sum, %items: i32, %steps: i32)
    attributes {gemm.config = #config, gemm.plan = #groups, gemm.target = "sm_80"} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %index, %count, %rank = "gemm.grid"(%items) {cluster = 1, persistent = false}
      : (i32) -> (i32, i32, i32)
  scf.for %item = %index to %items step %count : i32 {
    %sum = scf.for %k = %c0 to %steps step %c1 iter_args(%acc = %zero) -> !sum : i32 {
      %ta = "gemm.load"(%a, %item, %k) {dims = array<i64: 0, 1>, via = "cp_async", width = 16}
          : (!matrix, i32, i32) -> !a
      %tb = "gemm.load"(%b, %item, %k) {dims = array<i64: 1, 0>, via = "cp_async", width = 16}
          : (!matrix, i32, i32) -> !b
      %lhs = "gemm.extract"(%ta, %c1, %steps) {offset = array<i64: 0, 0>} : (!a, i32, i32) -> !lhs
      %rhs = "gemm.extract"(%tb) {offset = array<i64: 0, 0>} : (!b) -> !rhs
      %part = "gemm.mma"(%lhs, %rhs) {atom = "mma.m16n8k16"} : (!lhs, !rhs) -> !sum
      %scale = "gemm.load"(%y, %item, %k) {dims = array<i64: 0, -1>, staged = 4, via = "plain", width = 4}
          : (!out, i32, i32) -> !sum
      %term = arith.mulf %part, %scale : !sum
      %next = arith.addf %acc, %term : !sum
      scf.yield %next : !sum
    } {gemm.mainloop}
    "gemm.store"(%sum, %y, %item, %c0) {dims = array<i64: 0, 1>, via = "plain", width = 16}
        : (!sum, !out, i32, i32) -> ()
  }
  return
}
