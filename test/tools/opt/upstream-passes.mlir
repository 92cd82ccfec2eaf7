// RUN: gemm-opt %s --cse -canonicalize | FileCheck %s
// RUN: gemm-opt --pass-pipeline='builtin.module(func.func(cse, canonicalize{top-down=false}))' < %s \
// RUN:   --mlir-print-ir-before-all --mlir-print-ir-after-all --mlir-timing -o %t 2>&1 \
// RUN:   | FileCheck %s --check-prefix=LOG
// RUN: FileCheck %s < %t
// RUN: gemm-opt %s --mlir-print-op-generic --mlir-print-debuginfo --mlir-print-local-scope \
// RUN:   | FileCheck %s --check-prefix=GENERIC

// CHECK-LABEL: func.func @square
// CHECK-NEXT:    %[[SQUARE:.*]] = arith.mulf
// CHECK-NEXT:    return %[[SQUARE]], %[[SQUARE]]
func.func @square(%x: f32) -> (f32, f32) {
  // GENERIC: "arith.mulf"{{.*}}upstream-passes.mlir":[[@LINE+1]]:8)
  %a = arith.mulf %x, %x : f32
  %b = arith.mulf %x, %x : f32
  return %a, %b : f32, f32
}

// LOG:         IR Dump Before cse
// LOG-COUNT-2:   arith.mulf
// LOG:         IR Dump After cse
// LOG:         IR Dump Before canonicalize
// LOG:         IR Dump After canonicalize
// LOG:         Execution time report
// LOG:           Parser
// LOG:           cse
// LOG:           canonicalize
// LOG:           Total
