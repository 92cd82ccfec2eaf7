// RUN: gemm-opt %s --split-input-file --verify-diagnostics

!m = tensor<?x?xf32>
func.func @f(%x: !m) {
  // expected-error @below {{needs either 'offset' and 'step', or 'part' and 'parts'}}
  %0 = "gemm.slice"(%x) {step = array<i64: 1, 2>, parts = array<i64: 1, 2>} : (!m) -> !m
  return
}

// -----

!m = tensor<?x?xf32>
func.func @f(%x: !m) {
  // expected-error @below {{has step = [1, 3]; it must be rows and columns, each one of 1, 2, 4, 8}}
  %0 = "gemm.slice"(%x) {offset = array<i64: 0, 0>, step = array<i64: 1, 3>} : (!m) -> !m
  return
}

// -----

!m = tensor<?x?xf32>
func.func @f(%x: !m) {
  // expected-error @below {{has offset = [0, 2]; it must be rows and columns, each from 0 and below step = [1, 2]}}
  %0 = "gemm.slice"(%x) {offset = array<i64: 0, 2>, step = array<i64: 1, 2>} : (!m) -> !m
  return
}

// -----

!m = tensor<?x?xf32>
func.func @f(%x: !m) {
  // expected-error @below {{has parts = [2, 2]; it must be rows and columns, one of them 1 and the other from 2 to 4}}
  %0 = "gemm.slice"(%x) {part = array<i64: 0, 0>, parts = array<i64: 2, 2>} : (!m) -> !m
  return
}

// -----

!m = tensor<?x?xf32>
func.func @f(%x: !m) {
  // expected-error @below {{has part = [0, 2]}}
  %0 = "gemm.slice"(%x) {part = array<i64: 0, 2>, parts = array<i64: 1, 2>} : (!m) -> !m
  return
}

// -----

!m = tensor<?x?xf32>
func.func @f(%x: tensor<4x6xf32>) {
  // expected-error @below {{divides dimension 1 by 4, but it has 6 elements}}
  %0 = "gemm.slice"(%x) {offset = array<i64: 0, 0>, step = array<i64: 1, 4>} : (tensor<4x6xf32>) -> !m
  return
}

// -----

func.func @f(%x: tensor<4x6xf32>) {
  // expected-error @below {{gives tensor<4x3xf32>, not tensor<4x6xf32>}}
  %0 = "gemm.slice"(%x) {offset = array<i64: 0, 0>, step = array<i64: 1, 2>} : (tensor<4x6xf32>) -> tensor<4x6xf32>
  return
}

// -----

!m = tensor<?x?xf32>
func.func @f(%a: !m, %b: !m) -> !m {
  %c = "gemm.matmul"(%a, %b) : (!m, !m) -> !m
  // expected-error @below {{takes a value that does not depend on the product}}
  %0 = "gemm.slice"(%a) {offset = array<i64: 0, 0>, step = array<i64: 1, 2>} : (!m) -> !m
  return %c : !m
}

// -----

!m = tensor<?x?xf32>
func.func @f(%a: !m, %b: !m) -> !m {
  %c = "gemm.matmul"(%a, %b) : (!m, !m) -> !m
  %0 = "gemm.slice"(%c) {offset = array<i64: 0, 0>, step = array<i64: 1, 4>} : (!m) -> !m
  // expected-error @below {{leaves one element in 16 of the product's along dimension 1}}
  %1 = "gemm.slice"(%0) {offset = array<i64: 0, 0>, step = array<i64: 1, 4>} : (!m) -> !m
  return %1 : !m
}

// -----

!m = tensor<?x?xf32>
func.func @f(%a: !m, %b: !m) -> !m {
  %c = "gemm.matmul"(%a, %b) : (!m, !m) -> !m
  %0 = "gemm.reduce"(%c) {kind = "sum", block = array<i64: 1, -1>} : (!m) -> !m
  // expected-error @below {{divides dimension 1 by 2, but it is reduced to one element}}
  %1 = "gemm.slice"(%0) {offset = array<i64: 0, 0>, step = array<i64: 1, 2>} : (!m) -> !m
  return %1 : !m
}

// -----

!m = tensor<?x?xf32>
func.func @f(%a: !m, %b: !m) -> !m {
  %c = "gemm.matmul"(%a, %b) : (!m, !m) -> !m
  %0 = "gemm.slice"(%c) {offset = array<i64: 0, 0>, step = array<i64: 1, 2>} : (!m) -> !m
  %1 = "gemm.slice"(%c) {offset = array<i64: 0, 0>, step = array<i64: 2, 1>} : (!m) -> !m
  // expected-error @below {{combines shapes (m, n // 2) and (m // 2, n)}}
  %2 = arith.addf %0, %1 : !m
  return %2 : !m
}

// -----

!m = tensor<?x?xf32>
func.func @f(%a: !m, %b: tensor<4x6xf32>) -> !m {
  %c = "gemm.matmul"(%a, %b) : (!m, tensor<4x6xf32>) -> !m
  // expected-error @below {{n is 6, but the function assumes that n is a multiple of 4, as a step of 4 needs}}
  %0 = "gemm.slice"(%c) {offset = array<i64: 0, 0>, step = array<i64: 1, 4>} : (!m) -> !m
  return %0 : !m
}

// -----

!m = tensor<?x?xf32>
// expected-error @below {{is read both as (m, n // 2) and as (m, n)}}
func.func @f(%a: !m, %b: !m, %d: !m) -> (!m, !m) {
  %c = "gemm.matmul"(%a, %b) : (!m, !m) -> !m
  %0 = "gemm.slice"(%c) {offset = array<i64: 0, 0>, step = array<i64: 1, 2>} : (!m) -> !m
  %1 = arith.addf %0, %d : !m
  %2 = arith.addf %c, %d : !m
  return %1, %2 : !m, !m
}

// -----

!m = tensor<?x?xf32>
!b = tensor<?x?x?xf32>
func.func @f(%a: !b, %b: !m) -> !m {
  %c = "gemm.matmul"(%a, %b) : (!b, !m) -> !b
  %0 = "gemm.reduce"(%c) {kind = "sum", block = array<i64: 1, -1>} : (!b) -> !m
  // expected-error @below {{needs rows and columns, but its source runs along (batch, m)}}
  %1 = "gemm.slice"(%0) {offset = array<i64: 0, 0>, step = array<i64: 1, 2>} : (!m) -> !m
  return %1 : !m
}
