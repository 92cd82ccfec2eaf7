// RUN: gemm-opt %s --split-input-file --verify-diagnostics

func.func @f(%x: tensor<?x?xf32>) {
  // expected-error @below {{needs the attribute 'axis', an integer}}
  %0 = "gemm.iota"(%x) : (tensor<?x?xf32>) -> tensor<?x?xi32>
  return
}

// -----

func.func @f(%x: f32) {
  // expected-error @below {{needs a tensor of rank 1 to 3 as its 'like', not f32}}
  %0 = "gemm.iota"(%x) {axis = 0} : (f32) -> i32
  return
}

// -----

func.func @f(%x: tensor<?x?xf32>) {
  // expected-error @below {{has axis = -1; the axes are 0 to 1}}
  %0 = "gemm.iota"(%x) {axis = -1} : (tensor<?x?xf32>) -> tensor<?x?xi32>
  return
}

// -----

func.func @f(%x: tensor<?x?xf32>) {
  // expected-error @below {{gives i32, not i64}}
  %0 = "gemm.iota"(%x) {axis = 0} : (tensor<?x?xf32>) -> tensor<?x?xi64>
  return
}

// -----

func.func @f(%x: tensor<?x?xf32>) {
  // expected-error @below {{gives tensor<?x?xi32>, not tensor<?xi32>}}
  %0 = "gemm.iota"(%x) {axis = 0} : (tensor<?x?xf32>) -> tensor<?xi32>
  return
}
