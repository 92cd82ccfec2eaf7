// RUN: gemm-opt %s --split-input-file --verify-diagnostics

func.func @f(%i: i32) {
  // expected-error @below {{gives rows of a multiple of 16 i8}}
  %0 = "gemm.partial_sums"(%i) : (i32) -> memref<?x24xi8>
  return
}

// -----

func.func @f(%i: i32) {
  // expected-error @below {{gives rows of a multiple of 16 i8}}
  %0 = "gemm.partial_sums"(%i) : (i32) -> memref<?x32xf32>
  return
}

// -----

!slots = memref<?x512xi8, strided<[?, 1]>>
func.func @f(%i: i64) {
  // expected-error @below {{needs i32 as its count, not i64}}
  %0 = "gemm.partial_sums"(%i) : (i64) -> !slots
  return
}

// -----

!slots = memref<?x512xi8, strided<[?, 1]>>
!tile = tensor<16x8xf32>
func.func @f(%x: !tile, %slots: !slots, %i: i32) {
  // expected-error @below {{needs the result of a 'gemm.partial_sums'}}
  "gemm.put_partial"(%x, %slots, %i) {offset = 0} : (!tile, !slots, i32) -> ()
  return
}

// -----

!slots = memref<?x512xi8, strided<[?, 1]>>
!tile = tensor<16x8xf32>
func.func @f(%x: !tile, %i: i32) {
  %slots = "gemm.partial_sums"(%i) : (i32) -> !slots
  // expected-error @below {{has 512 bytes at offset 16; they must lie in a partial of 512}}
  "gemm.put_partial"(%x, %slots, %i) {offset = 16} : (!tile, !slots, i32) -> ()
  return
}

// -----

!slots = memref<?x512xi8, strided<[?, 1]>>
func.func @f(%x: tensor<8x8xf32>, %i: i32) {
  %slots = "gemm.partial_sums"(%i) : (i32) -> !slots
  // expected-error @below {{at offset 8; they must lie in a partial of 512, at a multiple of 16}}
  "gemm.put_partial"(%x, %slots, %i) {offset = 8} : (tensor<8x8xf32>, !slots, i32) -> ()
  return
}

// -----

!slots = memref<?x512xi8, strided<[?, 1]>>
func.func @f(%x: f32, %i: i32) {
  %slots = "gemm.partial_sums"(%i) : (i32) -> !slots
  // expected-error @below {{needs a static 2-D tensor outside shared memory as its tile, not f32}}
  "gemm.put_partial"(%x, %slots, %i) {offset = 0} : (f32, !slots, i32) -> ()
  return
}

// -----

func.func @f(%i: i32) {
  // expected-error @below {{needs i1 as its result, not i32}}
  %0 = "gemm.arrive"(%i, %i) : (i32, i32) -> i32
  return
}

// -----

!slots = memref<?x512xi8, strided<[?, 1]>>
!tile = tensor<16x8xf32>
func.func @f(%x: !tile, %i: i32) {
  %slots = "gemm.partial_sums"(%i) : (i32) -> !slots
  // expected-error @below {{needs tensor<16x8xf32> as its result, not tensor<16x8xf16>}}
  %0 = "gemm.splitk_reduce"(%x, %slots, %i, %i, %i) {offset = 0}
      : (!tile, !slots, i32, i32, i32) -> tensor<16x8xf16>
  return
}
