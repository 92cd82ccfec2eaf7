// RUN: gemm-opt %s --gemm-tile | FileCheck %s

!f16 = tensor<?x?xf16>
!f32 = tensor<?x?xf32>
!stack = tensor<?x?x?xf16>
!ends = tensor<?xi32>
#config = {atom = "wgmma.m64k16", tile = array<i64: 64, 64, 64>, warps = array<i64: 4, 1>,
    schedule = "cooperative", stages = 3, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}

// Tiles are counted in the list of groups. A store ends with its group; past the last it is zeros.
// CHECK-LABEL: @groups_of_rows
// CHECK:       %[[LIST:.*]] = "gemm.list_groups"(%arg2, %arg0) {dim = 0 : i64, height = 64 : i64}
// CHECK:       %[[ENTRIES:.*]] = "gemm.count_entries"(%[[LIST]])
// CHECK:       %[[ROWS:.*]] = arith.muli %[[ENTRIES]], %c64_i32
// CHECK:       "gemm.for_each_tile"(%c1_i32{{.*}}, %[[ROWS]],
// CHECK:         %[[ENTRY:.*]]:3 = "gemm.read_entry"(%[[LIST]],
// CHECK-NEXT:    %[[IS_IN_GROUP:.*]] = arith.cmpi slt, %[[ENTRY]]#0,
// CHECK:         %[[ROW:.*]] = arith.addi %[[ENTRY]]#1,
// CHECK:         %[[USED:.*]] = arith.subi %[[ENTRY]]#2, %[[ROW]]
// CHECK-NEXT:    "gemm.used_rows"(%[[USED]])
// CHECK:         %[[SUM:.*]] = scf.for
// CHECK:           "gemm.load"(%arg0, %[[ROW]],
// CHECK-NEXT:      "gemm.load"(%arg1, %[[ENTRY]]#0,
// CHECK:         %[[Y:.*]] = arith.select %[[IS_IN_GROUP]], %[[SUM]],
// CHECK-NEXT:    %[[CLIPPED:.*]] = "gemm.clip"(%arg3, %[[ENTRY]]#2) {dim = 0 : i64}
// CHECK-NEXT:    "gemm.store"(%[[Y]], %[[CLIPPED]], %[[ROW]],
func.func @groups_of_rows(%x: !f16, %w: !stack, %ends: !ends) -> !f32 attributes {gemm.config = #config} {
  %y = "gemm.grouped_matmul"(%x, %w, %ends) : (!f16, !stack, !ends) -> !f32
  return %y : !f32
}

// Under a window of rows a tile keeps its place, and its steps run over K for each of its groups.
// CHECK-LABEL: @windows_over_groups
// CHECK:       %[[LIST:.*]] = "gemm.list_groups"(%arg2, %arg0) {compact = true, dim = 0 : i64}
// CHECK:       ^bb0(%{{.*}}: i32, %[[ROW:.*]]: i32, %[[COLUMN:.*]]: i32):
// CHECK-COUNT-2: "gemm.find_entry"(%[[LIST]], %{{.*}}) : ({{.*}}, i32) -> i32
// CHECK:         %[[SUM:.*]] = scf.for {{.*}} iter_args(%[[TOTAL:.*]] = %{{.*}})
// CHECK:           %[[ENTRY:.*]]:3 = "gemm.read_entry"(%[[LIST]],
// CHECK:           "gemm.load"(%arg0, %[[ROW]],
// CHECK-NEXT:      "gemm.load"(%arg1, %[[ENTRY]]#0,
// CHECK:           %[[IS_OWN:.*]] = arith.cmpi ult, {{.*}} : tensor<64x64xi32>
// CHECK:           %[[TERM:.*]] = "gemm.mma"
// CHECK-NEXT:      %[[ADDED:.*]] = arith.addf %[[TOTAL]], %[[TERM]]
// CHECK-NEXT:      arith.select %[[IS_OWN]], %[[ADDED]], %[[TOTAL]]
// CHECK:         %[[ENTRIES:.*]] = "gemm.find_entry"(%[[LIST]], {{.*}} -> tensor<64x64xi32>
// CHECK:         %[[GROUPS:.*]] = "gemm.gather"(%[[LIST]], %[[ENTRIES]],
// CHECK:         %[[COLUMNS:.*]] = "gemm.range"(%[[COLUMN]]) {dim = 1 : i64}
// CHECK-NEXT:    %[[BIAS:.*]] = "gemm.gather"(%arg3, %[[GROUPS]], %[[COLUMNS]])
// CHECK-NEXT:    %[[Y:.*]] = arith.addf %[[SUM]], %[[BIAS]]
// CHECK:         %[[POOLED:.*]] = "gemm.tile_reduce"(%[[Y]], %{{.*}}) {dims = array<i64: 0>, kind = "max"}
// CHECK:         %[[CLEARED:.*]] = arith.select %{{.*}}, %[[POOLED]],
// CHECK-NEXT:    "gemm.store"(%[[CLEARED]], %arg4,
func.func @windows_over_groups(%x: !f16, %w: !stack, %ends: !ends, %bias: !f32) -> !f32
    attributes {gemm.config = #config} {
  %h = "gemm.grouped_matmul"(%x, %w, %ends) : (!f16, !stack, !ends) -> !f32
  %b = "gemm.per_group"(%bias, %ends, %h) : (!f32, !ends, !f32) -> !f32
  %y = arith.addf %h, %b : !f32
  %p = "gemm.reduce"(%y) {kind = "max", block = array<i64: 2, 2>, exact = true} : (!f32) -> !f32
  return %p : !f32
}

// A group is a batch entry, whose steps keep their places. Both operands get its window.
// CHECK-LABEL:   @groups_of_k
// CHECK:         %[[LIST:.*]] = "gemm.list_groups"(%arg2, %arg0) {dim = 1 : i64}
// CHECK:         ^bb0(%[[GROUP:.*]]: i32, %{{.*}}: i32, %{{.*}}: i32):
// CHECK-NEXT:      "gemm.read_entry"(%[[LIST]], %[[GROUP]])
// CHECK-COUNT-2:   "gemm.extract"{{.*}} : (tensor<64x64xf16>, i32, i32) ->
// CHECK:           "gemm.store"(%{{.*}}, %arg3, %[[GROUP]],
func.func @groups_of_k(%a: !f16, %b: !f16, %ends: !ends) -> tensor<?x?x?xf32>
    attributes {gemm.config = #config} {
  %y = "gemm.grouped_matmul"(%a, %b, %ends) : (!f16, !f16, !ends) -> tensor<?x?x?xf32>
  return %y : tensor<?x?x?xf32>
}

// Each gate has an accumulator of half the tile, and the left operand is loaded once.
// CHECK-LABEL: @two_weights
// CHECK:       %[[SUMS:.*]]:2 = scf.for {{.*}} -> (tensor<64x32xf32>, tensor<64x32xf32>)
// CHECK:         "gemm.load"(%arg0,
// CHECK-NEXT:    "gemm.load"(%arg1,
// CHECK-NEXT:    "gemm.load"(%arg2,
// CHECK:         "gemm.mma"(%[[X:[0-9]+]],
// CHECK:         "gemm.mma"(%[[X]],
// CHECK:       arith.subf %[[SUMS]]#0, %[[SUMS]]#1
// CHECK:       {tile = array<i64: 64, 32>}
func.func @two_weights(%x: !f16, %gate: !f16, %up: !f16) -> !f32 attributes {gemm.config = #config} {
  %g = "gemm.matmul"(%x, %gate) : (!f16, !f16) -> !f32
  %u = "gemm.matmul"(%x, %up) : (!f16, !f16) -> !f32
  %y = arith.subf %g, %u : !f32
  return %y : !f32
}

// CHECK-LABEL: @halves_of_one_weight
// CHECK:       %[[GATE:.*]] = "gemm.part"(%arg1) {dim = 1 : i64, part = 0 : i64, parts = 2 : i64}
// CHECK:       %[[UP:.*]] = "gemm.part"(%arg1) {dim = 1 : i64, part = 1 : i64, parts = 2 : i64}
// CHECK:       %[[SUMS:.*]]:2 = scf.for
// CHECK:         "gemm.load"(%[[GATE]], %[[K:.*]], %[[COLUMN:.*]]) {
// CHECK-NEXT:    "gemm.load"(%[[UP]], %[[K]], %[[COLUMN]])
// CHECK:       arith.subf %[[SUMS]]#0, %[[SUMS]]#1
func.func @halves_of_one_weight(%x: !f16, %w: !f16) -> !f32 attributes {gemm.config = #config} {
  %h = "gemm.matmul"(%x, %w) : (!f16, !f16) -> !f32
  %g = "gemm.slice"(%h) {part = array<i64: 0, 0>, parts = array<i64: 1, 2>} : (!f32) -> !f32
  %u = "gemm.slice"(%h) {part = array<i64: 0, 1>, parts = array<i64: 1, 2>} : (!f32) -> !f32
  %y = arith.subf %g, %u : !f32
  return %y : !f32
}

// Xor comes from and, and from the bits that each row has in each group.
// CHECK-LABEL: @xor_in_groups_of_k
// CHECK:       %[[LIST:.*]] = "gemm.list_groups"(%arg2, %arg0) {dim = 1 : i64, per_element = 8 : i64}
// CHECK:       %[[A:.*]] = "gemm.count_bits"(%arg0, %[[LIST]]) {dim = 1 : i64}
// CHECK:       %[[B:.*]] = "gemm.count_bits"(%arg1, %[[LIST]]) {dim = 1 : i64}
// CHECK:       ^bb0(%[[GROUP:.*]]: i32, %[[ROW:.*]]: i32, %[[COLUMN:.*]]: i32):
// CHECK:         "gemm.load"(%[[A]], %[[GROUP]], %[[ROW]])
// CHECK-NEXT:    "gemm.load"(%[[B]], %[[GROUP]], %[[COLUMN]])
!bits = tensor<?x?xi1>
func.func @xor_in_groups_of_k(%a: !bits, %b: !bits, %ends: !ends) -> tensor<?x?x?xi32> attributes {
    gemm.config = {atom = "wgmma.m64k256.and", tile = array<i64: 64, 64, 1024>, warps = array<i64: 4, 1>,
    schedule = "cooperative", stages = 3, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}} {
  %bt = "gemm.transpose"(%b) : (!bits) -> !bits
  %y = "gemm.grouped_matmul"(%a, %bt, %ends) {op = "xor_popc"} : (!bits, !bits, !ends) -> tensor<?x?x?xi32>
  return %y : tensor<?x?x?xi32>
}

// Each part reads its own half of an input, whose one row serves every row of the tile.
// CHECK-LABEL: @a_row_before_a_split
// CHECK:       %[[HALF:.*]] = "gemm.part"(%arg2) {dim = 1 : i64, part = 1 : i64, parts = 2 : i64}
// CHECK:       %[[ROW:.*]] = "gemm.load"(%[[HALF]], %c0_i32{{.*}} -> tensor<1x32xf32>
// CHECK-NEXT:  "gemm.repeat"(%[[ROW]])
func.func @a_row_before_a_split(%x: !f16, %w: !f16, %row: tensor<1x?xf32>) -> !f32 attributes {gemm.config = #config} {
  %p = "gemm.matmul"(%x, %w) : (!f16, !f16) -> !f32
  %b = "gemm.broadcast"(%row, %p) {dims = array<i64: 0, 1>, block = array<i64: -1, 1>} : (tensor<1x?xf32>, !f32) -> !f32
  %h = arith.addf %p, %b : !f32
  %g = "gemm.slice"(%h) {part = array<i64: 0, 0>, parts = array<i64: 1, 2>} : (!f32) -> !f32
  %u = "gemm.slice"(%h) {part = array<i64: 0, 1>, parts = array<i64: 1, 2>} : (!f32) -> !f32
  %y = arith.subf %g, %u : !f32
  return %y : !f32
}
