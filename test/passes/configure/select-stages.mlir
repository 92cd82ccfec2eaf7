// RUN: gemm-opt %s --gemm-select-stages | FileCheck %s

!f16 = tensor<?x?xf16>
!f32 = tensor<?x?xf32>
// Each stage takes 48 KB, and 24 KB.
#deep = {tile = array<i64: 128, 256, 64>}
#shallow = {tile = array<i64: 128, 256, 32>}

// CHECK-LABEL: @in_163_kb(
// CHECK-SAME:  gemm.config = {stages = 3 : i64, tile = array<i64: 128, 256, 64>}
func.func @in_163_kb(%a: !f16, %b: !f16) -> !f32
    attributes {gemm.target = "sm_80", gemm.config = #deep} {
  %c = "gemm.matmul"(%a, %b) : (!f16, !f16) -> !f32
  return %c : !f32
}

// CHECK-LABEL: @in_227_kb(
// CHECK-SAME:  gemm.config = {stages = 4 : i64, tile = array<i64: 128, 256, 64>}
func.func @in_227_kb(%a: !f16, %b: !f16) -> !f32
    attributes {gemm.target = "sm_90a", gemm.config = #deep} {
  %c = "gemm.matmul"(%a, %b) : (!f16, !f16) -> !f32
  return %c : !f32
}

// CHECK-LABEL: @in_99_kb(
// CHECK-SAME:  gemm.config = {stages = 3 : i64, tile = array<i64: 128, 256, 32>}
func.func @in_99_kb(%a: !f16, %b: !f16) -> !f32
    attributes {gemm.target = "sm_86", gemm.config = #shallow} {
  %c = "gemm.matmul"(%a, %b) : (!f16, !f16) -> !f32
  return %c : !f32
}

// CHECK-LABEL: @in_99_kb_on_ada(
// CHECK-SAME:  gemm.config = {stages = 3 : i64, tile = array<i64: 128, 256, 32>}
func.func @in_99_kb_on_ada(%a: !f16, %b: !f16) -> !f32
    attributes {gemm.target = "sm_89", gemm.config = #shallow} {
  %c = "gemm.matmul"(%a, %b) : (!f16, !f16) -> !f32
  return %c : !f32
}

// CHECK-LABEL: @preset(
// CHECK-SAME:  gemm.config = {stages = 2 : i64}
func.func @preset(%a: !f16, %b: !f16) -> !f32
    attributes {gemm.target = "sm_90a", gemm.config = {stages = 2}} {
  %c = "gemm.matmul"(%a, %b) : (!f16, !f16) -> !f32
  return %c : !f32
}
