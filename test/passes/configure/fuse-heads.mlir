// RUN: gemm-opt %s --split-input-file --gemm-fuse-heads --gemm-fuse-heads | FileCheck %s

!h = tensor<?x?xf16>
!y = tensor<?x256xf32>
!q = tensor<?x2x64xf32>
!t = tensor<?x2xf32>
!half = tensor<?x2x32xf32>

// CHECK-LABEL: func.func @norm_and_rotation(
// CHECK:       %[[Y:.*]] = "gemm.matmul"
// CHECK:       %[[TOP:.*]] = "gemm.reduce"(%[[Y]]) {block = array<i64: 1, 64>, exact = true, kind = "max"}
// CHECK-NEXT:  %[[TOPS:.*]] = "gemm.broadcast"(%[[TOP]], %[[Y]]) {block = array<i64: 1, 64>
// CHECK-NEXT:  %[[N:.*]] = arith.divf %[[Y]], %[[TOPS]]
// CHECK-NEXT:  %[[OTHER:.*]] = "gemm.exchange"(%[[N]]) {axis = 1 : i64, window = 64 : i64}
// CHECK-NEXT:  %[[MINUS:.*]] = arith.negf %[[OTHER]]
// CHECK-NEXT:  %[[COPY:.*]] = "gemm.convert"(%[[OTHER]])
// CHECK:       %[[IS_LOW:.*]] = arith.cmpi slt
// CHECK-NEXT:  %[[TURNED:.*]] = arith.select %[[IS_LOW]], %[[MINUS]], %[[COPY]]
// CHECK-NEXT:  %[[SIN:.*]] = "gemm.broadcast"(%arg2, %[[Y]]) {dims = array<i64: 0, 1>, period = array<i64: 0, 64>}
// CHECK-NEXT:  %[[R:.*]] = arith.mulf %[[TURNED]], %[[SIN]]
// CHECK-NEXT:  %[[Q:.*]] = "gemm.crop"(%[[R]]) {axis = 1 : i64, ends = array<i64: 128, 256>}
// CHECK-NEXT:  %[[HEADS:.*]] = "gemm.reshape"(%[[Q]])
// CHECK-NEXT:  return %[[HEADS]]
func.func @norm_and_rotation(%x: !h, %w: !h, %sin: tensor<?x64xf32>) -> !q {
  %y = "gemm.matmul"(%x, %w) : (!h, !h) -> !y
  %flat = "gemm.span"(%y) {axis = 1, ends = array<i64: 128>} : (!y) -> tensor<?x128xf32>
  %q = "gemm.reshape"(%flat) {axis = 1, count = 1, sizes = array<i64: 2, 64>} : (tensor<?x128xf32>) -> !q
  %top = "gemm.reduce"(%q) {kind = "max", block = array<i64: 1, -1>} : (!q) -> !t
  %tops = "gemm.broadcast"(%top, %q) {dims = array<i64: 0, 1>} : (!t, !q) -> !q
  %n = arith.divf %q, %tops : !q
  %low = "gemm.span"(%n) {axis = 2, ends = array<i64: 0, 32>} : (!q) -> !half
  %high = "gemm.span"(%n) {axis = 2, ends = array<i64: 32>} : (!q) -> !half
  %minus = arith.negf %high : !half
  %copy = "gemm.convert"(%low) : (!half) -> !half
  %turned = "gemm.concat"(%minus, %copy) {axis = 2} : (!half, !half) -> !q
  %sins = "gemm.broadcast"(%sin, %q) {dims = array<i64: 0, 2>} : (tensor<?x64xf32>, !q) -> !q
  %r = arith.mulf %turned, %sins : !q
  return %r : !q
}

// -----

!h = tensor<?x?xf16>
!y = tensor<?x256xf32>
!part = tensor<?x64xf32>

// CHECK-LABEL: func.func @starts_within_a_subtile(
// CHECK-NOT:   gemm.crop
func.func @starts_within_a_subtile(%x: !h, %w: !h) -> !part {
  %y = "gemm.matmul"(%x, %w) : (!h, !h) -> !y
  %k = "gemm.span"(%y) {axis = 1, ends = array<i64: 32, 96>} : (!y) -> !part
  %r = arith.negf %k : !part
  return %r : !part
}

// CHECK-LABEL: func.func @has_a_preset(
// CHECK-NOT:   gemm.crop
func.func @has_a_preset(%x: !h, %w: !h) -> !part attributes {gemm.config = {stages = 2}} {
  %y = "gemm.matmul"(%x, %w) : (!h, !h) -> !y
  %k = "gemm.span"(%y) {axis = 1, ends = array<i64: 64, 128>} : (!y) -> !part
  %r = arith.negf %k : !part
  return %r : !part
}

// CHECK-LABEL: func.func @has_dynamic_columns(
// CHECK-NOT:   gemm.crop
func.func @has_dynamic_columns(%x: !h, %w: !h) -> !part {
  %y = "gemm.matmul"(%x, %w) : (!h, !h) -> tensor<?x?xf32>
  %k = "gemm.span"(%y) {axis = 1, ends = array<i64: 64, 128>} : (tensor<?x?xf32>) -> !part
  %r = arith.negf %k : !part
  return %r : !part
}
