// RUN: gemm-opt %s --gemm-select-atom --gemm-select-tiling --gemm-select-stages --gemm-tile \
// RUN:   --gemm-schedule-tiles --gemm-assign-layouts --gemm-split-epilogue --gemm-stage-copies \
// RUN:   --gemm-specialize-warps --gemm-claim-tiles --gemm-claim-tiles | FileCheck %s

!h = tensor<?x?xf16>
!f = tensor<?x?xf32>
!stack = tensor<?x?x?xf16>
!ends = tensor<?xi32>
#alone = {tile = array<i64: 64, 64, 64>, cluster = array<i64: 1, 1>, schedule = "pingpong", split_k = 1}
#pairs = {tile = array<i64: 64, 64, 64>, cluster = array<i64: 1, 2>, schedule = "pingpong", split_k = 1}

// The producer claims once for each tile, even for one without k-tiles. Both consumer groups follow.
// CHECK-LABEL: func.func @groups(
// CHECK:       %[[QUEUE:.*]] = "gemm.make_tile_queue"
// CHECK-NOT:   gemm.make_tile_queue
// CHECK:       scf.while
// CHECK:         scf.if
// CHECK-NEXT:      "gemm.claim_tile"(%[[QUEUE]], %[[TURN:[a-z_0-9]*]])
// CHECK:         scf.for
// CHECK:           "gemm.commit"
// CHECK:           scf.if
// CHECK-NEXT:        "gemm.claim_tile"(%[[QUEUE]], %[[TURN]])
// CHECK:         "gemm.next_tile"(%[[QUEUE]], %[[TURN]])
// CHECK:       label = "producer"
// CHECK:       scf.while
// CHECK-NOT:     gemm.claim_tile
// CHECK:         "gemm.next_tile"(%[[QUEUE]],
// CHECK:       label = "consumer"
func.func @groups(%x: !h, %w: !stack, %ends: !ends) -> !f attributes {gemm.config = #alone} {
  %y = "gemm.grouped_matmul"(%x, %w, %ends) : (!h, !stack, !ends) -> !f
  return %y : !f
}

// Clusters keep their fixed shares, and so does a product without groups.
// CHECK-LABEL: func.func @clusters(
// CHECK-NOT:   scf.while
func.func @clusters(%x: !h, %w: !stack, %ends: !ends) -> !f attributes {gemm.config = #pairs} {
  %y = "gemm.grouped_matmul"(%x, %w, %ends) : (!h, !stack, !ends) -> !f
  return %y : !f
}

// CHECK-LABEL: func.func @plain(
// CHECK-NOT:   scf.while
func.func @plain(%x: !h, %w: !h) -> !f attributes {gemm.config = #alone} {
  %y = "gemm.matmul"(%x, %w) : (!h, !h) -> !f
  return %y : !f
}
