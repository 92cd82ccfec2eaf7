// RUN: gemm-opt %s --split-input-file --verify-diagnostics

func.func @f(%x: tensor<?xf32>, %y: tensor<?x?xf32>) {
  // expected-error @below {{needs the attribute 'dims', an array<i64: ...>}}
  %0 = "gemm.broadcast"(%x, %y) : (tensor<?xf32>, tensor<?x?xf32>) -> tensor<?x?xf32>
  return
}

// -----

func.func @f(%x: tensor<?xf32>, %y: tensor<?x?xf32>) {
  // expected-error @below {{needs an array<i64: ...> for 'dims', not [1]}}
  %0 = "gemm.broadcast"(%x, %y) {dims = [1]} : (tensor<?xf32>, tensor<?x?xf32>) -> tensor<?x?xf32>
  return
}

// -----

func.func @f(%x: tensor<?x?xf32>, %y: tensor<?x?xf32>) {
  // expected-error @below {{has block = [1, 96]; each entry must be a power of two up to 128, or -1}}
  %0 = "gemm.broadcast"(%x, %y) {dims = array<i64: 0, 1>, block = array<i64: 1, 96>} : (tensor<?x?xf32>, tensor<?x?xf32>) -> tensor<?x?xf32>
  return
}

// -----

func.func @f(%x: vector<4xf32>, %y: tensor<?x?xf32>) {
  // expected-error @below {{needs a scalar or a tensor of rank 0 to 3 as its source, not vector<4xf32>}}
  %0 = "gemm.broadcast"(%x, %y) {dims = array<i64: 1>} : (vector<4xf32>, tensor<?x?xf32>) -> tensor<?x?xf32>
  return
}

// -----

func.func @f(%x: f32, %y: f32) {
  // expected-error @below {{needs a tensor of rank 0 to 3 as its 'like', not f32}}
  %0 = "gemm.broadcast"(%x, %y) {dims = array<i64>} : (f32, f32) -> tensor<?x?xf32>
  return
}

// -----

func.func @f(%x: tensor<?xf32>, %y: tensor<?x?xf16>) {
  // expected-error @below {{keeps the element type, so gives f32, not f16}}
  %0 = "gemm.broadcast"(%x, %y) {dims = array<i64: 1>} : (tensor<?xf32>, tensor<?x?xf16>) -> tensor<?x?xf16>
  return
}

// -----

func.func @f(%x: tensor<?xf32>, %y: tensor<?x?x?xf32>) {
  // expected-error @below {{gives tensor<?x?x?xf32>, not tensor<?x?xf32>}}
  %0 = "gemm.broadcast"(%x, %y) {dims = array<i64: 1>} : (tensor<?xf32>, tensor<?x?x?xf32>) -> tensor<?x?xf32>
  return
}

// -----

func.func @f(%x: tensor<?xf32>, %y: tensor<?x?xf32>) {
  // expected-error @below {{has dims = [0, 1] for a source of rank 1}}
  %0 = "gemm.broadcast"(%x, %y) {dims = array<i64: 0, 1>} : (tensor<?xf32>, tensor<?x?xf32>) -> tensor<?x?xf32>
  return
}

// -----

func.func @f(%x: tensor<?x?xf32>, %y: tensor<?x?xf32>) {
  // expected-error @below {{has dims = [1, 0]; they must be strictly increasing}}
  %0 = "gemm.broadcast"(%x, %y) {dims = array<i64: 1, 0>} : (tensor<?x?xf32>, tensor<?x?xf32>) -> tensor<?x?xf32>
  return
}

// -----

func.func @f(%x: tensor<?xf32>, %y: tensor<?x?xf32>) {
  // expected-error @below {{has dims = [2]; they must be strictly increasing, from 0 and below the result's rank of 2}}
  %0 = "gemm.broadcast"(%x, %y) {dims = array<i64: 2>} : (tensor<?xf32>, tensor<?x?xf32>) -> tensor<?x?xf32>
  return
}

// -----

func.func @f(%x: tensor<4xf32>, %y: tensor<4x8xf32>) {
  // expected-error @below {{lays 4 elements along dimension 1, which has 8}}
  %0 = "gemm.broadcast"(%x, %y) {dims = array<i64: 1>} : (tensor<4xf32>, tensor<4x8xf32>) -> tensor<4x8xf32>
  return
}
