// RUN: gemm-opt %s --split-input-file --verify-diagnostics

func.func @f(%x: tensor<?x?xf64>, %s: tensor<?x?xf32>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> {
  // expected-error @below {{cannot scale f64}}
  %y = "gemm.scale"(%x, %s) {block = array<i64: 1, 128>} : (tensor<?x?xf64>, tensor<?x?xf32>) -> tensor<?x?xf32>
  %c = "gemm.matmul"(%y, %b) : (tensor<?x?xf32>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

func.func @f(%x: tensor<?x?xi1>, %s: tensor<?x?xf32>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> {
  // expected-error @below {{cannot scale i1}}
  %y = "gemm.scale"(%x, %s) {block = array<i64: 1, 128>} : (tensor<?x?xi1>, tensor<?x?xf32>) -> tensor<?x?xf32>
  %c = "gemm.matmul"(%y, %b) : (tensor<?x?xf32>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

func.func @f(%x: tensor<?x?xi8>, %s: tensor<?x?xf32>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> {
  // expected-error @below {{gives f32, not f16}}
  %y = "gemm.scale"(%x, %s) {block = array<i64: 1, 128>} : (tensor<?x?xi8>, tensor<?x?xf32>) -> tensor<?x?xf16>
  %c = "gemm.matmul"(%y, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

func.func @f(%x: tensor<256x512xi8>, %s: tensor<?x?xf32>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> {
  // expected-error @below {{gives tensor<256x512xf32>, not tensor<8x?xf32>}}
  %y = "gemm.scale"(%x, %s) {block = array<i64: 1, 128>} : (tensor<256x512xi8>, tensor<?x?xf32>) -> tensor<8x?xf32>
  %c = "gemm.matmul"(%y, %b) : (tensor<8x?xf32>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

func.func @f(%x: tensor<?x?xi8>, %s: tensor<?x?xf32>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> {
  // expected-error @below {{has block = [128]; it must be rows and columns}}
  %y = "gemm.scale"(%x, %s) {block = array<i64: 128>} : (tensor<?x?xi8>, tensor<?x?xf32>) -> tensor<?x?xf32>
  %c = "gemm.matmul"(%y, %b) : (tensor<?x?xf32>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

func.func @f(%x: tensor<?x?xi8>, %s: tensor<?x?xf32>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> {
  // expected-error @below {{has block = [0, 128]; it must be rows and columns, each from 1 to 2^31 - 1, or -1}}
  %y = "gemm.scale"(%x, %s) {block = array<i64: 0, 128>} : (tensor<?x?xi8>, tensor<?x?xf32>) -> tensor<?x?xf32>
  %c = "gemm.matmul"(%y, %b) : (tensor<?x?xf32>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

func.func @f(%x: tensor<?x?xi8>, %s: tensor<?x?xf32>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> {
  // expected-error @below {{has a block of 40 along K, which no instruction can honour; it must be a multiple of 16, such as 32 or 48, or -1}}
  %y = "gemm.scale"(%x, %s) {block = array<i64: 1, 40>} : (tensor<?x?xi8>, tensor<?x?xf32>) -> tensor<?x?xf32>
  %c = "gemm.matmul"(%y, %b) : (tensor<?x?xf32>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

func.func @f(%a: tensor<?x?xf16>, %x: tensor<?x?xi8>, %s: tensor<?x?xf32>) -> tensor<?x?xf32> {
  // expected-error @below {{has a block of 1 along K, which no instruction can honour; it must be a multiple of 16, such as 16, or -1}}
  %y = "gemm.scale"(%x, %s) {block = array<i64: 1, 128>} : (tensor<?x?xi8>, tensor<?x?xf32>) -> tensor<?x?xf32>
  %c = "gemm.matmul"(%a, %y) : (tensor<?x?xf16>, tensor<?x?xf32>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

func.func @f(%x: tensor<?x?xi8>, %s: tensor<?x?xi8>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> {
  // expected-error @below {{has scales of i8; the types are f16, bf16, f32, f8E4M3FN, f8E8M0FNU}}
  %y = "gemm.scale"(%x, %s) {block = array<i64: 1, 128>} : (tensor<?x?xi8>, tensor<?x?xi8>) -> tensor<?x?xf32>
  %c = "gemm.matmul"(%y, %b) : (tensor<?x?xf32>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

func.func @f(%x: tensor<256x512xi8>, %s: tensor<4x256xf32>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> {
  // expected-error @below {{has scales of shape [4, 256]; block = [1, 128] over [256, 512] needs [256, 4]}}
  %y = "gemm.scale"(%x, %s) {block = array<i64: 1, 128>} : (tensor<256x512xi8>, tensor<4x256xf32>) -> tensor<256x512xf32>
  %c = "gemm.matmul"(%y, %b) : (tensor<256x512xf32>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

func.func @f(%x: tensor<?x?xi8>, %s: tensor<?xf32>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> {
  // expected-error @below {{has scales of shape [?]; block = [1, -1] over [?, ?] needs [?, 1]}}
  %y = "gemm.scale"(%x, %s) {block = array<i64: 1, -1>} : (tensor<?x?xi8>, tensor<?xf32>) -> tensor<?x?xf32>
  %c = "gemm.matmul"(%y, %b) : (tensor<?x?xf32>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

func.func @f(%x: tensor<?x?xi8>, %s: tensor<?x?x?xf32>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> {
  // expected-error @below {{has scales of shape [?, ?, ?]; block = [1, 128] over [?, ?] needs [?, ?]}}
  %y = "gemm.scale"(%x, %s) {block = array<i64: 1, 128>} : (tensor<?x?xi8>, tensor<?x?x?xf32>) -> tensor<?x?xf32>
  %c = "gemm.matmul"(%y, %b) : (tensor<?x?xf32>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

func.func @f(%x: tensor<?x?xi8>, %s: f32, %b: tensor<?x?xf16>) -> tensor<?x?xf32> {
  // expected-error @below {{has one scale for block = [1, -1]; that needs block = [-1, -1]}}
  %y = "gemm.scale"(%x, %s) {block = array<i64: 1, -1>} : (tensor<?x?xi8>, f32) -> tensor<?x?xf32>
  %c = "gemm.matmul"(%y, %b) : (tensor<?x?xf32>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

// expected-error @below {{has one element for each block, (m, ceildiv(k, 128)), so the other types make its shape [?, 2]}}
func.func @f(%x: tensor<?x?xi8>, %s: tensor<?x4xf32>, %b: tensor<256x?xf16>) -> tensor<?x?xf32> {
  %y = "gemm.scale"(%x, %s) {block = array<i64: 1, 128>} : (tensor<?x?xi8>, tensor<?x4xf32>) -> tensor<?x?xf32>
  %c = "gemm.matmul"(%y, %b) : (tensor<?x?xf32>, tensor<256x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

// expected-error @below {{so the other types make its shape [?, ?]}}
func.func @f(%x: tensor<?x?xi8>, %s: tensor<?x4xf32>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> {
  %y = "gemm.scale"(%x, %s) {block = array<i64: 1, 128>} : (tensor<?x?xi8>, tensor<?x4xf32>) -> tensor<?x?xf32>
  %c = "gemm.matmul"(%y, %b) : (tensor<?x?xf32>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

// expected-error @below {{'gemm.shape_hint' makes ceildiv(k, 128) 4, but a type makes it 2}}
func.func @f(%x: tensor<?x?xi8>, %s: tensor<?x?xf32> {gemm.shape_hint = array<i64: 8, 4>}, %b: tensor<256x?xf16>) -> tensor<?x?xf32> {
  %y = "gemm.scale"(%x, %s) {block = array<i64: 1, 128>} : (tensor<?x?xi8>, tensor<?x?xf32>) -> tensor<?x?xf32>
  %c = "gemm.matmul"(%y, %b) : (tensor<?x?xf32>, tensor<256x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

func.func @f(%x: tensor<?x?xi8>, %s: tensor<?x?xf32>, %z: f64, %b: tensor<?x?xf16>) -> tensor<?x?xf32> {
  // expected-error @below {{has zeros of f64; the types are f16, bf16, f32, i8, ui8, i16, ui16, i32, ui32}}
  %y = "gemm.scale"(%x, %s, %z) {block = array<i64: 1, 128>} : (tensor<?x?xi8>, tensor<?x?xf32>, f64) -> tensor<?x?xf32>
  %c = "gemm.matmul"(%y, %b) : (tensor<?x?xf32>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

func.func @f(%x: tensor<?x?xi8>, %s: f32, %z: tensor<?x?xi8>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> {
  // expected-error @below {{has zeros of shape [?, ?]; they must be a scalar, or have the scales' shape []}}
  %y = "gemm.scale"(%x, %s, %z) {block = array<i64: -1, -1>} : (tensor<?x?xi8>, f32, tensor<?x?xi8>) -> tensor<?x?xf32>
  %c = "gemm.matmul"(%y, %b) : (tensor<?x?xf32>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

func.func @f(%x: tensor<?x?xi8>, %s: tensor<?x?xf32>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> {
  %y = "gemm.scale"(%x, %s) {block = array<i64: 1, 128>} : (tensor<?x?xi8>, tensor<?x?xf32>) -> tensor<?x?xf32>
  %c = "gemm.matmul"(%y, %b) : (tensor<?x?xf32>, tensor<?x?xf16>) -> tensor<?x?xf32>
  // expected-error @below {{'arith.addf' reads a scaled value}}
  %w = arith.addf %c, %y : tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

func.func @f(%x: tensor<?x?xi8>, %s: tensor<?x?xf32>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> {
  %y = "gemm.scale"(%x, %s) {block = array<i64: 1, 128>} : (tensor<?x?xi8>, tensor<?x?xf32>) -> tensor<?x?xf32>
  %c = "gemm.matmul"(%y, %b) : (tensor<?x?xf32>, tensor<?x?xf16>) -> tensor<?x?xf32>
  // expected-error @below {{'gemm.scale' is legal only on the way into the product}}
  %w = "gemm.scale"(%c, %s) {block = array<i64: 1, 128>} : (tensor<?x?xf32>, tensor<?x?xf32>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

func.func @f(%x: tensor<?x?xi8>, %s: tensor<?x?xf32>, %t: f32, %b: tensor<?x?xf16>) -> tensor<?x?xf32> {
  %u = "gemm.scale"(%x, %s) {block = array<i64: 1, 128>} : (tensor<?x?xi8>, tensor<?x?xf32>) -> tensor<?x?xf32>
  // expected-error @below {{has zeros, but its source is scaled; only the innermost may have them}}
  %y = "gemm.scale"(%u, %t, %t) {block = array<i64: -1, -1>} : (tensor<?x?xf32>, f32, f32) -> tensor<?x?xf32>
  %c = "gemm.matmul"(%y, %b) : (tensor<?x?xf32>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

// expected-error @below {{is read both as (m, 1) and as (m, n); pass it as two arguments}}
func.func @f(%x: tensor<?x?xi8>, %s: tensor<?x?xf32>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> {
  %y = "gemm.scale"(%x, %s) {block = array<i64: 1, -1>} : (tensor<?x?xi8>, tensor<?x?xf32>) -> tensor<?x?xf32>
  %p = "gemm.matmul"(%y, %b) : (tensor<?x?xf32>, tensor<?x?xf16>) -> tensor<?x?xf32>
  %c = arith.addf %p, %s : tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

!x = tensor<256x256xf8E4M3FN>
!s = tensor<256x8xf8E8M0FNU>
func.func @f(%x: !x, %s: !s) {
  // expected-error @below {{needs [2, 1024]}}
  %0 = "gemm.scale"(%x, %s) {block = array<i64: 1, 32>, swizzled = true} : (!x, !s) -> tensor<256x256xf32>
  return
}

// -----

!x = tensor<256x256xf8E4M3FN>
!s = tensor<2x1024xf8E8M0FNU>
func.func @f(%x: !x, %s: !s) {
  // expected-error @below {{swizzled scales serve one row or column each, and some of K}}
  %0 = "gemm.scale"(%x, %s) {block = array<i64: 32, 32>, swizzled = true} : (!x, !s) -> tensor<256x256xf32>
  return
}
