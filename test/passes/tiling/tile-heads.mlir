// RUN: gemm-opt %s --gemm-swap-operands --gemm-tile | FileCheck %s
// RUN: gemm-opt %s --gemm-swap-operands --gemm-tile --gemm-schedule-tiles --gemm-assign-layouts \
// RUN:   --gemm-split-epilogue | FileCheck %s --check-prefix=SPLIT

!h = tensor<?x?xf16>
!m = tensor<?x?xf32>
!part = tensor<?x128xf32>
#wide = {atom = "wgmma.m64k16", tile = array<i64: 64, 128, 64>, warps = array<i64: 4, 1>,
    schedule = "multistage", stages = 2, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}
#swapped = {atom = "wgmma.m64k16", tile = array<i64: 128, 8, 64>, warps = array<i64: 8, 1>,
    schedule = "multistage", stages = 2, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = true}

// A tile lies in one range, so the branches exclude each other.
// CHECK-LABEL: @ranges
// CHECK:       %[[SUM:.*]] = scf.for
// CHECK:       scf.if
// CHECK-NEXT:  "gemm.exchange"(%[[SUM]]) {axis = 1 : i64, window = 128 : i64} {{.*}} -> tensor<64x128xf32>
// CHECK-NEXT:  "gemm.load"(%arg2, {{.*}} period = array<i64: 0, 128>}
// CHECK:       "gemm.store"(%{{.*}}, %arg3,
// CHECK-NEXT:  } else {
// CHECK:       scf.if
// CHECK:       %[[COLUMN:.*]] = arith.subi %{{.*}}, %c128_i32
// CHECK-NEXT:  "gemm.store"(%[[SUM]], %arg4, %{{.*}}, %[[COLUMN]])

// The halves lie in different subtiles of one warp, so nothing moves.
// SPLIT-LABEL: @ranges
// SPLIT-NOT:   exchange
// SPLIT:       %[[LOW:.*]] = "gemm.subtile"(%{{.*}}) {offset = array<i64: 0, 0>}
// SPLIT-NOT:   exchange
// SPLIT:       %[[HIGH:.*]] = "gemm.subtile"(%{{.*}}) {offset = array<i64: 0, 32>}
// SPLIT:       %[[OTHER:.*]] = "gemm.subtile"(%{{.*}}) {offset = array<i64: 0, 64>}
// SPLIT-NOT:   exchange
// SPLIT:       arith.mulf %[[OTHER]],
// SPLIT:       arith.mulf %[[LOW]],
func.func @ranges(%a: !h, %b: !h, %sin: !part) -> (!part, !part) attributes {gemm.config = #wide} {
  %y = "gemm.matmul"(%a, %b) : (!h, !h) -> !m
  %turned = "gemm.exchange"(%y) {axis = 1, window = 128} : (!m) -> !m
  %sins = "gemm.broadcast"(%sin, %y) {dims = array<i64: 0, 1>, period = array<i64: 0, 128>} : (!part, !m) -> !m
  %r = arith.mulf %turned, %sins : !m
  %q = "gemm.crop"(%r) {axis = 1, ends = array<i64: 0, 128>} : (!m) -> !part
  %v = "gemm.crop"(%y) {axis = 1, ends = array<i64: 128, 256>} : (!m) -> !part
  return %q, %v : !part, !part
}

// Swapped, a head runs down the warps. This tile also lies across the range's start.
// CHECK-LABEL: @across_warps
// CHECK:       "gemm.exchange"(%{{.*}}) {axis = 0 : i64, window = 64 : i64}
// CHECK:       "gemm.store"{{.*}} early = 0

// SPLIT-LABEL: @across_warps
// SPLIT:       "gemm.cta_exchange"(%{{.*}}) {warps = 2 : i64}
// SPLIT:       %[[ROW:.*]] = arith.select
// SPLIT-NEXT:  "gemm.store"(%{{.*}}, %arg2, %{{.*}}, %[[ROW]])
// SPLIT-NOT:   early
func.func @across_warps(%a: !h, %b: !h) -> !part attributes {gemm.config = #swapped} {
  %y = "gemm.matmul"(%a, %b) : (!h, !h) -> !m
  %turned = "gemm.exchange"(%y) {axis = 1, window = 64} : (!m) -> !m
  %k = "gemm.crop"(%turned) {axis = 1, ends = array<i64: 64, 192>} : (!m) -> !part
  return %k : !part
}

// A work tile takes its columns from one of the pieces, and counts them from that one's start.
// CHECK-LABEL: @pieces
// CHECK:       %[[IS_FIRST:.*]] = arith.cmpi slt, %[[COLUMN:.*]], %c256_i32
// CHECK-NEXT:  %[[PIECE:.*]] = "gemm.either"(%[[IS_FIRST]], %arg1, %arg2)
// CHECK:       %[[OWN:.*]] = arith.subi %[[COLUMN]],
// CHECK-NEXT:  "gemm.load"(%[[PIECE]], %{{.*}}, %[[OWN]])
// SPLIT-LABEL: @pieces
func.func @pieces(%a: !h, %b: !h, %c: !h) -> !m attributes {gemm.config = #wide} {
  %both = "gemm.append"(%b, %c) {axis = 1, ends = array<i64: 256, 384>} : (!h, !h) -> !h
  %y = "gemm.matmul"(%a, %both) : (!h, !h) -> !m
  return %y : !m
}
