"""The functions that traced code may call to change the product's shape."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

from gemmc.dialect.ir.limits import BLOCK_SIZES, MAX_GATES, STEPS
from gemmc.dialect.plan.workload import WHOLE
from gemmc.dialect.rules.graph import POOL, SPLIT
from gemmc.frontend.errors import error_here
from gemmc.frontend.tracing import record_reshape
from gemmc.frontend.tracing.constants import axis_of, constant_in, one_of, pair_of
from gemmc.frontend.tracing.promotion import cast
from gemmc.frontend.tracing.quantizing import SCALE_TYPES, quantized
from gemmc.frontend.tracing.record_views import concatenated, end_of_range, ranged
from gemmc.frontend.tracing.searching import taken
from gemmc.frontend.tracing.tracer import Axis, Tracer, apply, as_number, named_type, operand_of
from gemmc.runtime.dtypes import DTYPES, QUANTIZED, types_for

_LARGEST = {name: float(DTYPES[name].largest) for name in types_for(QUANTIZED)}


def split(x: Tracer, parts: int | Sequence[int], axis: int = -1) -> tuple[Tracer, ...]:
    """`x` cut into so many equal parts, or at these indices, as by `numpy.split`."""
    value = record_reshape.cuttable("split", operand_of(x), min_rank=1)
    position = axis_of("split", axis, value.ndim)
    if isinstance(parts, list | tuple):
        ends = pairwise([0, *map(end_of_range, parts), None])
        return tuple(Tracer(ranged(value, position, a or 0, b), "split") for a, b in ends)
    count = constant_in("split's number of parts", parts, 1, MAX_GATES)
    if count == 1:
        return (x,)
    counts = tuple(count if dim == position else 1 for dim in range(value.ndim))
    starts = (tuple(part % size for size in counts) for part in range(count))
    rules = (partial(record_reshape.sliced, SPLIT, start=at, block=counts) for at in starts)
    return tuple(apply("split", rule, x) for rule in rules)


def concatenate(arrays: Sequence[Tracer], axis: int = 0) -> Tracer:
    if not isinstance(arrays, list | tuple) or not arrays:
        raise error_here(f"concatenate takes a list or a tuple of traced values, found {arrays!r}")
    values = [record_reshape.cuttable("concatenate", operand_of(x), min_rank=1) for x in arrays]
    return Tracer(concatenated(values, axis_of("concatenate", axis, values[0].ndim)), "concatenate")


def pool(x: Tracer, window: tuple[int, int], kind: str = "sum") -> Tracer:
    """The "sum", "mean", "max" or "min" of each window of the last two axes, which it divides."""
    record_reshape.cuttable("pool", operand_of(x), min_rank=2)
    sides = [one_of("a window's side", side, STEPS) for side in pair_of("pool's window", window)]
    if not isinstance(kind, str) or kind not in record_reshape.REDUCTIONS:
        raise error_here(f'pool\'s kind is "sum", "mean", "max" or "min", found {kind!r}')
    return apply("pool", lambda value: record_reshape.reduced(POOL, value, kind, sides), x)


def logsumexp(x: Tracer, axis: Axis = None, keepdims: bool = False) -> Tracer:
    """`log(exp(x).sum(axis, keepdims))`, in one pass and without overflow."""
    rule = partial(record_reshape.over_axes, "logsumexp", axis=axis, keepdims=keepdims)
    return apply("logsumexp", lambda value: rule(value, name="logsumexp"), x)


def take_along_axis(x: Tracer, indices: Tracer, axis: int = -1) -> Tracer:
    """One element of each line, as by NumPy's; but 0 for an index that is negative or too large."""
    return apply("take_along_axis", partial(taken, axis=axis), x, indices)


def quantize(
    x: Tracer,
    dtype: object,
    block: tuple[int | None, int | None] = (1, 128),
    max: float | None = None,
    scale_dtype: str = "f32",
) -> tuple[Tracer, Tracer]:
    """Values of "e4m3", "e5m2", "i8" or "e2m1", and scales, of which `scale` makes about `x`.

    `block` is over the last two axes; None is a whole axis, and the last block may be short. Each
    block's largest magnitude becomes `max`, by default the largest that the type holds. Scales are
    "f32", "e8m0" or "e4m3". e2m1 comes as u8, packed along the last axis.
    """
    value = cast(record_reshape.cuttable("quantize", operand_of(x), min_rank=2), "f32")
    name = dtype if isinstance(dtype, str) and dtype in _LARGEST else named_type(dtype)
    if name not in _LARGEST:
        raise error_here(f"quantize's type is one of {', '.join(_LARGEST)}; found {name}")
    what = "a block's size, unless it is None for the whole axis,"
    sizes = [
        WHOLE if size is None else one_of(what, size, BLOCK_SIZES)
        for size in pair_of("quantize's block", block)
    ]
    if not isinstance(scale_dtype, str) or scale_dtype not in SCALE_TYPES:
        raise error_here(
            f"quantize's scale_dtype= is one of {', '.join(SCALE_TYPES)}; found {scale_dtype!r}"
        )
    values, scales = quantized(value, name, sizes, _limit(max, name), scale_dtype)
    return Tracer(values, "quantize"), Tracer(scales, "quantize")


def _limit(given: object, dtype: str) -> float:
    limit = _LARGEST[dtype] if given is None else as_number(given)
    if limit is None or isinstance(limit, bool) or not 0 < limit <= _LARGEST[dtype]:
        raise error_here(
            f"quantize's max= is a constant above 0 and at most {_LARGEST[dtype]:g} "
            f"for {dtype}, found {given!r}"
        )
    return limit
