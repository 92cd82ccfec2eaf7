"""What unpacking, scaling and the product mean, in NumPy."""

from __future__ import annotations

import numpy as np

from gemmc.dialect.ir.casts import Array, as_float
from gemmc.dialect.plan.workload import WHOLE
from gemmc.runtime.dtypes import DType
from gemmc.runtime.weights import INTERLEAVED_ORDER, INTERLEAVED_RUN


def _value_of_each_code(dtype: DType) -> Array:
    half = 1 << dtype.bits - 1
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
        elements = runs[..., np.argsort(INTERLEAVED_ORDER)].reshape(elements.shape)
    return np.moveaxis(elements[..., :count], -1, dim)


def scale(block: tuple[int, ...], x: Array, scales: Array, zeros: Array | None = None) -> Array:
    def per_element(factor: Array) -> Array:
        factor = as_float(factor)
        for dim, size in zip((-2, -1), block, strict=True):
            if factor.ndim >= 2 and size not in (1, WHOLE):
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
