"""Records the one matrix product of a traced function."""

from __future__ import annotations

from gemmc.frontend.errors import error_here
from gemmc.frontend.graph import ARGUMENT, MATMUL, TRANSPOSE, Node, Value, active_recorder, record

_OPERAND_TYPES = ("f16", "bf16")


def multiply_matrices(lhs: Value, rhs: Value, lhs_origin: str, rhs_origin: str) -> Value:
    """An origin names the operation that made that operand, for errors."""
    lhs = _stored_operand(lhs, "left", lhs_origin)
    rhs = _stored_operand(rhs, "right", rhs_origin)
    if lhs.dtype != rhs.dtype or lhs.dtype not in _OPERAND_TYPES:
        raise error_here(
            f"a product of {lhs.dtype} and {rhs.dtype} is not supported; "
            "the operands must both be f16 or both be bf16"
        )
    ndim = max(lhs.ndim, rhs.ndim, 2) - (lhs.ndim == 1) - (rhs.ndim == 1)
    recorder = active_recorder()
    product = recorder.add(Node(MATMUL, "f32", ndim, (lhs.number, rhs.number)))
    if recorder.product not in (None, product.number):
        raise _second_product()
    recorder.product = product.number
    return product


def _stored_operand(operand: Value, side: str, origin: str) -> Value:
    """The operand without casts to f32, which change nothing: the product is in f32 already."""
    if operand.ndim == 0:
        raise error_here(f"the {side} operand of a product must be a vector or a matrix")
    recorder = active_recorder()
    transposed = False
    while operand.node.op != ARGUMENT:
        if operand.node.op == TRANSPOSE:
            transposed = not transposed
        elif (operand.node.op, operand.dtype) != ("arith.extf", "f32"):
            if recorder.product is not None:
                raise _second_product()
            raise error_here(
                f"the {side} operand of the product is the result of {origin}; work before a "
                "product is not supported, so an operand is an argument under .T, .mT or "
                '.astype("f32")'
            )
        operand = recorder.operand_of(operand)
    return record(TRANSPOSE, operand.dtype, operand) if transposed else operand


def _second_product() -> Exception:
    recorder = active_recorder()
    first = None if recorder.product is None else recorder.sites[recorder.product]
    after = f" after the one on line {first.line}" if first else ""
    return error_here(f"found a second product{after}; a jitted function has exactly one")
