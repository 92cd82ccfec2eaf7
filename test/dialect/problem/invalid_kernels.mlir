// RUN: gemm-opt %s --split-input-file --verify-diagnostics --gemm-select-atom

!m = tensor<?x?xf32>
// expected-error @below {{the function is several kernels; run gemm-cut-kernels first}}
func.func @f(%a: !m, %b: !m) -> !m {
  %0 = "gemm.matmul"(%a, %b) : (!m, !m) -> !m
  %1 = "gemm.matmul"(%0, %b) : (!m, !m) -> !m
  return %1 : !m
}

// -----

// Each kernel is checked, and an error names the op as it was written.
!m = tensor<?x?xf32>
func.func @f(%a: !m, %b: !m) -> !m {
  %0 = "gemm.matmul"(%a, %b) : (!m, !m) -> !m
  %1 = "gemm.matmul"(%0, %b) : (!m, !m) -> !m
  %2 = "gemm.slice"(%1) {offset = array<i64: 0, 0>, step = array<i64: 1, 2>} : (!m) -> !m
  // expected-error @below {{must be cut from the product in the same way}}
  %3 = arith.addf %1, %2 : !m
  return %3 : !m
}

// -----

!m = tensor<?x?xf32>
func.func @f(%a: !m, %b: !m, %v: tensor<?xf32>) -> (!m, tensor<?xf32>) {
  %0 = "gemm.matmul"(%a, %b) : (!m, !m) -> !m
  // expected-error @below {{needs a kernel of its own, which runs over an array of its shape}}
  %1 = math.exp %v : tensor<?xf32>
  return %0, %1 : !m, tensor<?xf32>
}

// -----

!m = tensor<?x?xf32>
// expected-error @below {{'gemm.table' is for one kernel, and this is several}}
func.func @f(%a: !m, %b: !m) -> !m attributes {gemm.table = true} {
  %0 = math.exp %a : !m
  %1 = "gemm.matmul"(%0, %b) : (!m, !m) -> !m
  return %1 : !m
}

// -----

!m = tensor<?x?xf32>
func.func @f(%a: !m, %b: !m) -> !m {
  // expected-error @below {{stands in for a kernel's product, so leave it out beside another}}
  %0 = "gemm.sweep"(%a) : (!m) -> !m
  %1 = "gemm.matmul"(%0, %b) : (!m, !m) -> !m
  return %1 : !m
}

// -----

!m = tensor<?x?xf32>
func.func @f(%a: !m) -> !m {
  %0 = math.exp %a : !m
  // expected-error @below {{needs an argument, transposed or not}}
  %1 = "gemm.sweep"(%0) : (!m) -> !m
  return %1 : !m
}

// -----

!m = tensor<?x?xf32>
func.func @f(%a: !m) -> !m {
  // expected-error @below {{names the kernel 'g', which the module does not have}}
  %g = "gemm.kernel"() {symbol = "g"} : () -> ((!m) -> !m)
  %0 = call_indirect %g(%a) : (!m) -> !m
  return %0 : !m
}

// -----

!m = tensor<?x?xf32>
func.func @f(%a: !m) -> !m {
  %0 = "gemm.matmul"(%a, %a) : (!m, !m) -> !m
  %1 = "gemm.span"(%0) {axis = 1, ends = array<i64: 4>} : (!m) -> !m
  // expected-error @below {{result 0 is part of an array, or returned twice; copy it first}}
  return %1 : !m
}

// -----

!m = tensor<?x?xf32>
func.func @f(%a: !m) -> !m {
  %0 = "gemm.matmul"(%a, %a) : (!m, !m) -> !m
  // expected-error @below {{operand 1 of 'gemm.concat' cannot be written into it; copy it first}}
  %1 = "gemm.concat"(%0, %a) {axis = 0} : (!m, !m) -> !m
  return %1 : !m
}

// -----

func.func @f(%a: tensor<?x8xf32>) {
  // expected-error @below {{needs that the range 4:9 lies in axis 1, which is not so for [?, 8]}}
  %0 = "gemm.span"(%a) {axis = 1, ends = array<i64: 4, 9>} : (tensor<?x8xf32>) -> tensor<?x5xf32>
  return
}

// -----

func.func @f(%a: tensor<?x8xf32>) {
  // expected-error @below {{gives tensor<?x4x2xf32>, not tensor<?x2x4xf32>}}
  %0 = "gemm.reshape"(%a) {axis = 1, count = 1, sizes = array<i64: -1, 2>}
      : (tensor<?x8xf32>) -> tensor<?x2x4xf32>
  return
}

// -----

!m = tensor<?x?xf32>
func.func @f(%a: !m, %b: !m) -> !m {
  %0 = "gemm.sweep"(%a) : (!m) -> !m
  %1 = "gemm.sweep"(%b) : (!m) -> !m
  %2 = arith.addf %0, %1 : !m
  // expected-error @below {{result 0 depends on two sweeps; read the second argument as it is}}
  return %2 : !m
}

// -----

!m = tensor<?x?xf32>
func.func @f(%a: !m, %b: !m) -> (!m, !m) {
  %0 = "gemm.sweep"(%a) : (!m) -> !m
  %1 = "gemm.sweep"(%b) : (!m) -> !m
  // expected-error @below {{'gemm.transpose' needs a kernel of its own}}
  %2 = "gemm.transpose"(%1) : (!m) -> !m
  return %0, %2 : !m, !m
}
