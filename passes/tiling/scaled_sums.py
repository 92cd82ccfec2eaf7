"""Multiplies sums by their scales, so that no step leaves f32's range unless the result does."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

from mlir.dialects import arith, math

from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import dtype_of_value
from gemmc.dialect.ir.index_builder import integer_type
from gemmc.dialect.ir.scf_builder import branch
from gemmc.dialect.ir.types import tile_shape
from gemmc.dialect.ops.tile import Pin, WarpAny
from gemmc.passes.tiling import tiles

# The product of two scales up to this size is finite.
HUGE = 2.0**63
# A comparison with a scale's size, and the bound beyond which it is extreme.
_ABOVE, _BELOW = (arith.CmpFPredicate.OGT, HUGE), (arith.CmpFPredicate.OLT, 1 / HUGE)


def times(tile: Value, factors: Sequence[Value]) -> Value:
    return reduce(partial(tiles.fusable, arith.mulf), factors, tile)


def scaled_total(total: Value, scales: list[Value], is_moderate: bool) -> Value:
    """A finished sum times its scales. One that `is_moderate` is far from f32's limits."""
    if is_moderate and len(scales) == 2:
        # That spares a test of each element's two scales, where one is a row's and one a column's.
        bounded, excess = _bounded(scales[0], _ABOVE, _BELOW)
        return times(total, [bounded, scales[1], excess])
    return times(total, _combined(scales, dtype_of_value(total).name))


def promote(total: Value, partial_sum: Value, scales: list[Value]) -> Value:
    """Adds a partial sum of any size, times its scales."""
    return _plus(total, partial_sum, _combined(scales, dtype_of_value(total).name))


def promote_narrow(
    total: Value, partial_sum: Value, scales: list[Value], suspects: list[Value]
) -> Value:
    """The same for a sum of narrow operands and two scales, in one FMA for each element.

    Such a sum is far from both ends of the range, so it can take what a scale has beyond `HUGE`.
    A warp goes that longer way only if one of the `suspects` is huge. Other scales give the same
    bits either way.
    """

    def usually() -> list[Value]:
        return [_plus(total, partial_sum, [arith.mulf(*scales)])]

    def seldom() -> list[Value]:
        # LLVM would otherwise share this work between branches, and do it ahead of them.
        pinned = [Pin.emit([scale], [scale.type]).result for scale in scales]
        bounded, excess = zip(*(_bounded(scale, _ABOVE) for scale in pinned), strict=True)
        return [_plus(total, partial_sum, [*excess, arith.mulf(*bounded)])]

    if not suspects:
        return usually()[0]
    votes = [WarpAny.emit([_is_beyond(x, *_ABOVE)], [integer_type(1)]).result for x in suspects]
    return branch(reduce(arith.ori, votes), [total.type], seldom, usually)[0]


def _combined(scales: list[Value], dtype: str) -> list[Value]:
    """Multiplies neighbours together wherever that gives a normal number.

    Where it does not, both are large or both are small, and so may meet the sum in turn.
    """
    scales = [tiles.convert(scale, dtype) for scale in scales]
    factors = scales[:1]
    for scale in scales[1:]:
        last = factors.pop()
        fits = math.isnormal(both := arith.mulf(last, scale))
        one = tiles.filled(1, dtype, tile_shape(scale))
        factors += [arith.select(fits, one, last), arith.select(fits, both, scale)]
    return factors


def _plus(total: Value, partial_sum: Value, factors: list[Value]) -> Value:
    dtype = dtype_of_value(total)
    term = times(tiles.convert(partial_sum, dtype.name), factors)
    is_float = dtype.kind == "float"
    return tiles.fusable(arith.addf, total, term) if is_float else arith.addi(total, term)


def _bounded(scale: Value, *limits: tuple[arith.CmpFPredicate, float]) -> tuple[Value, Value]:
    """Two factors of a scale: one that is within the limits, and one that is 1 if it can be."""
    shape = tile_shape(scale)
    bounded, excess = scale, tiles.filled(1, "f32", shape)
    for comparison, bound in limits:
        is_extreme = _is_beyond(scale, comparison, bound)
        limit, inverse = (tiles.filled(number, "f32", shape) for number in (bound, 1 / bound))
        bounded = arith.select(is_extreme, limit, bounded)
        excess = arith.select(is_extreme, arith.mulf(scale, inverse), excess)
    return bounded, excess


def _is_beyond(scale: Value, comparison: arith.CmpFPredicate, bound: float) -> Value:
    limit = tiles.filled(bound, "f32", tile_shape(scale))
    flags: Value = arith.cmpf(comparison, math.absf(scale), limit)
    return flags
