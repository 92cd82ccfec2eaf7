// RUN: gemm-opt %s --gemm-tile | FileCheck %s

!f16 = tensor<?x?xf16>
!f32 = tensor<?x?xf32>
!i32 = tensor<?x?xi32>
#mma = {atom = "mma.m16n8k16", tile = array<i64: 32, 64, 32>, warps = array<i64: 2, 2>,
    schedule = "multistage", stages = 2, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}
#wgmma = {atom = "wgmma.m64k16", tile = array<i64: 64, 32, 64>, warps = array<i64: 4, 1>,
    schedule = "multistage", stages = 2, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}

// CHECK-LABEL: @plain
// CHECK-SAME:  (%[[A:.*]]: memref<?x?xf16, strided<[?, 1]>> {gemm.align = 4 : i64}, %[[B:.*]]: memref<?x?xf16, {{.*}}, %[[C:.*]]: memref<?x?xf32, {{.*}}) attributes
// CHECK-SAME:  gemm.signature
// CHECK:       %[[M:.*]] = "gemm.extent"(%[[A]]) {dim = 0
// CHECK:       %[[N:.*]] = "gemm.extent"(%[[B]]) {dim = 1
// CHECK:       "gemm.for_each_tile"(%c1_i32, %[[M]], %[[N]])
// CHECK-NEXT:  ^bb0(%{{.*}}: i32, %[[ROW:.*]]: i32, %[[COLUMN:.*]]: i32):
// CHECK:         %[[ZERO:.*]] = "gemm.splat"{{.*}} -> tensor<32x64xf32>
// CHECK:         %[[SUM:.*]] = scf.for %[[STEP:.*]] = %c0{{.*}} iter_args(%[[ACC:.*]] = %[[ZERO]])
// CHECK:           %[[K:.*]] = arith.muli %[[STEP]], %c32
// CHECK-NEXT:      %[[TA:.*]] = "gemm.load"(%[[A]], %[[ROW]], %[[K]]) {dims = array<i64: 0, 1>}{{.*}} -> tensor<32x32xf16>
// CHECK-NEXT:      %[[TB:.*]] = "gemm.load"(%[[B]], %[[K]], %[[COLUMN]]) {dims = array<i64: 0, 1>}{{.*}} -> tensor<32x64xf16>
// CHECK-NEXT:      %[[A0:.*]] = "gemm.extract"(%[[TA]]) {offset = array<i64: 0, 0>}
// CHECK-NEXT:      %[[B0:.*]] = "gemm.extract"(%[[TB]]) {offset = array<i64: 0, 0>}
// CHECK-NEXT:      %[[HALF:.*]] = "gemm.mma"(%[[A0]], %[[B0]], %[[ACC]]) {atom = "mma.m16n8k16"}
// CHECK-NEXT:      %[[A1:.*]] = "gemm.extract"(%[[TA]]) {offset = array<i64: 0, 16>}
// CHECK-NEXT:      %[[B1:.*]] = "gemm.extract"(%[[TB]]) {offset = array<i64: 16, 0>}
// CHECK-NEXT:      %[[NEXT:.*]] = "gemm.mma"(%[[A1]], %[[B1]], %[[HALF]])
// CHECK-NEXT:      scf.yield %[[NEXT]]
// CHECK:         "gemm.store"(%[[SUM]], %[[C]], %[[ROW]], %[[COLUMN]]) {dims = array<i64: 0, 1>}
// CHECK:       {tile = array<i64: 32, 64>}
func.func @plain(%a: !f16 {gemm.align = 4}, %b: !f16) -> !f32 attributes {gemm.config = #mma} {
  %c = "gemm.matmul"(%a, %b) : (!f16, !f16) -> !f32
  return %c : !f32
}

// Transposes and broadcasts become dims. One wgmma op takes the whole k-tile.
// CHECK-LABEL: @epilogue
// CHECK:       ^bb0(%{{.*}}: i32, %[[ROW:.*]]: i32, %[[COLUMN:.*]]: i32):
// CHECK:       %[[SUM:.*]] = scf.for
// CHECK:         "gemm.load"(%arg1, %[[COLUMN]], %{{.*}}) {dims = array<i64: 1, 0>}
// CHECK:         "gemm.mma"{{.*}} : (tensor<64x64xf16>, tensor<64x32xf16>, tensor<64x32xf32>)
// CHECK-NEXT:    scf.yield
// CHECK-DAG:   %[[BIAS:.*]] = "gemm.load"(%arg2, %[[COLUMN]]) {dims = array<i64: 1>}{{.*}} -> tensor<64x32xf32>
// CHECK-DAG:   %[[Y:.*]] = arith.addf %[[SUM]], %[[BIAS]] : tensor<64x32xf32>
// CHECK-DAG:   %[[ROWS:.*]] = "gemm.range"(%[[ROW]]) {dim = 0
// CHECK:       "gemm.store"(%[[Y]], %arg3, %[[COLUMN]], %[[ROW]]) {dims = array<i64: 1, 0>}
// CHECK-NEXT:  "gemm.store"(%[[ROWS]], %arg4, %[[ROW]], %[[COLUMN]]) {dims = array<i64: 0, 1>}
func.func @epilogue(%x: !f16, %w: !f16, %bias: tensor<?xf32>) -> (!f32, !i32)
    attributes {gemm.config = #wgmma} {
  %wt = "gemm.transpose"(%w) : (!f16) -> !f16
  %c = "gemm.matmul"(%x, %wt) : (!f16, !f16) -> !f32
  %b = "gemm.broadcast"(%bias, %c) {dims = array<i64: 1>} : (tensor<?xf32>, !f32) -> !f32
  %y = arith.addf %c, %b : !f32
  %yt = "gemm.transpose"(%y) : (!f32) -> !f32
  %rows = "gemm.iota"(%c) {axis = 0} : (!f32) -> !i32
  return %yt, %rows : !f32, !i32
}

// CHECK-LABEL: @batched_with_a_shared_operand
// CHECK:       %[[BATCHES:.*]] = "gemm.extent"(%arg0) {dim = 0
// CHECK:       "gemm.for_each_tile"(%[[BATCHES]],
// CHECK-NEXT:  ^bb0(%[[BATCH:.*]]: i32, %[[ROW:.*]]: i32, %{{.*}}: i32):
// CHECK:         "gemm.load"(%arg0, %[[BATCH]], %[[ROW]], %{{.*}}) {dims = array<i64: -1, 0, 1>}
// CHECK-NEXT:    "gemm.load"(%arg1, {{.*}}) {dims = array<i64: 0, 1>}
// CHECK:         "gemm.store"(%{{.*}}, %arg2, %[[BATCH]], {{.*}}) {dims = array<i64: -1, 0, 1>}
func.func @batched_with_a_shared_operand(%a: tensor<?x?x?xf16>, %b: !f16) -> tensor<?x?x?xf32>
    attributes {gemm.config = #wgmma} {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?x?xf16>, !f16) -> tensor<?x?x?xf32>
  return %c : tensor<?x?x?xf32>
}
