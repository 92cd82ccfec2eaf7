"""Records the one matrix product of a traced function. The dialect's verifier checks its types."""

from __future__ import annotations

from gemmc.frontend.errors import error_here
from gemmc.frontend.graph import (
    ARGUMENT,
    MATMUL,
    TRANSPOSE,
    Node,
    ProductOptions,
    Value,
    active_recorder,
)
from gemmc.frontend.operands import depends_on_product, stored_operand
from gemmc.frontend.promotion import is_float


def multiply_matrices(
    lhs: Value, rhs: Value, lhs_origin: str, rhs_origin: str, options: ProductOptions
) -> Value:
    """An origin names the operation that made that operand, for errors."""
    lhs = _checked_operand(lhs, "left", lhs_origin, depth_axis=-1)
    rhs = _checked_operand(rhs, "right", rhs_origin, depth_axis=-min(rhs.ndim, 2))
    types = {lhs.dtype, rhs.dtype}
    dtype = "f64" if "f64" in types else "f32" if any(map(is_float, types)) else "i32"
    ndim = max(lhs.ndim, rhs.ndim, 2) - (lhs.ndim == 1) - (rhs.ndim == 1)
    recorder = active_recorder()
    product = recorder.add(Node(MATMUL, dtype, ndim, (lhs.number, rhs.number)))
    if recorder.product is not None and (recorder.product, recorder.options) != (
        product.number,
        options,
    ):
        raise _second_product()
    recorder.product, recorder.options = product.number, options
    return product


def _checked_operand(operand: Value, side: str, origin: str, depth_axis: int) -> Value:
    role = f"the {side} operand of the product"
    if operand.ndim == 0:
        raise error_here(f"{role} must be a vector or a matrix")
    if depends_on_product(operand):
        raise _second_product()
    link = operand = stored_operand(operand, role, origin)
    while link.node.op != ARGUMENT:
        if link.node.op == TRANSPOSE:
            depth_axis = -3 - depth_axis
        if link.node.packing and link.node.packing.axis != depth_axis:
            raise error_here(
                f"{role} is packed along axis {link.node.packing.axis} of its argument, but K, "
                f"the summed axis, is axis {depth_axis}; only K can be packed, so pack that one "
                "or transpose the operand, as in x @ w.T"
            )
        link = active_recorder().operand_of(link)
    return operand


def _second_product() -> Exception:
    recorder = active_recorder()
    first = None if recorder.product is None else recorder.sites[recorder.product]
    after = f" after the one on line {first.line}" if first else ""
    return error_here(f"found a second product{after}; a jitted function has exactly one")
