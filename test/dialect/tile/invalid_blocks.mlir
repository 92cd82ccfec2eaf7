// RUN: gemm-opt %s --split-input-file --verify-diagnostics

func.func @f(%x: tensor<16x8xf32>) {
  // expected-error @below {{cannot cut a tile of [16, 8] into [3, 8] equal windows}}
  %0 = "gemm.tile_reduce"(%x) {kind = "sum", dims = array<i64>} : (tensor<16x8xf32>) -> tensor<3x8xf32>
  return
}

// -----

func.func @f(%x: tensor<16x8xf32>) {
  // expected-error @below {{keeps the element type}}
  %0 = "gemm.repeat"(%x) : (tensor<16x8xf32>) -> tensor<16x8xi32>
  return
}

// -----

func.func @f(%x: tensor<16x8xf32>) {
  // expected-error @below {{has kind = 'mean'; it must be one of sum, max, min}}
  %0 = "gemm.tile_reduce"(%x) {kind = "mean", dims = array<i64>} : (tensor<16x8xf32>) -> tensor<8x8xf32>
  return
}

// -----

func.func @f(%x: tensor<16x8xf16>) {
  // expected-error @below {{cannot reduce f16; the types are f32, f64, i32, i64}}
  %0 = "gemm.tile_reduce"(%x) {kind = "sum", dims = array<i64>} : (tensor<16x8xf16>) -> tensor<8x8xf16>
  return
}

// -----

func.func @f(%x: tensor<16x8xf32>) {
  // expected-error @below {{has dims [2]}}
  %0 = "gemm.tile_reduce"(%x) {kind = "sum", dims = array<i64: 2>} : (tensor<16x8xf32>) -> tensor<8x8xf32>
  return
}

// -----

func.func @f(%x: tensor<16x8xf32>) {
  // expected-error @below {{has 0 ends for 1 dims}}
  %0 = "gemm.tile_reduce"(%x) {kind = "sum", dims = array<i64: 0>} : (tensor<16x8xf32>) -> tensor<8x8xf32>
  return
}

// -----

!fine = tensor<16x8xf32, #gemm.regs<{register = "2c1 2r8", lane = "4c2 8r1"}>>
func.func @f(%x: !fine) {
  // expected-error @below {{moves no window to other threads}}
  %0 = "gemm.tile_reduce"(%x) {kind = "sum", dims = array<i64>} : (!fine) -> tensor<8x8xf32, #gemm.regs<{register = "2c1", lane = "4c2 8r1"}>>
  return
}

// -----

!odd = tensor<8x24xf32, #gemm.regs<{register = "2c1 3c8", lane = "4c2 8r1"}>>
func.func @f(%x: !odd) {
  // expected-error @below {{has windows of [1, 3], which straddle the digits}}
  %0 = "gemm.tile_reduce"(%x) {kind = "sum", dims = array<i64>} : (!odd) -> tensor<8x8xf32, #gemm.regs<{register = "2c1", lane = "4c2 8r1"}>>
  return
}

// -----

func.func @f(%x: tensor<16x8xf32>) {
  // expected-error @below {{has offset [2, 0], outside a window of [2, 1]}}
  %0 = "gemm.pick"(%x) {offset = array<i64: 2, 0>} : (tensor<16x8xf32>) -> tensor<8x8xf32>
  return
}

// -----

!wide = tensor<32x8xf32, #gemm.regs<{register = "2c1 2r8", lane = "4c2 8r1", warp = "2r16"}>>
func.func @f(%x: !wide) {
  // expected-error @below {{has windows of [32, 1], which several warps share}}
  %0 = "gemm.pick"(%x) {offset = array<i64: 0, 0>}
      : (!wide) -> tensor<1x8xf32, #gemm.regs<{register = "2c1", lane = "4c2 8r0", warp = "2r0"}>>
  return
}

// -----

!wide = tensor<32x8xf32, #gemm.regs<{register = "2c1 2r8", lane = "4c2 8r1", warp = "2r16"}>>
func.func @f(%x: !wide) {
  %s = "gemm.shared"() {offset = 0} : () -> memref<1x4x256xi8>
  // expected-error @below {{takes one warp's tile}}
  %0 = "gemm.cta_reduce"(%x, %s) {kind = "sum", warps = 1} : (!wide, memref<1x4x256xi8>) -> !wide
  return
}

// -----

!fine = tensor<16x8xf32, #gemm.regs<{register = "2c1 2r8", lane = "4c2 8r1"}>>
func.func @f(%x: !fine) {
  // expected-error @below {{needs the result of a 'gemm.shared' as its scratch}}
  %0 = "gemm.cta_reduce"(%x, %x) {kind = "sum", warps = 1} : (!fine, !fine) -> !fine
  return
}

// -----

!fine = tensor<16x8xf32, #gemm.regs<{register = "2c1 2r8", lane = "4c2 8r1"}>>
func.func @f(%x: !fine) {
  %s = "gemm.shared"() {offset = 0} : () -> memref<1x4x256xi8>
  // expected-error @below {{has warps = 4; it must be from 1 to 3}}
  %0 = "gemm.cta_reduce"(%x, %s) {kind = "sum", warps = 4} : (!fine, memref<1x4x256xi8>) -> !fine
  return
}

// -----

!fine = tensor<16x8xf32, #gemm.regs<{register = "2c1 2r8", lane = "4c2 8r1"}>>
func.func @f(%x: !fine) {
  %s = "gemm.shared"() {offset = 0} : () -> memref<1x4x256xi8>
  // expected-error @below {{passes 512 bytes through a row of 256}}
  %0 = "gemm.cta_reduce"(%x, %s) {kind = "sum", warps = 1} : (!fine, memref<1x4x256xi8>) -> !fine
  return
}

// -----

func.func @f(%x: i32) {
  // expected-error @below {{gives a memref of rank 3}}
  %0 = "gemm.partials"(%x, %x, %x, %x) {number = 0} : (i32, i32, i32, i32) -> memref<?xf32>
  return
}

// -----

func.func @f(%x: i32) {
  // expected-error @below {{needs the result of a 'gemm.partials'}}
  %0 = "gemm.grid_reduce"(%x, %x, %x, %x, %x) {kind = "sum"} : (i32, i32, i32, i32, i32) -> tensor<16x8xf32>
  return
}

// -----

!partials = memref<?x?x?xf32, strided<[?, ?, 1]>>
func.func @f(%x: i32) {
  %p = "gemm.partials"(%x, %x, %x, %x) {number = 0} : (i32, i32, i32, i32) -> !partials
  // expected-error @below {{takes i32 from}}
  %0 = "gemm.grid_reduce"(%p, %x, %x, %x, %x) {kind = "sum"} : (!partials, i32, i32, i32, i32) -> tensor<16x1xi32>
  return
}

// -----

func.func @f(%x: i32) {
  // expected-error @below {{has axis = 3; it must be from 0 to 2}}
  %0:2 = "gemm.chunk"(%x) {axis = 3, size = 64} : (i32) -> (i32, i32)
  return
}

// -----

!partials = memref<?x?x?xf32, strided<[?, ?, 1]>>
func.func @f(%p: !partials, %x: i32) {
  // expected-error @below {{needs i1 as its condition, not i32}}
  %0 = "gemm.accumulate"(%p, %x) {kind = "sum"} : (!partials, i32) -> !partials
  return
}
