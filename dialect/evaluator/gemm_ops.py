"""What the dialect's own ops mean, in NumPy: the product, its scales and groups, and reshapes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from gemmc.dialect.ir.casts import Array, as_float, as_signed
from gemmc.dialect.plan.workload import WHOLE, K, M
from gemmc.runtime.dtypes import DType, dtype_of
from gemmc.runtime.errors import Error
from gemmc.runtime.weights import INTERLEAVED_RUN, METADATA_FLIP, interleaved_order

_COMBINERS: dict[str, Any] = {
    "sum": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "logsumexp": np.logaddexp,
}


def _value_of_each_code(dtype: DType) -> Array:
    half = 1 << dtype.bits - 1
    if dtype.table:
        return np.array(dtype.table, np.float32)
    if dtype.kind == "float":
        magnitudes = np.array([dtype.magnitude(code) for code in range(half)], np.float32)
        return np.concatenate([magnitudes, -magnitudes])
    if dtype.kind == "signed":
        return np.array([*range(half), *range(-half, 0)], np.int8)
    return np.arange(2 * half).astype(np.uint8 if dtype.bits > 1 else np.bool_)


def unpack(data: Array, dtype: DType, dim: int, count: int, interleaved: bool = False) -> Array:
    """The first `count` elements along `dim` of an array of bytes, lowest bits first."""
    codes = (np.arange(256)[:, None] >> np.arange(0, 8, dtype.bits)) % (1 << dtype.bits)
    elements_of_byte = _value_of_each_code(dtype)[codes]
    *outer, length = (rows := np.moveaxis(data, dim, -1)).shape
    elements = elements_of_byte[rows].reshape(*outer, length * dtype.per_byte)
    if interleaved:
        runs = elements.reshape(*outer, elements.shape[-1] // INTERLEAVED_RUN, INTERLEAVED_RUN)
        elements = runs[..., np.argsort(interleaved_order(dtype.name))].reshape(elements.shape)
    return np.moveaxis(elements[..., :count], -1, dim)


def unswizzle(scales: Array, block: tuple[int, ...]) -> Array:
    """The scales that lie in bricks, with their padding, in the orientation that they have."""
    if block[0] > 1:
        return unswizzle(scales.swapaxes(-1, -2), block[::-1]).swapaxes(-1, -2)
    *batch, down, length = scales.shape
    # A brick's bytes run through 32 rows, four runs of those, and four scales of a row.
    bricks = scales.reshape(*batch, down, length // 512, 32, 4, 4)
    return bricks.swapaxes(-4, -2).reshape(*batch, down * 128, length // 128)


def decompress(kept: Array, metadata: Array) -> Array:
    """A 2:4 sparse matrix, with its zeros."""
    *batch, rows, length = kept.shape
    row, run = np.ogrid[:rows, : length // 2]
    words = metadata[..., row // 16, run // 16 * 32 + row % 8 * 4 + run // 4 % 4]
    nibbles = (words >> (row // 8 % 2 * 16 + run % 4 * 4).astype(np.int32) ^ METADATA_FLIP) & 15
    positions = np.stack([nibbles & 3, nibbles >> 2], -1)
    if len(wrong := np.argwhere(positions[..., 0] >= positions[..., 1])):
        *outer, first = wrong[0].tolist()
        raise Error(f"the metadata's two positions do not ascend at {[*outer, 4 * first]}")
    dense = np.zeros((*nibbles.shape, 4), kept.dtype)
    np.put_along_axis(dense, positions, kept.reshape(positions.shape), -1)
    return dense.reshape(*batch, rows, 2 * length)


def scale(block: tuple[int, ...], x: Array, scales: Array, zeros: Array | None = None) -> Array:
    def per_element(factor: Array) -> Array:
        factor = as_float(factor)
        for dim, size in zip((-2, -1), block, strict=True):
            if factor.ndim >= 2 and size != WHOLE:
                factor = factor.take(np.arange(x.shape[dim]) // size, dim)
        return factor

    centred = as_float(x) if zeros is None else as_float(x) - per_element(zeros)
    return np.asarray(centred * per_element(scales))


def multiply(lhs: Array, rhs: Array, op: str | None, result: DType, error: float = 0) -> Array:
    """Integers go through BLAS too: a float64 holds any sum of 2^37 products of bytes exactly.

    `error` moves each sum by that share of itself or, where its terms cancel, of their 2-norm.
    """
    lhs, rhs = as_float(lhs), as_float(rhs)
    total: Array = lhs @ rhs
    if op == "xor_popc":
        total = lhs.sum(-1, keepdims=True) + rhs.sum(-2, keepdims=True) - 2 * total
    if error:
        total += error * np.maximum(np.abs(total), np.sqrt(np.square(lhs) @ np.square(rhs)))
    return total if result.kind == "float" else total.astype(np.int64)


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


def take(x: Array, index: Array, axis: int) -> Array:
    """An index that the axis lacks picks an element whose bits are all zero."""
    extent, zeros = x.shape[axis], np.zeros((*x.shape[:axis], 1, *x.shape[axis + 1 :]), x.dtype)
    is_inside = (index >= 0) & (index < extent)
    return np.concatenate([x, zeros], axis).take(np.where(is_inside, index, extent), axis)


def take_steps(x: Array, offset: Sequence[int], step: Sequence[int]) -> Array:
    return x[..., offset[0] :: step[0], offset[1] :: step[1]]


def take_part(x: Array, part: Sequence[int], parts: Sequence[int]) -> Array:
    for dim, index, count in zip((-2, -1), part, parts, strict=True):
        x = np.split(x, count, dim)[index]
    return x


def reduce(x: Array, kind: str, blocks: Sequence[int], error: float = 0) -> Array:
    """In 64 bits. An axis that is reduced whole stays, with extent 1.

    `error` moves each sum of floats by that share of itself or, where its terms cancel, of their
    2-norm. It moves a logsumexp by that share of itself or of 1.
    """
    result = _combine(x, "sum" if kind == "mean" else kind, blocks)
    if error and kind in ("sum", "mean") and result.dtype.kind == "f":
        norm = np.sqrt(_combine(np.square(as_float(x)), "sum", blocks))
        result = result + error * np.maximum(np.abs(result), norm)
    if error and kind == "logsumexp":
        result = result + error * np.maximum(np.abs(result), 1)
    if kind == "mean":
        return result / math.prod(n for n, b in zip(x.shape, blocks, strict=True) if b == WHOLE)
    return result


def spread(
    x: Array,
    dims: Sequence[int],
    blocks: Sequence[int],
    shape: Sequence[int],
    periods: Sequence[int] = (),
) -> Array:
    for own, period in enumerate(periods):
        if period:
            x = x.take(np.arange(shape[dims[own]]) % period, own)
    for own, (dim, block) in enumerate(zip(dims, blocks, strict=True)):
        if block > 1:
            x = x.take(np.arange(shape[dim]) // block, own)
    sizes = dict(zip(dims, x.shape, strict=False))
    return np.broadcast_to(x.reshape([sizes.get(dim, 1) for dim in range(len(shape))]), shape)


def identity_of(kind: str, x: Array) -> float:
    """What a reduction of none of its elements gives."""
    least, greatest = dtype_of(x.dtype).finite_range if x.dtype.kind == "i" else (-np.inf, np.inf)
    return {"max": least, "min": greatest, "logsumexp": least}.get(kind, 0)


def _combine(x: Array, kind: str, blocks: Sequence[int]) -> Array:
    identity = identity_of(kind, x)
    x = as_signed(x) if x.dtype.kind == "i" else as_float(x)
    for dim, block in enumerate(blocks):
        if block == WHOLE:
            x = _COMBINERS[kind].reduce(x, dim, keepdims=True, initial=identity)
        elif block > 1:
            x = _COMBINERS[kind].reduceat(x, np.arange(0, x.shape[dim], block), dim)
    return x
