// RUN: gemm-opt %s --split-input-file --verify-diagnostics

!matrix = memref<?x?xf32, strided<[?, 1]>>
func.func @f(%x: !matrix) {
  // expected-error @below {{asks for dimension 2 of}}
  %0 = "gemm.part"(%x) {dim = 2, part = 0, parts = 2} : (!matrix) -> !matrix
  return
}

// -----

!matrix = memref<?x?xf32, strided<[?, 1]>>
func.func @f(%x: !matrix) {
  // expected-error @below {{has part = 2; it must be from 0 to 1}}
  %0 = "gemm.part"(%x) {dim = 0, part = 2, parts = 2} : (!matrix) -> !matrix
  return
}

// -----

!matrix = memref<?x?xf32, strided<[?, 1]>>
func.func @f(%x: !matrix) {
  // expected-error @below {{as memref<?xf32>}}
  %0 = "gemm.part"(%x) {dim = 0, part = 0, parts = 2} : (!matrix) -> memref<?xf32>
  return
}

// -----

!matrix = memref<?x?xf32, strided<[?, 1]>>
func.func @f(%x: !matrix, %i: i32) {
  // expected-error @below {{as memref<?x?xf16>}}
  %0 = "gemm.clip"(%x, %i) {dim = 0} : (!matrix, i32) -> memref<?x?xf16>
  return
}

// -----

!matrix = memref<?x?xf32, strided<[?, 1]>>
func.func @f(%x: !matrix, %i: i64) {
  // expected-error @below {{needs i32 as its end, not i64}}
  %0 = "gemm.clip"(%x, %i) {dim = 0} : (!matrix, i64) -> !matrix
  return
}

// -----

!matrix = memref<?x?xf32, strided<[?, 1]>>
!list = memref<?x4xi32, strided<[?, 1]>>
!ends = memref<?xi32>
func.func @f(%ends: !ends, %x: !matrix) {
  // expected-error @below {{has per_element = 9; it must be from 1 to 8}}
  %0 = "gemm.list_groups"(%ends, %x) {dim = 0, per_element = 9} : (!ends, !matrix) -> !list
  return
}

// -----

!matrix = memref<?x?xf32, strided<[?, 1]>>
!list = memref<?x4xi32, strided<[?, 1]>>
!ends = memref<?xi32>
func.func @f(%ends: !ends, %x: !matrix) {
  // expected-error @below {{has height = 0; it must be from 1 to 32768}}
  %0 = "gemm.list_groups"(%ends, %x) {dim = 0, height = 0} : (!ends, !matrix) -> !list
  return
}

// -----

!matrix = memref<?x?xf32, strided<[?, 1]>>
!list = memref<?x4xi32, strided<[?, 1]>>
!ends = memref<?xi32>
func.func @f(%ends: !ends, %x: !matrix) {
  %half = "gemm.part"(%x) {dim = 0, part = 0, parts = 2} : (!matrix) -> !matrix
  // expected-error @below {{reads arguments only}}
  %0 = "gemm.list_groups"(%ends, %half) {dim = 0} : (!ends, !matrix) -> !list
  return
}

// -----

!matrix = memref<?x?xf32, strided<[?, 1]>>
!list = memref<?x4xi32, strided<[?, 1]>>
func.func @f(%ends: memref<?xf32>, %x: !matrix) {
  // expected-error @below {{needs a vector of i32 or i64 for its ends}}
  %0 = "gemm.list_groups"(%ends, %x) {dim = 0} : (memref<?xf32>, !matrix) -> !list
  return
}

// -----

!matrix = memref<?x?xf32, strided<[?, 1]>>
!ends = memref<?xi32>
func.func @f(%ends: !ends, %x: !matrix) {
  // expected-error @below {{gives rows of 4 i32, not memref<?x3xi32>}}
  %0 = "gemm.list_groups"(%ends, %x) {dim = 0} : (!ends, !matrix) -> memref<?x3xi32>
  return
}

// -----

!list = memref<?x4xi32, strided<[?, 1]>>
func.func @f(%list: !list) {
  // expected-error @below {{needs the result of a 'gemm.list_groups'}}
  %0 = "gemm.count_entries"(%list) : (!list) -> i32
  return
}

// -----

!matrix = memref<?x?xf32, strided<[?, 1]>>
!list = memref<?x4xi32, strided<[?, 1]>>
!ends = memref<?xi32>
func.func @f(%ends: !ends, %x: !matrix, %i: i32) {
  %0 = "gemm.list_groups"(%ends, %x) {dim = 0} : (!ends, !matrix) -> !list
  // expected-error @below {{needs i32 as its end, not i64}}
  %1:3 = "gemm.read_entry"(%0, %i) : (!list, i32) -> (i32, i32, i64)
  return
}

// -----

!matrix = memref<?x?xf32, strided<[?, 1]>>
!list = memref<?x4xi32, strided<[?, 1]>>
!ends = memref<?xi32>
func.func @f(%ends: !ends, %x: !matrix) {
  // expected-error @below {{takes 'height' or 'compact', not both}}
  %0 = "gemm.list_groups"(%ends, %x) {dim = 0, height = 64, compact = true} : (!ends, !matrix) -> !list
  return
}

// -----

!matrix = memref<?x?xf32, strided<[?, 1]>>
!list = memref<?x4xi32, strided<[?, 1]>>
!ends = memref<?xi32>
func.func @f(%ends: !ends, %x: !matrix, %i: i32) {
  %0 = "gemm.list_groups"(%ends, %x) {dim = 0} : (!ends, !matrix) -> !list
  // expected-error @below {{needs i32 as its result, not tensor<16x8xi32>}}
  %1 = "gemm.find_entry"(%0, %i) : (!list, i32) -> tensor<16x8xi32>
  return
}
