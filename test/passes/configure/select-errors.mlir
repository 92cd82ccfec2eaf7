// RUN: gemm-opt %s --split-input-file --verify-diagnostics --gemm-select-atom
// RUN: gemm-opt %s --split-input-file --verify-diagnostics --gemm-select-tiling
// RUN: gemm-opt %s --split-input-file --verify-diagnostics --gemm-select-stages

// expected-error @below {{needs 256 KB of shared memory (240 KB for the operands); sm_86 has 99 KB}}
func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> attributes {
    gemm.target = "sm_86", gemm.config = {tile = array<i64: 128, 256, 64>, stages = 5}} {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

// expected-error @below {{sm_80 has no atom 'wgmma' for f16 x f16 to f32; it has mma.m16n8k16}}
func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> attributes {
    gemm.target = "sm_80", gemm.config = {atom = "wgmma"}} {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

// expected-error @below {{the pingpong schedule needs a producer warpgroup, which sm_89 cannot run}}
func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> attributes {
    gemm.target = "sm_89", gemm.config = {schedule = "pingpong"}} {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

// expected-error @below {{cluster = 2x1 has 2 CTAs; sm_80 allows 1}}
func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> attributes {
    gemm.target = "sm_80", gemm.config = {cluster = array<i64: 2, 1>}} {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

// expected-error @below {{cluster = 4x4 has 16 CTAs; sm_90a allows 8}}
func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> attributes {
    gemm.target = "sm_90a", gemm.config = {cluster = array<i64: 4, 4>}} {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

// expected-error @below {{warps = 3x1 must be powers of two}}
func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> attributes {
    gemm.target = "sm_80", gemm.config = {warps = array<i64: 3, 1>}} {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

// expected-error @below {{wgmma.m64k16 needs a multiple of 4 warps along M; got 2x2}}
func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> attributes {
    gemm.target = "sm_90a", gemm.config = {atom = "wgmma", warps = array<i64: 2, 2>}} {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

// expected-error @below {{tile = 100x128x64 must be a multiple of 32x16x16 for mma.m16n8k16 on 2x2 warps}}
func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> attributes {
    gemm.target = "sm_80", gemm.config = {tile = array<i64: 100, 128, 64>, warps = array<i64: 2, 2>}} {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

// expected-error @below {{tile = 512x32x32 is past the limit of 256x256x256}}
func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> attributes {
    gemm.target = "sm_80", gemm.config = {tile = array<i64: 512, 32, 32>}} {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

// expected-error @below {{registers a thread, 512 of them for the accumulator; the multistage schedule has 255}}
func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> attributes {
    gemm.target = "sm_80", gemm.config = {tile = array<i64: 256, 256, 32>, warps = array<i64: 2, 2>}} {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

// expected-error @below {{stages = 33 is past the limit of 32}}
func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> attributes {
    gemm.target = "sm_90a", gemm.config = {tile = array<i64: 64, 16, 16>, stages = 33}} {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

// expected-error @below {{raster = 2048 is past the limit of 1024}}
func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> attributes {
    gemm.target = "sm_80", gemm.config = {raster = 2048}} {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

// expected-error @below {{config field 'stages' is a positive integer; got 0}}
func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> attributes {
    gemm.target = "sm_80", gemm.config = {stages = 0}} {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

// expected-error @below {{a config has no field 'depth'; its fields are atom, tile}}
func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> attributes {
    gemm.target = "sm_80", gemm.config = {depth = 3}} {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

// expected-error @below {{unknown target 'sm_70'; the targets are sm_80, sm_86, sm_89, sm_90a, sm_100a,}}
func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> attributes {
    gemm.target = "sm_70", gemm.config = {}} {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}
