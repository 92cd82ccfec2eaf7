// RUN: gemm-opt %s --split-input-file --verify-diagnostics --gemm-assign-layouts

!tile = tensor<64x64xf16>
#config = {atom = "wgmma.m64k16", tile = array<i64: 64, 64, 64>, warps = array<i64: 4, 1>,
    schedule = "multistage", stages = 2, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}
#plan = {copies = [{via = "tma", width = 16, swizzle = 128}, {via = "tma", width = 16, swizzle = 128}],
    roles = {}, shared = {}}
func.func @f(%x: f16) attributes {gemm.config = #config, gemm.plan = #plan} {
  %t = "gemm.splat"(%x) : (f16) -> !tile
  // expected-error @below {{needs its right operand straight from a load that it can read}}
  %c = "gemm.mma"(%t, %t) {atom = "wgmma.m64k16"} : (!tile, !tile) -> !tile
  return
}

// -----

!tile = tensor<64x64xf16>
#config = {atom = "wgmma.m64k16", tile = array<i64: 64, 64, 64>, warps = array<i64: 4, 1>,
    schedule = "multistage", stages = 2, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}
#plan = {copies = [{via = "tma", width = 16, swizzle = 128}, {via = "tma", width = 16, swizzle = 128}],
    roles = {}, shared = {}}
func.func @f(%x: f16) attributes {gemm.config = #config, gemm.plan = #plan} {
  %t = "gemm.splat"(%x) : (f16) -> !tile
  // expected-error @below {{needs a tile from a 'gemm.load', unpacked or not}}
  %part = "gemm.extract"(%t) {offset = array<i64: 0, 0>} : (!tile) -> !tile
  %c = "gemm.mma"(%part, %part) {atom = "wgmma.m64k16"} : (!tile, !tile) -> !tile
  return
}

// -----

!tile = tensor<64x64xf16>
// expected-error @below {{the kernel has no gemm.plan; gemm-tile writes it}}
func.func @f(%t: !tile) attributes {gemm.config = {atom = "wgmma.m64k16",
    tile = array<i64: 64, 64, 64>, warps = array<i64: 4, 1>, schedule = "multistage", stages = 2,
    cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}} {
  %c = "gemm.mma"(%t, %t) {atom = "wgmma.m64k16"} : (!tile, !tile) -> !tile
  return
}

// -----

!tile = tensor<64x64xf16>
// expected-error @below {{the kernel's plan has no copy for operand 0}}
func.func @f(%t: !tile) attributes {gemm.config = {atom = "wgmma.m64k16",
    tile = array<i64: 64, 64, 64>, warps = array<i64: 4, 1>, schedule = "multistage", stages = 2,
    cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false},
    gemm.plan = {copies = [], roles = {}, shared = {}}} {
  %c = "gemm.mma"(%t, %t) {atom = "wgmma.m64k16"} : (!tile, !tile) -> !tile
  return
}

// -----

!tile = tensor<64x64xf16>
// expected-error @below {{gemm.plan.roles.consumer is a dictionary of warps, registers}}
func.func @f(%t: !tile) attributes {gemm.config = {atom = "wgmma.m64k16",
    tile = array<i64: 64, 64, 64>, warps = array<i64: 4, 1>, schedule = "multistage", stages = 2,
    cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false},
    gemm.plan = {copies = [], roles = {consumer = {warps = 4}}, shared = {}}} {
  %c = "gemm.mma"(%t, %t) {atom = "wgmma.m64k16"} : (!tile, !tile) -> !tile
  return
}
