// A transformer's first feed-forward layer, gelu(x @ w.T + bias), for any sizes.
//
//   gemm-run examples/linear_gelu.mlir --m=512 --n=384 --k=256
//   gemm-opt examples/linear_gelu.mlir --target=sm_90a --emit=ptx

!bf16s = tensor<?x?xbf16>
!f32s = tensor<?x?xf32>

func.func @linear_gelu(%x: !bf16s, %w: !bf16s, %bias: tensor<?xbf16>) -> !bf16s {
  // h = x @ w.T + bias, in f32. The transpose only says how w is read: nothing is copied.
  %wt = "gemm.transpose"(%w) : (!bf16s) -> !bf16s
  %acc = "gemm.matmul"(%x, %wt) : (!bf16s, !bf16s) -> !f32s
  %bias_f32 = arith.extf %bias : tensor<?xbf16> to tensor<?xf32>
  %biases = "gemm.broadcast"(%bias_f32, %acc) {dims = array<i64: 1>} : (tensor<?xf32>, !f32s) -> !f32s
  %h = arith.addf %acc, %biases fastmath<contract> : !f32s

  // gelu(h) = h/2 + h/2 * tanh(h * (a + b * h^2)), with a = sqrt(2 / pi) and b = 0.044715 * a.
  %a_scalar = arith.constant 0.7978845608 : f32
  %b_scalar = arith.constant 0.0356774081 : f32
  %half_scalar = arith.constant 0.5 : f32
  %a = "gemm.broadcast"(%a_scalar, %acc) {dims = array<i64>} : (f32, !f32s) -> !f32s
  %b = "gemm.broadcast"(%b_scalar, %acc) {dims = array<i64>} : (f32, !f32s) -> !f32s
  %half = "gemm.broadcast"(%half_scalar, %acc) {dims = array<i64>} : (f32, !f32s) -> !f32s

  // fastmath<contract> lets a multiply and the add that follows it become one instruction, and
  // fastmath<afn> allows the hardware's tanh, whose error is below what bf16 can show.
  %h2 = arith.mulf %h, %h fastmath<contract> : !f32s
  %b_h2 = arith.mulf %b, %h2 fastmath<contract> : !f32s
  %slope = arith.addf %a, %b_h2 fastmath<contract> : !f32s
  %inner = arith.mulf %h, %slope fastmath<contract> : !f32s
  %tanh = math.tanh %inner fastmath<afn> : !f32s
  %half_h = arith.mulf %half, %h fastmath<contract> : !f32s
  %gated = arith.mulf %half_h, %tanh fastmath<contract> : !f32s
  %gelu = arith.addf %half_h, %gated fastmath<contract> : !f32s

  %y = arith.truncf %gelu : !f32s to !bf16s
  return %y : !bf16s
}
