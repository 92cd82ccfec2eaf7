// RUN: gemm-opt %s --split-input-file --verify-diagnostics

!m = tensor<?x?xf32>
!b = tensor<?x?x?xf32>
!e = tensor<?xi32>
func.func @f(%x: !b, %y: !b, %z: !e) {
  // expected-error @below {{has two operands of rank 3}}
  %0 = "gemm.grouped_matmul"(%x, %y, %z) : (!b, !b, !e) -> !m
  return
}

// -----

!m = tensor<?x?xf32>
!b = tensor<?x?x?xf32>
func.func @f(%x: !m, %y: !b, %z: tensor<?xi16>) {
  // expected-error @below {{needs a vector of i32 or i64 as its ends, not tensor<?xi16>}}
  %0 = "gemm.grouped_matmul"(%x, %y, %z) : (!m, !b, tensor<?xi16>) -> !m
  return
}

// -----

!m = tensor<?x?xf32>
func.func @f(%x: !m, %y: tensor<3x?x?xf32>, %z: tensor<4xi32>) {
  // expected-error @below {{has 4 ends for 3 groups}}
  %0 = "gemm.grouped_matmul"(%x, %y, %z) : (!m, tensor<3x?x?xf32>, tensor<4xi32>) -> !m
  return
}

// -----

!m = tensor<?x?xf32>
!e = tensor<?xi32>
func.func @f(%x: !m, %y: !m, %z: !e) {
  // expected-error @below {{gives tensor<?x?x?xf32>, not tensor<?x?xf32>}}
  %0 = "gemm.grouped_matmul"(%x, %y, %z) : (!m, !m, !e) -> !m
  return
}

// -----

!v = tensor<?xf32>
!b = tensor<?x?x?xf32>
!e = tensor<?xi32>
func.func @f(%x: !v, %y: !e, %z: !b) {
  // expected-error @below {{needs a matrix as its 'like'}}
  %0 = "gemm.per_group"(%x, %y, %z) : (!v, !e, !b) -> !b
  return
}

// -----

!m = tensor<?x?xf32>
!v = tensor<?xf32>
!e = tensor<?xi32>
func.func @f(%x: !v, %y: !e, %z: !m) {
  // expected-error @below {{has axis = 2; it is 0 for rows or 1 for columns}}
  %0 = "gemm.per_group"(%x, %y, %z) {axis = 2} : (!v, !e, !m) -> !m
  return
}

// -----

!e = tensor<?xi32>
func.func @f(%x: tensor<3x5xf32>, %y: !e, %z: tensor<4x6xf32>) {
  // expected-error @below {{has a source of shape [3, 5]; it must be [3] or [3, 6]}}
  %0 = "gemm.per_group"(%x, %y, %z) : (tensor<3x5xf32>, !e, tensor<4x6xf32>) -> tensor<4x6xf32>
  return
}

// -----

!m = tensor<?x?xf32>
!b = tensor<?x?x?xf32>
!e = tensor<?xi32>
func.func @f(%a: !m, %b: !b, %sizes: !e) -> !m {
  %e = arith.addi %sizes, %sizes : !e
  // expected-error @below {{needs an argument as its ends}}
  %c = "gemm.grouped_matmul"(%a, %b, %e) : (!m, !b, !e) -> !m
  return %c : !m
}

// -----

!m = tensor<?x?xf32>
!b = tensor<?x?x?xf32>
!e = tensor<?xi32>
func.func @f(%a: !m, %b: !b, %e: !e) -> !b {
  %c = "gemm.grouped_matmul"(%a, %b, %e) : (!m, !b, !e) -> !m
  // expected-error @below {{gives a batch axis to a product whose rows are grouped}}
  %0 = "gemm.broadcast"(%c, %b) {dims = array<i64: 1, 2>} : (!m, !b) -> !b
  return %0 : !b
}

// -----

!m = tensor<?x?xf32>
!v = tensor<?xf32>
!e = tensor<?xi32>
func.func @f(%a: !m, %b: !m, %e: !e, %v: !v) -> !m {
  %c = "gemm.matmul"(%a, %b) : (!m, !m) -> !m
  // expected-error @below {{needs a product whose rows or columns are grouped}}
  %0 = "gemm.per_group"(%v, %e, %c) : (!v, !e, !m) -> !m
  return %0 : !m
}

// -----

!m = tensor<?x?xf32>
!v = tensor<?xf32>
!b = tensor<?x?x?xf32>
!e = tensor<?xi32>
func.func @f(%a: !m, %b: !b, %e: !e, %other: !e, %v: !v) -> !m {
  %c = "gemm.grouped_matmul"(%a, %b, %e) : (!m, !b, !e) -> !m
  // expected-error @below {{grouped by the same ends}}
  %0 = "gemm.per_group"(%v, %other, %c) : (!v, !e, !m) -> !m
  return %0 : !m
}

// -----

!m = tensor<?x?xf32>
!b = tensor<?x?x?xf32>
!e = tensor<?xi32>
func.func @f(%a: !m, %b: !b, %e: !e) -> !m {
  %c = "gemm.grouped_matmul"(%a, %b, %e) : (!m, !b, !e) -> !m
  // expected-error @below {{takes a value of each group, not one made from the product}}
  %0 = "gemm.per_group"(%c, %e, %c) : (!m, !e, !m) -> !m
  return %0 : !m
}

// -----

!m = tensor<?x?xf32>
!v = tensor<?xf32>
!b = tensor<?x?x?xf32>
!e = tensor<?xi32>
func.func @f(%a: !m, %b: !b, %e: !e, %v: !v) -> !m {
  %c = "gemm.grouped_matmul"(%a, %b, %e) : (!m, !b, !e) -> !m
  // expected-error @below {{lays its groups along (n), but the product's run along (m)}}
  %0 = "gemm.per_group"(%v, %e, %c) {axis = 1} : (!v, !e, !m) -> !m
  return %0 : !m
}

// -----

func.func @like_is_an_argument(%a: tensor<?x?xf16>, %b: tensor<?x?x?xf16>, %ends: tensor<?xi32>, %v: tensor<?xf32>) -> tensor<?x?xf32> {
  %c = "gemm.grouped_matmul"(%a, %b, %ends) : (tensor<?x?xf16>, tensor<?x?x?xf16>, tensor<?xi32>) -> tensor<?x?xf32>
  // expected-error @below {{needs a 'like' that depends on the product}}
  %g = "gemm.per_group"(%v, %ends, %a) : (tensor<?xf32>, tensor<?xi32>, tensor<?x?xf16>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}
