"""Records products, and the unpacking and scaling before them, in the form that the rules take."""

from __future__ import annotations

from typing import NamedTuple

from gemmc.dialect.ir.casts import is_exact
from gemmc.dialect.rules.graph import (
    ARGUMENT,
    CONVERT,
    IOTA,
    MATMUL,
    SCALE,
    SWIZZLED,
    TAKE,
    TRANSPOSE,
    UNPACK,
    Node,
    Packing,
    ProductOptions,
    array_under,
)
from gemmc.dialect.rules.operands import SIDES, sum_type
from gemmc.frontend.errors import error_here
from gemmc.frontend.tracing.graph import Value, active_recorder, record
from gemmc.frontend.tracing.promotion import Operand, cast, coerce, common_type, is_float, type_of
from gemmc.runtime.dtypes import DTYPES, FP8_TYPES, OPERAND


def multiply_matrices(lhs: Value, rhs: Value, options: ProductOptions, ends: Value | None) -> Value:
    integer_type = common_type(lhs, rhs)
    for role, operand in zip(SIDES, (lhs, rhs), strict=True):
        if operand.ndim == 0:
            raise error_here(f"{role} must be a vector or a matrix")
    lhs, rhs = stored_operand(lhs), stored_operand(rhs)
    dtype = sum_type(lhs.dtype, rhs.dtype)
    if ends is None:
        ndim = max(lhs.ndim, rhs.ndim, 2) - (lhs.ndim == 1) - (rhs.ndim == 1)
        node = Node(MATMUL, dtype, ndim, (lhs.number, rhs.number))
    else:
        node = Node(MATMUL, dtype, _grouped_rank(lhs, rhs), (lhs.number, rhs.number, ends.number))
    product = active_recorder().add(node._replace(options=options))
    # Operands that were widened to i64 or u32 ask for a product of that type.
    return cast(product, integer_type) if dtype == "i32" else product


def _grouped_rank(lhs: Value, rhs: Value) -> int:
    if lhs.ndim != 2 or rhs.ndim not in (2, 3):
        raise error_here(
            "with ends=, the operands are [M, K] and [G, K, N] for groups of rows, or [M, K] and "
            f"[K, N] for groups along K; found ranks {lhs.ndim} and {rhs.ndim}"
        )
    return 2 if rhs.ndim == 3 else 3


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


def stored_operand(value: Value) -> Value:
    """The operand with at most one widening, and that only if it decides how the product sums."""
    peeled = peel(value)
    core = peeled.core
    # fp8 then sums in full f32, and f16 gives the product's cotangent the range of f32.
    counts = core.dtype in (*FP8_TYPES, "f16") or value.dtype == "f64" or _makes_float(core, value)
    if core.node.op != ARGUMENT and OPERAND not in DTYPES[core.dtype].serves_as:
        return value  # The kernel that computes it widens it too.
    if value.dtype != core.dtype and counts:
        core = record(CONVERT, value.dtype, core)
    return peeled.oriented(core)


def _makes_float(source: Value, result: Value) -> bool:
    return is_float(result.dtype) and not is_float(source.dtype)


def is_integer_sum(value: Value) -> bool:
    """Whether it is an i32 product or arithmetic on one, which a long K may take beyond i32."""
    nodes, needed = active_recorder().nodes, {value.number}
    for number in reversed(range(value.number + 1)):
        if number in needed and (node := nodes[number]).dtype == "i32" and node.op != IOTA:
            if node.op == MATMUL:
                return True
            needed.update(node.operands)
    return False


def unpacked(value: Value, dtype: str, packing: Packing, origin: str) -> Value:
    """Transposes move outside, so that an unpack's operand is always an array in memory."""
    peeled, recorder = peel(value), active_recorder()
    core = peeled.core
    array = recorder.operand_of(core) if core.node.op == TAKE else core
    is_stored = array.node.op == ARGUMENT or core.dtype == "u8"
    if not is_stored or core.dtype != value.dtype:
        raise error_here(
            f"unpack takes an argument or u8, transposed or not; found the result of {origin}"
        )
    if DTYPES[core.dtype].kind not in ("signed", "unsigned"):
        raise error_here(
            f"unpack takes an array of integers, such as u8 or i32; found {core.dtype}"
        )
    for node in recorder.nodes:
        is_same = node.op == UNPACK and array_under(recorder.nodes, node) == array.number
        if is_same and node.dtype != dtype:
            raise error_here(
                f"this argument is unpacked as {node.dtype} already, so not as {dtype}"
            )
    if peeled.transposed:
        packing = packing._replace(axis=-3 - packing.axis)
    node = Node(UNPACK, dtype, core.ndim, (core.number,), packing=packing)
    return peeled.oriented(recorder.add(node))


def scaled(
    source: Value, scales: Value, zero: Value | None, block: tuple[int, ...], swizzled: bool
) -> Value:
    operands = (source, scales) if zero is None else (source, scales, zero)
    numbers = tuple(operand.number for operand in operands)
    node = Node(SCALE, "f32", source.ndim, numbers, SWIZZLED * swizzled, block=block)
    return active_recorder().add(node)


def stored_factor(factor: Operand, *, as_float: bool) -> Value:
    """Scales or zero points, without the widenings that the kernel makes by itself."""
    dtype = "f32" if as_float or is_float(type_of(factor)) else "i32"
    if not isinstance(factor, Value) or factor.weak:
        return coerce(factor, dtype)
    peeled = peel(factor)
    core = peeled.core
    if factor.ndim == 0:
        is_illegal = core.dtype in (("i32", "u32", "i64") if as_float else ("i64",))
        return cast(core, "f32") if is_illegal else core
    return peeled.oriented(core)
