"""Records `x[index]`. A take reads memory, so it goes below all that a kernel does as it loads."""

from __future__ import annotations

from gemmc.dialect.ir.casts import is_exact
from gemmc.dialect.plan.workload import WHOLE
from gemmc.dialect.rules.graph import (
    CONVERT,
    DECOMPRESS,
    SCALE,
    SWIZZLED,
    TAKE,
    TRANSPOSE,
    UNPACK,
    Node,
)
from gemmc.frontend.errors import error_here
from gemmc.frontend.tracing.graph import Value, active_recorder
from gemmc.runtime.dtypes import DTYPES


def gathered(value: Value, index: Value, axis: int) -> Value:
    if index.dtype not in ("i32", "i64") or not index.ndim:
        advice = {
            "bool": "a mask would make the size depend on the data, so use gemmc.where",
            **dict.fromkeys(("i32", "i64"), "for one line, pass an array of one index"),
        }.get(index.dtype, 'cast it with .astype("i32")')
        raise error_here(
            f"an array of indices is i32 or i64 of rank 1 or more, found {index.dtype} of rank "
            f"{index.ndim}; {advice}"
        )
    return _taken(value, index, axis)


def _taken(value: Value, index: Value, axis: int) -> Value:
    recorder, node = active_recorder(), value.node
    ndim, from_end = value.ndim + index.ndim - 1, axis - value.ndim
    operands = [Value(number, recorder.nodes[number]) for number in node.operands]

    def with_operands(*changed: Value) -> Value:
        return recorder.add(node._replace(ndim=ndim, operands=tuple(x.number for x in changed)))

    # Ops on the last two axes still find them there, unless the index puts more in their place.
    keeps_matrix = index.ndim == 1 or from_end < -2
    if node.op == TRANSPOSE and keeps_matrix:
        turned = axis if from_end < -2 else value.ndim - 3 - from_end
        return with_operands(_taken(operands[0], index, turned))
    if node.op in (CONVERT, "arith.extf") and _keeps_zero(operands[0].dtype, value.dtype):
        return with_operands(_taken(operands[0], index, axis))
    if node.op in (UNPACK, SCALE) and not (keeps_matrix or from_end == -2):
        raise error_here("the columns of a scaled or packed value take a vector of indices")
    if node.op == DECOMPRESS:
        raise error_here(
            "an index cannot pick from a 2:4 sparse weight; index the other operand or the result"
        )
    if node.op == UNPACK:
        return with_operands(_taken(operands[0], index, axis))
    if node.op == SCALE:
        source, *factors = operands
        _check_scaled(node, factors, from_end)
        own = (_factor_taken(node, factor, index, from_end) for factor in factors)
        return with_operands(_taken(source, index, axis), *own)
    return recorder.add(Node(TAKE, value.dtype, ndim, (value.number, index.number), axis))


def _keeps_zero(narrow: str, wide: str) -> bool:
    """Whether a cast is exact, and makes zero of bits that are zero. e8m0 has no zero."""
    source = DTYPES[narrow]
    has_zero = source.kind != "float" or source.mantissa
    return bool(has_zero) and narrow != "bool" and is_exact(source, DTYPES[wide])


def _varies(scale: Node, factor: Value, from_end: int) -> bool:
    """Whether scales or zero points have an entry for each index of an axis."""
    return factor.ndim >= -from_end and (from_end < -2 or scale.block[from_end] != WHOLE)


def _check_scaled(scale: Node, factors: list[Value], from_end: int) -> None:
    if from_end >= -2 and (scale.block[from_end] not in (1, WHOLE) or scale.detail == SWIZZLED):
        raise error_here(
            "an index cannot pick among lines whose scales are swizzled, or shared in blocks; "
            "give each line plain scales of its own, as with block=(1, 128)"
        )
    if factors[1:] and not _varies(scale, factors[0], from_end):
        raise error_here(
            "with a zero point and one scale for all lines, a missing line would not be zeros; "
            "index the values before scaling them, or give each line its own scale"
        )


def _factor_taken(scale: Node, factor: Value, index: Value, from_end: int) -> Value:
    is_own = _varies(scale, factor, from_end)
    return _taken(factor, index, factor.ndim + from_end) if is_own else factor
