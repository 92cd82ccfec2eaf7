// RUN: gemm-opt %s --gemm-schedule-tiles | FileCheck %s

!matrix = memref<?x?xf16, strided<[?, 1]>>
!tile = tensor<64x64xf16>
#even = {atom = "wgmma.m64k16", tile = array<i64: 64, 64, 64>, warps = array<i64: 4, 1>,
    schedule = "cooperative", stages = 3, cluster = array<i64: 1, 1>, raster = 1, split_k = 3, swap_ab = false}
#stream = {atom = "wgmma.m64k16", tile = array<i64: 64, 64, 64>, warps = array<i64: 4, 1>,
    schedule = "multistage", stages = 3, cluster = array<i64: 1, 1>, raster = 1, split_k = "stream", swap_ab = false}
#whole = {atom = "wgmma.m64k16", tile = array<i64: 64, 64, 64>, warps = array<i64: 4, 1>,
    schedule = "cooperative", stages = 3, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}

// The mainloop still counts from 0. Only a tile that is cut goes through the partial sums.
// CHECK-LABEL: @even
// CHECK:       %[[WAYS:.*]] = "gemm.launch_parameter"() {field = "split_k"}
// CHECK:       %[[GRID:.*]]:3 = "gemm.grid"(%[[ITEMS:.*]]) {cluster = 1 : i64, persistent = true}
// CHECK:       %[[SLOTS:.*]] = "gemm.partial_sums"{{.*}} -> memref<?x8192xi8
// CHECK:       scf.for %{{.*}} = %[[GRID]]#0 to %[[ITEMS]] step %[[GRID]]#1
// CHECK:         %[[COUNT:.*]] = arith.select %{{.*}}, %c1_i32{{.*}}, %[[WAYS]]
// CHECK:         %[[SUM:.*]] = scf.for %[[K:.*]] = %c0_i32 to %{{[0-9]+}} step
// CHECK-NEXT:      %[[STEP:.*]] = arith.addi %[[K]],
// CHECK-NEXT:      "gemm.load"(%arg0, %{{.*}}, %[[STEP]])
// CHECK:         %[[IS_SHARED:.*]] = arith.cmpi sgt, %[[COUNT]], %c1_i32
// CHECK-NEXT:    %[[IS_LAST:.*]] = scf.if %[[IS_SHARED]]
// CHECK:           "gemm.put_partial"(%[[SUM]], %[[SLOTS]],
// CHECK-NEXT:      "gemm.arrive"(%{{.*}}, %[[COUNT]])
// CHECK:         } else {
// CHECK:           scf.yield %true
// CHECK:         scf.if %[[IS_LAST]]
// CHECK-NEXT:      %[[TOTAL:.*]] = "gemm.splitk_reduce"(%[[SUM]], %[[SLOTS]], {{.*}}, %[[COUNT]]) {offset = 0
// CHECK-NEXT:      "gemm.store"(%[[TOTAL]],
func.func @even(%a: !matrix, %zero: !tile, %m: i32, %steps: i32) attributes {gemm.config = #even} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  "gemm.for_each_tile"(%c1, %m, %m) ({
  ^bb0(%batch: i32, %row: i32, %column: i32):
    %sum = scf.for %k = %c0 to %steps step %c1 iter_args(%acc = %zero) -> !tile : i32 {
      %x = "gemm.load"(%a, %row, %k) {dims = array<i64: 0, 1>} : (!matrix, i32, i32) -> !tile
      %next = "gemm.mma"(%x, %x, %acc) {atom = "wgmma.m64k16"} : (!tile, !tile, !tile) -> !tile
      scf.yield %next : !tile
    } {gemm.mainloop}
    "gemm.store"(%sum, %a, %row, %column) {dims = array<i64: 0, 1>} : (!tile, !matrix, i32, i32) -> ()
    gpu.yield
  }) {tile = array<i64: 64, 64>} : (i32, i32, i32) -> ()
  return
}

// It is persistent under any schedule, and what each cluster takes follows from how many there are.
// CHECK-LABEL: @stream
// CHECK:       %[[GRID:.*]]:3 = "gemm.grid"(%{{.*}}) {cluster = 1 : i64, persistent = true}
// CHECK:       %[[LEFT:.*]] = arith.remui %[[TILES:.*]], %[[GRID]]#1
// CHECK:       %[[WHOLE:.*]] = arith.subi %[[TILES]], %[[LEFT]]
// CHECK:       %[[STOP:.*]] = arith.addi %[[WHOLE]],
// CHECK:       scf.for %{{.*}} = %[[GRID]]#0 to %[[STOP]] step %[[GRID]]#1
// CHECK:         "gemm.put_partial"
// CHECK:         "gemm.arrive"
// CHECK:         "gemm.splitk_reduce"
func.func @stream(%a: !matrix, %zero: !tile, %m: i32, %steps: i32) attributes {gemm.config = #stream} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  "gemm.for_each_tile"(%c1, %m, %m) ({
  ^bb0(%batch: i32, %row: i32, %column: i32):
    %sum = scf.for %k = %c0 to %steps step %c1 iter_args(%acc = %zero) -> !tile : i32 {
      %x = "gemm.load"(%a, %row, %k) {dims = array<i64: 0, 1>} : (!matrix, i32, i32) -> !tile
      %next = "gemm.mma"(%x, %x, %acc) {atom = "wgmma.m64k16"} : (!tile, !tile, !tile) -> !tile
      scf.yield %next : !tile
    } {gemm.mainloop}
    "gemm.store"(%sum, %a, %row, %column) {dims = array<i64: 0, 1>} : (!tile, !matrix, i32, i32) -> ()
    gpu.yield
  }) {tile = array<i64: 64, 64>} : (i32, i32, i32) -> ()
  return
}

// A cluster keeps to the one problem that it reads from the table.
// CHECK-LABEL: @table
// CHECK:       "gemm.grid"(%{{.*}}) {cluster = 1 : i64, persistent = false}
// CHECK-NOT:   "gemm.partial_sums"
func.func @table(%a: !matrix, %zero: !tile, %m: i32, %steps: i32) attributes {gemm.config = #whole, gemm.table = true} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  "gemm.for_each_tile"(%c1, %m, %m) ({
  ^bb0(%batch: i32, %row: i32, %column: i32):
    %sum = scf.for %k = %c0 to %steps step %c1 iter_args(%acc = %zero) -> !tile : i32 {
      %x = "gemm.load"(%a, %row, %k) {dims = array<i64: 0, 1>} : (!matrix, i32, i32) -> !tile
      %next = "gemm.mma"(%x, %x, %acc) {atom = "wgmma.m64k16"} : (!tile, !tile, !tile) -> !tile
      scf.yield %next : !tile
    } {gemm.mainloop}
    "gemm.store"(%sum, %a, %row, %column) {dims = array<i64: 0, 1>} : (!tile, !matrix, i32, i32) -> ()
    gpu.yield
  }) {tile = array<i64: 64, 64>} : (i32, i32, i32) -> ()
  return
}
