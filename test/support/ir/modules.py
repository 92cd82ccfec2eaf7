"""The named problems as modules, ready for the passes."""

from mlir import ir
from support.ir.problems import (
    ADDED_PRODUCTS,
    PROBLEMS,
    SQUARED_OPERAND,
    STRUCTURED,
    factors,
    weight_only,
)

from gemmc.dialect.context import create_context
from gemmc.dialect.verify.function import verify
from gemmc.frontend.compile.compiler import configure

LARGE, SMALL = 4096, 16
HEADS = """
!y = tensor<?x128xf32>
!part = tensor<?x64xf32>
func.func @heads(%x: tensor<?x64xf16>, %w: tensor<64x128xf16>) -> !part {
  %y = "gemm.matmul"(%x, %w) : (tensor<?x64xf16>, tensor<64x128xf16>) -> !y
  %k = "gemm.span"(%y) {axis = 1, ends = array<i64: 64, 128>} : (!y) -> !part
  %r = arith.negf %k : !part
  return %r : !part
}
"""
UNCUT = {"squared_operand": SQUARED_OPERAND, "added_products": ADDED_PRODUCTS, "heads": HEADS}
NARROWED = weight_only("f8E4M3FN", "i4", factors((1, 128), "f32"))
TEXTS = PROBLEMS | STRUCTURED | UNCUT | {"narrowed": NARROWED}


def parsed(text):
    module = ir.Module.parse(text, create_context())
    verify(module.operation)
    return module


def configured(name, target, m=LARGE, preset=None):
    module = parsed(TEXTS[name])
    configure(module, target=target, sizes=m and {"m": m}, preset=preset)
    return module
