// RUN: gemm-opt %s --split-input-file --verify-diagnostics

func.func @f() {
  // expected-error @below {{needs a body of 'gemm.role' ops, and nothing else}}
  "gemm.specialize"() ({
    %c0 = arith.constant 0 : i32
    "gemm.role"() ({
    ^bb0(%copy: i32):
      gpu.yield
    }) {label = "a", warps = 4} : () -> ()
    gpu.yield
  }) : () -> ()
  return
}

// -----

func.func @f() {
  // expected-error @below {{must lie directly in a function, and be its only one}}
  "gemm.specialize"() ({
    "gemm.role"() ({
    ^bb0(%copy: i32):
      gpu.yield
    }) {label = "a", warps = 4} : () -> ()
    gpu.yield
  }) : () -> ()
  "gemm.specialize"() ({
    "gemm.role"() ({
    ^bb0(%copy: i32):
      gpu.yield
    }) {label = "b", warps = 4} : () -> ()
    gpu.yield
  }) : () -> ()
  return
}

// -----

func.func @f() {
  // expected-error @below {{must lie directly in a 'gemm.specialize'}}
  "gemm.role"() ({
  ^bb0(%copy: i32):
    gpu.yield
  }) {label = "a", warps = 4} : () -> ()
  return
}

// -----

func.func @f() {
  "gemm.specialize"() ({
    // expected-error @below {{needs the block arguments (%copy: i32), not (i64)}}
    "gemm.role"() ({
    ^bb0(%copy: i64):
      gpu.yield
    }) {label = "a", warps = 4} : () -> ()
    gpu.yield
  }) : () -> ()
  return
}

// -----

func.func @f() {
  "gemm.specialize"() ({
    // expected-error @below {{from 1 to 13}}
    "gemm.role"() ({
    ^bb0(%copy: i32):
      gpu.yield
    }) {label = "a", warps = 4, copies = 0} : () -> ()
    gpu.yield
  }) : () -> ()
  return
}

// -----

func.func @f() {
  // expected-error @below {{needs a label of its own for each role}}
  "gemm.specialize"() ({
    "gemm.role"() ({
    ^bb0(%copy: i32):
      gpu.yield
    }) {label = "a", warps = 4} : () -> ()
    "gemm.role"() ({
    ^bb0(%copy: i32):
      gpu.yield
    }) {label = "a", warps = 4} : () -> ()
    gpu.yield
  }) : () -> ()
  return
}

// -----

func.func @f() {
  "gemm.specialize"() ({
    // expected-error @below {{has registers = 230; it needs a multiple of 8}}
    "gemm.role"() ({
    ^bb0(%copy: i32):
      gpu.yield
    }) {label = "a", warps = 4, registers = 230} : () -> ()
    gpu.yield
  }) : () -> ()
  return
}

// -----

func.func @f() attributes {gemm.target = "sm_89"} {
  "gemm.specialize"() ({
    // expected-error @below {{trades registers, which sm_89 cannot}}
    "gemm.role"() ({
    ^bb0(%copy: i32):
      gpu.yield
    }) {label = "a", warps = 4, registers = 40} : () -> ()
    gpu.yield
  }) : () -> ()
  return
}

// -----

func.func @f() {
  // expected-error @below {{needs 'registers' on all of its roles, or on none}}
  "gemm.specialize"() ({
    "gemm.role"() ({
    ^bb0(%copy: i32):
      gpu.yield
    }) {label = "a", warps = 4, registers = 40} : () -> ()
    "gemm.role"() ({
    ^bb0(%copy: i32):
      gpu.yield
    }) {label = "b", warps = 4} : () -> ()
    gpu.yield
  }) : () -> ()
  return
}

// -----

// The one warp takes a whole warpgroup, as the next role does not fit beside it.
func.func @f() {
  // expected-error @below {{has 36 warps in all; the limit is 32}}
  "gemm.specialize"() ({
    "gemm.role"() ({
    ^bb0(%copy: i32):
      gpu.yield
    }) {label = "a", warps = 1} : () -> ()
    "gemm.role"() ({
    ^bb0(%copy: i32):
      gpu.yield
    }) {label = "b", warps = 4, copies = 8} : () -> ()
    gpu.yield
  }) : () -> ()
  return
}

// -----

func.func @f() {
  // expected-error @below {{has 14 copies of roles in all; the limit is 13}}
  "gemm.specialize"() ({
    "gemm.role"() ({
    ^bb0(%copy: i32):
      gpu.yield
    }) {label = "a", warps = 1, copies = 13} : () -> ()
    "gemm.role"() ({
    ^bb0(%copy: i32):
      gpu.yield
    }) {label = "b", warps = 4} : () -> ()
    gpu.yield
  }) : () -> ()
  return
}

// -----

func.func @f() {
  // expected-error @below {{has 66560 registers in all; the limit is 64512}}
  "gemm.specialize"() ({
    "gemm.role"() ({
    ^bb0(%copy: i32):
      gpu.yield
    }) {label = "a", warps = 4, registers = 40} : () -> ()
    "gemm.role"() ({
    ^bb0(%copy: i32):
      gpu.yield
    }) {label = "b", warps = 4, copies = 2, registers = 240} : () -> ()
    gpu.yield
  }) : () -> ()
  return
}

// -----

func.func @f() {
  // expected-error @below {{has consumers = ['b']; it needs one or more of ['cta', 'a']}}
  %p = "gemm.make_pipeline"() {stages = 2, sync = "mbarriers", producers = ["a"], consumers = ["b"]} : () -> !gemm.pipeline
  "gemm.specialize"() ({
    "gemm.role"() ({
    ^bb0(%copy: i32):
      gpu.yield
    }) {label = "a", warps = 4} : () -> ()
    gpu.yield
  }) : () -> ()
  return
}

// -----

func.func @f() {
  // expected-error @below {{has producers = ['a']; it needs one or more of ['cta']}}
  %p = "gemm.make_pipeline"() {stages = 2, sync = "groups", producers = ["a"]} : () -> !gemm.pipeline
  "gemm.specialize"() ({
    "gemm.role"() ({
    ^bb0(%copy: i32):
      gpu.yield
    }) {label = "a", warps = 4} : () -> ()
    gpu.yield
  }) : () -> ()
  return
}

// -----

func.func @f() {
  "gemm.specialize"() ({
    "gemm.role"() ({
    ^bb0(%copy: i32):
      // expected-error @below {{must lie in a 'gemm.role' that has one copy of 8 warps}}
      "gemm.await_turn"() : () -> ()
      gpu.yield
    }) {label = "consumer", warps = 4} : () -> ()
    gpu.yield
  }) : () -> ()
  return
}
