// RUN: gemm-opt %examples/linear_gelu.mlir --target=sm_80 --emit=nvvm -o %t.nvvm
// RUN: FileCheck %s --check-prefix=NVVM < %t.nvvm
// RUN: gemm-opt %t.nvvm --target=sm_80 --emit=ptx | FileCheck %s --check-prefix=PTX

// NVVM:     gpu.module
// NVVM-NOT:   "gemm.matmul"
// NVVM:       nvvm.mma.sync

// PTX: .target sm_80
// PTX: .entry gemmc_linear_gelu
// PTX: mma.sync.aligned
