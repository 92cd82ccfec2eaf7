// RUN: gemm-opt %s --split-input-file --verify-diagnostics

// expected-error @below {{argument 2 has type memref<?xf32>; it must be a scalar, or a tensor of rank 0 to 3}}
func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>, %x: memref<?xf32>) -> tensor<?x?xf32> {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

// expected-error @below {{argument 2 has type tensor<1x1x1x1xf32>}}
func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>, %x: tensor<1x1x1x1xf32>) -> tensor<?x?xf32> {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

// expected-error @below {{argument 2 has type tensor<?xf32, "sparse">}}
func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>, %x: tensor<?xf32, "sparse">) -> tensor<?x?xf32> {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

// expected-error @below {{argument 2 has element type ui64; the types are f16, bf16, f32, f64, f8E4M3FN, f8E5M2, f8E8M0FNU, i8, ui8, i16, ui16, i32, ui32, i64, i1, i4, ui4, f4E2M1FN, !gemm.nf4}}
func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>, %x: tensor<?xui64>) -> tensor<?x?xf32> {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

// expected-error @below {{argument 2 has element type index; the types are f16, bf16, f32, f64, f8E4M3FN, f8E5M2, f8E8M0FNU, i8, ui8, i16, ui16, i32, ui32, i64, i1}}
func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>, %x: index) -> tensor<?x?xf32> {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

// expected-error @below {{argument 2 is a tensor of i1, which means packed bits}}
func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>, %x: tensor<?x?xi1>) -> tensor<?x?xf32> {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

// expected-error @below {{result 0 is a tensor of i1}}
func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>) -> tensor<?x?xi1> {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  %y = arith.cmpf uno, %c, %c : tensor<?x?xf32>
  return %y : tensor<?x?xi1>
}

// -----

// expected-error @below {{result 0 has element type i128; the types are f16, bf16, f32, f64, f8E4M3FN, f8E5M2, i8, ui8, i16, ui16, i32, ui32, i64}}
func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>) -> tensor<?x?xi128> {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  %y = arith.fptosi %c : tensor<?x?xf32> to tensor<?x?xi128>
  return %y : tensor<?x?xi128>
}

// -----

// expected-error @below {{'gemm.align' of argument 0 is 12; it must be a power of two}}
func.func @f(%a: tensor<?x?xf16> {gemm.align = 12}, %b: tensor<?x?xf16>) -> tensor<?x?xf32> {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

// expected-error @below {{'gemm.align' of result 0 is 2; it must be a power of two, in bytes, and at least the element's 4}}
func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>) -> (tensor<?x?xf32> {gemm.align = 2}) {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

// expected-error @below {{argument 2 cannot have 'gemm.align'; its gemm attributes: none, as it is a scalar}}
func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>, %x: f32 {gemm.align = 4}) -> tensor<?x?xf32> {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

// expected-error @below {{argument 0 cannot have 'gemm.packed_axis'; its gemm attributes: gemm.align, gemm.shape_hint}}
func.func @f(%a: tensor<?x?xf16> {gemm.packed_axis = 0}, %b: tensor<?x?xf16>) -> tensor<?x?xf32> {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

// expected-error @below {{'gemm.shape_hint' of argument 0 is [8]; it must be an array<i64: ...> of length 2}}
func.func @f(%a: tensor<?x?xf16> {gemm.shape_hint = array<i64: 8>}, %b: tensor<?x?xf16>) -> tensor<?x?xf32> {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

// expected-error @below {{'gemm.shape_hint' of argument 0 is [8, -1]; a size must be 0 or more}}
func.func @f(%a: tensor<?x?xf16> {gemm.shape_hint = array<i64: 8, -1>}, %b: tensor<?x?xf16>) -> tensor<?x?xf32> {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

// expected-error @below {{it must agree with the static sizes of tensor<4xf32>}}
func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>, %x: tensor<4xf32> {gemm.shape_hint = array<i64: 8>}) -> tensor<?x?xf32> {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

// expected-error @below {{'gemm.shape_hint' makes k 8, but a type makes it 16}}
func.func @f(%a: tensor<?x?xf16> {gemm.shape_hint = array<i64: 4, 8>}, %b: tensor<16x?xf16>) -> tensor<?x?xf32> {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<16x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

func.func @f(%a: tensor<?x?xf16> {gemm.shape_hint = array<i64: 4, 8>}, %b: tensor<?x?xf16>) -> (tensor<?x?xf32> {gemm.shape_hint = array<i64: 5, 8>}) {
  // expected-error @below {{'gemm.shape_hint' makes m 5, but another hint makes it 4}}
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

// expected-error @below {{unknown target 'sm_70'; the targets are sm_80}}
func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> attributes {gemm.target = "sm_70"} {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

// expected-error @below {{a config has no field 'tiles'}}
func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> attributes {gemm.config = {tiles = array<i64: 64, 64, 64>}} {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

// expected-error @below {{'gemm.swapped' is false; it must be true or absent}}
func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> attributes {gemm.swapped = false} {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

// expected-error @below {{the function cannot have 'gemm.stages'; its gemm attributes: gemm.target, gemm.card, gemm.config, gemm.swapped}}
func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> attributes {gemm.stages = 3} {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}
