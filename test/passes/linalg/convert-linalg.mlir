// RUN: gemm-opt %s --split-input-file --verify-diagnostics --convert-linalg-to-gemm | FileCheck %s

// Casts and the transpose vanish into the operands, and `outs` is added. Leading axes fold.
// CHECK-LABEL: func.func @linear
// CHECK-SAME:  %[[X:.*]]: tensor<?x32xbf16>
// CHECK-SAME:    gemm.shape_hint = array<i64: 20, 32>
// CHECK-SAME:    gemmc.caller = {axes = {{\[}}[0, 1], [2]], dtype = "bf16", shape = ["d0", "4", "32"]}
// CHECK-SAME:  %[[W:.*]]: tensor<16x32xbf16> {{.*}} %[[BIAS:.*]]: tensor<16xf32>
// CHECK-SAME:  gemm.target = "sm_80"
// CHECK-NEXT:  %[[WT:.*]] = "gemm.transpose"(%[[W]])
// CHECK-NEXT:  %[[C:.*]] = "gemm.matmul"(%[[X]], %[[WT]])
// CHECK-NEXT:  %[[B:.*]] = "gemm.broadcast"(%[[BIAS]], %[[C]]) {dims = array<i64: 1>}
// CHECK-NEXT:  %[[Y:.*]] = arith.addf %[[C]], %[[B]]
// CHECK-NEXT:  return %[[Y]] : tensor<?x16xf32>
func.func @linear(%x: tensor<?x4x32xbf16> {gemm.shape_hint = array<i64: 5, 4, 32>},
                  %w: tensor<16x32xbf16>, %bias: tensor<16xf32>) -> tensor<?x16xf32>
    attributes {gemm.target = "sm_80"} {
  %c0 = arith.constant 0 : index
  %rows = tensor.collapse_shape %x [[0, 1], [2]] : tensor<?x4x32xbf16> into tensor<?x32xbf16>
  %0 = tensor.empty() : tensor<32x16xbf16>
  %wt = linalg.transpose ins(%w : tensor<16x32xbf16>) outs(%0 : tensor<32x16xbf16>) permutation = [1, 0]
  %m = tensor.dim %rows, %c0 : tensor<?x32xbf16>
  %1 = tensor.empty(%m) : tensor<?x16xf32>
  %b = linalg.broadcast ins(%bias : tensor<16xf32>) outs(%1 : tensor<?x16xf32>) dimensions = [0]
  %y = linalg.matmul ins(%rows, %wt : tensor<?x32xbf16>, tensor<32x16xbf16>) outs(%b : tensor<?x16xf32>) -> tensor<?x16xf32>
  return %y : tensor<?x16xf32>
}

// -----

!T = tensor<8x8xf32>

// The call waits for its last argument, and a user of the product that came before follows it.
// CHECK-LABEL: func.func private @host_gemm1(
// CHECK:         gemm.matmul
// CHECK:         arith.mulf
// CHECK-LABEL: func.func @host(
// CHECK-NEXT:    %[[LATE:.*]] = call @host_gemm0()
// CHECK-NEXT:    %[[R:.*]]:2 = call @host_gemm1(%arg0, %[[LATE]])
// CHECK-NEXT:    %[[P:.*]] = linalg.softmax dimension(1) ins(%[[R]]#0
// CHECK-NEXT:    return %[[P]], %[[R]]#1
func.func private @host_gemm0() -> !T
func.func @host(%x: !T) -> (!T, !T) {
  %c = linalg.matmul ins(%x, %x : !T, !T) outs(%x : !T) -> !T
  // expected-remark@below {{'linalg.softmax' stays out of the kernel: it is neither elementwise}}
  %p = linalg.softmax dimension(1) ins(%c : !T) outs(%x : !T) -> !T
  %late = call @host_gemm0() : () -> !T
  %y = arith.mulf %c, %late : !T
  return %p, %y : !T, !T
}

// -----

!T = tensor<8x8xf32>

// Nothing moves past an op with side effects.
// CHECK-LABEL: func.func @effects(
// CHECK-NEXT:    %[[C:.*]] = call @effects_gemm0(%arg0)
// CHECK-NEXT:    call @observe(%[[C]])
// CHECK-NEXT:    linalg.exp ins(%[[C]]
func.func private @observe(!T)
func.func @effects(%x: !T) -> !T {
  %c = linalg.matmul ins(%x, %x : !T, !T) outs(%x : !T) -> !T
  // expected-remark@below {{'func.call' stays out of the kernel: it may have side effects}}
  call @observe(%c) : (!T) -> ()
  %y = linalg.exp ins(%c : !T) outs(%x : !T) -> !T
  return %y : !T
}

// -----

!T = tensor<8x8xf32>
!Sparse = tensor<8x8xf32, #sparse_tensor.encoding<{map = (i, j) -> (i : dense, j : compressed)}>>

// Memrefs and sparse tensors are left alone. Constant weights become arguments.
// CHECK-LABEL: func.func @others(
// CHECK:         linalg.matmul ins(%arg0, %arg0 : memref
// CHECK:         linalg.matmul ins(%arg1, %arg2
// CHECK:         call @others_gemm0(%arg3, %cst)
func.func @others(%m: memref<8x8xf32>, %s: !Sparse, %x: !T, %v: tensor<2x2xf32>) -> (!T, tensor<2x2xf32>) {
  %w = arith.constant dense<[[1.0, 2.0], [3.0, 4.0]]> : tensor<2x2xf32>
  linalg.matmul ins(%m, %m : memref<8x8xf32>, memref<8x8xf32>) outs(%m : memref<8x8xf32>)
  %y = linalg.matmul ins(%s, %x : !Sparse, !T) outs(%x : !T) -> !T
  %z = linalg.matmul ins(%v, %w : tensor<2x2xf32>, tensor<2x2xf32>) outs(%v : tensor<2x2xf32>) -> tensor<2x2xf32>
  return %y, %z : !T, tensor<2x2xf32>
}
