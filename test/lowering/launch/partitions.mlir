// RUN: gemm-opt %s --convert-gemm-to-nvvm | FileCheck %s

!stages = memref<3x64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
!tile = tensor<64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
!sum = tensor<64x64xf32, #gemm.regs<{register = "2c1 2r8 8c8", lane = "4c2 8r1", warp = "4r16"}>>
!matrix = memref<?x?xf32, strided<[?, 1]>>
!list = memref<?x4xi32, strided<[?, 1]>>
#config = {atom = "wgmma.m64k16", tile = array<i64: 64, 64, 64>, warps = array<i64: 4, 1>,
    schedule = "multistage", stages = 3, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}

// One warp lists the groups ahead of the product. The host sizes the grid by the list's bound.
// CHECK-LABEL:   gpu.module @groups
// CHECK-SAME:    entry = "gemmc_groups_groups0"
// CHECK-SAME:    blocks = "{{.*}}(arg0_size0 + 1) + arg1_size0 * 1 // 64{{.*}}entry = "gemmc_groups"
// CHECK:         llvm.func @gemmc_groups_groups0(
// CHECK:           nvvm.shfl.sync up
// CHECK:           llvm.store {{.*}} : vector<4xi32>
// CHECK:         llvm.func @gemmc_groups(
// CHECK:           llvm.load {{.*}} !llvm.ptr<1> -> i32
// CHECK:           llvm.load {{.*}} !llvm.ptr<1> -> vector<4xi32>
// CHECK-COUNT-3:   nvvm.shfl.sync idx
func.func @groups(%ends: memref<?xi32>, %x: !matrix) attributes {gemm.config = #config} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %list = "gemm.list_groups"(%ends, %x) {dim = 0, height = 64} : (memref<?xi32>, !matrix) -> !list
  %count = "gemm.count_entries"(%list) : (!list) -> i32
  %grid:3 = "gemm.grid"(%count) {cluster = 1, persistent = false} : (i32) -> (i32, i32, i32)
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "groups"} : () -> !gemm.pipeline
  %buffer = "gemm.shared"() {offset = 0} : () -> !stages
  %a = "gemm.local_load"(%buffer, %c0) {offset = array<i64: 0, 0>} : (!stages, i32) -> !tile
  %c = "gemm.mma"(%a, %a) {atom = "wgmma.m64k16"} : (!tile, !tile) -> !sum
  %entry:3 = "gemm.read_entry"(%list, %grid#0) : (!list, i32) -> (i32, i32, i32)
  return
}

// A thread searches the list once for each of its two rows, and loads one value for each.
// CHECK-LABEL:   gpu.module @gather
// CHECK:         llvm.func @gemmc_gather(
// CHECK:           scf.for {{.*}} -> (i32, i32)
// CHECK-COUNT-2:     llvm.load {{.*}} !llvm.ptr<1> -> i32
// CHECK:             scf.yield
// CHECK-COUNT-2:   ld.global
// CHECK-NOT:       ld.global
!indices = tensor<64x64xi32, #gemm.regs<{register = "2c1 2r8 8c8", lane = "4c2 8r1", warp = "4r16"}>>
func.func @gather(%ends: memref<?xi32>, %x: !matrix) attributes {gemm.config = #config} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %list = "gemm.list_groups"(%ends, %x) {dim = 0, compact = true} : (memref<?xi32>, !matrix) -> !list
  %grid:3 = "gemm.grid"(%c1) {cluster = 1, persistent = false} : (i32) -> (i32, i32, i32)
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "groups"} : () -> !gemm.pipeline
  %buffer = "gemm.shared"() {offset = 0} : () -> !stages
  %a = "gemm.local_load"(%buffer, %c0) {offset = array<i64: 0, 0>} : (!stages, i32) -> !tile
  %c = "gemm.mma"(%a, %a) {atom = "wgmma.m64k16"} : (!tile, !tile) -> !sum
  %rows = "gemm.range"(%c0) {dim = 0} : (i32) -> !indices
  %entries = "gemm.find_entry"(%list, %rows) : (!list, !indices) -> !indices
  %values = "gemm.gather"(%x, %entries, %rows) : (!matrix, !indices, !indices) -> !sum
  return
}

// The host works out a part's address and size. A clip bounds the stores.
// CHECK-LABEL: gpu.module @views
// CHECK-SAME:  arg0_size1 // 2
// CHECK:       llvm.func @gemmc_views(%[[END:arg[0-9]+]]: i32
// CHECK:       arith.subi %[[END]],
// CHECK:       {{llvm.store|st.global}}
func.func @views(%y: !matrix, %end: i32) attributes {gemm.config = #config} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %grid:3 = "gemm.grid"(%c1) {cluster = 1, persistent = false} : (i32) -> (i32, i32, i32)
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "groups"} : () -> !gemm.pipeline
  %buffer = "gemm.shared"() {offset = 0} : () -> !stages
  %a = "gemm.local_load"(%buffer, %c0) {offset = array<i64: 0, 0>} : (!stages, i32) -> !tile
  %c = "gemm.mma"(%a, %a) {atom = "wgmma.m64k16"} : (!tile, !tile) -> !sum
  %half = "gemm.part"(%y) {dim = 1, part = 1, parts = 2} : (!matrix) -> !matrix
  %rows = "gemm.clip"(%half, %end) {dim = 0} : (!matrix, i32) -> !matrix
  "gemm.store"(%c, %rows, %c0, %c0) {dims = array<i64: 0, 1>, direct = true, via = "plain", width = 4}
      : (!sum, !matrix, i32, i32) -> ()
  return
}

// Only a step that the window cuts is cleared, and wgmma must see the zeros.
// CHECK-LABEL: gpu.module @mask
// CHECK:       %[[IS_CUT:.*]] = arith.ori {{.*}} : i1
// CHECK-NEXT:  scf.if %[[IS_CUT]]
// CHECK:         llvm.load {{.*}} !llvm.ptr<3> -> vector<4xi32>
// CHECK:         llvm.store {{.*}} : vector<4xi32>, !llvm.ptr<3>
// CHECK:         nvvm.fence.proxy
// CHECK:         {{nvvm.barrier|bar.sync}}
func.func @mask(%start: i32, %stop: i32) attributes {gemm.config = #config} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %grid:3 = "gemm.grid"(%c1) {cluster = 1, persistent = false} : (i32) -> (i32, i32, i32)
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "groups"} : () -> !gemm.pipeline
  %buffer = "gemm.shared"() {offset = 0} : () -> !stages
  %a = "gemm.local_load"(%buffer, %c0) {offset = array<i64: 0, 0>} : (!stages, i32) -> !tile
  %c = "gemm.mma"(%a, %a) {atom = "wgmma.m64k16"} : (!tile, !tile) -> !sum
  "gemm.mask_stage"(%buffer, %c0, %start, %stop) {dim = 1} : (!stages, i32, i32, i32) -> ()
  return
}
