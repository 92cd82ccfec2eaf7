// RUN: gemm-opt %s --verify-diagnostics --gemm-select-atom=target=sm_89

// expected-error @below {{gemm-select-atom was given target sm_89, but gemm.target is sm_80}}
func.func @f(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> attributes {
    gemm.target = "sm_80", gemm.config = {}} {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}
