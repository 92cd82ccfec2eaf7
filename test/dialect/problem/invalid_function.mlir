// RUN: gemm-opt %s --split-input-file --verify-diagnostics

%x = arith.constant dense<1.0> : tensor<4x4xf32>
// expected-error @below {{must be inside a 'func.func'}}
%t = "gemm.transpose"(%x) : (tensor<4x4xf32>) -> tensor<4x4xf32>

// -----

// expected-error @below {{the function has 2 blocks; it must have one}}
func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  cf.br ^exit
^exit:
  return %c : tensor<?x?xf32>
}

// -----

func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  // expected-error @below {{the function ends in 'llvm.unreachable', not in 'return'}}
  llvm.unreachable
}

// -----

// expected-error @below {{the function has no 'gemm.matmul'; it needs one}}
func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>) -> tensor<?x?xf16> {
  %c = "gemm.transpose"(%a) : (tensor<?x?xf16>) -> tensor<?x?xf16>
  return %c : tensor<?x?xf16>
}

// -----

func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  // expected-error @below {{is one of several products, and no result needs its elements}}
  %d = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  // expected-error @below {{'tensor.cast' is not allowed beside a product}}
  %y = tensor.cast %c : tensor<?x?xf32> to tensor<4x4xf32>
  return %c : tensor<?x?xf32>
}

// -----

func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>, %i: i32) -> tensor<?x?xf32> {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  // expected-error @below {{'arith.index_cast' is not supported: no value has type index}}
  %y = arith.index_cast %i : i32 to index
  return %c : tensor<?x?xf32>
}

// -----

func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  // expected-error @below {{the result of 'arith.constant' has element type index}}
  %y = arith.constant 0 : index
  return %c : tensor<?x?xf32>
}

// -----

func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  // expected-error @below {{the result of 'arith.constant' has type vector<4xf32>; it must be a scalar, or a tensor}}
  %y = arith.constant dense<0.0> : vector<4xf32>
  return %c : tensor<?x?xf32>
}

// -----

func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  // expected-error @below {{'arith.truncf' is not supported on f8E5M2; write 'gemm.convert', which saturates}}
  %y = arith.truncf %c : tensor<?x?xf32> to tensor<?x?xf8E5M2>
  return %c : tensor<?x?xf32>
}

// -----

func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  // expected-error @below {{a tensor constant must hold one repeated value}}
  %y = arith.constant dense<[1.0, 2.0]> : tensor<2xf32>
  return %c : tensor<?x?xf32>
}

// -----

func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  // expected-error @below {{'arith.truncf' with a rounding mode is not supported}}
  %y = arith.truncf %c upward : tensor<?x?xf32> to tensor<?x?xf16>
  return %c : tensor<?x?xf32>
}

// -----

// expected-error @below {{the function has no result}}
func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>) {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return
}

// -----

func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>) -> (tensor<?x?xf32>, tensor<?x?xf16>) {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  // expected-error @below {{result 1 is an argument as it is}}
  return %c, %a : tensor<?x?xf32>, tensor<?x?xf16>
}

// -----

func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  %t = "gemm.transpose"(%c) : (tensor<?x?xf32>) -> tensor<?x?xf32>
  // expected-error @below {{'arith.addf' combines values along (m, n) and (n, m), but an axis must meet itself}}
  %y = arith.addf %c, %t : tensor<?x?xf32>
  return %y : tensor<?x?xf32>
}

// -----

func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  %t = "gemm.transpose"(%c) : (tensor<?x?xf32>) -> tensor<?x?xf32>
  // expected-error @below {{has a source of shape (m, n); block = [1, 1] over (n, m) needs (n, m)}}
  %y = "gemm.broadcast"(%c, %t) {dims = array<i64: 0, 1>} : (tensor<?x?xf32>, tensor<?x?xf32>) -> tensor<?x?xf32>
  return %y : tensor<?x?xf32>
}

// -----

func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>, %x: tensor<?x?x?xf32>) -> tensor<?x?x?xf32> {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  // expected-error @below {{has dims = [0, 1] for a value that depends on the product, which can only gain a batch axis}}
  %y = "gemm.broadcast"(%c, %x) {dims = array<i64: 0, 1>} : (tensor<?x?xf32>, tensor<?x?x?xf32>) -> tensor<?x?x?xf32>
  return %y : tensor<?x?x?xf32>
}

// -----

// expected-error @below {{tensor<5xf32> makes n 5, but another type makes it 4}}
func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x4xf16>, %v: tensor<5xf32>) -> tensor<?x?xf32> {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x4xf16>) -> tensor<?x?xf32>
  %y = "gemm.broadcast"(%v, %c) {dims = array<i64: 1>} : (tensor<5xf32>, tensor<?x?xf32>) -> tensor<?x?xf32>
  %s = arith.addf %c, %y : tensor<?x?xf32>
  return %s : tensor<?x?xf32>
}

// -----

// The product of a matrix with itself ties its rows to its columns.
// expected-error @below {{tensor<4x8xf16> makes m 8, but another type makes it 4}}
func.func @f(%a: tensor<4x8xf16>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> {
  %t = "gemm.transpose"(%a) : (tensor<4x8xf16>) -> tensor<?x?xf16>
  %c = "gemm.matmul"(%t, %t) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}
