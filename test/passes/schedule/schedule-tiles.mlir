// RUN: gemm-opt %s --gemm-schedule-tiles | FileCheck %s
// RUN: gemm-opt %s --gemm-schedule-tiles=persistent=false | FileCheck %s --check-prefix=ONCE

!matrix = memref<?x?xf16, strided<[?, 1]>>
!tile = tensor<64x64xf16>
#single = {atom = "wgmma.m64k16", tile = array<i64: 64, 64, 64>, warps = array<i64: 4, 1>,
    schedule = "multistage", stages = 2, cluster = array<i64: 1, 1>, raster = 5, split_k = 1, swap_ab = false}
#clustered = {atom = "wgmma.m64k16", tile = array<i64: 64, 64, 64>, warps = array<i64: 4, 1>,
    schedule = "cooperative", stages = 2, cluster = array<i64: 2, 4>, raster = 1, split_k = 1, swap_ab = false}

// CHECK-LABEL: @single
// CHECK:       %[[RASTER:.*]] = "gemm.launch_parameter"() {field = "raster"}
// CHECK:       %[[DOWN:.*]] = arith.divui %{{.*}}, %c64_i32
// CHECK:       %[[ACROSS:.*]] = arith.divui %{{.*}}, %c64_i32
// CHECK-NEXT:  %[[EACH:.*]] = arith.muli %[[DOWN]], %[[ACROSS]]
// CHECK-NEXT:  %[[ITEMS:.*]] = arith.muli %[[EACH]], %arg2
// CHECK-NEXT:  %[[GRID:.*]]:3 = "gemm.grid"(%[[ITEMS]]) {cluster = 1 : i64, persistent = false}
// CHECK-NEXT:  scf.for %[[ITEM:.*]] = %[[GRID]]#0 to %[[ITEMS]] step %[[GRID]]#1
// CHECK-NEXT:    arith.divui %[[ITEM]], %[[EACH]]
// CHECK:         %[[HALF:.*]] = arith.divui %[[ACROSS]], %c2_i32
// CHECK:         %[[SOME:.*]] = arith.maxsi %[[HALF]], %c1_i32
// CHECK:         %[[HEIGHT:.*]] = arith.minsi %[[SOME]], %[[RASTER]]
// CHECK-NEXT:    %[[BAND:.*]] = arith.minsi %[[DOWN]], %[[HEIGHT]]
// CHECK-NEXT:    arith.muli %[[ACROSS]], %[[BAND]]
// CHECK:         %[[ROW:.*]] = arith.muli %{{.*}}, %c64_i32
// CHECK:         %[[COLUMN:.*]] = arith.muli %{{.*}}, %c64_i32
// CHECK-NEXT:    "gemm.load"(%arg0, %[[ROW]], %arg5) {dims = array<i64: 0, 1>}
// CHECK-NEXT:    "gemm.load"(%arg1, %arg5, %[[COLUMN]]) {dims = array<i64: 0, 1>}
// CHECK:         "gemm.store"(%{{.*}}, %arg0, %[[ROW]], %[[COLUMN]]) {{.*}}
// CHECK-NEXT:  }
// CHECK-NEXT:  return
func.func @single(%a: !matrix, %b: !matrix, %batches: i32, %m: i32, %n: i32, %k: i32)
    attributes {gemm.config = #single} {
  "gemm.for_each_tile"(%batches, %m, %n) ({
  ^bb0(%batch: i32, %row: i32, %column: i32):
    %ta = "gemm.load"(%a, %row, %k) {dims = array<i64: 0, 1>} : (!matrix, i32, i32) -> !tile
    %tb = "gemm.load"(%b, %k, %column) {dims = array<i64: 0, 1>} : (!matrix, i32, i32) -> !tile
    %lhs = "gemm.extract"(%ta) {offset = array<i64: 0, 0>} : (!tile) -> !tile
    %rhs = "gemm.extract"(%tb) {offset = array<i64: 0, 0>} : (!tile) -> !tile
    %c = "gemm.mma"(%lhs, %rhs) {atom = "wgmma.m64k16"} : (!tile, !tile) -> !tile
    "gemm.store"(%c, %a, %row, %column) {dims = array<i64: 0, 1>} : (!tile, !matrix, i32, i32) -> ()
    gpu.yield
  }) {tile = array<i64: 64, 64>} : (i32, i32, i32) -> ()
  return
}

// A work tile covers 128x256. Ranks run down first, so those that share rows lie two apart.
// CHECK-LABEL: @clustered
// CHECK:       arith.divui %{{.*}}, %c128_i32
// CHECK:       arith.divui %{{.*}}, %c256_i32
// CHECK:       %[[GRID:.*]]:3 = "gemm.grid"(%[[ITEMS:.*]]) {cluster = 8 : i64, persistent = true}
// CHECK-NEXT:  scf.for %{{.*}} = %[[GRID]]#0 to %[[ITEMS]] step %[[GRID]]#1
// CHECK:         %[[RANK:.*]] = arith.remui %[[GRID]]#2, %c8_i32
// CHECK:         arith.remui %[[RANK]], %c2_i32
// CHECK:         "gemm.load"(%arg0, {{.*}} multicast = array<i64: 4, 2>
// CHECK-NEXT:    "gemm.load"(%arg1, {{.*}} multicast = array<i64: 2, 1>
// ONCE:        {cluster = 8 : i64, persistent = false}
func.func @clustered(%a: !matrix, %b: !matrix, %batches: i32, %m: i32, %n: i32, %k: i32)
    attributes {gemm.config = #clustered} {
  "gemm.for_each_tile"(%batches, %m, %n) ({
  ^bb0(%batch: i32, %row: i32, %column: i32):
    %ta = "gemm.load"(%a, %row, %k) {dims = array<i64: 0, 1>} : (!matrix, i32, i32) -> !tile
    %tb = "gemm.load"(%b, %k, %column) {dims = array<i64: 0, 1>} : (!matrix, i32, i32) -> !tile
    %lhs = "gemm.extract"(%ta) {offset = array<i64: 0, 0>} : (!tile) -> !tile
    %rhs = "gemm.extract"(%tb) {offset = array<i64: 0, 0>} : (!tile) -> !tile
    %c = "gemm.mma"(%lhs, %rhs) {atom = "wgmma.m64k16"} : (!tile, !tile) -> !tile
    "gemm.store"(%c, %a, %row, %column) {dims = array<i64: 0, 1>} : (!tile, !matrix, i32, i32) -> ()
    gpu.yield
  }) {tile = array<i64: 64, 64>} : (i32, i32, i32) -> ()
  return
}

#pair = {atom = "tcgen05.m128k16.pair", tile = array<i64: 128, 64, 64>, warps = array<i64: 4, 1>,
    schedule = "cooperative", stages = 2, cluster = array<i64: 2, 1>, raster = 1, split_k = 1, swap_ab = false}
!tall = tensor<128x64xf16>

// Each CTA loads its half of the right operand's columns, and still sums all of them.
// CHECK-LABEL: @pair
// CHECK-NOT:   multicast
// CHECK:       "gemm.load"(%arg0, {{.*}} {dims = array<i64: 0, 1>} : {{.*}} -> tensor<128x64xf16>
// CHECK:       %[[SKIPPED:.*]] = arith.muli %{{.*}}, %c32_i32
// CHECK-NEXT:  %[[COLUMN:.*]] = arith.addi %{{.*}}, %[[SKIPPED]]
// CHECK-NEXT:  "gemm.load"(%arg1, %arg5, %[[COLUMN]]) {dims = array<i64: 0, 1>} : {{.*}} -> tensor<64x32xf16>
// CHECK:       "gemm.mma"{{.*}} (tensor<128x64xf16>, tensor<64x32xf16>) -> tensor<128x64xf32>
func.func @pair(%a: !matrix, %b: !matrix, %batches: i32, %m: i32, %n: i32, %k: i32)
    attributes {gemm.config = #pair, gemm.target = "sm_100a"} {
  "gemm.for_each_tile"(%batches, %m, %n) ({
  ^bb0(%batch: i32, %row: i32, %column: i32):
    %ta = "gemm.load"(%a, %row, %k) {dims = array<i64: 0, 1>} : (!matrix, i32, i32) -> !tall
    %tb = "gemm.load"(%b, %k, %column) {dims = array<i64: 0, 1>} : (!matrix, i32, i32) -> !tile
    %lhs = "gemm.extract"(%ta) {offset = array<i64: 0, 0>} : (!tall) -> !tall
    %rhs = "gemm.extract"(%tb) {offset = array<i64: 0, 0>} : (!tile) -> !tile
    %c = "gemm.mma"(%lhs, %rhs) {atom = "tcgen05.m128k16.pair"} : (!tall, !tile) -> tensor<128x64xf32>
    %y = arith.truncf %c : tensor<128x64xf32> to !tall
    "gemm.store"(%y, %a, %row, %column) {dims = array<i64: 0, 1>} : (!tall, !matrix, i32, i32) -> ()
    gpu.yield
  }) {tile = array<i64: 128, 64>} : (i32, i32, i32) -> ()
  return
}

// Each step of the staircase is two tiles high. Tiles past the folded ones lie in the last rows.
// CHECK-LABEL: @triangle
// CHECK:       %[[DOWN:.*]] = arith.divui %{{.*}}, %c64_i32
// CHECK:       %[[ACROSS:.*]] = arith.divui %{{.*}}, %c128_i32
// CHECK:       %[[PAIRS:.*]] = arith.divui %[[DOWN]], %c2_i32
// CHECK-NEXT:  %[[STEPS:.*]] = arith.minsi %[[PAIRS]], %[[ACROSS]]
// CHECK:       %[[STAIR:.*]] = arith.muli %[[STEPS]], %c2_i32
// CHECK:       %[[LEFT:.*]] = arith.subi %[[DOWN]], %[[STAIR]]
// CHECK-NEXT:  %[[LAST:.*]] = arith.muli %[[LEFT]], %[[ACROSS]]
// CHECK-NEXT:  %[[COUNT:.*]] = arith.addi %[[FOLDED:.*]], %[[LAST]]
// CHECK-NEXT:  "gemm.grid"(%[[COUNT]])
// CHECK-NEXT:  scf.for %[[TILE:.*]] = %{{.*}} to %[[COUNT]]
// CHECK-NEXT:    arith.cmpi slt, %[[TILE]], %[[FOLDED]]
func.func @triangle(%c: !matrix, %m: i32, %value: f16) attributes {gemm.config = #single} {
  %one = arith.constant 1 : i32
  "gemm.for_each_tile"(%one, %m, %m) ({
  ^bb0(%batch: i32, %row: i32, %column: i32):
    %t = "gemm.splat"(%value) : (f16) -> tensor<64x128xf16>
    "gemm.store"(%t, %c, %row, %column) {dims = array<i64: 0, 1>, triangle = "lower"}
        : (tensor<64x128xf16>, !matrix, i32, i32) -> ()
    gpu.yield
  }) {tile = array<i64: 64, 128>, triangle = "lower"} : (i32, i32, i32) -> ()
  return
}
