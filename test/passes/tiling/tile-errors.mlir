// RUN: gemm-opt %s --split-input-file --verify-diagnostics --gemm-tile

// expected-error @below {{gemm.config lacks tile, warps, stages, cluster, schedule, split_k, swap_ab, raster; run gemm-select-atom}}
func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> attributes {gemm.config = {atom = "mma"}} {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

#config = {atom = "mma.m16n8k16", tile = array<i64: 32, 64, 32>, warps = array<i64: 2, 2>,
    schedule = "multistage", stages = 2, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = true}
// expected-error @below {{the config has swap_ab = true; run gemm-swap-operands first}}
func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> attributes {gemm.config = #config} {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

#config = {atom = "wgmma.m64k16", tile = array<i64: 128, 256, 64>, warps = array<i64: 8, 1>,
    schedule = "cooperative", stages = 5, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}
// expected-error @below {{(240 KB for the operands); sm_90a has 227 KB}}
func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> attributes {gemm.config = #config} {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}
