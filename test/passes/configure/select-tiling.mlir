// RUN: gemm-opt %s --gemm-select-tiling=target=sm_80 | FileCheck %s --check-prefixes=CHECK,MMA
// RUN: gemm-opt %s --gemm-select-tiling=target=sm_86 | FileCheck %s --check-prefixes=CHECK,MMA
// RUN: gemm-opt %s --gemm-select-tiling=target=sm_89 | FileCheck %s --check-prefixes=CHECK,MMA
// RUN: gemm-opt %s --gemm-select-tiling=target=sm_90a | FileCheck %s --check-prefixes=CHECK,HOPPER

!f16 = tensor<?x?xf16>
!f32 = tensor<?x?xf32>

// It writes neither the atom nor the stages.
// CHECK-LABEL: @large
// MMA-SAME:    gemm.config = {cluster = array<i64: 1, 1>, raster = {{[0-9]+}} : i64, schedule = "multistage",
// HOPPER-SAME: gemm.config = {cluster = {{.*}}, schedule = "{{cooperative|pingpong}}",
// CHECK-SAME:  split_k = {{.*}}, swap_ab = {{true|false}},
// CHECK-SAME:  tile = array<i64: {{[12][0-9][0-9], [12][0-9][0-9], [0-9]+}}>, warps = array<i64:
func.func @large(%a: !f16, %b: !f16) -> !f32 {
  %c = "gemm.matmul"(%a, %b) : (!f16, !f16) -> !f32
  return %c : !f32
}

// `wgmma` takes at least 64 rows, but as few as 8 columns.
// CHECK-LABEL: @few_rows
// MMA-SAME:    tile = array<i64: {{(16|32|[0-9]+, (16|32)),}}
// HOPPER-SAME: {{swap_ab = true, tile = array<i64: [0-9]+, (16|32),|swap_ab = false, tile = array<i64: 64,}}
func.func @few_rows(%a: !f16 {gemm.shape_hint = array<i64: 16, 4096>}, %b: !f16) -> !f32 {
  %c = "gemm.matmul"(%a, %b) : (!f16, !f16) -> !f32
  return %c : !f32
}

// Only TMA shares an operand between blocks.
// CHECK-LABEL: @unaligned
// CHECK-SAME:  cluster = array<i64: 1, 1>
func.func @unaligned(%a: !f16 {gemm.align = 2}, %b: !f16) -> !f32 {
  %c = "gemm.matmul"(%a, %b) : (!f16, !f16) -> !f32
  return %c : !f32
}

// A total of warps gets an arrangement.
// CHECK-LABEL: @preset
// CHECK-SAME:  raster = 3 : i64
// CHECK-SAME:  swap_ab = false, tile = array<i64: 64, 96, 32>, warps = array<i64: {{4, 1|2, 2|1, 4}}>
func.func @preset(%a: !f16, %b: !f16) -> !f32
    attributes {gemm.config = {tile = array<i64: 64, 96, 32>, warps = 4, raster = 3}} {
  %c = "gemm.matmul"(%a, %b) : (!f16, !f16) -> !f32
  return %c : !f32
}

// Few tiles are in flight on three SMs, so a low raster group covers a square.
// CHECK-LABEL: @small_card
// CHECK-SAME:  raster = {{1|2|4}} : i64
func.func @small_card(%a: !f16, %b: !f16) -> !f32 attributes {gemm.card = {
    name = "a part of one", sms = 3, l2_bytes = 1048576, hertz = 0, dram_bytes_per_second = 0,
    clusters = array<i64>}} {
  %c = "gemm.matmul"(%a, %b) : (!f16, !f16) -> !f32
  return %c : !f32
}

// A result of rank 0 has no pitch for the cost model to weigh.
// CHECK-LABEL: @total
// CHECK-SAME:  tile = array<i64:
func.func @total(%a: !f16, %b: !f16) -> tensor<f32> {
  %c = "gemm.matmul"(%a, %b) : (!f16, !f16) -> !f32
  %total = "gemm.reduce"(%c) {kind = "sum", block = array<i64: -1, -1>} : (!f32) -> tensor<f32>
  return %total : tensor<f32>
}
