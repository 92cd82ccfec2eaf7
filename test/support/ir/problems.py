"""A problem of each kind that the compiler takes, as MLIR text."""

from support.ir.operand_text import Scaled, product_text
from support.tools import EXAMPLE

E4M3, E5M2 = "f8E4M3FN", "f8E5M2"
ROW, TENSOR = Scaled((1, -1)), Scaled((-1, -1), "f32")
GROUP, BLOCK = Scaled((1, 128)), Scaled((128, 128))
TO_F16, TO_BF16 = ("gemm.convert", "f16"), ("gemm.convert", "bf16")

TWO_RESULTS = """
!h = tensor<?x?xbf16>
!f = tensor<?x?xf32>
func.func @f(%x: !h, %w: !h, %residual: !h) -> (!h, !h) {
  %wt = "gemm.transpose"(%w) : (!h) -> !h
  %product = "gemm.matmul"(%x, %wt) : (!h, !h) -> !f
  %wide = arith.extf %residual : !h to !f
  %sum = arith.addf %product, %wide : !f
  %tanh = math.tanh %sum fastmath<afn> : !f
  %before = arith.truncf %sum : !f to !h
  %after = arith.truncf %tanh : !f to !h
  return %before, %after : !h, !h
}
"""
SUM_OF_PRODUCTS = """
!h = tensor<?x?xbf16>
!f = tensor<?x?xf32>
func.func @f(%x: !h, %w: !h, %t: !h, %b: !h) -> !h {
  %wt = "gemm.transpose"(%w) : (!h) -> !h
  %bt = "gemm.transpose"(%b) : (!h) -> !h
  %lhs = "gemm.append"(%x, %t) {axis = 1} : (!h, !h) -> !h
  %rhs = "gemm.append"(%wt, %bt) {axis = 0} : (!h, !h) -> !h
  %sum = "gemm.matmul"(%lhs, %rhs) : (!h, !h) -> !f
  %y = arith.truncf %sum : !f to !h
  return %y : !h
}
"""


def stored(element, result="f32", out=None, *, flip="", shape="?x?", align=16):
    """`a @ b`, where `flip` names those of a, b and the result c that are column-major."""
    t, f, o = (f"tensor<{shape}x{type_}>" for type_ in (element, result, out or result))

    def view(name, source, type_):
        if name not in flip:
            return source, ""
        return f"%{name}t", f'%{name}t = "gemm.transpose"({source}) : ({type_}) -> {type_}'

    (a, flip_a), (b, flip_b), (c, flip_c) = (
        view("a", "%a", t),
        view("b", "%b", t),
        view("c", "%c", o),
    )
    aligned = f"{{gemm.align = {align}}}"
    return f"""func.func @f(%a: {t} {aligned}, %b: {t} {aligned}) -> ({o} {aligned}) {{
      {flip_a}
      {flip_b}
      %product = "gemm.matmul"({a}, {b}) : ({t}, {t}) -> {f}
      %c = "gemm.convert"(%product) : ({f}) -> {o}
      {flip_c}
      return {c} : {o}
    }}"""


def scaled(a, b, on_a, on_b, **options):
    return product_text(a, b, on_a=[on_a], on_b=[on_b], epilogue="bf16", **options)


def weight_only(x, w, step):
    return product_text(x, w, on_b=[step], epilogue=x)


def factors(block, scales, zeros=None, transposed=False):
    zeros = zeros and f"tensor<?x?x{zeros}>"
    return Scaled(block, f"tensor<?x?x{scales}>", zeros, transposed)


PROBLEMS = {
    "plain": product_text("bf16", "bf16", epilogue="bf16"),
    "f32_result": product_text("f16", "f16"),
    "bias_gelu": EXAMPLE.read_text(),
    "two_results": TWO_RESULTS,
    "layout_nn": stored("f16", out="f16"),
    "layout_tn": stored("f16", out="f16", flip="a"),
    "layout_tt": stored("f16", out="f16", flip="ab"),
    "column_major_result": stored("bf16", out="bf16", flip="bc"),
    "aligned_to_2": stored("bf16", out="bf16", flip="b", align=2),
    "aligned_to_8": stored("f16", out="f16", align=8),
    "batched": stored("bf16", out="bf16", flip="b", shape="?x?x?"),
    "f16_sums": product_text("f16", "f16", options='acc = "f16"', epilogue="f16"),
    "f32": product_text("f32", "f32"),
    "tf32": product_text("f32", "f32", options='precision = "tf32"'),
    "f64": product_text("f64", "f64", "f64"),
    "fp8_mix": product_text(E4M3, E5M2, epilogue="bf16"),
    "fp8_result": scaled(E4M3, E4M3, TENSOR, TENSOR).replace("bf16", E4M3),
    "fp8_row": scaled(E4M3, E4M3, ROW, ROW),
    "fp8_row_fast": scaled(E4M3, E4M3, ROW, ROW, options="fast_accum = true"),
    "fp8_block": scaled(E4M3, E4M3, factors((1, 128), "f32", transposed=True), BLOCK),
    "fp8_group": scaled(E4M3, E4M3, GROUP, GROUP),
    "fp8_block_f16_sums": scaled(E4M3, E4M3, GROUP, BLOCK, options='acc = "f16"'),
    "fp8_e8m0": scaled(E4M3, E4M3, *[factors((1, 32), "f8E8M0FNU")] * 2),
    "int8": product_text("i8", "i8", "i32"),
    "int8_mix_to_int8": product_text("ui8", "i8", "i32", epilogue="i8"),
    "int8_nn": stored("i8", "i32"),
    "int8_block": scaled("i8", "i8", GROUP, BLOCK),
    "int8_zero_points": scaled("ui8", "i8", factors((1, -1), "f32", "ui8"), ROW),
    "int4": product_text("i4", "ui4", "i32"),
    "int4_row": scaled("i4", "i4", ROW, ROW),
    "b1_and": product_text("i1", "i1", "i32", options='op = "and_popc"'),
    "b1_xor": product_text("i1", "i1", "i32", options='op = "xor_popc"'),
    "bf16_x_fp8": weight_only("bf16", E4M3, TO_BF16),
    "int8_x_f16": product_text("i8", "f16", on_a=[TO_F16], epilogue="f16"),
    "bf16_x_fp8_block": weight_only("bf16", E4M3, BLOCK),
    "f16_x_int4_zero_points": weight_only("f16", "ui4", factors((1, 128), "f16", "ui8")),
    "bf16_x_mxfp4": weight_only("bf16", "f4E2M1FN", factors((1, 32), "f8E8M0FNU")),
    "sum_of_products": SUM_OF_PRODUCTS,
}

COLUMN_MAXIMA = """
!h = tensor<?x?xf16>
func.func @f(%a: !h, %b: !h) -> tensor<?xf32> {
  %x = "gemm.matmul"(%a, %b) : (!h, !h) -> tensor<?x?xf32>
  %y = "gemm.reduce"(%x) {kind = "max", block = array<i64: -1, 1>}
      : (tensor<?x?xf32>) -> tensor<?xf32>
  return %y : tensor<?xf32>
}
"""
SQUARED_OPERAND = """
!h = tensor<?x?xf16>
func.func @f(%a: !h, %b: !h) -> tensor<?x?xf32> {
  %squares = arith.mulf %a, %a : !h
  %x = "gemm.matmul"(%squares, %b) : (!h, !h) -> tensor<?x?xf32>
  return %x : tensor<?x?xf32>
}
"""
ADDED_PRODUCTS = """
!h = tensor<?x?xf16>
!f = tensor<?x?xf32>
func.func @f(%a: !h, %b: !h, %c: !h, %d: !h) -> !f {
  %x = "gemm.matmul"(%a, %b) : (!h, !h) -> !f
  %y = "gemm.matmul"(%c, %d) : (!h, !h) -> !f
  %sum = arith.addf %x, %y : !f
  return %sum : !f
}
"""
GATED_GROUPS = """
!f = tensor<?x?xf32>
func.func @f(%x: tensor<?x?xf16>, %w: tensor<?x?x?xf16>, %ends: tensor<?xi32>) -> !f {
  %h = "gemm.grouped_matmul"(%x, %w, %ends)
      : (tensor<?x?xf16>, tensor<?x?x?xf16>, tensor<?xi32>) -> !f
  %gate = "gemm.slice"(%h) {part = array<i64: 0, 0>, parts = array<i64: 1, 2>} : (!f) -> !f
  %up = "gemm.slice"(%h) {part = array<i64: 0, 1>, parts = array<i64: 1, 2>} : (!f) -> !f
  %y = arith.mulf %gate, %up : !f
  return %y : !f
}
"""
STRADDLED_GROUPS = """
!f = tensor<?x?xf32>
func.func @f(%x: tensor<?x?xf16>, %w: tensor<?x?x?xf16>, %ends: tensor<?xi32>, %bias: !f) -> !f {
  %h = "gemm.grouped_matmul"(%x, %w, %ends)
      : (tensor<?x?xf16>, tensor<?x?x?xf16>, tensor<?xi32>) -> !f
  %b = "gemm.per_group"(%bias, %ends, %h) : (!f, tensor<?xi32>, !f) -> !f
  %sum = arith.addf %h, %b : !f
  %y = "gemm.slice"(%sum) {offset = array<i64: 1, 0>, step = array<i64: 2, 1>} : (!f) -> !f
  return %y : !f
}
"""
# Those with reductions, groups or gates.
STRUCTURED = {
    "column_maxima": COLUMN_MAXIMA,
    "gated_groups": GATED_GROUPS,
    "straddled_groups": STRADDLED_GROUPS,
}
