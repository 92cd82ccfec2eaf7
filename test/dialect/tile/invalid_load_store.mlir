// RUN: gemm-opt %s --split-input-file --verify-diagnostics

!tile = tensor<64x64xf16>
!stages = memref<2x64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
func.func @f(%i: i32) {
  %stages = "gemm.shared"() {offset = 0} : () -> !stages
  // expected-error @below {{needs a memref of rank 0 to 3 in global memory}}
  %0 = "gemm.load"(%stages, %i, %i, %i) {dims = array<i64: -1, 0, 1>}
      : (!stages, i32, i32, i32) -> !tile
  return
}

// -----

!matrix = memref<?x?xf16, strided<[?, 1]>>
!tile = tensor<64x64xf16>
func.func @f(%x: !matrix, %i: i32) {
  // expected-error @below {{has 1 indices and 2 dims for a memref of rank 2}}
  %0 = "gemm.load"(%x, %i) {dims = array<i64: 0, 1>} : (!matrix, i32) -> !tile
  return
}

// -----

!matrix = memref<?x?xf16, strided<[?, 1]>>
!tile = tensor<64x64xf16>
func.func @f(%x: !matrix, %i: i32) {
  // expected-error @below {{has dims [1, 1]; each is 0, 1 or -1, and only -1 may repeat}}
  %0 = "gemm.load"(%x, %i, %i) {dims = array<i64: 1, 1>} : (!matrix, i32, i32) -> !tile
  return
}

// -----

!matrix = memref<?x?xf16, strided<[?, 1]>>
!tile = tensor<64x64xf16>
func.func @f(%x: !matrix, %i: i32) {
  // expected-error @below {{has dims [0, 2]}}
  %0 = "gemm.load"(%x, %i, %i) {dims = array<i64: 0, 2>} : (!matrix, i32, i32) -> !tile
  return
}

// -----

!matrix = memref<?x?xf16, strided<[?, 1]>>
!sum = tensor<64x64xf32>
func.func @f(%x: !matrix, %i: i32) {
  // expected-error @below {{moves f32 from or to memref<?x?xf16}}
  %0 = "gemm.load"(%x, %i, %i) {dims = array<i64: 0, 1>} : (!matrix, i32, i32) -> !sum
  return
}

// -----

!matrix = memref<?x?xf16, strided<[?, 1]>>
!tile = tensor<64x64xf16>
func.func @f(%x: !matrix, %long: i64) {
  // expected-error @below {{needs i32 as its indices, not i64}}
  %0 = "gemm.load"(%x, %long, %long) {dims = array<i64: 0, 1>} : (!matrix, i64, i64) -> !tile
  return
}

// -----

!matrix = memref<?x?xf16, strided<[?, 1]>>
!tile = tensor<64x64xf16>
func.func @f(%x: !matrix, %i: i32) {
  // expected-error @below {{needs both of 'via' and 'width', or neither}}
  %0 = "gemm.load"(%x, %i, %i) {dims = array<i64: 0, 1>, via = "plain"}
      : (!matrix, i32, i32) -> !tile
  return
}

// -----

!matrix = memref<?x?xf16, strided<[?, 1]>>
!tile = tensor<64x64xf16>
func.func @f(%x: !matrix, %i: i32) {
  // expected-error @below {{has via = 'dma'; it must be one of tma, cp_async, plain}}
  %0 = "gemm.load"(%x, %i, %i) {dims = array<i64: 0, 1>, via = "dma", width = 16}
      : (!matrix, i32, i32) -> !tile
  return
}

// -----

!matrix = memref<?x?xf16, strided<[?, 1]>>
!tile = tensor<64x64xf16>
func.func @f(%x: !matrix, %i: i32) {
  // expected-error @below {{has width = 1; a plain access to f16 takes [2, 4, 8, 16] bytes}}
  %0 = "gemm.load"(%x, %i, %i) {dims = array<i64: 0, 1>, via = "plain", width = 1}
      : (!matrix, i32, i32) -> !tile
  return
}

// -----

!matrix = memref<?x?xf16, strided<[?, 1]>>
!tile = tensor<64x64xf16>
func.func @f(%x: !matrix, %i: i32) {
  // expected-error @below {{has width = 2; a cp_async access to f16 takes [4, 8, 16] bytes}}
  %0 = "gemm.load"(%x, %i, %i) {dims = array<i64: 0, 1>, via = "cp_async", width = 2}
      : (!matrix, i32, i32) -> !tile
  return
}

// -----

!matrix = memref<?x?xf16, strided<[?, 1]>>
!tile = tensor<64x64xf16>
func.func @f(%x: !matrix, %i: i32) {
  // expected-error @below {{has width = 8; a tma access to f16 takes [16] bytes}}
  %0 = "gemm.load"(%x, %i, %i) {dims = array<i64: 0, 1>, via = "tma", width = 8}
      : (!matrix, i32, i32) -> !tile
  return
}

// -----

!matrix = memref<?x?xf16, strided<[?, 1]>>
!tile = tensor<64x64xf16>
func.func @f(%x: !matrix, %i: i32) attributes {gemm.target = "sm_80"} {
  // expected-error @below {{needs TMA for via = 'tma', which sm_80 lacks}}
  %0 = "gemm.load"(%x, %i, %i) {dims = array<i64: 0, 1>, via = "tma", width = 16}
      : (!matrix, i32, i32) -> !tile
  return
}

// -----

!matrix = memref<?x?xf16, strided<[?, 1]>>
!tile = tensor<64x64xf16>
func.func @f(%x: !matrix, %i: i32) {
  // expected-error @below {{only tma takes 'multicast' and 'tf32'}}
  %0 = "gemm.load"(%x, %i, %i) {dims = array<i64: 0, 1>, via = "plain", width = 2, multicast = array<i64: 2, 1>}
      : (!matrix, i32, i32) -> !tile
  return
}

// -----

!matrix = memref<?x?xf16, strided<[?, 1]>>
!tile = tensor<64x64xf16>
func.func @f(%x: !matrix, %i: i32) {
  // expected-error @below {{rounds f16 to tf32; only f32 can be}}
  %0 = "gemm.load"(%x, %i, %i) {dims = array<i64: 0, 1>, tf32 = true} : (!matrix, i32, i32) -> !tile
  return
}

// -----

!matrix = memref<?x?xf16, strided<[?, 1]>>
!tile = tensor<64x64xf16>
func.func @f(%x: !matrix, %i: i32) {
  // expected-error @below {{has multicast = [2, 0]; it needs a positive count and distance}}
  %0 = "gemm.load"(%x, %i, %i) {dims = array<i64: 0, 1>, multicast = array<i64: 2, 0>}
      : (!matrix, i32, i32) -> !tile
  return
}

// -----

!matrix = memref<?x?xf16, strided<[?, 1]>>
!tile = tensor<64x64xf16>
func.func @f(%x: !matrix, %i: i32) {
  // expected-error @below {{span 16 CTAs; a cluster of sm_90a has at most 8}}
  %0 = "gemm.load"(%x, %i, %i) {dims = array<i64: 0, 1>, multicast = array<i64: 4, 4>}
      : (!matrix, i32, i32) -> !tile
  return
}

// -----

!matrix = memref<?x?xf16, strided<[?, 1]>>
!tile = tensor<64x64xf16>
func.func @f(%x: !matrix, %i: i32) {
  // expected-error @below {{has block = 0; it must be from 1 to}}
  %0 = "gemm.load"(%x, %i, %i) {dims = array<i64: 0, 1>, block = 0} : (!matrix, i32, i32) -> !tile
  return
}

// -----

!matrix = memref<?x?xf16, strided<[?, 1]>>
!tile = tensor<64x64xf16>
func.func @f(%x: !matrix, %i: i32) {
  // expected-error @below {{has granule = 48; it must divide block = 128}}
  %0 = "gemm.load"(%x, %i, %i) {dims = array<i64: 0, 1>, block = 128, granule = 48}
      : (!matrix, i32, i32) -> !tile
  return
}

// -----

!matrix = memref<?x?xf16, strided<[?, 1]>>
!held = tensor<16x16xf16, #gemm.regs<{register = "2c1 2r8 2c8", lane = "4c2 8r1"}>>
func.func @f(%x: !matrix, %i: i32) {
  // expected-error @below {{fills registers, so it needs via = 'plain'}}
  %0 = "gemm.load"(%x, %i, %i) {dims = array<i64: 0, 1>} : (!matrix, i32, i32) -> !held
  return
}

// -----

!matrix = memref<?x?xf16, strided<[?, 1]>>
!staged = tensor<64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
func.func @f(%staged: !staged, %x: !matrix, %i: i32) {
  // expected-error @below {{needs a register layout on its tile}}
  "gemm.store"(%staged, %x, %i, %i) {dims = array<i64: 0, 1>} : (!staged, !matrix, i32, i32) -> ()
  return
}

// -----

!matrix = memref<?x?xf16, strided<[?, 1]>>
!sum = tensor<64x64xf32>
func.func @f(%sum: !sum, %x: !matrix, %i: i32) {
  // expected-error @below {{moves f32 from or to memref<?x?xf16}}
  "gemm.store"(%sum, %x, %i, %i) {dims = array<i64: 0, 1>} : (!sum, !matrix, i32, i32) -> ()
  return
}

// -----

!matrix = memref<?x?xf32, strided<[?, 1]>>
func.func @f(%x: !matrix, %i: i32) {
  %rows = "gemm.range"(%i) {dim = 0} : (i32) -> tensor<16x8xi32>
  // expected-error @below {{needs a tile of indices for each dimension of}}
  %0 = "gemm.gather"(%x, %rows) : (!matrix, tensor<16x8xi32>) -> tensor<16x8xf32>
  return
}

// -----

!matrix = memref<?x?xf32, strided<[?, 1]>>
func.func @f(%x: !matrix, %i: i32) {
  %rows = "gemm.range"(%i) {dim = 0} : (i32) -> tensor<16x8xi32>
  // expected-error @below {{takes f16 from}}
  %0 = "gemm.gather"(%x, %rows, %rows) : (!matrix, tensor<16x8xi32>, tensor<16x8xi32>) -> tensor<16x8xf16>
  return
}

// -----

!matrix = memref<?x?xf32, strided<[?, 1]>>
func.func @f(%x: !matrix, %i: i32) {
  %rows = "gemm.range"(%i) {dim = 0} : (i32) -> tensor<16x8xi32>
  // expected-error @below {{needs indices of i32 that lie as its result does, not tensor<16x8xi32>}}
  %0 = "gemm.gather"(%x, %rows, %rows) : (!matrix, tensor<16x8xi32>, tensor<16x8xi32>) -> tensor<16x16xf32>
  return
}
