"""Records the matrix products of a traced function. The dialect's verifier checks their types."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from gemmc.dialect.ir.casts import is_exact
from gemmc.frontend.errors import error_here
from gemmc.frontend.tracing.graph import (
    ARGUMENT,
    CONVERT,
    IOTA,
    MATMUL,
    SCALE,
    TRANSPOSE,
    UNPACK,
    Node,
    Packing,
    ProductOptions,
    Value,
    active_recorder,
    record,
)
from gemmc.frontend.tracing.promotion import Operand, cast, coerce, common_type, is_float, type_of
from gemmc.runtime.dtypes import DTYPES, FP8_TYPES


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


class Peeled(NamedTuple):
    """What lies under a value's transposes and exact widenings."""

    core: Value
    transposed: bool

    def oriented(self, value: Value) -> Value:
        """A value in the core's orientation, turned as the peeled one was."""
        return record(TRANSPOSE, value.dtype, value) if self.transposed else value


def peel(value: Value) -> Peeled:
    transposed = False
    while value.node.op in (TRANSPOSE, CONVERT, "arith.extf"):
        source = active_recorder().operand_of(value)
        if value.node.op == TRANSPOSE:
            transposed = not transposed
        elif source.dtype == "bool" or not is_exact(DTYPES[source.dtype], DTYPES[value.dtype]):
            break
        value = source
    return Peeled(value, transposed)


def stored_operand(value: Value, role: str, origin: str) -> Value:
    """The operand with at most one widening, and that only if it decides how the product sums."""
    peeled = peel(value)
    core = peeled.core
    if core.node.op not in (ARGUMENT, UNPACK, SCALE):
        raise error_here(
            f"{role} is the result of {origin}; work before a product is not supported, so an "
            "operand is an argument under .T, .mT, gemmc.unpack, gemmc.scale or an .astype that "
            "loses nothing"
        )
    if core.dtype == "bool":
        raise error_here(
            f"{role} is bool; view it as u8, or pack its bits and use gemmc.unpack(x, 'b1')"
        )
    is_fp8 = core.dtype in FP8_TYPES
    if value.dtype != core.dtype and (value.dtype == "f64" or is_fp8 or _makes_float(core, value)):
        core = record(CONVERT, value.dtype, core)
    return peeled.oriented(core)


def _makes_float(source: Value, result: Value) -> bool:
    return is_float(result.dtype) and not is_float(source.dtype)


def depends_on_product(value: Value) -> bool:
    return _reaches_product(value, lambda node: True)


def is_integer_sum(value: Value) -> bool:
    """Whether it is an i32 product or arithmetic on one, which a long K may take beyond i32."""
    return _reaches_product(value, lambda node: node.dtype == "i32" and node.op != IOTA)


def _reaches_product(value: Value, through: Callable[[Node], bool]) -> bool:
    nodes, needed = active_recorder().nodes, {value.number}
    for number in reversed(range(value.number + 1)):
        if number in needed and through(node := nodes[number]):
            if node.op == MATMUL:
                return True
            needed.update(node.operands)
    return False


def unpacked(value: Value, dtype: str, packing: Packing, origin: str) -> Value:
    """Transposes move outside, so that an unpack's operand is always an argument."""
    peeled, recorder = peel(value), active_recorder()
    core = peeled.core
    if core.node.op != ARGUMENT or core.dtype != value.dtype:
        raise error_here(
            f"unpack takes an argument, transposed or not; found the result of {origin}"
        )
    if DTYPES[core.dtype].kind not in ("signed", "unsigned"):
        raise error_here(
            f"unpack takes an array of integers, such as u8 or i32; found {core.dtype}"
        )
    for node in recorder.nodes:
        if node.op == UNPACK and node.operands == (core.number,) and node.dtype != dtype:
            raise error_here(
                f"this argument is unpacked as {node.dtype} already, so not as {dtype}"
            )
    if peeled.transposed:
        packing = packing._replace(axis=-3 - packing.axis)
    node = Node(UNPACK, dtype, core.ndim, (core.number,), packing=packing)
    return peeled.oriented(recorder.add(node))


def scaled(source: Value, scales: Value, zero: Value | None, block: tuple[int, ...]) -> Value:
    operands = (source, scales) if zero is None else (source, scales, zero)
    numbers = tuple(operand.number for operand in operands)
    return active_recorder().add(Node(SCALE, "f32", source.ndim, numbers, block=block))


def stored_factor(factor: Operand, role: str, *, as_float: bool) -> Value:
    """Scales or zero points: an argument, transposed or not, or any scalar."""
    dtype = "f32" if as_float or is_float(type_of(factor)) else "i32"
    if not isinstance(factor, Value) or factor.weak:
        return coerce(factor, dtype)
    peeled = peel(factor)
    core = peeled.core
    if factor.ndim == 0 and not depends_on_product(factor):
        is_illegal = core.dtype in (("i32", "u32", "i64") if as_float else ("i64",))
        return cast(core, "f32") if is_illegal else core
    if core.node.op != ARGUMENT or core.dtype == "bool":
        raise error_here(
            f"{role} must be a number or an argument of numbers, transposed or not; "
            "compute an array of them before the call"
        )
    return peeled.oriented(core)
