// RUN: gemm-opt %s | gemm-opt | FileCheck %s

// CHECK-LABEL: func.func @shared_operand
// CHECK: "gemm.matmul"({{.*}}) {acc = "f32", fast_accum = false}
func.func @shared_operand(%a: tensor<?x?x64xbf16> {gemm.shape_hint = array<i64: 8, 128, 64>},
                          %b: tensor<?x?xbf16> {gemm.align = 2})
    -> (tensor<?x?x?xf32> {gemm.align = 128})
    attributes {gemm.target = "sm_80", gemm.config = {stages = 3}} {
  %c = "gemm.matmul"(%a, %b) {acc = "f32", fast_accum = false}
      : (tensor<?x?x64xbf16>, tensor<?x?xbf16>) -> tensor<?x?x?xf32>
  return %c : tensor<?x?x?xf32>
}

// CHECK-LABEL: func.func @work_before_a_broadcast
// CHECK: arith.select
func.func @work_before_a_broadcast(%a: tensor<4x?xf16>, %b: tensor<?x8xf16>, %v: tensor<8xui8>, %on: i1)
    -> (tensor<4x8xf32>, tensor<8x4xf32>) {
  %c = "gemm.matmul"(%a, %b) : (tensor<4x?xf16>, tensor<?x8xf16>) -> tensor<4x8xf32>
  %wide = "gemm.convert"(%v) : (tensor<8xui8>) -> tensor<8xf32>
  %root = math.sqrt %wide : tensor<8xf32>
  %columns = "gemm.broadcast"(%root, %c) {dims = array<i64: 1>} : (tensor<8xf32>, tensor<4x8xf32>) -> tensor<4x8xf32>
  %one = arith.constant dense<1.0> : tensor<4x8xf32>
  %scale = arith.select %on, %columns, %one : tensor<4x8xf32>
  %y = arith.mulf %c, %scale : tensor<4x8xf32>
  %t = "gemm.transpose"(%y) : (tensor<4x8xf32>) -> tensor<8x4xf32>
  return %y, %t : tensor<4x8xf32>, tensor<8x4xf32>
}

// CHECK-LABEL: func.func @gains_a_batch
// CHECK: "gemm.broadcast"({{.*}}) {dims = array<i64: 1, 2>}
func.func @gains_a_batch(%a: tensor<?x?xf16>, %x: tensor<?x?x?xf32>) -> tensor<?x?x?xf32> {
  %c = "gemm.matmul"(%a, %a) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  %each = "gemm.broadcast"(%c, %x) {dims = array<i64: 1, 2>} : (tensor<?x?xf32>, tensor<?x?x?xf32>) -> tensor<?x?x?xf32>
  %y = arith.addf %each, %x : tensor<?x?x?xf32>
  return %y : tensor<?x?x?xf32>
}

// CHECK-LABEL: func.func @not_ours
func.func @not_ours(%i: index) -> index attributes {gemm.anything} {
  return %i : index
}

// CHECK-LABEL: func.func @nested_scales
// CHECK: "gemm.scale"({{.*}}) {block = array<i64: 32, 3>}
// CHECK: "gemm.scale"({{.*}}) {block = array<i64: -1, -1>}
func.func @nested_scales(%a: tensor<?x?xf16>, %q: tensor<?x?x?xui4> {gemm.packed_axis = 1},
                         %s: tensor<?x?xbf16>, %z: tensor<?x?xui16>, %g: f32) -> tensor<?x?x?xf8E5M2> {
  %w = "gemm.scale"(%q, %s, %z) {block = array<i64: 32, 3>}
      : (tensor<?x?x?xui4>, tensor<?x?xbf16>, tensor<?x?xui16>) -> tensor<?x?x?xf32>
  %root = math.sqrt %g : f32
  %b = "gemm.scale"(%w, %root) {block = array<i64: -1, -1>} : (tensor<?x?x?xf32>, f32) -> tensor<?x?x?xf32>
  %c = "gemm.matmul"(%a, %b) {acc = "f16"} : (tensor<?x?xf16>, tensor<?x?x?xf32>) -> tensor<?x?x?xf32>
  %y = "gemm.convert"(%c) : (tensor<?x?x?xf32>) -> tensor<?x?x?xf8E5M2>
  return %y : tensor<?x?x?xf8E5M2>
}

// CHECK-LABEL: func.func @fp8_in_the_epilogue
// CHECK: arith.extf
func.func @fp8_in_the_epilogue(%a: tensor<?x?xf32>, %b: tensor<?x?xi8>, %e: tensor<?x?xf8E8M0FNU>) -> tensor<?x?xf32> {
  %c = "gemm.matmul"(%a, %b) {precision = "tf32"} : (tensor<?x?xf32>, tensor<?x?xi8>) -> tensor<?x?xf32>
  %wide = arith.extf %e : tensor<?x?xf8E8M0FNU> to tensor<?x?xf32>
  %y = arith.mulf %c, %wide : tensor<?x?xf32>
  return %y : tensor<?x?xf32>
}
