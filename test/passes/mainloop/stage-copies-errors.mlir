// RUN: gemm-opt %s --split-input-file --verify-diagnostics --gemm-stage-copies

!tile = tensor<64x64xf16>
// expected-error @below {{the kernel needs one loop marked 'gemm.mainloop'; it has 0}}
func.func @f(%a: !tile) {
  %c = "gemm.mma"(%a, %a) {atom = "wgmma.m64k16"} : (!tile, !tile) -> !tile
  return
}

// -----

!tile = tensor<64x64xf16>
#config = {atom = "wgmma.m64k16", tile = array<i64: 64, 64, 64>, warps = array<i64: 4, 1>,
    schedule = "multistage", stages = 2, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}
#plan = {copies = [], roles = {consumer = {warps = 4, registers = 255}},
    shared = {operands = {offset = 0, bytes = 16384}, epilogue = {offset = 16384, bytes = 8192}}}
// expected-error @below {{the kernel has no loop over work tiles; run gemm-schedule-tiles first}}
func.func @f(%a: !tile, %i: i32) attributes {gemm.config = #config, gemm.plan = #plan} {
  scf.for %k = %i to %i step %i : i32 {
    %c = "gemm.mma"(%a, %a) {atom = "wgmma.m64k16"} : (!tile, !tile) -> !tile
  } {gemm.mainloop}
  return
}

// -----

!tile = tensor<64x64xf16>
#config = {atom = "wgmma.m64k16", tile = array<i64: 64, 64, 64>, warps = array<i64: 4, 1>,
    schedule = "multistage", stages = 2, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}
#plan = {copies = [], roles = {consumer = {warps = 4, registers = 255}},
    shared = {operands = {offset = 0, bytes = 16384}, epilogue = {offset = 16384, bytes = 8192}}}
// expected-error @below {{has no shared layout; run gemm-assign-layouts first}}
func.func @f(%a: !tile, %i: i32) attributes {gemm.config = #config, gemm.plan = #plan} {
  scf.for %k = %i to %i step %i : i32 {
    %part = "gemm.extract"(%a) {offset = array<i64: 0, 0>} : (!tile) -> !tile
    %c = "gemm.mma"(%part, %part) {atom = "wgmma.m64k16"} : (!tile, !tile) -> !tile
  } {gemm.mainloop}
  return
}

// -----

!matrix = memref<?x?xf16, strided<[?, 1]>>
!out = memref<?x?xf32, strided<[?, 1]>>
!tile = tensor<64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
!sum = tensor<64x64xf32, #gemm.regs<{register = "2c1 2r8 8c8", lane = "4c2 8r1", warp = "4r16"}>>
#config = {atom = "wgmma.m64k16", tile = array<i64: 64, 64, 64>, warps = array<i64: 4, 1>,
    schedule = "multistage", stages = 2, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}
#plan = {copies = [], roles = {consumer = {warps = 4, registers = 255}},
    shared = {operands = {offset = 0, bytes = 16384}, epilogue = {offset = 16384, bytes = 8192}}}
func.func @f(%x: !matrix, %y: !out, %zero: !sum, %i: i32) attributes {gemm.config = #config, gemm.plan = #plan} {
  %grid:3 = "gemm.grid"(%i) {cluster = 1, persistent = false} : (i32) -> (i32, i32, i32)
  scf.for %item = %i to %i step %i : i32 {
    %sum = scf.for %k = %i to %i step %i iter_args(%acc = %zero) -> !sum : i32 {
      %t = "gemm.load"(%x, %i, %k) {dims = array<i64: 0, 1>, via = "tma", width = 16}
          : (!matrix, i32, i32) -> !tile
      %part = "gemm.extract"(%t) {offset = array<i64: 0, 0>} : (!tile) -> !tile
      %next = "gemm.mma"(%part, %part, %acc) {atom = "wgmma.m64k16"} : (!tile, !tile, !sum) -> !sum
      scf.yield %next : !sum
    } {gemm.mainloop}
    // expected-error @below {{spans several warps; run gemm-split-epilogue first}}
    "gemm.store"(%sum, %y, %i, %i) {dims = array<i64: 0, 1>, via = "tma", width = 16}
        : (!sum, !out, i32, i32) -> ()
  }
  return
}

// -----

!matrix = memref<?x?xf16, strided<[?, 1]>>
!out = memref<?x?xf32, strided<[?, 1]>>
!tile = tensor<64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
!sum = tensor<64x64xf32, #gemm.regs<{register = "2c1 2r8 8c8", lane = "4c2 8r1", warp = "4r16"}>>
#config = {atom = "wgmma.m64k16", tile = array<i64: 64, 64, 64>, warps = array<i64: 4, 1>,
    schedule = "multistage", stages = 2, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}
#plan = {copies = [], roles = {consumer = {warps = 4, registers = 255}},
    shared = {operands = {offset = 0, bytes = 8192}, epilogue = {offset = 16384, bytes = 8192}}}
// expected-error @below {{the kernel's plan has 8192 bytes for 'operands'; it needs 16384}}
func.func @f(%x: !matrix, %y: !out, %zero: !sum, %i: i32) attributes {gemm.config = #config, gemm.plan = #plan} {
  %grid:3 = "gemm.grid"(%i) {cluster = 1, persistent = false} : (i32) -> (i32, i32, i32)
  scf.for %item = %i to %i step %i : i32 {
    %sum = scf.for %k = %i to %i step %i iter_args(%acc = %zero) -> !sum : i32 {
      %t = "gemm.load"(%x, %i, %k) {dims = array<i64: 0, 1>, via = "tma", width = 16}
          : (!matrix, i32, i32) -> !tile
      %part = "gemm.extract"(%t) {offset = array<i64: 0, 0>} : (!tile) -> !tile
      %next = "gemm.mma"(%part, %part, %acc) {atom = "wgmma.m64k16"} : (!tile, !tile, !sum) -> !sum
      scf.yield %next : !sum
    } {gemm.mainloop}
    "gemm.store"(%sum, %y, %i, %i) {dims = array<i64: 0, 1>, via = "tma", width = 16}
        : (!sum, !out, i32, i32) -> ()
  }
  return
}
