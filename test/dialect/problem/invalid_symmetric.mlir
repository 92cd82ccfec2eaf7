// RUN: gemm-opt %s --split-input-file --verify-diagnostics

func.func @not_square(%a: tensor<8x16xf16>, %b: tensor<16x4xf16>) -> tensor<8x4xf32> {
  // expected-error @below {{is symmetric, but has 8 rows and 4 columns; they must be equal}}
  %c = "gemm.matmul"(%a, %b) {symmetric = true} : (tensor<8x16xf16>, tensor<16x4xf16>) -> tensor<8x4xf32>
  return %c : tensor<8x4xf32>
}

// -----

func.func @grouped(%a: tensor<?x?xf16>, %ends: tensor<?xi32>) -> tensor<?x?x?xf32> {
  // expected-error @below {{cannot be symmetric; only a 'gemm.matmul' can}}
  %c = "gemm.grouped_matmul"(%a, %a, %ends) {symmetric = true}
      : (tensor<?x?xf16>, tensor<?x?xf16>, tensor<?xi32>) -> tensor<?x?x?xf32>
  return %c : tensor<?x?x?xf32>
}

// -----

func.func @direct(%c: memref<?x?xf16, strided<[?, 1]>>, %at: i32, %value: f16) {
  %t = "gemm.splat"(%value) : (f16) -> tensor<16x16xf16>
  // expected-error @below {{has a 'triangle', so it must store a matrix, and not be direct}}
  "gemm.store"(%t, %c, %at, %at) {dims = array<i64: 0, 1>, direct = true, triangle = "lower"}
      : (tensor<16x16xf16>, memref<?x?xf16, strided<[?, 1]>>, i32, i32) -> ()
  return
}
