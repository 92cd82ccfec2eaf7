"""What slicing, reducing and broadcasting mean, in NumPy."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gemmc.dialect.ir.casts import Array, as_float, as_signed
from gemmc.dialect.plan.workload import WHOLE
from gemmc.runtime.dtypes import dtype_of

_COMBINERS: dict[str, Any] = {"sum": np.add, "max": np.maximum, "min": np.minimum}


def take_steps(x: Array, offset: Sequence[int], step: Sequence[int]) -> Array:
    return x[..., offset[0] :: step[0], offset[1] :: step[1]]


def take_part(x: Array, part: Sequence[int], parts: Sequence[int]) -> Array:
    for dim, index, count in zip((-2, -1), part, parts, strict=True):
        x = np.split(x, count, dim)[index]
    return x


def reduce(x: Array, kind: str, blocks: Sequence[int], error: float = 0) -> Array:
    """In 64 bits. An axis that is reduced whole stays, with extent 1.

    `error` moves each sum of floats by that share of itself or, where its terms cancel, of their
    2-norm.
    """
    result = _combine(x, "sum" if kind == "mean" else kind, blocks)
    if error and kind in ("sum", "mean") and result.dtype.kind == "f":
        norm = np.sqrt(_combine(np.square(as_float(x)), "sum", blocks))
        result = result + error * np.maximum(np.abs(result), norm)
    if kind == "mean":
        return result / math.prod(n for n, b in zip(x.shape, blocks, strict=True) if b == WHOLE)
    return result


def spread(x: Array, dims: Sequence[int], blocks: Sequence[int], shape: Sequence[int]) -> Array:
    for own, (dim, block) in enumerate(zip(dims, blocks, strict=True)):
        if block > 1:
            x = x.take(np.arange(shape[dim]) // block, own)
    sizes = dict(zip(dims, x.shape, strict=False))
    return np.broadcast_to(x.reshape([sizes.get(dim, 1) for dim in range(len(shape))]), shape)


def identity_of(kind: str, x: Array) -> float:
    """What a reduction of none of its elements gives."""
    least, greatest = dtype_of(x.dtype).finite_range if x.dtype.kind == "i" else (-np.inf, np.inf)
    return {"max": least, "min": greatest}.get(kind, 0)


def _combine(x: Array, kind: str, blocks: Sequence[int]) -> Array:
    identity = identity_of(kind, x)
    x = as_signed(x) if x.dtype.kind == "i" else as_float(x)
    for dim, block in enumerate(blocks):
        if block == WHOLE:
            x = _COMBINERS[kind].reduce(x, dim, keepdims=True, initial=identity)
        elif block > 1:
            x = _COMBINERS[kind].reduceat(x, np.arange(0, x.shape[dim], block), dim)
    return x
