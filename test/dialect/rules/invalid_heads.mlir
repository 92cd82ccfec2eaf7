// RUN: gemm-opt %s --split-input-file --verify-diagnostics

!m = tensor<?x?xf32>
func.func @f(%a: !m, %b: !m) -> !m {
  %y = "gemm.matmul"(%a, %b) : (!m, !m) -> !m
  // expected-error @below {{has axis = 2; it is 0 for rows or 1 for columns}}
  %r = "gemm.exchange"(%y) {axis = 2, window = 8} : (!m) -> !m
  return %r : !m
}

// -----

!m = tensor<?x?xf32>
func.func @f(%a: !m, %b: !m) -> !m {
  %y = "gemm.matmul"(%a, %b) : (!m, !m) -> !m
  // expected-error @below {{window = 12}}
  %r = "gemm.exchange"(%y) {axis = 1, window = 12} : (!m) -> !m
  return %r : !m
}

// -----

!m = tensor<?x?xf32>
func.func @f(%a: !m, %b: !m) -> tensor<?x64xf32> {
  %y = "gemm.matmul"(%a, %b) : (!m, !m) -> !m
  // expected-error @below {{starts at 8; that must be a multiple of 64, so write 'gemm.span'}}
  %r = "gemm.crop"(%y) {axis = 1, ends = array<i64: 8, 72>} : (!m) -> tensor<?x64xf32>
  return %r : tensor<?x64xf32>
}

// -----

!m = tensor<?x?xf32>
func.func @f(%a: !m, %b: !m) -> tensor<?x64xf32> {
  %y = "gemm.matmul"(%a, %b) : (!m, !m) -> !m
  // expected-error @below {{has ends = [64]; it takes a start and a later stop}}
  %r = "gemm.crop"(%y) {axis = 1, ends = array<i64: 64>} : (!m) -> tensor<?x64xf32>
  return %r : tensor<?x64xf32>
}

// -----

!m = tensor<?x?xf32>
func.func @f(%a: !m, %b: !m, %v: tensor<?xf32>) -> !m {
  %y = "gemm.matmul"(%a, %b) : (!m, !m) -> !m
  // expected-error @below {{has period = [24]; it needs a power of two from 2 to 128}}
  %r = "gemm.broadcast"(%v, %y) {dims = array<i64: 1>, period = array<i64: 24>} : (tensor<?xf32>, !m) -> !m
  return %r : !m
}

// -----

!m = tensor<?x?xf32>
func.func @f(%a: !m, %b: !m, %v: tensor<8xf32>) -> !m {
  %y = "gemm.matmul"(%a, %b) : (!m, !m) -> !m
  // expected-error @below {{lays 8 elements along dimension 1, which has 16 in a period}}
  %r = "gemm.broadcast"(%v, %y) {dims = array<i64: 1>, period = array<i64: 16>} : (tensor<8xf32>, !m) -> !m
  return %r : !m
}

// -----

!m = tensor<?x?xf32>
func.func @f(%a: !m, %b: !m, %c: !m) -> !m {
  %y = "gemm.matmul"(%a, %b) : (!m, !m) -> !m
  // expected-error @below {{is legal only in the epilogue of a product; on an array in memory, write 'gemm.span'}}
  %t = "gemm.exchange"(%c) {axis = 1, window = 8} : (!m) -> !m
  %r = arith.addf %y, %t : !m
  return %r : !m
}

// -----

!m = tensor<?x?xf32>
func.func @f(%a: !m, %b: !m) -> !m {
  %y = "gemm.matmul"(%a, %b) : (!m, !m) -> !m
  %s = "gemm.slice"(%y) {offset = array<i64: 0, 0>, step = array<i64: 1, 2>} : (!m) -> !m
  // expected-error @below {{needs all the rows or all the columns of the product along its axis}}
  %r = "gemm.exchange"(%s) {axis = 1, window = 8} : (!m) -> !m
  return %r : !m
}

// -----

!m = tensor<?x?xf32>
func.func @f(%a: !m, %b: !m) -> tensor<?xf32> {
  %y = "gemm.matmul"(%a, %b) : (!m, !m) -> !m
  // expected-error @below {{cannot share a kernel with groups, a split or a total of a whole axis}}
  %t = "gemm.exchange"(%y) {axis = 1, window = 8} : (!m) -> !m
  %r = "gemm.reduce"(%t) {kind = "sum", block = array<i64: -1, 1>} : (!m) -> tensor<?xf32>
  return %r : tensor<?xf32>
}
