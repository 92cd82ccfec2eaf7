// RUN: gemm-opt %s --split-input-file --verify-diagnostics

func.func @f(%i: i32) {
  // expected-error @below {{needs a memref of rank 0 to 3 in global memory as its source, not i32}}
  %0 = "gemm.extent"(%i) {dim = 0} : (i32) -> i32
  return
}

// -----

!matrix = memref<?x?xf16, strided<[?, 1]>>
func.func @f(%x: !matrix) {
  // expected-error @below {{asks for dimension 2 of}}
  %0 = "gemm.extent"(%x) {dim = 2} : (!matrix) -> i32
  return
}

// -----

!bytes = memref<?x?xi8, strided<[?, 1]>>
func.func @f(%q: !bytes) {
  // expected-error @below {{has per_element = 0; it must be from 1 to 8}}
  %0 = "gemm.extent"(%q) {dim = 1, per_element = 0} : (!bytes) -> i32
  return
}

// -----

!matrix = memref<?x?xf16, strided<[?, 1]>>
func.func @f(%x: !matrix) {
  // expected-error @below {{needs i32 as its result, not index}}
  %0 = "gemm.extent"(%x) {dim = 0} : (!matrix) -> index
  return
}

// -----

func.func @f(%i: i32) {
  // expected-error @below {{has tile [128, 0]; it needs positive rows and columns}}
  "gemm.for_each_tile"(%i, %i, %i) ({
  ^bb0(%b: i32, %m: i32, %n: i32):
    gpu.yield
  }) {tile = array<i64: 128, 0>} : (i32, i32, i32) -> ()
  return
}

// -----

func.func @f(%i: i32) {
  // expected-error @below {{needs the block arguments (%batch: i32, %row: i32, %column: i32), not (i32, i32)}}
  "gemm.for_each_tile"(%i, %i, %i) ({
  ^bb0(%m: i32, %n: i32):
    gpu.yield
  }) {tile = array<i64: 64, 64>} : (i32, i32, i32) -> ()
  return
}

// -----

func.func @f(%i: i32) {
  // expected-error @below {{needs the block arguments (%batch: i32, %row: i32, %column: i32), not (i64, i32, i32)}}
  "gemm.for_each_tile"(%i, %i, %i) ({
  ^bb0(%b: i64, %m: i32, %n: i32):
    gpu.yield
  }) {tile = array<i64: 64, 64>} : (i32, i32, i32) -> ()
  return
}

// -----

func.func @f(%i: i32) {
  // expected-error @below {{has cluster = 0; it must be from 1 to 8}}
  %0:3 = "gemm.grid"(%i) {cluster = 0, persistent = true} : (i32) -> (i32, i32, i32)
  return
}

// -----

func.func @f(%i: i32) attributes {gemm.target = "sm_80"} {
  // expected-error @below {{has cluster = 2; it must be from 1 to 1}}
  %0:3 = "gemm.grid"(%i) {cluster = 2, persistent = true} : (i32) -> (i32, i32, i32)
  return
}

// -----

func.func @f(%i: i32) {
  // expected-error @below {{needs the attribute 'persistent', true or false}}
  %0:3 = "gemm.grid"(%i) {cluster = 1} : (i32) -> (i32, i32, i32)
  return
}

// -----

func.func @f(%long: i64) {
  // expected-error @below {{needs i32 as its work_tiles, not i64}}
  %0:3 = "gemm.grid"(%long) {cluster = 1, persistent = true} : (i64) -> (i32, i32, i32)
  return
}
