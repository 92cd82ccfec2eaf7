// RUN: gemm-opt %s --split-input-file --verify-diagnostics

func.func @f(%x: tensor<?x?xf16>) {
  // expected-error @below {{cannot reduce f16; the types are f32, f64, i32, i64}}
  %0 = "gemm.reduce"(%x) {kind = "sum", block = array<i64: 2, 2>} : (tensor<?x?xf16>) -> tensor<?x?xf16>
  return
}

// -----

!m = tensor<?x?xf32>
func.func @f(%x: !m) {
  // expected-error @below {{has kind = 'prod'; it must be one of sum, max, min, mean, logsumexp}}
  %0 = "gemm.reduce"(%x) {kind = "prod", block = array<i64: 2, 2>} : (!m) -> !m
  return
}

// -----

!m = tensor<?x?xf32>
func.func @f(%x: !m) {
  // expected-error @below {{a mean is of floats over whole axes}}
  %0 = "gemm.reduce"(%x) {kind = "mean", block = array<i64: 2, 2>} : (!m) -> !m
  return
}

// -----

!m = tensor<?x?xf32>
func.func @f(%x: !m) {
  // expected-error @below {{has block = [2] for a source of rank 2; it needs 2 entries}}
  %0 = "gemm.reduce"(%x) {kind = "sum", block = array<i64: 2>} : (!m) -> !m
  return
}

// -----

!m = tensor<?x?xf32>
func.func @f(%x: !m) {
  // expected-error @below {{each entry must be a power of two up to 128, or -1}}
  %0 = "gemm.reduce"(%x) {kind = "sum", block = array<i64: 1, 256>} : (!m) -> !m
  return
}

// -----

!m = tensor<?x?xf32>
func.func @f(%x: tensor<4x6xf32>) {
  // expected-error @below {{divides dimension 1 by 4, but it has 6 elements}}
  %0 = "gemm.reduce"(%x) {kind = "sum", block = array<i64: 4, 4>, exact = true} : (tensor<4x6xf32>) -> !m
  return
}

// -----

func.func @f(%x: tensor<4x6xf32>) {
  // expected-error @below {{gives tensor<1x2xf32>, not tensor<1x1xf32>}}
  %0 = "gemm.reduce"(%x) {kind = "sum", block = array<i64: 4, 4>} : (tensor<4x6xf32>) -> tensor<1x1xf32>
  return
}

// -----

func.func @f(%x: tensor<4x6xf32>) {
  // expected-error @below {{gives tensor<f32>, not tensor<1xf32>}}
  %0 = "gemm.reduce"(%x) {kind = "sum", block = array<i64: -1, -1>} : (tensor<4x6xf32>) -> tensor<1xf32>
  return
}

// -----

!m = tensor<?x?xf32>
!b = tensor<?x?x?xf32>
func.func @f(%a: !b, %b: !m) -> !b {
  %c = "gemm.matmul"(%a, %b) : (!b, !m) -> !b
  // expected-error @below {{divides dimension 0 by 2, but that is a leading axis of the product}}
  %0 = "gemm.reduce"(%c) {kind = "sum", block = array<i64: 2, 1, 1>} : (!b) -> !b
  return %0 : !b
}

// -----

!m = tensor<?x?xf32>
!v = tensor<?xf32>
func.func @f(%a: !m, %b: !m) -> !v {
  %c = "gemm.matmul"(%a, %b) : (!m, !m) -> !m
  %0 = "gemm.reduce"(%c) {kind = "sum", block = array<i64: 1, -1>} : (!m) -> !v
  %1 = "gemm.reduce"(%c) {kind = "sum", block = array<i64: -1, 1>} : (!m) -> !v
  // expected-error @below {{combines values along (m) and (n)}}
  %2 = arith.addf %0, %1 : !v
  return %2 : !v
}

// -----

!m = tensor<?x?xf32>
!v = tensor<?xf32>
func.func @f(%a: !m, %b: !m) -> !m {
  %c = "gemm.matmul"(%a, %b) : (!m, !m) -> !m
  %0 = "gemm.reduce"(%c) {kind = "sum", block = array<i64: 1, -1>} : (!m) -> !v
  // expected-error @below {{has a source of shape (m); block = [1] over (m, n) needs (n)}}
  %1 = "gemm.broadcast"(%0, %c) {dims = array<i64: 1>} : (!v, !m) -> !m
  return %1 : !m
}

// -----

!m = tensor<?x?xf32>
func.func @f(%a: !m, %b: !m) -> !m {
  %c = "gemm.matmul"(%a, %b) : (!m, !m) -> !m
  %0 = "gemm.reduce"(%c) {kind = "sum", block = array<i64: 1, 32>} : (!m) -> !m
  // expected-error @below {{has a source of shape (m, n // 32); block = [1, 64] over (m, n) needs (m, n // 64)}}
  %1 = "gemm.broadcast"(%0, %c) {dims = array<i64: 0, 1>, block = array<i64: 1, 64>} : (!m, !m) -> !m
  return %1 : !m
}

// -----

!m = tensor<?x?xf32>
!v = tensor<?xf32>
func.func @f(%a: !m, %b: !m) -> !m {
  %c = "gemm.matmul"(%a, %b) : (!m, !m) -> !m
  %0 = "gemm.reduce"(%c) {kind = "sum", block = array<i64: 1, -1>} : (!m) -> !v
  // expected-error @below {{spreads a reduced value, so its 'like' must depend on the product too}}
  %1 = "gemm.broadcast"(%0, %a) {dims = array<i64: 0>} : (!v, !m) -> !m
  return %1 : !m
}

// -----

!m = tensor<?x?xi32>
func.func @f(%x: !m) {
  // expected-error @below {{convert it to a float first}}
  %0 = "gemm.reduce"(%x) {kind = "logsumexp", block = array<i64: 2, 2>} : (!m) -> !m
  return
}
