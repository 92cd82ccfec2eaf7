// RUN: gemm-opt %s --split-input-file --verify-diagnostics

func.func @f(%a: tensor<?x?xf8E8M0FNU>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> {
  // expected-error @below {{cannot multiply f8E8M0FNU x f16; the operand types are}}
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf8E8M0FNU>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

func.func @f(%a: tensor<?x?xi4>, %b: tensor<?x?xf32>) -> tensor<?x?xf32> {
  // expected-error @below {{cannot multiply i4 x f32 in f32; a packed type goes with types of at most 16 bits}}
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xi4>, tensor<?x?xf32>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

func.func @f(%a: tensor<?x?xi4>, %b: tensor<?x?xf64>) -> tensor<?x?xf64> {
  // expected-error @below {{cannot multiply i4 x f64 in f64; a packed type goes with}}
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xi4>, tensor<?x?xf64>) -> tensor<?x?xf64>
  return %c : tensor<?x?xf64>
}

// -----

func.func @f(%a: tensor<?x?xi1>, %b: tensor<?x?xi8>) -> tensor<?x?xi32> {
  // expected-error @below {{cannot multiply i1 x i8; i1 goes only with i1}}
  %c = "gemm.matmul"(%a, %b) {op = "and_popc"} : (tensor<?x?xi1>, tensor<?x?xi8>) -> tensor<?x?xi32>
  return %c : tensor<?x?xi32>
}

// -----

func.func @f(%a: tensor<?x?xi8>, %b: tensor<?x?xui8>) -> tensor<?x?xf32> {
  // expected-error @below {{gives i32, not f32}}
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xi8>, tensor<?x?xui8>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

func.func @f(%a: tensor<?x?xf64>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> {
  // expected-error @below {{gives f64, not f32}}
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf64>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

func.func @f(%a: tensor<?x?xi8>, %b: tensor<?x?xf16>) -> tensor<?x?xi32> {
  // expected-error @below {{gives f32, not i32}}
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xi8>, tensor<?x?xf16>) -> tensor<?x?xi32>
  return %c : tensor<?x?xi32>
}

// -----

func.func @f(%a: tensor<?x?xi1>, %b: tensor<?x?xi1> {gemm.packed_axis = 0}) -> tensor<?x?xi32> {
  // expected-error @below {{of i1 x i1 needs op = "xor_popc" or "and_popc"}}
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xi1>, tensor<?x?xi1>) -> tensor<?x?xi32>
  return %c : tensor<?x?xi32>
}

// -----

func.func @f(%a: tensor<?x?xi1>, %b: tensor<?x?xi1> {gemm.packed_axis = 0}) -> tensor<?x?xi32> {
  // expected-error @below {{needs op = "xor_popc" or "and_popc", not "or_popc"}}
  %c = "gemm.matmul"(%a, %b) {op = "or_popc"} : (tensor<?x?xi1>, tensor<?x?xi1>) -> tensor<?x?xi32>
  return %c : tensor<?x?xi32>
}

// -----

func.func @f(%a: tensor<?x?xi8>, %b: tensor<?x?xi8>) -> tensor<?x?xi32> {
  // expected-error @below {{does not support acc = "f16"; i8 x i8 sums in "i32"}}
  %c = "gemm.matmul"(%a, %b) {acc = "f16"} : (tensor<?x?xi8>, tensor<?x?xi8>) -> tensor<?x?xi32>
  return %c : tensor<?x?xi32>
}

// -----

func.func @f(%a: tensor<?x?xf8E4M3FN>, %b: tensor<?x?xi8>) -> tensor<?x?xf32> {
  // expected-error @below {{does not support acc = "f16"; f8E4M3FN x i8 sums in "f32"}}
  %c = "gemm.matmul"(%a, %b) {acc = "f16"} : (tensor<?x?xf8E4M3FN>, tensor<?x?xi8>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xi8>) -> tensor<?x?xf32> {
  // expected-error @below {{does not support acc = "f64"; f16 x i8 sums in "f32" or "f16"}}
  %c = "gemm.matmul"(%a, %b) {acc = "f64"} : (tensor<?x?xf16>, tensor<?x?xi8>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

func.func @f(%a: tensor<?x?xf32>, %b: tensor<?x?xf32>) -> tensor<?x?xf32> {
  // expected-error @below {{does not support precision = "bf16"; it is "tf32" or "promoted", or left out}}
  %c = "gemm.matmul"(%a, %b) {precision = "bf16"} : (tensor<?x?xf32>, tensor<?x?xf32>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

func.func @f(%a: tensor<?x?xf32>, %b: tensor<?x?xf32>) -> tensor<?x?xf32> {
  // expected-error @below {{does not support precision = "promoted" here; it needs f16 or bf16}}
  %c = "gemm.matmul"(%a, %b) {precision = "promoted"} : (tensor<?x?xf32>, tensor<?x?xf32>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

func.func @f(%a: tensor<?x?xf32>, %b: tensor<?x?xf64>) -> tensor<?x?xf64> {
  // expected-error @below {{does not support precision = "tf32" on f32 x f64}}
  %c = "gemm.matmul"(%a, %b) {precision = "tf32"} : (tensor<?x?xf32>, tensor<?x?xf64>) -> tensor<?x?xf64>
  return %c : tensor<?x?xf64>
}

// -----

func.func @f(%a: tensor<?x?xi8>, %b: tensor<?x?xi8>) -> tensor<?x?xi32> {
  // expected-error @below {{does not support fast_accum on i8 x i8; only fp8 x fp8 and}}
  %c = "gemm.matmul"(%a, %b) {fast_accum = true} : (tensor<?x?xi8>, tensor<?x?xi8>) -> tensor<?x?xi32>
  return %c : tensor<?x?xi32>
}

// -----

func.func @f(%x: tensor<?x?xi1>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> {
  // expected-error @below {{from i1; packed bits are multiplied as they are}}
  %y = arith.extui %x : tensor<?x?xi1> to tensor<?x?xi8>
  %c = "gemm.matmul"(%y, %b) : (tensor<?x?xi8>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

func.func @f(%x: tensor<?x?xi8>, %b: tensor<?x?xi8>) -> tensor<?x?xi32> {
  %y = "gemm.convert"(%x) : (tensor<?x?xi8>) -> tensor<?x?xbf16>
  // expected-error @below {{gives f32, not i32}}
  %c = "gemm.matmul"(%y, %b) : (tensor<?x?xbf16>, tensor<?x?xi8>) -> tensor<?x?xi32>
  return %c : tensor<?x?xi32>
}

// -----

func.func @f(%a: tensor<?x?xf8E4M3FN>) -> tensor<?x?xf32> {
  %c = "gemm.matmul"(%a, %a) : (tensor<?x?xf8E4M3FN>, tensor<?x?xf8E4M3FN>) -> tensor<?x?xf32>
  // expected-error @below {{'arith.addf' is not supported on f8E4M3FN; compute in f32}}
  %y = arith.addf %a, %a : tensor<?x?xf8E4M3FN>
  return %c : tensor<?x?xf32>
}

// -----

func.func @f(%a: tensor<?x?xi8>, %b: tensor<?x?xi8>) -> tensor<?x?xi64> {
  // expected-error @below {{does not support exact on a result of i64; only i32 can wrap}}
  %c = "gemm.matmul"(%a, %b) {exact = true} : (tensor<?x?xi8>, tensor<?x?xi8>) -> tensor<?x?xi64>
  return %c : tensor<?x?xi64>
}
