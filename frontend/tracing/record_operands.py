"""What may come before the product: unpacking and scaling, among transposes and widenings."""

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
    Value,
    active_recorder,
    record,
)
from gemmc.frontend.tracing.promotion import Operand, cast, coerce, is_float, type_of
from gemmc.runtime.dtypes import DTYPES, FP8_TYPES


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
