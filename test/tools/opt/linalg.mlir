// Upstream's passes may come first. The import is implied, and the options apply to what it makes.
// RUN: gemm-opt %examples/linear_relu_linalg.mlir --linalg-generalize-named-ops \
// RUN:   --linalg-fuse-elementwise-ops --canonicalize --target=sm_80 --emit=ptx | FileCheck %s
// RUN: gemm-opt %s --target=sm_80 --emit=c | FileCheck %s --check-prefix=HEADER

// CHECK: .target sm_80
// CHECK: .entry gemmc_linear_relu(
// CHECK: mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32

// One header holds both kernels.
// HEADER: gemmc_step gemmc_two_layers_v0_steps[]
// HEADER-NEXT: &gemmc_two_layers_v0_code0, "gemmc_two_layers_kernel0"
// HEADER-NEXT: &gemmc_two_layers_v0_code1, "gemmc_two_layers_kernel1"

!T = tensor<8x8xf16>
func.func @two_layers(%x: !T {gemm.align = 16}) -> (!T {gemm.align = 16}) {
  %h = linalg.matmul ins(%x, %x : !T, !T) outs(%x : !T) -> !T
  %y = linalg.matmul ins(%h, %x : !T, !T) outs(%x : !T) -> !T
  return %y : !T
}
