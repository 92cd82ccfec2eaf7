// RUN: gemm-opt %s --split-input-file --gemm-cut-kernels --gemm-cut-kernels | FileCheck %s

!h = tensor<?x?xbf16>
!f = tensor<?x?xf32>

// The hint of the rows reaches the second product through the intermediate.
// CHECK-LABEL: func.func private @mlp_kernel0(
// CHECK-SAME:  -> (tensor<?x?xbf16> {gemm.align = 16 : i64}) attributes {gemm.target = "sm_80"}
// CHECK:       "gemm.matmul"
// CHECK:       math.tanh
// CHECK:       arith.truncf
// CHECK-LABEL: func.func private @mlp_kernel1(
// CHECK-SAME:  gemm.align = 16 : i64, gemm.shape_hint = array<i64: 16, 4096>
// CHECK-NEXT:  "gemm.matmul"
// CHECK-LABEL: func.func @mlp(
// CHECK-NEXT:  %[[FIRST:.*]] = "gemm.kernel"() {symbol = "mlp_kernel0"}
// CHECK-NEXT:  %[[H:.*]] = call_indirect %[[FIRST]](%arg0, %arg1)
// CHECK-NEXT:  %[[SECOND:.*]] = "gemm.kernel"() {symbol = "mlp_kernel1"}
// CHECK-NEXT:  %[[Y:.*]] = call_indirect %[[SECOND]](%arg2, %[[H]])
// CHECK-NEXT:  return %[[Y]]
func.func @mlp(%x: !h {gemm.shape_hint = array<i64: 16, 64>}, %v: !h, %w: !h) -> !f
    attributes {gemm.target = "sm_80"} {
  %0 = "gemm.matmul"(%x, %v) : (!h, !h) -> !f
  %1 = math.tanh %0 : !f
  %2 = arith.truncf %1 : !f to !h
  %3 = "gemm.matmul"(%2, %w) : (!h, !h) -> !f
  return %3 : !f
}

// -----

!h = tensor<?x64xf16>
!f = tensor<?x64xf32>
!w = tensor<64x64xf16>

// The total would make the first product run twice, so a sweep takes it. That reads the narrow sum.
// CHECK-LABEL: func.func private @normed_kernel0(
// CHECK:       %[[Y:.*]] = arith.truncf
// CHECK-NEXT:  return %[[Y]] : tensor<?x64xf16>
// CHECK-LABEL: func.func private @normed_kernel1(
// CHECK-NEXT:  "gemm.sweep"(%arg0)
// CHECK-NEXT:  arith.extf
// CHECK-NEXT:  "gemm.reduce"
// CHECK-LABEL: func.func private @normed_kernel2(
// CHECK-SAME:  gemm.config = {stages = 2
func.func @normed(%x: !h, %v: !w, %w: !w) -> !f attributes {gemm.config = {stages = 2}} {
  %0 = "gemm.matmul"(%x, %v) : (!h, !w) -> !f
  %1 = arith.truncf %0 : !f to !h
  %2 = arith.extf %1 : !h to !f
  %3 = "gemm.reduce"(%2) {kind = "max", block = array<i64: 1, -1>} : (!f) -> tensor<?xf32>
  %4 = "gemm.broadcast"(%3, %2) {dims = array<i64: 0>} : (tensor<?xf32>, !f) -> !f
  %5 = arith.subf %2, %4 : !f
  %6 = arith.truncf %5 : !f to !h
  %7 = "gemm.matmul"(%6, %w) : (!h, !w) -> !f
  return %7 : !f
}

// -----

!q = tensor<?x?xi8>
!i = tensor<?x?xi32>

// A right operand of bytes is stored transposed, so that its K is contiguous.
// CHECK-LABEL: func.func private @bytes_kernel0(
// CHECK:       %[[T:.*]] = "gemm.transpose"
// CHECK-NEXT:  return %[[T]]
// CHECK-LABEL: func.func private @bytes_kernel1(
// CHECK-NEXT:  %[[T:.*]] = "gemm.transpose"(%arg1)
// CHECK-NEXT:  "gemm.matmul"(%arg0, %[[T]])
func.func @bytes(%a: !q, %b: !q, %c: !q) -> !i {
  %0 = "gemm.matmul"(%a, %b) : (!q, !q) -> !i
  %1 = "gemm.convert"(%0) : (!i) -> !q
  %2 = "gemm.matmul"(%c, %1) : (!q, !q) -> !i
  return %2 : !i
}

// -----

!h = tensor<?x?xf16>
!f = tensor<?x?xf32>

// Gates are one kernel already.
// CHECK-LABEL: func.func @gated(
// CHECK-COUNT-2: "gemm.matmul"
// CHECK-NOT:   gemm.kernel
func.func @gated(%x: !h, %v: !h, %w: !h) -> !f {
  %0 = "gemm.matmul"(%x, %v) : (!h, !h) -> !f
  %1 = "gemm.matmul"(%x, %w) : (!h, !h) -> !f
  %2 = arith.mulf %0, %1 : !f
  return %2 : !f
}

// -----

!h = tensor<?x?xf16>
!f = tensor<?x?xf32>

// Views stay in the caller. They hand on hints, and their starts lower the alignment.
// CHECK-LABEL: func.func private @views_kernel1(
// CHECK-SAME:  gemm.align = 8 : i64, gemm.shape_hint = array<i64: 16, 4094>
// CHECK:       kind = "logsumexp"
// CHECK-LABEL: func.func @views(
// CHECK:       %[[Y:.*]] = call_indirect
// CHECK-NEXT:  %[[TAIL:.*]] = "gemm.span"(%[[Y]])
// CHECK:       %[[Z:.*]] = call_indirect %{{.*}}(%[[TAIL]])
// CHECK-NEXT:  %[[FLAT:.*]] = "gemm.reshape"(%[[Z]])
// CHECK-NEXT:  return %[[FLAT]]
func.func @views(%x: !h {gemm.shape_hint = array<i64: 16, 64>},
                 %w: !h {gemm.shape_hint = array<i64: 64, 4096>}) -> tensor<?xf32> {
  %0 = "gemm.matmul"(%x, %w) : (!h, !h) -> !f
  %1 = "gemm.span"(%0) {axis = 1, ends = array<i64: 2>} : (!f) -> !f
  %2 = "gemm.reduce"(%1) {kind = "logsumexp", block = array<i64: 1, 2>} : (!f) -> !f
  %3 = "gemm.reshape"(%2) {axis = 0, count = 2, sizes = array<i64: -1>} : (!f) -> tensor<?xf32>
  return %3 : tensor<?xf32>
}
