// RUN: gemm-opt %s --split-input-file --verify-diagnostics

func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xi4>) -> tensor<?x?xf32> {
  // expected-error @below {{the right operand of the product is packed along dimension 1 of its argument, but K, the summed axis, is dimension 0; pack it along K and say so in gemm.packed_axis}}
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xi4>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

func.func @f(%a: tensor<?x?xi4> {gemm.packed_axis = 0}, %b: tensor<?x?xf16>) -> tensor<?x?xf32> {
  // expected-error @below {{the left operand of the product is packed along dimension 0 of its argument, but K, the summed axis, is dimension 1}}
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xi4>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

// expected-error @below {{'gemm.packed_axis' of argument 0 is 2; it must be a dimension, from 0 and below 2}}
func.func @f(%a: tensor<?x?xi4> {gemm.packed_axis = 2}, %b: tensor<?x?xf16>) -> tensor<?x?xf32> {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xi4>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

// expected-error @below {{argument 2 is a tensor of ui4, which means packed bits, so it can only be an operand of the product}}
func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>, %x: tensor<?xui4>) -> tensor<?x?xf32> {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

// expected-error @below {{argument 2 has element type i4}}
func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>, %x: i4) -> tensor<?x?xf32> {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

func.func @f(%y: tensor<?x?xi4>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> {
  %c = "gemm.matmul"(%y, %b) : (tensor<?x?xi4>, tensor<?x?xf16>) -> tensor<?x?xf32>
  // expected-error @below {{'gemm.convert' reads a packed value}}
  %w = "gemm.convert"(%y) : (tensor<?x?xi4>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

func.func @f(%x: tensor<?x?xi8>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> {
  // expected-error @below {{the result of 'arith.trunci' has element type i4}}
  %y = arith.trunci %x : tensor<?x?xi8> to tensor<?x?xi4>
  %c = "gemm.matmul"(%y, %b) : (tensor<?x?xi4>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}
