// RUN: gemm-opt %s --split-input-file --verify-diagnostics

func.func @f(%x: tensor<?x?xf32>) {
  // expected-error @below {{cannot convert to f8E8M0FNU; the types are f16, bf16, f32, f64, f8E4M3FN, f8E5M2, i8, ui8, i16, ui16, i32, ui32, i64, i1}}
  %0 = "gemm.convert"(%x) : (tensor<?x?xf32>) -> tensor<?x?xf8E8M0FNU>
  return
}

// -----

func.func @f(%x: ui64) {
  // expected-error @below {{cannot convert from ui64}}
  %0 = "gemm.convert"(%x) : (ui64) -> f32
  return
}

// -----

func.func @f(%x: f32) {
  // expected-error @below {{needs a tensor of rank 0 to 3 as its source, not f32}}
  %0 = "gemm.convert"(%x) : (f32) -> tensor<?x?xf16>
  return
}

// -----

func.func @f(%x: tensor<4xf32>) {
  // expected-error @below {{gives tensor<4xi8>, not tensor<5xi8>}}
  %0 = "gemm.convert"(%x) : (tensor<4xf32>) -> tensor<5xi8>
  return
}
