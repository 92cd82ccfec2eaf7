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
  // expected-error @below {{needs i32 as its items, not i64}}
  %0:3 = "gemm.grid"(%long) {cluster = 1, persistent = true} : (i64) -> (i32, i32, i32)
  return
}

// -----

func.func @f() {
  // expected-error @below {{needs a producer that holds only 'gemm.produce' ops}}
  "gemm.specialize"() ({
    %c0 = arith.constant 0 : i32
    gpu.yield
  }, {
  ^bb0(%team: i32):
    gpu.yield
  }) {teams = 1} : () -> ()
  return
}

// -----

func.func @f() {
  // expected-error @below {{needs one block argument: the team's index, for the consumer}}
  "gemm.specialize"() ({
    gpu.yield
  }, {
    gpu.yield
  }) {teams = 2} : () -> ()
  return
}

// -----

func.func @f() {
  // expected-error @below {{needs indices and extents of type i32, not i64}}
  "gemm.specialize"() ({
    gpu.yield
  }, {
  ^bb0(%team: i64):
    gpu.yield
  }) {teams = 2} : () -> ()
  return
}

// -----

func.func @f() {
  // expected-error @below {{has teams = 0; it must be from 1 to 2}}
  "gemm.specialize"() ({
    gpu.yield
  }, {
  ^bb0(%team: i32):
    gpu.yield
  }) {teams = 0} : () -> ()
  return
}

// -----

func.func @f() {
  // expected-error @below {{has registers = [40, 230]}}
  "gemm.specialize"() ({
    gpu.yield
  }, {
  ^bb0(%team: i32):
    gpu.yield
  }) {teams = 2, registers = array<i64: 40, 230>} : () -> ()
  return
}

// -----

func.func @f() {
  // expected-error @below {{has registers = [40]}}
  "gemm.specialize"() ({
    gpu.yield
  }, {
  ^bb0(%team: i32):
    gpu.yield
  }) {teams = 2, registers = array<i64: 40>} : () -> ()
  return
}

// -----

func.func @f() attributes {gemm.target = "sm_89"} {
  // expected-error @below {{trades registers, which sm_89 cannot}}
  "gemm.specialize"() ({
    gpu.yield
  }, {
  ^bb0(%team: i32):
    gpu.yield
  }) {teams = 2, registers = array<i64: 40, 232>} : () -> ()
  return
}

// -----

func.func @f() {
  // expected-error @below {{has crews of 6 warps in a producer of 4}}
  "gemm.specialize"() ({
    "gemm.produce"() ({
    ^bb0(%crew: i32):
      gpu.yield
    }) {crews = 3, warps = 2} : () -> ()
    gpu.yield
  }, {
  ^bb0(%team: i32):
    gpu.yield
  }) {teams = 1} : () -> ()
  return
}

// -----

func.func @f() {
  "gemm.specialize"() ({
    // expected-error @below {{has crews = 0; it must be from 1 to 4}}
    "gemm.produce"() ({
    ^bb0(%crew: i32):
      gpu.yield
    }) {crews = 0, warps = 1} : () -> ()
    gpu.yield
  }, {
  ^bb0(%team: i32):
    gpu.yield
  }) {teams = 1} : () -> ()
  return
}

// -----

func.func @f() {
  "gemm.specialize"() ({
    // expected-error @below {{has warps = 0; it must be from 1 to 4}}
    "gemm.produce"() ({
    ^bb0(%crew: i32):
      gpu.yield
    }) {crews = 1, warps = 0} : () -> ()
    gpu.yield
  }, {
  ^bb0(%team: i32):
    gpu.yield
  }) {teams = 1} : () -> ()
  return
}

// -----

func.func @f() {
  "gemm.specialize"() ({
    // expected-error @below {{and take its crew's index}}
    "gemm.produce"() ({
      gpu.yield
    }) {crews = 1, warps = 1} : () -> ()
    gpu.yield
  }, {
  ^bb0(%team: i32):
    gpu.yield
  }) {teams = 1} : () -> ()
  return
}

// -----

func.func @f() {
  "gemm.specialize"() ({
    // expected-error @below {{needs indices and extents of type i32, not i64}}
    "gemm.produce"() ({
    ^bb0(%crew: i64):
      gpu.yield
    }) {crews = 1, warps = 1} : () -> ()
    gpu.yield
  }, {
  ^bb0(%team: i32):
    gpu.yield
  }) {teams = 1} : () -> ()
  return
}

// -----

func.func @f() {
  // expected-error @below {{must lie directly in a 'gemm.specialize'}}
  "gemm.produce"() ({
  ^bb0(%crew: i32):
    gpu.yield
  }) {crews = 1, warps = 1} : () -> ()
  return
}
