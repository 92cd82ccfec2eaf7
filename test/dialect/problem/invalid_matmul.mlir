// RUN: gemm-opt %s --split-input-file --verify-diagnostics

func.func @f(%a: tensor<?xf16>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> {
  // expected-error @below {{needs a tensor of rank 2 to 3 as its left operand, not tensor<?xf16>}}
  %c = "gemm.matmul"(%a, %b) : (tensor<?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

func.func @f(%a: tensor<?x?xf16>, %b: memref<?x?xf16>) -> tensor<?x?xf32> {
  // expected-error @below {{needs a tensor of rank 2 to 3 as its right operand, not memref<?x?xf16>}}
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, memref<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>) -> tensor<*xf32> {
  // expected-error @below {{needs a tensor of rank 2 to 3 as its result, not tensor<*xf32>}}
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<*xf32>
  return %c : tensor<*xf32>
}

// -----

func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xi32>) -> tensor<?x?xf32> {
  // expected-error @below {{cannot multiply f16 x i32; the operand types are f16, bf16, f32, f64, f8E4M3FN, f8E5M2, i8, ui8, i4, ui4, f4E2M1FN, !gemm.nf4, i1}}
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xi32>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>) -> tensor<?x?xf16> {
  // expected-error @below {{gives f32, not f16}}
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf16>
  return %c : tensor<?x?xf16>
}

// -----

func.func @f(%a: tensor<?x8xf16>, %b: tensor<16x?xf16>) -> tensor<?x?xf32> {
  // expected-error @below {{has 8 columns on the left and 16 rows on the right}}
  %c = "gemm.matmul"(%a, %b) : (tensor<?x8xf16>, tensor<16x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

func.func @f(%a: tensor<2x?x?xf16>, %b: tensor<3x?x?xf16>) -> tensor<?x?x?xf32> {
  // expected-error @below {{has a batch of 2 on the left and 3 on the right}}
  %c = "gemm.matmul"(%a, %b) : (tensor<2x?x?xf16>, tensor<3x?x?xf16>) -> tensor<?x?x?xf32>
  return %c : tensor<?x?x?xf32>
}

// -----

func.func @f(%a: tensor<4x?xf16>, %b: tensor<?x?xf16>) -> tensor<5x?xf32> {
  // expected-error @below {{gives tensor<4x?xf32>, not tensor<5x?xf32>}}
  %c = "gemm.matmul"(%a, %b) : (tensor<4x?xf16>, tensor<?x?xf16>) -> tensor<5x?xf32>
  return %c : tensor<5x?xf32>
}

// -----

func.func @f(%a: tensor<?x?xf16>, %b: tensor<2x?x?xf16>) -> tensor<?x?xf32> {
  // expected-error @below {{gives tensor<2x?x?xf32>, not tensor<?x?xf32>}}
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<2x?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

func.func @f(%a: tensor<?x?xbf16>, %b: tensor<?x?xbf16>) -> tensor<?x?xf32> {
  // expected-error @below {{does not support acc = "f16"; bf16 x bf16 sums in "f32"; "f16" needs f16 or fp8 on both sides}}
  %c = "gemm.matmul"(%a, %b) {acc = "f16"} : (tensor<?x?xbf16>, tensor<?x?xbf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> {
  // expected-error @below {{does not support op = "xor_popc"}}
  %c = "gemm.matmul"(%a, %b) {op = "xor_popc"} : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> {
  // expected-error @below {{does not support precision = "tf32"}}
  %c = "gemm.matmul"(%a, %b) {precision = "tf32"} : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> {
  // expected-error @below {{needs true or false for 'fast_accum', not 1 : i64}}
  %c = "gemm.matmul"(%a, %b) {fast_accum = 1} : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> {
  // expected-error @below {{has no attribute 'alpha'; its attributes: op, acc, precision, fast_accum}}
  %c = "gemm.matmul"(%a, %b) {alpha = 2.0} : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

func.func @fast_accum_with_nothing_to_promote(%a: tensor<?x?xf16>) -> tensor<?x?xf32> {
  // expected-error @below {{does not support fast_accum on f16 x f16}}
  %c = "gemm.matmul"(%a, %a) {fast_accum = true} : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

// expected-error @below {{some results have a batch axis and some do not}}
func.func @mixed_ranks(%a: tensor<?x?xf16>, %like: tensor<?x?x?xf32>) -> (tensor<?x?xf32>, tensor<?x?x?xf32>) {
  %c = "gemm.matmul"(%a, %a) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  %d = "gemm.broadcast"(%c, %like) {dims = array<i64: 1, 2>} : (tensor<?x?xf32>, tensor<?x?x?xf32>) -> tensor<?x?x?xf32>
  return %c, %d : tensor<?x?xf32>, tensor<?x?x?xf32>
}
