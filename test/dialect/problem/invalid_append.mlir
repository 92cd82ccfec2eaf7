// RUN: gemm-opt %s --split-input-file --verify-diagnostics

!h = tensor<?x?xf16>
func.func @f(%x: !h) {
  %0 = "gemm.append"(%x, %x) {axis = 1} : (!h, !h) -> !h
  %1 = "gemm.append"(%0, %x) {axis = 1} : (!h, !h) -> !h
  %2 = "gemm.append"(%1, %x) {axis = 1} : (!h, !h) -> !h
  // expected-error @below {{makes an operand of 5 arrays; the limit is 4}}
  %3 = "gemm.append"(%2, %x) {axis = 1} : (!h, !h) -> !h
  return
}

// -----

!h = tensor<?x?xf16>
func.func @f(%x: !h) {
  %0 = "gemm.append"(%x, %x) {axis = 1} : (!h, !h) -> !h
  // expected-error @below {{needs one array as its tail}}
  %1 = "gemm.append"(%x, %0) {axis = 1} : (!h, !h) -> !h
  return
}

// -----

!i = tensor<?x?xi8>
func.func @f(%x: !i) {
  // expected-error @below {{takes f16 or bf16, not i8; add the results of two products instead}}
  %0 = "gemm.append"(%x, %x) {axis = 1} : (!i, !i) -> !i
  return
}

// -----

!h = tensor<4x8xf16>
func.func @f(%x: !h) {
  // expected-error @below {{has axis = 1; it must be a dynamic axis of the result}}
  %0 = "gemm.append"(%x, %x) {axis = 1} : (!h, !h) -> tensor<4x16xf16>
  return
}

// -----

!h = tensor<4x?xf16>
func.func @f(%x: !h, %t: tensor<2x8xf16>) {
  // expected-error @below {{has a piece of shape [2, 8]; but for its axis, it must have the result's [4, ?]}}
  %0 = "gemm.append"(%x, %t) {axis = 1} : (!h, tensor<2x8xf16>) -> !h
  return
}

// -----

!h = tensor<?x?xf16>
!f = tensor<?x?xf32>
func.func @f(%x: !h, %w: !h, %t: !h, %b: !h) -> !f {
  %0 = "gemm.append"(%x, %t) {axis = 1} : (!h, !h) -> !h
  %bt = "gemm.transpose"(%b) : (!h) -> !h
  // expected-error @below {{needs its pieces in one stride order}}
  %1 = "gemm.append"(%w, %bt) {axis = 0} : (!h, !h) -> !h
  %2 = "gemm.matmul"(%0, %1) : (!h, !h) -> !f
  return %2 : !f
}

// -----

!h = tensor<?x?xf16>
!f = tensor<?x?xf32>
func.func @f(%x: !h, %w: !h, %t: !h, %b: !h) -> !f {
  %0 = "gemm.append"(%x, %t) {axis = 1} : (!h, !h) -> !h
  // expected-error @below {{has 1 arrays appended on the left and 0 on the right}}
  %2 = "gemm.matmul"(%0, %w) : (!h, !h) -> !f
  return %2 : !f
}

// -----

!h = tensor<?x?xf16>
!f = tensor<?x?xf32>
func.func @f(%x: !h, %w: !h, %t: !h, %b: !h) -> !f {
  %0 = "gemm.append"(%x, %t) {axis = 1} : (!h, !h) -> !h
  // expected-error @below {{has axis = 1, but that is not K, the summed axis}}
  %1 = "gemm.append"(%w, %b) {axis = 1} : (!h, !h) -> !h
  %2 = "gemm.matmul"(%0, %1) : (!h, !h) -> !f
  return %2 : !f
}

// -----

!h = tensor<?x?xf16>
!f = tensor<?x?xf32>
func.func @f(%x: !h, %w: !h, %t: !h, %b: !h) -> !f {
  %0 = "gemm.append"(%x, %t) {axis = 1} : (!h, !h) -> !h
  %1 = "gemm.append"(%w, %b) {axis = 0} : (!h, !h) -> !h
  %wide = arith.extf %1 : !h to !f
  // expected-error @below {{has appended arrays, so it takes no groups, scales or widening}}
  %2 = "gemm.matmul"(%0, %wide) : (!h, !f) -> !f
  return %2 : !f
}

// -----

!h = tensor<?x?xf16>
!f = tensor<?x?xf32>
func.func @f(%x: !h, %w: !h, %t: !h, %b: !h) -> !f {
  // expected-error @below {{is legal only as an operand of a product}}
  %0 = "gemm.append"(%x, %t) {axis = 1} : (!h, !h) -> !h
  %1 = arith.negf %0 : !h
  %2 = "gemm.matmul"(%1, %w) : (!h, !h) -> !f
  return %2 : !f
}

// -----

!h = tensor<?x?xf16>
func.func @f(%a: !h, %b: !h, %c: !h) -> tensor<?x?xf32> {
  // expected-error @below {{has ends = [64, 96]; it takes where the tail starts and where it stops, as multiples of 64}}
  %0 = "gemm.append"(%b, %c) {axis = 1, ends = array<i64: 64, 96>} : (!h, !h) -> !h
  %1 = "gemm.matmul"(%a, %0) : (!h, !h) -> tensor<?x?xf32>
  return %1 : tensor<?x?xf32>
}

// -----

!h = tensor<?x?xf16>
func.func @f(%a: !h, %b: !h, %c: !h) -> tensor<?x?xf32> {
  // expected-error @below {{has 'ends', so its axis is the product's rows or columns}}
  %0 = "gemm.append"(%b, %c) {axis = 0, ends = array<i64: 64, 128>} : (!h, !h) -> !h
  %1 = "gemm.matmul"(%a, %0) : (!h, !h) -> tensor<?x?xf32>
  return %1 : tensor<?x?xf32>
}
