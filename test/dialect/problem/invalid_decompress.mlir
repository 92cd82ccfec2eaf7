// RUN: gemm-opt %s --split-input-file --verify-diagnostics

func.func @f(%w: tensor<?x32xf32>, %e: tensor<?x32xi32>) {
  // expected-error @below {{takes values of f16, bf16, f8E4M3FN, f8E5M2, i8, ui8, and metadata of i32}}
  %0 = "gemm.decompress"(%w, %e) : (tensor<?x32xf32>, tensor<?x32xi32>) -> tensor<?x64xf32>
  return
}

// -----

func.func @f(%w: tensor<24x40xf16>, %e: tensor<2x40xi32>) {
  // expected-error @below {{has metadata of shape [2, 40]; a matrix of [24, 80] needs [2, 64]}}
  %0 = "gemm.decompress"(%w, %e) : (tensor<24x40xf16>, tensor<2x40xi32>) -> tensor<24x80xf16>
  return
}

// -----

func.func @f(%w: tensor<?x3xf16>, %e: tensor<?x32xi32>, %x: tensor<6x?xf16>) -> tensor<?x?xf32> {
  // expected-error @below {{k is 6, but the function assumes that k is a multiple of 4, as 2:4 sparsity needs}}
  %0 = "gemm.decompress"(%w, %e) : (tensor<?x3xf16>, tensor<?x32xi32>) -> tensor<?x6xf16>
  %1 = "gemm.matmul"(%0, %x) : (tensor<?x6xf16>, tensor<6x?xf16>) -> tensor<?x?xf32>
  return %1 : tensor<?x?xf32>
}
