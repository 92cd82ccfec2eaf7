// RUN: gemm-opt %s --split-input-file --verify-diagnostics

func.func @f(%x: tensor<?x8xf16>, %i: tensor<?xi8>) {
  // expected-error @below {{needs i32 or i64 of rank 1 to 3 as its index, not tensor<?xi8>}}
  %0 = "gemm.take"(%x, %i) {axis = 0} : (tensor<?x8xf16>, tensor<?xi8>) -> tensor<?x8xf16>
  return
}

// -----

func.func @f(%x: tensor<?x8xf16>, %i: tensor<?xi32>) {
  // expected-error @below {{has axis = 2; the axes are 0 to 1}}
  %0 = "gemm.take"(%x, %i) {axis = 2} : (tensor<?x8xf16>, tensor<?xi32>) -> tensor<?x8xf16>
  return
}

// -----

func.func @f(%x: tensor<?x8xf16>, %i: tensor<4x2xi32>) {
  // expected-error @below {{gives tensor<4x2x8xf16>, not tensor<4x8xf16>}}
  %0 = "gemm.take"(%x, %i) {axis = 0} : (tensor<?x8xf16>, tensor<4x2xi32>) -> tensor<4x8xf16>
  return
}

// -----

func.func @f(%x: memref<?x8xf16>, %i: tensor<?xi32>) {
  // expected-error @below {{takes and gives only tensors, or else only memrefs}}
  %0 = "gemm.take"(%x, %i) {axis = 0} : (memref<?x8xf16>, tensor<?xi32>) -> tensor<?x8xf16>
  return
}

// -----

func.func @f(%q: tensor<?x?xi4>, %i: tensor<?xi32>, %w: tensor<?x?xf16>) -> tensor<?x?xf32> {
  // expected-error @below {{picks along the axis that is packed}}
  %0 = "gemm.take"(%q, %i) {axis = 1} : (tensor<?x?xi4>, tensor<?xi32>) -> tensor<?x?xi4>
  %1 = "gemm.matmul"(%0, %w) : (tensor<?x?xi4>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %1 : tensor<?x?xf32>
}

// -----

!q = tensor<?x128xf8E4M3FN>
!s = tensor<?x512xf8E8M0FNU>
func.func @f(%q: !q, %s: !s, %i: tensor<?xi32>, %w: tensor<128x?xf16>) -> tensor<?x?xf32> {
  %0 = "gemm.take"(%s, %i) {axis = 0} : (!s, tensor<?xi32>) -> !s
  // expected-error @below {{has swizzled scales that an index picks}}
  %1 = "gemm.scale"(%q, %0) {block = array<i64: 1, 32>, swizzled = true} : (!q, !s) -> tensor<?x128xf32>
  %2 = "gemm.matmul"(%1, %w) : (tensor<?x128xf32>, tensor<128x?xf16>) -> tensor<?x?xf32>
  return %2 : tensor<?x?xf32>
}

// -----

!f = tensor<?x?xf32>
func.func @f(%x: !f, %i: tensor<?xi32>) -> !f {
  %0 = "gemm.sweep"(%x) : (!f) -> !f
  // expected-error @below {{needs arguments as its source and its index, beside a 'gemm.sweep'}}
  %1 = "gemm.take"(%0, %i) {axis = 0} : (!f, tensor<?xi32>) -> !f
  return %1 : !f
}
