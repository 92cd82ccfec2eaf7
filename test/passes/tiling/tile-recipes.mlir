// RUN: gemm-opt %s --gemm-tile | FileCheck %s

!fp8 = tensor<?x?xf8E4M3FN>
!f16 = tensor<?x?xf16>
!f32 = tensor<?x?xf32>
!i1 = tensor<?x?xi1>
!i4 = tensor<?x?xi4>
!u4 = tensor<?x?xui4>
!i8 = tensor<?x?xi8>
!i32 = tensor<?x?xi32>
#fp8 = {atom = "wgmma.m64k32.fp8", tile = array<i64: 64, 32, 256>, warps = array<i64: 4, 1>,
    schedule = "multistage", stages = 2, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}
#int8 = {atom = "wgmma.m64k32.int8", tile = array<i64: 64, 32, 128>, warps = array<i64: 4, 1>,
    schedule = "multistage", stages = 2, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}
#half = {atom = "wgmma.m64k16", tile = array<i64: 64, 32, 64>, warps = array<i64: 4, 1>,
    schedule = "multistage", stages = 2, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}
#tf32 = {atom = "wgmma.m64k8.tf32", tile = array<i64: 64, 32, 32>, warps = array<i64: 4, 1>,
    schedule = "multistage", stages = 2, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}
#split = {atom = "mma.m16n8k8.tf32", tile = array<i64: 16, 32, 8>, warps = array<i64: 1, 1>,
    schedule = "multistage", stages = 2, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}
#bits = {atom = "wgmma.m64k256.and", tile = array<i64: 64, 32, 256>, warps = array<i64: 4, 1>,
    schedule = "multistage", stages = 2, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}
#runs = {atom = "mma.m16n8k16", tile = array<i64: 16, 32, 32>, warps = array<i64: 1, 1>,
    schedule = "multistage", stages = 2, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}
#zeros = {atom = "mma.m16n8k16", tile = array<i64: 16, 32, 16>, warps = array<i64: 1, 1>,
    schedule = "multistage", stages = 2, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}

// Each 128 of K starts a sum of its own, in the same registers.
// CHECK-LABEL: @fp8_is_promoted
// CHECK:       iter_args(%[[TOTAL:.*]] = %
// CHECK:       %[[FIRST:.*]] = "gemm.mma"{{.*}} : (tensor<64x128xf8E4M3FN>, tensor<128x32xf8E4M3FN>) ->
// CHECK-NEXT:  %[[HALF:.*]] = arith.addf %[[TOTAL]], %[[FIRST]]
// CHECK:       %[[SECOND:.*]] = "gemm.mma"(%{{.*}}, %[[FIRST]]) {{.*}} overwrites = true}
// CHECK-NEXT:  arith.addf %[[HALF]], %[[SECOND]]
func.func @fp8_is_promoted(%a: !fp8, %b: !fp8) -> !f32 attributes {gemm.config = #fp8} {
  %bt = "gemm.transpose"(%b) : (!fp8) -> !fp8
  %c = "gemm.matmul"(%a, %bt) : (!fp8, !fp8) -> !f32
  return %c : !f32
}

// CHECK-LABEL: @fast_accum_is_not
// CHECK:       "gemm.mma"{{.*}} : (tensor<64x256xf8E4M3FN>, tensor<256x32xf8E4M3FN>, tensor<64x32xf32>) ->
// CHECK-NEXT:  scf.yield
func.func @fast_accum_is_not(%a: !fp8, %b: !fp8) -> !f32 attributes {gemm.config = #fp8} {
  %bt = "gemm.transpose"(%b) : (!fp8) -> !fp8
  %c = "gemm.matmul"(%a, %bt) {fast_accum = true} : (!fp8, !fp8) -> !f32
  return %c : !f32
}

// A warp that holds a huge scale moves some of it to the partial sum first.
// CHECK-LABEL: @block_scales_multiply_partial_sums
// CHECK:       iter_args(%[[TOTAL:.*]] = %{{.*}}) -> (tensor<64x32xf32>)
// CHECK:       %[[PART:.*]] = "gemm.mma"{{.*}} : (tensor<64x128xi8>, tensor<128x32xi8>) -> tensor<64x32xi32>
// CHECK-DAG:   %[[SA:.*]] = "gemm.load"(%arg1, {{.*}}) {dims = array<i64: 0, -1>, staged = 4 : i64}
// CHECK-DAG:   %[[SB:.*]] = "gemm.load"(%arg3, {{.*}}) {block = 128 : i64, dims = array<i64: 1, -1>, granule = 32 : i64, staged = 4 : i64}
// CHECK-COUNT-2: "gemm.warp_any"
// CHECK:       %[[NEXT:.*]] = scf.if
// CHECK-NEXT:    "gemm.pin"(%[[SA]])
// CHECK:       } else {
// CHECK-NEXT:    %[[SCALE:.*]] = arith.mulf %[[SA]], %[[SB]]
// CHECK-NEXT:    %[[WIDE:.*]] = "gemm.convert"(%[[PART]])
// CHECK-NEXT:    %[[TERM:.*]] = arith.mulf %[[WIDE]], %[[SCALE]] fastmath<contract>
// CHECK-NEXT:    arith.addf %[[TOTAL]], %[[TERM]] fastmath<contract>
// CHECK:       scf.yield %[[NEXT]]
func.func @block_scales_multiply_partial_sums(%a: !i8, %sa: !f32, %b: !i8, %sb: !f32) -> !f32
    attributes {gemm.config = #int8} {
  %x = "gemm.scale"(%a, %sa) {block = array<i64: 1, 128>} : (!i8, !f32) -> !f32
  %w = "gemm.scale"(%b, %sb) {block = array<i64: 128, 128>} : (!i8, !f32) -> !f32
  %wt = "gemm.transpose"(%w) : (!f32) -> !f32
  %c = "gemm.matmul"(%x, %wt) : (!f32, !f32) -> !f32
  return %c : !f32
}

// CHECK-LABEL: @f16_scales_are_never_huge
// CHECK-NOT:   scf.if
func.func @f16_scales_are_never_huge(%a: !i8, %sa: tensor<?x?xf16>, %b: !i8, %sb: tensor<?x?xf16>) -> !f32
    attributes {gemm.config = #int8} {
  %x = "gemm.scale"(%a, %sa) {block = array<i64: 1, 128>} : (!i8, tensor<?x?xf16>) -> !f32
  %w = "gemm.scale"(%b, %sb) {block = array<i64: 128, 128>} : (!i8, tensor<?x?xf16>) -> !f32
  %wt = "gemm.transpose"(%w) : (!f32) -> !f32
  %c = "gemm.matmul"(%x, %wt) : (!f32, !f32) -> !f32
  return %c : !f32
}

// What the first scale has beyond 2^63, or below 2^-63, is applied last.
// CHECK-LABEL: @row_and_tensor_scales_move_to_the_epilogue
// CHECK:       %[[SUM:.*]] = scf.for {{.*}} -> (tensor<64x32xi32>)
// CHECK-NOT:     mulf
// CHECK:         scf.yield
// CHECK-DAG:   %[[WIDE:.*]] = "gemm.convert"(%[[SUM]])
// CHECK-DAG:   %[[SA:.*]] = "gemm.load"(%arg1, {{.*}}) {dims = array<i64: 0, -1>}
// CHECK:       %[[SB:.*]] = "gemm.splat"(%arg3)
// CHECK:       math.absf %[[SA]]
// CHECK:       %[[ROWS:.*]] = arith.mulf %[[WIDE]], %
// CHECK-NEXT:  %[[BOTH:.*]] = arith.mulf %[[ROWS]], %[[SB]]
// CHECK-NEXT:  %[[Y:.*]] = arith.mulf %[[BOTH]], %
// CHECK-NEXT:  "gemm.store"(%[[Y]],
func.func @row_and_tensor_scales_move_to_the_epilogue(%a: !i8, %sa: !f32, %b: !i8, %sb: f32) -> !f32
    attributes {gemm.config = #int8} {
  %x = "gemm.scale"(%a, %sa) {block = array<i64: 1, -1>} : (!i8, !f32) -> !f32
  %w = "gemm.scale"(%b, %sb) {block = array<i64: -1, -1>} : (!i8, f32) -> !f32
  %wt = "gemm.transpose"(%w) : (!f32) -> !f32
  %c = "gemm.matmul"(%x, %wt) : (!f32, !f32) -> !f32
  return %c : !f32
}

// The narrow operand is loaded as bytes, and widened after its extract. Its scale multiplies the sum.
// CHECK-LABEL: @mixed_input
// CHECK-SAME:  (%arg0: memref<?x?xi8,
// CHECK:       iter_args(%[[TOTAL:.*]] = %
// CHECK:       "gemm.load"(%arg0, {{.*}} -> tensor<64x32xi8>
// CHECK:       %[[BYTES:.*]] = "gemm.extract"{{.*}} -> tensor<64x32xi8>
// CHECK:       "gemm.unpack"(%[[BYTES]]) {dim = 1 : i64, packed = "u4"}{{.*}} -> tensor<64x64xui8>
// CHECK:       "gemm.load"(%arg2,
// CHECK:       arith.subf
// CHECK:       %[[PART:.*]] = "gemm.mma"{{.*}} : (tensor<64x64xf16>, tensor<64x32xf16>) ->
// CHECK:       "gemm.load"(%arg1,
// CHECK:       %[[TERM:.*]] = arith.mulf %[[PART]],
// CHECK-NEXT:  arith.addf %[[TOTAL]], %[[TERM]]
// CHECK-NEXT:  scf.yield
func.func @mixed_input(%q: !u4, %scales: !f16, %zeros: !f16, %x: !f16) -> !f32
    attributes {gemm.config = #half} {
  %w = "gemm.scale"(%q, %scales, %zeros) {block = array<i64: 1, 128>} : (!u4, !f16, !f16) -> !f32
  %c = "gemm.matmul"(%w, %x) : (!f32, !f16) -> !f32
  return %c : !f32
}

// The small terms come first.
// CHECK-LABEL: @f32_is_split
// CHECK:       %[[A:.*]] = "gemm.round_to_tf32"
// CHECK:       %[[A_REST:.*]] = arith.subf %{{.*}}, %[[A]]
// CHECK:       %[[A_LOW:.*]] = arith.select %{{.*}}, %[[A_REST]],
// CHECK:       %[[B:.*]] = "gemm.round_to_tf32"
// CHECK:       %[[B_REST:.*]] = arith.subf %{{.*}}, %[[B]]
// CHECK:       %[[B_LOW:.*]] = arith.select %{{.*}}, %[[B_REST]],
// CHECK:       %[[ONE:.*]] = "gemm.mma"(%[[A_LOW]], %{{[0-9]+}}) {
// CHECK-NEXT:  %[[TWO:.*]] = "gemm.mma"(%{{.*}}, %[[B_LOW]], %[[ONE]])
// CHECK-NEXT:  %[[THREE:.*]] = "gemm.mma"(%{{.*}}, %[[TWO]])
// CHECK-NEXT:  arith.addf %{{.*}}, %[[THREE]]
func.func @f32_is_split(%a: !f32, %b: !f32) -> !f32 attributes {gemm.config = #split} {
  %c = "gemm.matmul"(%a, %b) : (!f32, !f32) -> !f32
  return %c : !f32
}

// CHECK-LABEL:   @tf32_is_rounded_by_the_copy
// CHECK-COUNT-2: "gemm.load"{{.*}} tf32 = true
// CHECK-NOT:     round_to_tf32
// CHECK:         "gemm.mma"
// CHECK-NEXT:    scf.yield
func.func @tf32_is_rounded_by_the_copy(%a: !f32, %b: !f32) -> !f32 attributes {gemm.config = #tf32} {
  %bt = "gemm.transpose"(%b) : (!f32) -> !f32
  %c = "gemm.matmul"(%a, %bt) {precision = "tf32"} : (!f32, !f32) -> !f32
  return %c : !f32
}

// wgmma reads the right operand from shared memory, so it is unpacked before its extract.
// CHECK-LABEL: @int4_is_unpacked_by_the_copy
// CHECK:       "gemm.extent"(%arg0) {dim = 1 : i64, per_element = 2 : i64}
// CHECK:       %[[BYTES:.*]] = "gemm.load"(%arg1, {{.*}} -> tensor<64x32xi8>
// CHECK-NEXT:  %[[B:.*]] = "gemm.unpack"(%[[BYTES]]) {dim = 0 : i64, packed = "i4"}{{.*}} -> tensor<128x32xi8>
// CHECK:       "gemm.extract"(%[[B]])
func.func @int4_is_unpacked_by_the_copy(%a: !i4, %b: !i4) -> !i32 attributes {gemm.config = #int8} {
  %bt = "gemm.transpose"(%b) : (!i4) -> !i4
  %c = "gemm.matmul"(%a, %bt) : (!i4, !i4) -> !i32
  return %c : !i32
}

// CHECK-LABEL: @xor_comes_from_and
// CHECK:       %[[A_BITS:.*]] = "gemm.count_bits"(%arg0) {dim = 1 : i64}
// CHECK:       %[[B_BITS:.*]] = "gemm.count_bits"(%arg1) {dim = 1 : i64}
// CHECK:       %[[AND:.*]] = scf.for
// CHECK:         "gemm.mma"{{.*}} {atom = "wgmma.m64k256.and", packed = ["b1", "b1"]}
// CHECK:       %[[ROWS:.*]] = "gemm.load"(%[[A_BITS]], %{{.*}}) {dims = array<i64: 0>}
// CHECK-NEXT:  %[[COLUMNS:.*]] = "gemm.load"(%[[B_BITS]], %{{.*}}) {dims = array<i64: 1>}
// CHECK-NEXT:  %[[BOTH:.*]] = arith.addi %[[ROWS]], %[[COLUMNS]]
// CHECK-NEXT:  %[[TWICE:.*]] = arith.addi %[[AND]], %[[AND]]
// CHECK-NEXT:  arith.subi %[[BOTH]], %[[TWICE]]
func.func @xor_comes_from_and(%a: !i1, %b: !i1) -> !i32 attributes {gemm.config = #bits} {
  %bt = "gemm.transpose"(%b) : (!i1) -> !i1
  %c = "gemm.matmul"(%a, %bt) {op = "xor_popc"} : (!i1, !i1) -> !i32
  return %c : !i32
}

// K = 99 leaves three bits in byte 12. Clearing the rest in one operand silences the other's.
// CHECK-LABEL: @a_last_byte_is_masked
// CHECK-SAME:  (%arg0: memref<?x13xi8,
// CHECK:       %[[A:.*]] = "gemm.extract"
// CHECK:       "gemm.splat"(%c12_i32
// CHECK:       %[[IS_LAST:.*]] = arith.cmpi eq
// CHECK:       %[[MASK:.*]] = "gemm.splat"(%c7_i8)
// CHECK-NEXT:  %[[KEPT:.*]] = arith.andi %[[A]], %[[MASK]]
// CHECK-NEXT:  %[[CLEARED:.*]] = arith.select %[[IS_LAST]], %[[KEPT]], %[[A]]
// CHECK-NEXT:  %[[B:.*]] = "gemm.extract"
// CHECK-NEXT:  "gemm.mma"(%[[CLEARED]], %[[B]],
func.func @a_last_byte_is_masked(%a: tensor<?x99xi1>, %b: tensor<?x99xi1>) -> !i32
    attributes {gemm.config = #bits} {
  %bt = "gemm.transpose"(%b) : (tensor<?x99xi1>) -> tensor<99x?xi1>
  %c = "gemm.matmul"(%a, %bt) {op = "and_popc"} : (tensor<?x99xi1>, tensor<99x?xi1>) -> !i32
  return %c : !i32
}

// Past K both operands read as 0, and (0 - zero) * (0 - zero) is not.
// CHECK-LABEL: @two_zero_points_are_masked_past_k
// CHECK:       %[[K:.*]] = "gemm.extent"(%arg0) {dim = 1
// CHECK:       %[[END:.*]] = "gemm.splat"(%[[K]])
// CHECK-NEXT:  %[[INSIDE:.*]] = arith.cmpi ult, %{{.*}}, %[[END]]
// CHECK:       arith.select %[[INSIDE]],
// CHECK:       "gemm.mma"
func.func @two_zero_points_are_masked_past_k(%a: !i8, %b: !i8, %scale: f32, %zero: i8) -> !f32
    attributes {gemm.config = #zeros} {
  %x = "gemm.scale"(%a, %scale, %zero) {block = array<i64: -1, -1>} : (!i8, f32, i8) -> !f32
  %w = "gemm.scale"(%b, %scale, %zero) {block = array<i64: -1, -1>} : (!i8, f32, i8) -> !f32
  %c = "gemm.matmul"(%x, %w) : (!f32, !f32) -> !f32
  return %c : !f32
}

// Interleaved values come out 1024 too large, so the zero points take that on. All stays in f16.
// CHECK-LABEL: @interleaved
// CHECK-SAME:  holds whole runs of 32 interleaved values
// CHECK:       %[[BYTES:.*]] = "gemm.extract"{{.*}} -> tensor<16x16xi8>
// CHECK-NEXT:  %[[Q:.*]] = "gemm.unpack_interleaved"(%[[BYTES]]) {dim = 1 : i64, packed = "u4"}{{.*}} -> tensor<16x32xf16>
// CHECK:       arith.constant 1.024000e+03 : f16
// CHECK:       %[[ZEROS:.*]] = arith.addf {{.*}} : tensor<16x32xf16>
// CHECK-NEXT:  arith.subf %[[Q]], %[[ZEROS]]
// CHECK:       "gemm.mma"
func.func @interleaved(%q: !u4 {gemm.interleaved = true}, %scales: !f16, %zeros: !i8, %x: !f16) -> !f32
    attributes {gemm.config = #runs} {
  %w = "gemm.scale"(%q, %scales, %zeros) {block = array<i64: 1, 128>} : (!u4, !f16, !i8) -> !f32
  %c = "gemm.matmul"(%w, %x) : (!f32, !f16) -> !f32
  return %c : !f32
}
