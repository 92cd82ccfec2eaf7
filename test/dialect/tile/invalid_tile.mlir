// RUN: gemm-opt %s --split-input-file --verify-diagnostics

func.func @f(%half: f16) {
  // expected-error @below {{needs a static 2-D tensor outside shared memory as its result, not tensor<?x64xf16>}}
  %0 = "gemm.splat"(%half) : (f16) -> tensor<?x64xf16>
  return
}

// -----

func.func @f(%half: f16) {
  // expected-error @below {{needs a static 2-D tensor outside shared memory as its result, not tensor<64xf16>}}
  %0 = "gemm.splat"(%half) : (f16) -> tensor<64xf16>
  return
}

// -----

func.func @f(%half: f16) {
  // expected-error @below {{has elements of i7, which a kernel cannot hold}}
  %0 = "gemm.splat"(%half) : (f16) -> tensor<64x64xi7>
  return
}

// -----

func.func @f(%half: f16) {
  // expected-error @below {{is neither a register layout nor a shared layout}}
  %0 = "gemm.splat"(%half) : (f16) -> tensor<64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 48}>>
  return
}

// -----

func.func @f(%half: f16) {
  // expected-error @below {{'2x8' is no layout digit}}
  %0 = "gemm.splat"(%half) : (f16) -> tensor<16x8xf16, #gemm.regs<{register = "2c1 2x8", lane = "4c2 8r1"}>>
  return
}

// -----

func.func @f(%half: f16) {
  // expected-error @below {{has a layout of 16 lanes on its result; a warp has 32}}
  %0 = "gemm.splat"(%half) : (f16) -> tensor<8x8xf16, #gemm.regs<{register = "2c1 2r4", lane = "4c2 4r1"}>>
  return
}

// -----

func.func @f(%half: f16) {
  // expected-error @below {{gives each thread 2048 elements of its result; the limit is 1024}}
  %0 = "gemm.splat"(%half)
      : (f16) -> tensor<256x256xf16, #gemm.regs<{register = "2c1 32r8 32c8", lane = "4c2 8r1"}>>
  return
}

// -----

func.func @f(%half: f16) {
  // expected-error @below {{has a layout of [16, 8] on its result, a tile of [16, 16]}}
  %0 = "gemm.splat"(%half) : (f16) -> tensor<16x16xf16, #gemm.regs<{register = "2c1 2r8", lane = "4c2 8r1"}>>
  return
}

// -----

func.func @f(%half: f16) {
  // expected-error @below {{skips or repeats elements: the stride of 2r16 must be 8}}
  %0 = "gemm.splat"(%half) : (f16) -> tensor<24x8xf16, #gemm.regs<{register = "2c1 2r16", lane = "4c2 8r1"}>>
  return
}

// -----

func.func @f(%half: f16) {
  // expected-error @below {{skips or repeats elements: the stride of 2r0 must be 1}}
  %0 = "gemm.splat"(%half) : (f16) -> tensor<8x8xf16, #gemm.regs<{register = "2c1 2r0", lane = "4c2 8r1"}>>
  return
}

// -----

!staged = tensor<64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
func.func @f(%half: f16) {
  // expected-error @below {{needs a register layout on its result}}
  %0 = "gemm.splat"(%half) : (f16) -> !staged
  return
}

// -----

!sum = tensor<64x64xf32>
func.func @f(%half: f16) {
  // expected-error @below {{cannot fill tensor<64x64xf32> with f16}}
  %0 = "gemm.splat"(%half) : (f16) -> !sum
  return
}

// -----

func.func @f(%i: i32) {
  // expected-error @below {{has dim = 2; it must be one of 0, 1}}
  %0 = "gemm.range"(%i) {dim = 2} : (i32) -> tensor<64x64xi32>
  return
}

// -----

!sum = tensor<64x64xf32>
func.func @f(%i: i32) {
  // expected-error @below {{counts in i32, not in f32}}
  %0 = "gemm.range"(%i) {dim = 0} : (i32) -> !sum
  return
}

// -----

func.func @f(%long: i64) {
  // expected-error @below {{needs i32 as its start, not i64}}
  %0 = "gemm.range"(%long) {dim = 0} : (i64) -> tensor<64x64xi32>
  return
}

// -----

func.func @f(%flags: tensor<64x64xi8>) {
  // expected-error @below {{takes a tile of i1, not tensor<64x64xi8>}}
  %0 = "gemm.warp_any"(%flags) : (tensor<64x64xi8>) -> i1
  return
}

// -----

func.func @f(%flags: tensor<64x64xi8>) {
  // expected-error @below {{takes a tile of f32, not tensor<64x64xi8>}}
  %0 = "gemm.pin"(%flags) : (tensor<64x64xi8>) -> tensor<64x64xi8>
  return
}

// -----

!sum = tensor<64x64xf32>
func.func @f(%sum: !sum) {
  // expected-error @below {{needs a register layout on its 'like', not tensor<64x64xf32>}}
  %0:2 = "gemm.warp_origin"(%sum) : (!sum) -> (i32, i32)
  return
}

// -----

!acc = tensor<16x8xf32, #gemm.regs<{register = "2c1 2r8", lane = "4c2 8r1"}>>
func.func @f(%acc: !acc) {
  // expected-error @below {{needs i32 as its column, not i64}}
  %0:2 = "gemm.warp_origin"(%acc) : (!acc) -> (i32, i64)
  return
}

// -----

!sum = tensor<64x64xf32>
!acc = tensor<16x8xf32, #gemm.regs<{register = "2c1 2r8", lane = "4c2 8r1"}>>
func.func @f(%sum: !sum) {
  // expected-error @below {{needs a register layout on its source, not tensor<64x64xf32>}}
  %0 = "gemm.subtile"(%sum) {offset = array<i64: 0, 0>} : (!sum) -> !acc
  return
}

// -----

!wide = tensor<64x64xf32, #gemm.regs<{register = "2c1 2r8 8c8", lane = "4c2 8r1", warp = "4r16"}>>
func.func @f(%wide: !wide) {
  // expected-error @below {{gives one warp's tile, in the same lanes as its operand}}
  %0 = "gemm.subtile"(%wide) {offset = array<i64: 0, 0>} : (!wide) -> !wide
  return
}

// -----

!held = tensor<16x16xf16, #gemm.regs<{register = "2c1 2r8 2c8", lane = "4c2 8r1"}>>
!wide = tensor<64x64xf32, #gemm.regs<{register = "2c1 2r8 8c8", lane = "4c2 8r1", warp = "4r16"}>>
func.func @f(%wide: !wide) {
  // expected-error @below {{takes f16 from}}
  %0 = "gemm.subtile"(%wide) {offset = array<i64: 0, 0>} : (!wide) -> !held
  return
}

// -----

!acc = tensor<16x8xf32, #gemm.regs<{register = "2c1 2r8", lane = "4c2 8r1"}>>
!wide = tensor<64x64xf32, #gemm.regs<{register = "2c1 2r8 8c8", lane = "4c2 8r1", warp = "4r16"}>>
func.func @f(%wide: !wide) {
  // expected-error @below {{asks for elements at [16, 0] that a warp does not hold}}
  %0 = "gemm.subtile"(%wide) {offset = array<i64: 16, 0>} : (!wide) -> !acc
  return
}
