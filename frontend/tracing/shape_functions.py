"""The functions that traced code may call to change the product's shape."""

from __future__ import annotations

from functools import partial

from gemmc.dialect.ir.limits import BLOCK_SIZES, MAX_GATES, STEPS
from gemmc.dialect.plan.workload import WHOLE
from gemmc.dialect.rules.graph import POOL, REDUCE, SPLIT
from gemmc.frontend.errors import error_here
from gemmc.frontend.tracing import arithmetic, record_reshape
from gemmc.frontend.tracing.constants import axis_of, constant_in, one_of, pair_of
from gemmc.frontend.tracing.promotion import cast, is_float
from gemmc.frontend.tracing.tracer import Tracer, apply, as_number, named_type, operand_of
from gemmc.runtime.dtypes import DTYPES, QUANTIZED, types_for

_LARGEST = {name: float(DTYPES[name].largest) for name in types_for(QUANTIZED)}
# The least normal f32, whose reciprocal is finite too.
_LEAST_SCALE = 2.0**-126


def split(x: Tracer, parts: int, axis: int = -1) -> tuple[Tracer, ...]:
    """`x` cut into equal parts along its rows or columns, as by `numpy.split`."""
    value = record_reshape.cuttable("split", operand_of(x), min_rank=1)
    count = constant_in("split's number of parts", parts, 1, MAX_GATES)
    position = axis_of("split", axis, value.ndim)
    if count == 1:
        return (x,)
    counts = tuple(count if dim == position else 1 for dim in range(value.ndim))
    starts = (tuple(part % size for size in counts) for part in range(count))
    rules = (partial(record_reshape.sliced, SPLIT, start=at, block=counts) for at in starts)
    return tuple(apply("split", rule, x) for rule in rules)


def pool(x: Tracer, window: tuple[int, int], kind: str = "sum") -> Tracer:
    """The "sum", "mean", "max" or "min" of each window of the last two axes, which it divides."""
    record_reshape.cuttable("pool", operand_of(x), min_rank=2)
    sides = [one_of("a window's side", side, STEPS) for side in pair_of("pool's window", window)]
    if not isinstance(kind, str) or kind not in record_reshape.REDUCTIONS:
        raise error_here(f'pool\'s kind is "sum", "mean", "max" or "min", found {kind!r}')
    return apply("pool", lambda value: record_reshape.reduced(POOL, value, kind, sides), x)


def quantize(
    x: Tracer,
    dtype: object,
    block: tuple[int | None, int | None] = (1, 128),
    max: float | None = None,
) -> tuple[Tracer, Tracer]:
    """Values of "e4m3", "e5m2" or "i8", and f32 scales, such that `scale` gives back about `x`.

    `block` is over the last two axes; None is a whole axis, and the last block may be short. Each
    block's largest magnitude becomes `max`, by default the largest that the type holds.
    """
    value = cast(record_reshape.cuttable("quantize", operand_of(x), min_rank=2), "f32")
    name = named_type(dtype)
    if name not in _LARGEST:
        raise error_here(f"quantize's type is one of {', '.join(_LARGEST)}; found {name}")
    what = "a block's size, unless it is None for the whole axis,"
    sizes = [
        WHOLE if size is None else one_of(what, size, BLOCK_SIZES)
        for size in pair_of("quantize's block", block)
    ]
    largest = record_reshape.reduced(REDUCE, arithmetic.absolute(value), "max", sizes)
    scales = arithmetic.maximum(arithmetic.divide(largest, _limit(max, name)), _LEAST_SCALE)
    # One division for each block, and a multiplication for each element.
    scaled = arithmetic.multiply(value, record_reshape.spread(arithmetic.divide(1, scales), value))
    rounded = scaled if is_float(name) else arithmetic.round_to_even(scaled)
    return Tracer(cast(rounded, name), "quantize"), Tracer(scales, "quantize")


def _limit(given: object, dtype: str) -> float:
    limit = _LARGEST[dtype] if given is None else as_number(given)
    if limit is None or isinstance(limit, bool) or not 0 < limit <= _LARGEST[dtype]:
        raise error_here(
            f"quantize's max= is a constant above 0 and at most {_LARGEST[dtype]:g} "
            f"for {dtype}, found {given!r}"
        )
    return limit
