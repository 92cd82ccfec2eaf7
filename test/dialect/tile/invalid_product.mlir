// RUN: gemm-opt %s --split-input-file --verify-diagnostics

!tile = tensor<64x64xf16>
func.func @f(%tile: !tile) {
  // expected-error @below {{takes [64, 16] at [0, 56] of a tile of [64, 64]}}
  %0 = "gemm.extract"(%tile) {offset = array<i64: 0, 56>} : (!tile) -> tensor<64x16xf16>
  return
}

// -----

!tile = tensor<64x64xf16>
!sum = tensor<64x64xf32>
func.func @f(%tile: !tile) {
  // expected-error @below {{takes f32 from tensor<64x64xf16>}}
  %0 = "gemm.extract"(%tile) {offset = array<i64: 0, 0>} : (!tile) -> !sum
  return
}

// -----

func.func @f(%b: tensor<16x8xi8>) {
  // expected-error @below {{has packed = 'b1'; it must be one of i4, u4, e2m1, nf4}}
  %0 = "gemm.unpack"(%b) {packed = "b1", dim = 1} : (tensor<16x8xi8>) -> tensor<16x64xi8>
  return
}

// -----

func.func @f(%b: tensor<16x8xi8>) {
  // expected-error @below {{turns i8 into [16, 16] of i8}}
  %0 = "gemm.unpack"(%b) {packed = "i4", dim = 1} : (tensor<16x8xi8>) -> tensor<32x8xi8>
  return
}

// -----

func.func @f(%b: tensor<8x4xi8, #gemm.regs<{register = "", lane = "8r1 4c1"}>>) {
  // expected-error @below {{needs layouts in which each byte's values stay where the byte is}}
  %0 = "gemm.unpack"(%b) {packed = "i4", dim = 1}
      : (tensor<8x4xi8, #gemm.regs<{register = "", lane = "8r1 4c1"}>>) -> tensor<8x8xi8, #gemm.regs<{register = "2c1", lane = "4c2 8r1"}>>
  return
}

// -----

func.func @f(%b: tensor<8x16xi8>) {
  // expected-error @below {{needs layouts in which each byte's values stay where the byte is}}
  %0 = "gemm.unpack"(%b) {packed = "i4", dim = 1}
      : (tensor<8x16xi8>) -> tensor<8x32xi8, #gemm.smem<{contiguous = 1, swizzle = 32}>>
  return
}

// -----

func.func @f(%tile: tensor<64x32xbf16>) {
  // expected-error @below {{makes e4m3 or e5m2 of f16, not tensor<64x32xf8E5M2> of tensor<64x32xbf16>}}
  %0 = "gemm.narrow"(%tile) : (tensor<64x32xbf16>) -> tensor<64x32xf8E5M2>
  return
}

// -----

!tile = tensor<64x64xf16>
func.func @f(%tile: !tile) {
  // expected-error @below {{takes a tile of f32, not tensor<64x64xf16>}}
  %0 = "gemm.round_to_tf32"(%tile) : (!tile) -> !tile
  return
}

// -----

!tile = tensor<64x64xf16>
!sum = tensor<64x64xf32>
func.func @f(%tile: !tile, %b: tensor<32x64xf16>) {
  // expected-error @below {{cannot make tensor<64x64xf32> of 64x64 @ 32x64}}
  %0 = "gemm.mma"(%tile, %b) {atom = "mma.m16n8k16"} : (!tile, tensor<32x64xf16>) -> !sum
  return
}

// -----

!tile = tensor<64x64xf16>
!sum = tensor<64x64xf32>
func.func @f(%tile: !tile) {
  // expected-error @below {{needs tensor<64x64xf16> as its result, not tensor<64x64xf32>}}
  %0 = "gemm.mma"(%tile, %tile, %tile) {atom = "mma.m16n8k16"} : (!tile, !tile, !tile) -> !sum
  return
}

// -----

!tile = tensor<64x64xf16>
!sum = tensor<64x64xf32>
func.func @f(%tile: !tile) {
  // expected-error @below {{has atom 'mma.m16n8k32.int8', which does not take f16 x f16 to f32}}
  %0 = "gemm.mma"(%tile, %tile) {atom = "mma.m16n8k32.int8"} : (!tile, !tile) -> !sum
  return
}

// -----

!sum = tensor<64x64xf32>
func.func @f(%a: tensor<64x8xf16>, %b: tensor<8x64xf16>) {
  // expected-error @below {{has K = 8; mma.m16n8k16 takes multiples of 16}}
  %0 = "gemm.mma"(%a, %b) {atom = "mma.m16n8k16"} : (tensor<64x8xf16>, tensor<8x64xf16>) -> !sum
  return
}

// -----

func.func @f(%a: tensor<64x64xi8>) {
  // expected-error @below {{needs two of i4, u4, e2m1, nf4, b1 for 'packed'}}
  %0 = "gemm.mma"(%a, %a) {atom = "mma.m16n8k64.int4", packed = ["i4"]}
      : (tensor<64x64xi8>, tensor<64x64xi8>) -> tensor<64x64xi32>
  return
}

// -----

!tile = tensor<64x64xf16>
func.func @f(%tile: !tile) {
  // expected-error @below {{takes packed operands as tiles of i8}}
  %0 = "gemm.mma"(%tile, %tile) {atom = "mma.m16n8k64.int4", packed = ["i4", "i4"]}
      : (!tile, !tile) -> tensor<64x64xi32>
  return
}

// -----

!tile = tensor<64x64xf16>
!sum = tensor<64x64xf32>
func.func @f(%tile: !tile) {
  // expected-error @below {{is asynchronous, which mma.m16n8k16 cannot be}}
  %0 = "gemm.mma"(%tile, %tile) {atom = "mma.m16n8k16", asynchronous = true}
      : (!tile, !tile) -> !sum
  return
}

// -----

!sum = tensor<64x64xf32>
!staged = tensor<64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
func.func @f(%staged: !staged) {
  // expected-error @below {{needs a register layout on its result}}
  %0 = "gemm.mma"(%staged, %staged) {atom = "wgmma.m64k16"} : (!staged, !staged) -> !sum
  return
}

// -----

!held = tensor<16x16xf16, #gemm.regs<{register = "2c1 2r8 2c8", lane = "4c2 8r1"}>>
!rhs = tensor<16x8xf16, #gemm.regs<{register = "2r1 2r8", lane = "4r2 8c1"}>>
func.func @f(%held: !held, %rhs: !rhs) {
  // expected-error @below {{has a layout on its result that no tiling of mma.m16n8k16 gives}}
  %0 = "gemm.mma"(%held, %rhs) {atom = "mma.m16n8k16"}
      : (!held, !rhs) -> tensor<16x8xf32, #gemm.regs<{register = "2r8 2c1", lane = "4c2 8r1"}>>
  return
}

// -----

!held = tensor<16x16xf16, #gemm.regs<{register = "2c1 2r8 2c8", lane = "4c2 8r1"}>>
!acc = tensor<16x8xf32, #gemm.regs<{register = "2c1 2r8", lane = "4c2 8r1"}>>
!rhs = tensor<16x8xf16, #gemm.regs<{register = "2r1 2r8", lane = "4r2 8c1"}>>
func.func @f(%held: !held, %rhs: !rhs) {
  // expected-error @below {{has a layout on its result that no tiling of wgmma.m64k16 gives}}
  %0 = "gemm.mma"(%held, %rhs) {atom = "wgmma.m64k16"} : (!held, !rhs) -> !acc
  return
}

// -----

!held = tensor<16x16xf16, #gemm.regs<{register = "2c1 2r8 2c8", lane = "4c2 8r1"}>>
!acc = tensor<16x8xf32, #gemm.regs<{register = "2c1 2r8", lane = "4c2 8r1"}>>
func.func @f(%held: !held, %b: tensor<16x8xf16, #gemm.regs<{register = "2c1 2r8", lane = "4c2 8r1"}>>) {
  // expected-error @below {{needs the layout #gemm.regs<{register = "2r1 2r8", lane = "4r2 8c1"}> on its right operand}}
  %0 = "gemm.mma"(%held, %b) {atom = "mma.m16n8k16"}
      : (!held, tensor<16x8xf16, #gemm.regs<{register = "2c1 2r8", lane = "4c2 8r1"}>>) -> !acc
  return
}

// -----

!tile = tensor<64x64xf16>
!staged = tensor<64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
!wide = tensor<64x64xf32, #gemm.regs<{register = "2c1 2r8 8c8", lane = "4c2 8r1", warp = "4r16"}>>
func.func @f(%staged: !staged, %tile: !tile) {
  // expected-error @below {{needs its right operand in shared memory for wgmma.m64k16}}
  %0 = "gemm.mma"(%staged, %tile) {atom = "wgmma.m64k16"} : (!staged, !tile) -> !wide
  return
}

// -----

!wide = tensor<64x64xf32, #gemm.regs<{register = "2c1 2r8 8c8", lane = "4c2 8r1", warp = "4r16"}>>
func.func @f(%a: tensor<64x64xf8E4M3FN, #gemm.smem<{contiguous = 1, swizzle = 64}>>) {
  // expected-error @below {{needs K contiguous in its right operand for wgmma.m64k32.fp8}}
  %0 = "gemm.mma"(%a, %a) {atom = "wgmma.m64k32.fp8"}
      : (tensor<64x64xf8E4M3FN, #gemm.smem<{contiguous = 1, swizzle = 64}>>, tensor<64x64xf8E4M3FN, #gemm.smem<{contiguous = 1, swizzle = 64}>>) -> !wide
  return
}

// -----

func.func @f(%a: tensor<64x32xi8, #gemm.smem<{contiguous = 1, swizzle = 32}>>, %b: tensor<32x40xi8, #gemm.smem<{contiguous = 0, swizzle = 32}>>) {
  // expected-error @below {{gives each warp 40 columns; wgmma.m64k32.int8 takes multiples of 16, up to 256}}
  %0 = "gemm.mma"(%a, %b) {atom = "wgmma.m64k32.int8"}
      : (tensor<64x32xi8, #gemm.smem<{contiguous = 1, swizzle = 32}>>, tensor<32x40xi8, #gemm.smem<{contiguous = 0, swizzle = 32}>>) -> tensor<64x40xi32, #gemm.regs<{register = "2c1 2r8 5c8", lane = "4c2 8r1", warp = "4r16"}>>
  return
}

// -----

!sum = tensor<64x64xf32>
func.func @f(%sum: !sum) {
  // expected-error @below {{needs a register layout on its accumulator, not tensor<64x64xf32>}}
  %0 = "gemm.mma_wait"(%sum) {pending = 0} : (!sum) -> !sum
  return
}

// -----

!wide = tensor<64x64xf32, #gemm.regs<{register = "2c1 2r8 8c8", lane = "4c2 8r1", warp = "4r16"}>>
func.func @f(%wide: !wide) {
  // expected-error @below {{has pending = -1; it must be from 0 to 63}}
  %0 = "gemm.mma_wait"(%wide) {pending = -1} : (!wide) -> !wide
  return
}

// -----

!wide = tensor<64x64xf32, #gemm.regs<{register = "2c1 2r8 8c8", lane = "4c2 8r1", warp = "4r16"}>>
func.func @f(%wide: !wide) attributes {gemm.target = "sm_80"} {
  // expected-error @below {{waits for an asynchronous instruction, which sm_80 lacks}}
  %0 = "gemm.mma_wait"(%wide) {pending = 0} : (!wide) -> !wide
  return
}

// -----

!sum = tensor<64x64xf32>
!wide = tensor<64x64xf32, #gemm.regs<{register = "2c1 2r8 8c8", lane = "4c2 8r1", warp = "4r16"}>>
func.func @f(%wide: !wide) {
  // expected-error @below {{needs tensor<64x64xf32, #gemm.regs<{lane = "4c2 8r1", register = "2c1 2r8 8c8", warp = "4r16"}>> as its result}}
  %0 = "gemm.mma_wait"(%wide) {pending = 0} : (!wide) -> !sum
  return
}

// -----

!bytes = memref<?x?xi8, strided<[?, 1]>>
func.func @f(%q: !bytes) {
  // expected-error @below {{needs a memref of rank 0 to 3 in global memory as its result, not i32}}
  %0 = "gemm.count_bits"(%q) {dim = 1} : (!bytes) -> i32
  return
}

// -----

!bytes = memref<?x?xi8, strided<[?, 1]>>
func.func @f(%q: !bytes) {
  // expected-error @below {{has tail_bits = 8; it must be from 0 to 7}}
  %0 = "gemm.count_bits"(%q) {dim = 1, tail_bits = 8} : (!bytes) -> memref<?xi32>
  return
}

// -----

!matrix = memref<?x?xf16, strided<[?, 1]>>
func.func @f(%x: !matrix) {
  // expected-error @below {{counts the bits of an argument of i8, in i32}}
  %0 = "gemm.count_bits"(%x) {dim = 1} : (!matrix) -> memref<?xi32>
  return
}

// -----

!bytes = memref<?x?xi8, strided<[?, 1]>>
func.func @f(%q: !bytes) {
  // expected-error @below {{cannot make memref<?xi32> along 2 of}}
  %0 = "gemm.count_bits"(%q) {dim = 2} : (!bytes) -> memref<?xi32>
  return
}

// -----

!bytes = memref<?x?xi8, strided<[?, 1]>>
!list = memref<?x4xi32, strided<[?, 1]>>
func.func @f(%q: !bytes, %ends: memref<?xi32>) {
  %list = "gemm.list_groups"(%ends, %q) {dim = 1, compact = true} : (memref<?xi32>, !bytes) -> !list
  // expected-error @below {{counts groups in a matrix, by a list that has an entry for each}}
  %0 = "gemm.count_bits"(%q, %list) {dim = 1} : (!bytes, !list) -> memref<?x?xi32, strided<[?, 1]>>
  return
}

// -----

!tile = tensor<16x8xf32>
func.func @f(%x: !tile, %i: i32) {
  // expected-error @below {{takes a start and a stop, or neither}}
  %0 = "gemm.extract"(%x, %i) {offset = array<i64: 0, 0>} : (!tile, i32) -> !tile
  return
}

// -----

func.func @f(%x: tensor<16x16xi8>) {
  // expected-error @below {{has dim = 2; it must be one of 0, 1}}
  %0 = "gemm.unpack_interleaved"(%x) {dim = 2} : (tensor<16x16xi8>) -> tensor<16x32xf16>
  return
}

// -----

func.func @f(%x: tensor<16x16xi8>) {
  // expected-error @below {{makes f16 or bf16 of [16, 32] i8}}
  %0 = "gemm.unpack_interleaved"(%x) {dim = 1} : (tensor<16x16xi8>) -> tensor<16x64xf16>
  return
}

// -----

func.func @f(%x: tensor<16x16xi8>) {
  // expected-error @below {{makes f16 or bf16 of [16, 16] i8}}
  %0 = "gemm.unpack_interleaved"(%x) {dim = 1} : (tensor<16x16xi8>) -> tensor<16x32xf32>
  return
}

// -----

func.func @f(%x: tensor<16x16xi8>) {
  // expected-error @below {{from value 0 or 16 on}}
  %0 = "gemm.unpack_interleaved"(%x) {dim = 1, first = 8} : (tensor<16x16xi8>) -> tensor<16x16xf16>
  return
}

// -----

!lhs = tensor<16x16xf16, #gemm.regs<{register = "2c1 2r8 2c8", lane = "4c2 8r1"}>>
func.func @f(%x: tensor<16x16xi8>) {
  // expected-error @below {{needs the layout of an instruction's operand}}
  %0 = "gemm.unpack_interleaved"(%x) {dim = 1} : (tensor<16x16xi8>) -> !lhs
  return
}
