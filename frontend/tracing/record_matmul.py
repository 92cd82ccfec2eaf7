"""Records the matrix products of a traced function. The dialect's verifier checks their types."""

from __future__ import annotations

from gemmc.frontend.errors import error_here
from gemmc.frontend.tracing.graph import (
    ARGUMENT,
    MATMUL,
    TRANSPOSE,
    Node,
    ProductOptions,
    Value,
    active_recorder,
)
from gemmc.frontend.tracing.promotion import cast, common_type, is_float
from gemmc.frontend.tracing.record_operands import depends_on_product, stored_operand


def multiply_matrices(
    lhs: Value,
    rhs: Value,
    lhs_origin: str,
    rhs_origin: str,
    options: ProductOptions,
    ends: Value | None,
) -> Value:
    """An origin names the operation that made that operand, for errors."""
    integer_type = common_type(lhs, rhs)
    lhs = _checked_operand(lhs, "left", lhs_origin, depth_axis=-1)
    rhs = _checked_operand(rhs, "right", rhs_origin, depth_axis=-min(rhs.ndim, 2))
    types = {lhs.dtype, rhs.dtype}
    dtype = "f64" if "f64" in types else "f32" if any(map(is_float, types)) else "i32"
    if ends is None:
        ndim = max(lhs.ndim, rhs.ndim, 2) - (lhs.ndim == 1) - (rhs.ndim == 1)
        node = Node(MATMUL, dtype, ndim, (lhs.number, rhs.number))
    else:
        node = Node(MATMUL, dtype, _grouped_rank(lhs, rhs), (lhs.number, rhs.number, ends.number))
    recorder = active_recorder()
    if recorder.products:
        _check_gate(node, options)
    product = recorder.add(node)
    if product.number not in recorder.products:
        recorder.products.append(product.number)
    recorder.options = options
    # Operands that were widened to i64 or u32 ask for a product of that type.
    return cast(product, integer_type) if dtype == "i32" else product


def _grouped_rank(lhs: Value, rhs: Value) -> int:
    if lhs.ndim != 2 or rhs.ndim not in (2, 3):
        raise error_here(
            "with ends=, the operands are [M, K] and [G, K, N] for groups of rows, or [M, K] and "
            f"[K, N] for groups along K; found ranks {lhs.ndim} and {rhs.ndim}"
        )
    return 2 if rhs.ndim == 3 else 3


def _check_gate(node: Node, options: ProductOptions) -> None:
    """A further product runs in the mainloop of the first."""
    recorder = active_recorder()
    products = [node, *(recorder.nodes[number] for number in recorder.products)]
    if all(len({product.operands[side] for product in products}) > 1 for side in (0, 1)):
        raise _second_product("must all have the same left operand, or all the same right one")
    if options != recorder.options or node.operands[2:] != products[1].operands[2:]:
        raise _second_product("must all have the same options and the same ends")
    if node.ndim != products[1].ndim:
        raise _second_product("must all have the same shape")


def _checked_operand(operand: Value, side: str, origin: str, depth_axis: int) -> Value:
    role = f"the {side} operand of the product"
    if operand.ndim == 0:
        raise error_here(f"{role} must be a vector or a matrix")
    if depends_on_product(operand):
        raise _second_product("cannot feed one another")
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


def _second_product(rule: str) -> Exception:
    recorder = active_recorder()
    first = recorder.sites[recorder.products[0]]
    after = f" after the one on line {first.line}" if first else ""
    return error_here(f"found a second product{after}; the products of a jitted function {rule}")
