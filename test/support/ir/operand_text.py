"""Writes the MLIR of `a @ b.T`, for operands of any type under any scalings."""

from dataclasses import dataclass

from mlir import ir

from gemmc.dialect.context import create_context
from gemmc.dialect.verify.function import verify

_MODULES = []  # A function is valid only while its module lives.
_CONTEXT = create_context()


@dataclass(frozen=True)
class Scaled:
    """`scales` and `zeros` are MLIR types. Transposed ones are stored column-major."""

    block: tuple
    scales: str = "tensor<?x?xf32>"
    zeros: str | None = None
    transposed: bool = False


def product_text(a, b, result="f32", *, on_a=(), on_b=(), options="", k="?", epilogue=None):
    """Both operands are stored K-major. A step is a `Scaled`, or an (op, element type) widening.

    The arguments are a, its scales and zeros, b, and its. `epilogue` is a type to convert to.
    """
    arguments, lines = [], []

    def matrix(element):
        return f"tensor<?x{k}x{element}>"

    def emit(op, operands, type_, attributes=""):
        names, types = (", ".join(parts) for parts in zip(*operands, strict=True))
        lines.append(f'%{len(lines)} = "{op}"({names}) {{{attributes}}} : ({types}) -> {type_}')
        return f"%{len(lines) - 1}", type_

    def argument(type_, transposed=False):
        arguments.append((f"%arg{len(arguments)}", type_))
        return emit("gemm.transpose", arguments[-1:], type_) if transposed else arguments[-1]

    def operand(element, steps):
        value = argument(matrix(element))
        for step in steps:
            if isinstance(step, Scaled):
                factors = [argument(t, step.transposed) for t in (step.scales, step.zeros) if t]
                block = "block = array<i64: {}, {}>".format(*step.block)
                element = "f32"
                value = emit("gemm.scale", [value, *factors], matrix(element), block)
            else:
                op, element = step
                value = emit(op, [value], matrix(element))
        return value, element

    (lhs, _), (stored, element) = operand(a, on_a), operand(b, on_b)
    rhs = emit("gemm.transpose", [stored], f"tensor<{k}x?x{element}>")
    value = emit("gemm.matmul", [lhs, rhs], f"tensor<?x?x{result}>", options)
    if epilogue:
        value = emit("gemm.convert", [value], f"tensor<?x?x{epilogue}>")
    header = ", ".join(map(": ".join, arguments))
    body = "\n".join([*lines, "return {} : {}".format(*value)])
    return f"func.func @f({header}) -> {value[1]} {{\n{body}\n}}"


def verified(text):
    _MODULES.append(ir.Module.parse(text, _CONTEXT))
    verify(_MODULES[-1].operation)
    return _MODULES[-1].body.operations[0]


def product_function(*args, **options):
    return verified(product_text(*args, **options))
