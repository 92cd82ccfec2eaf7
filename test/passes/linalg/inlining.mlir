// RUN: gemm-opt %s --split-input-file --convert-linalg-to-gemm 2>/dev/null | FileCheck %s
// RUN: gemm-opt %s --split-input-file --convert-linalg-to-gemm=outline=always 2>/dev/null \
// RUN:   | FileCheck %s --check-prefix=HOST

!T = tensor<8x8xf32>

// Calls that nest are inlined, and so fuse. A function that the host still calls stays.
// CHECK-NOT:   func.func private @twice
// CHECK:       func.func private @once
// CHECK-LABEL: func.func @fused
// CHECK:         gemm.matmul
// CHECK-COUNT-2: math.exp
// CHECK-NEXT:    return
// CHECK-LABEL: func.func @no_product
// CHECK-NEXT:    call @once
// HOST-LABEL:  func.func @fused(
// HOST-NEXT:     call @fused_gemm0
// HOST-NEXT:     return
func.func private @twice(%x: !T) -> !T {
  %0 = call @once(%x) : (!T) -> !T
  %1 = call @once(%0) : (!T) -> !T
  return %1 : !T
}
func.func private @once(%x: !T) -> !T {
  %y = math.exp %x : !T
  return %y : !T
}
func.func @fused(%x: !T, %w: !T, %c: !T) -> !T {
  %0 = linalg.matmul ins(%x, %w : !T, !T) outs(%c : !T) -> !T
  %1 = call @twice(%0) : (!T) -> !T
  return %1 : !T
}
func.func @no_product(%x: !T) -> !T {
  %0 = call @once(%x) : (!T) -> !T
  return %0 : !T
}

// -----

!T = tensor<8x8xf32>

// These stay: one that calls itself, one that is public, and one that asks to.
// CHECK-LABEL: func.func @kept(
// CHECK-NEXT:    call @kept_gemm0
// CHECK-NEXT:    call @endless
// CHECK-NEXT:    call @shared
// CHECK-NEXT:    call @apart
func.func private @endless(%x: !T) -> !T {
  %y = call @endless(%x) : (!T) -> !T
  return %y : !T
}
func.func @shared(%x: !T) -> !T {
  return %x : !T
}
func.func private @apart(%x: !T) -> !T attributes {no_inline} {
  return %x : !T
}
func.func @kept(%x: !T, %w: !T, %c: !T) -> !T {
  %0 = linalg.matmul ins(%x, %w : !T, !T) outs(%c : !T) -> !T
  %1 = call @endless(%0) : (!T) -> !T
  %2 = call @shared(%1) : (!T) -> !T
  %3 = call @apart(%2) : (!T) -> !T
  return %3 : !T
}
