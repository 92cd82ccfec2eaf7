// RUN: gemm-opt %s --split-input-file --verify-diagnostics | FileCheck %s

func.func @custom_form(%w: tensor<?x?xf16>) {
  // expected-error@+1 {{write it in generic form: "gemm.transpose"(%source) : (type) -> type}}
  %wt = gemm.transpose %w
  return
}

// -----

func.func @misspelt(%w: tensor<?x?xf16>) {
  // expected-error@below {{unknown op 'gemm.transpos'; did you mean 'gemm.transpose'?}}
  %wt = "gemm.transpos"(%w) : (tensor<?x?xf16>) -> tensor<?x?xf16>
  return
}

// -----

func.func private @kills_the_parser() attributes {sizes = array<index: 1>}
// expected-error-re@above {{parser aborts here{{.*}}Assertion}}

// -----

func.func @with_a_note(%x: f32) { // expected-note {{prior use here}}
  %y = arith.negf %x : f16
  // expected-error@-1 {{expects different type}}
  return
}

// -----

// CHECK: func.func private @after_the_errors
func.func private @after_the_errors()
