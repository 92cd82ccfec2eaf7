// RUN: gemm-opt %s --split-input-file --verify-diagnostics

!m = tensor<?x?xf32>
func.func @f(%a: !m, %b: !m) -> (!m, !m) {
  %c = "gemm.matmul"(%a, %b) : (!m, !m) -> !m
  %0 = "gemm.slice"(%c) {part = array<i64: 0, 0>, parts = array<i64: 1, 2>} : (!m) -> !m
  // expected-error @below {{splits n into 3, but another splits n into 2}}
  %1 = "gemm.slice"(%c) {part = array<i64: 0, 0>, parts = array<i64: 1, 3>} : (!m) -> !m
  return %0, %1 : !m, !m
}

// -----

!m = tensor<?x?xf32>
func.func @f(%a: !m, %b: !m) -> !m {
  %c = "gemm.matmul"(%a, %b) : (!m, !m) -> !m
  %0 = "gemm.slice"(%c) {part = array<i64: 0, 0>, parts = array<i64: 1, 2>} : (!m) -> !m
  // expected-error @below {{splits what comes of another split}}
  %1 = "gemm.slice"(%0) {part = array<i64: 0, 0>, parts = array<i64: 1, 2>} : (!m) -> !m
  return %1 : !m
}

// -----

!m = tensor<?x?xf32>
func.func @f(%a: !m, %b: !m) -> !m {
  %c = "gemm.matmul"(%a, %b) : (!m, !m) -> !m
  // expected-error @below {{works on the full width of a product that is also split}}
  %0 = "gemm.slice"(%c) {offset = array<i64: 0, 0>, step = array<i64: 2, 1>} : (!m) -> !m
  %1 = "gemm.slice"(%0) {part = array<i64: 0, 0>, parts = array<i64: 1, 2>} : (!m) -> !m
  return %1 : !m
}

// -----

!m = tensor<?x?xf32>
func.func @f(%a: !m, %b: !m) -> !m {
  %c = "gemm.matmul"(%a, %b) : (!m, !m) -> !m
  %0 = "gemm.slice"(%c) {part = array<i64: 0, 0>, parts = array<i64: 1, 2>} : (!m) -> !m
  %1 = "gemm.reduce"(%0) {kind = "sum", block = array<i64: 1, -1>} : (!m) -> !m
  // expected-error @below {{works on the full width of a product that is also split}}
  %2 = "gemm.broadcast"(%1, %c) {dims = array<i64: 0, 1>, block = array<i64: 1, -1>} : (!m, !m) -> !m
  return %2 : !m
}

// -----

!m = tensor<?x?xf32>
func.func @f(%a: !m, %q: tensor<?x192xf16>, %s: !m) -> !m {
  %b = "gemm.scale"(%q, %s) {block = array<i64: 128, 128>} : (tensor<?x192xf16>, !m) -> !m
  %c = "gemm.matmul"(%a, %b) : (!m, !m) -> !m
  // expected-error @below {{n is 192, but the function assumes that n // 2 is a multiple of 128}}
  %0 = "gemm.slice"(%c) {part = array<i64: 0, 0>, parts = array<i64: 1, 2>} : (!m) -> !m
  return %0 : !m
}
