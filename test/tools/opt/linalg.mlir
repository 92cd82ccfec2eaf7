// Upstream's passes may come first. The import is implied, and the options apply to what it makes.
// RUN: gemm-opt %examples/linear_relu_linalg.mlir --linalg-generalize-named-ops \
// RUN:   --linalg-fuse-elementwise-ops --canonicalize --target=sm_80 --emit=ptx | FileCheck %s
// RUN: gemm-opt %s --emit=ptx --verify-diagnostics

// CHECK: .target sm_80
// CHECK: .entry gemmc_linear_relu(
// CHECK: mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32

!T = tensor<8x8xf32>
func.func @two_layers(%x: !T) -> !T {
  %h = linalg.matmul ins(%x, %x : !T, !T) outs(%x : !T) -> !T
  // expected-error@below {{'linalg.matmul' does not fit, so @two_layers is not one kernel: it multiplies the result of a product}}
  %y = linalg.matmul ins(%h, %x : !T, !T) outs(%x : !T) -> !T
  return %y : !T
}
