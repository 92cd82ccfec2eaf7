// RUN: gemm-opt %s --target=sm_89 --m=16 --k 64 --config=tile=64x128x32,swap_ab=false \
// RUN:   | FileCheck %s
// RUN: gemm-opt %s --gemm-select-atom=target=sm_80 --cse | FileCheck %s --check-prefix=ATOM
// RUN: gemm-opt %s --pass-pipeline='builtin.module(func.func(gemm-select-atom{target=sm_80}),cse)' \
// RUN:   | FileCheck %s --check-prefix=ATOM

// CHECK:      %arg0: tensor<?x?xf16> {gemm.shape_hint = array<i64: 16, 64>}
// CHECK-SAME: %arg1: tensor<?x?xf16> {gemm.shape_hint = array<i64: 64, 4096>}
// CHECK-SAME: gemm.config = {stages = 3 : i64, swap_ab = false, tile = array<i64: 64, 128, 32>}
// CHECK-SAME: gemm.target = "sm_89"

// ATOM: atom = "mma
// ATOM-SAME: gemm.target = "sm_80"
func.func @product(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>) -> tensor<?x?xf32>
    attributes {gemm.config = {stages = 3}} {
  %c = "gemm.matmul"(%a, %b) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}
