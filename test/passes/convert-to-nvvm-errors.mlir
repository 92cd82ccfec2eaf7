// RUN: gemm-opt %s --split-input-file --verify-diagnostics --convert-gemm-to-nvvm

// expected-error @below {{needs staged copies; run the passes up to gemm-stage-copies}}
func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

!tile = tensor<64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
!sum = tensor<64x64xf32, #gemm.regs<{register = "2c1 2r8 8c8", lane = "4c2 8r1", warp = "4r16"}>>
#config = {atom = "wgmma.m64k16", tile = array<i64: 64, 64, 64>, warps = array<i64: 4, 1>,
    schedule = "multistage", stages = 2, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}
// expected-error @below {{the kernel needs 240 KB of shared memory; sm_90a has 227 KB}}
func.func @f(%i: i32) attributes {gemm.config = #config, gemm.target = "sm_90a"} {
  %c1 = arith.constant 1 : i32
  %grid:3 = "gemm.grid"(%c1) {cluster = 1, persistent = false} : (i32) -> (i32, i32, i32)
  %pipeline = "gemm.make_pipeline"() {stages = 30, sync = "groups"} : () -> !gemm.pipeline
  %buffer = "gemm.shared"() {offset = 0} : () -> memref<30x64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
  %a = "gemm.local_load"(%buffer, %i) {offset = array<i64: 0, 0>}
      : (memref<30x64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>, i32) -> !tile
  %c = "gemm.mma"(%a, %a) {atom = "wgmma.m64k16"} : (!tile, !tile) -> !sum
  return
}

// -----

!tile = tensor<64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
!sum = tensor<64x64xf32, #gemm.regs<{register = "2c1 2r8 8c8", lane = "4c2 8r1", warp = "4r16"}>>
#config = {atom = "wgmma.m64k16", tile = array<i64: 64, 64, 64>, warps = array<i64: 4, 1>,
    schedule = "multistage", stages = 2, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}
func.func @f(%i: i32) attributes {gemm.config = #config, gemm.target = "sm_80"} {
  %c1 = arith.constant 1 : i32
  %grid:3 = "gemm.grid"(%c1) {cluster = 1, persistent = false} : (i32) -> (i32, i32, i32)
  %pipeline = "gemm.make_pipeline"() {stages = 2, sync = "groups"} : () -> !gemm.pipeline
  %buffer = "gemm.shared"() {offset = 0} : () -> memref<2x64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
  %a = "gemm.local_load"(%buffer, %i) {offset = array<i64: 0, 0>}
      : (memref<2x64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>, i32) -> !tile
  // expected-error @below {{uses wgmma.m64k16, which sm_80 lacks}}
  %c = "gemm.mma"(%a, %a) {atom = "wgmma.m64k16"} : (!tile, !tile) -> !sum
  return
}

// -----

!tile = tensor<64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
!sum = tensor<64x64xf32, #gemm.regs<{register = "2c1 2r8 8c8", lane = "4c2 8r1", warp = "4r16"}>>
#config = {atom = "wgmma.m64k16", tile = array<i64: 64, 64, 64>, warps = array<i64: 4, 1>,
    schedule = "multistage", stages = 2, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}
func.func @f(%i: i32) attributes {gemm.config = #config, gemm.target = "sm_90a"} {
  %c1 = arith.constant 1 : i32
  %grid:3 = "gemm.grid"(%c1) {cluster = 1, persistent = false} : (i32) -> (i32, i32, i32)
  %pipeline = "gemm.make_pipeline"() {stages = 2, sync = "groups"} : () -> !gemm.pipeline
  %buffer = "gemm.shared"() {offset = 0} : () -> memref<2x64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
  %a = "gemm.local_load"(%buffer, %i) {offset = array<i64: 0, 0>}
      : (memref<2x64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>, i32) -> !tile
  // expected-error @below {{'memref.alloca' cannot be lowered to NVVM}}
  %scratch = memref.alloca() : memref<4xf32>
  %c = "gemm.mma"(%a, %a) {atom = "wgmma.m64k16"} : (!tile, !tile) -> !sum
  return
}
