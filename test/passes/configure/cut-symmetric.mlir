// RUN: gemm-opt %s --split-input-file --gemm-cut-kernels | FileCheck %s

!h = tensor<64x64xf16>
!f = tensor<64x64xf32>

// The promise covers a matrix that is multiplied.
// CHECK: "gemm.matmul"{{.*}}{symmetric = true}
func.func @multiplied(%a: !h, %b: !h) -> !f {
  %p = "gemm.matmul"(%a, %b) {symmetric = true} : (!h, !h) -> !f
  %q = arith.truncf %p : !f to !h
  %y = "gemm.matmul"(%q, %b) : (!h, !h) -> !f
  return %y : !f
}

// -----

!h = tensor<64x64xf16>
!f = tensor<64x64xf32>

// It does not cover an array whose rows a product picks.
// CHECK: "gemm.matmul"{{.*}}{symmetric_sums = true}
func.func @gathered(%a: !h, %b: !h, %index: tensor<64xi32>) -> !f {
  %p = "gemm.matmul"(%a, %b) {symmetric = true} : (!h, !h) -> !f
  %q = arith.truncf %p : !f to !h
  %rows = "gemm.take"(%q, %index) {axis = 0} : (!h, tensor<64xi32>) -> !h
  %y = "gemm.matmul"(%rows, %b) : (!h, !h) -> !f
  return %y : !f
}
