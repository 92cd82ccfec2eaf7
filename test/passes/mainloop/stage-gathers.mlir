// RUN: gemm-opt %s --split-input-file --gemm-select-atom --gemm-select-tiling --gemm-select-stages \
// RUN:   --gemm-tile --gemm-schedule-tiles --gemm-assign-layouts --gemm-split-epilogue \
// RUN:   --gemm-stage-copies --gemm-specialize-warps | FileCheck %s

!h = tensor<?x?xf16>
#config = {tile = array<i64: 128, 64, 64>, warps = array<i64: 4, 1>, schedule = "cooperative",
           split_k = 1, swap_ab = false}

// The producer looks a tile's rows up once. TMA still copies the other operand.
// CHECK-LABEL: func.func @rows(
// CHECK:       %[[X:.*]] = "gemm.take"(%arg0, %arg1) {axis = 0 : i64} : (memref
// CHECK:       "gemm.role"
// CHECK:         scf.for
// CHECK:           %[[ROWS:.*]] = "gemm.look_up"(%[[X]], %[[A:.*]], %[[ROW:.*]]) {width = 16 : i64}
// CHECK:           scf.for
// CHECK:             "gemm.async_copy"({{.*}}, %[[A]], %[[ROWS]], %[[ROW]], {{.*}} via = "cp_async", width = 16
// CHECK-NEXT:        "gemm.async_copy"({{.*}}, %arg2, {{.*}} via = "tma"
// CHECK:       label = "producer", warps = 4
// CHECK-NOT:   gemm.look_up
// CHECK:       label = "consumer"
func.func @rows(%x: !h, %i: tensor<?xi32>, %w: !h) -> tensor<?x?xf32>
    attributes {gemm.config = #config, gemm.target = "sm_90a"} {
  %0 = "gemm.take"(%x, %i) {axis = 0} : (!h, tensor<?xi32>) -> !h
  %1 = "gemm.matmul"(%0, %w) : (!h, !h) -> tensor<?x?xf32>
  return %1 : tensor<?x?xf32>
}

// -----

!h = tensor<?x?xf16>
#config = {tile = array<i64: 128, 64, 64>, warps = array<i64: 4, 1>, schedule = "cooperative",
           split_k = 1, swap_ab = false}

// Along K each k-tile has rows of its own, which arrive while the producer waits for the stage.
// CHECK-LABEL: func.func @depth(
// CHECK:       "gemm.role"
// CHECK:         scf.for
// CHECK-NOT:       gemm.look_up
// CHECK:           scf.for
// CHECK:             "gemm.look_up"
// CHECK-NEXT:        "gemm.acquire"
func.func @depth(%x: !h, %w: !h, %i: tensor<?xi64>) -> tensor<?x?xf32>
    attributes {gemm.config = #config, gemm.target = "sm_90a"} {
  %0 = "gemm.take"(%w, %i) {axis = 0} : (!h, tensor<?xi64>) -> !h
  %1 = "gemm.matmul"(%x, %0) : (!h, !h) -> tensor<?x?xf32>
  return %1 : tensor<?x?xf32>
}
