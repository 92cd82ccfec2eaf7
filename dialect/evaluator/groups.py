"""What the grouped product and `gemm.per_group` mean, in NumPy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from gemmc.dialect.ir.casts import Array
from gemmc.dialect.plan.workload import K, M


def groups_of(ends: Array, extent: int) -> list[slice]:
    """Each end is clamped to lie from the one before it to the extent."""
    bounds = np.maximum.accumulate(np.clip([0, *ends], 0, extent))
    return [slice(start, end) for start, end in pairwise(bounds)]


def multiply_groups(
    multiply: Callable[[Array, Array], Array], axis: str, lhs: Array, rhs: Array, ends: Array
) -> Array:
    matrix = lhs.shape[-2], rhs.shape[-1]
    if axis == K:
        result = np.zeros((len(ends), *matrix))
        for index, group in enumerate(groups_of(ends, len(rhs))):
            result[index] = multiply(lhs[:, group], rhs[group])
    elif axis == M:
        result = np.zeros(matrix)
        for index, group in enumerate(groups_of(ends, len(lhs))):
            result[group] = multiply(lhs[group], rhs[index])
    else:
        result = np.zeros(matrix)
        for index, group in enumerate(groups_of(ends, rhs.shape[1])):
            result[:, group] = multiply(lhs[index], rhs[:, group])
    # Even with no groups, the type is the one that a product gives.
    return result.astype(multiply(np.zeros((0, 0)), np.zeros((0, 0))).dtype)


def per_group(x: Array, ends: Array, shape: Sequence[int], axis: int) -> Array:
    result = np.zeros(shape, x.dtype)
    rows = result.T if axis else result
    for entry, group in zip(x, groups_of(ends, len(rows)), strict=True):
        rows[group] = entry
    return result
