"""Casts between element types in NumPy, each with one rounding."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gemmc.runtime.dtypes import RESULT, DType

Array: TypeAlias = NDArray[Any]


def is_exact(source: DType, result: DType) -> bool:
    """Whether `result` is a wider type that holds every value of `source`."""
    if result.bits <= source.bits or RESULT not in result.serves_as:
        return False
    if result.kind != "float":
        return source.kind == "unsigned" or source.kind == result.kind
    # A float that reaches further up also reaches further down.
    return source.digits <= result.digits and source.largest <= result.largest


def bits_of(x: Array) -> int:
    return 1 if x.dtype == np.bool_ else 8 * x.dtype.itemsize


def as_float(x: Array) -> Array:
    return x.astype(np.float64, copy=False)


def as_signed(x: Array) -> Array:
    """A signless integer as int64. As in MLIR, a true `i1` is -1."""
    return -x.astype(np.int64) if x.dtype == np.bool_ else x.astype(np.int64)


def as_unsigned(x: Array) -> Array:
    """A signless integer as uint64."""
    return x.astype(f"u{x.dtype.itemsize}").astype(np.uint64)


def narrow(x: Array, dtype: DType) -> Array:
    """Rounds to a float type, to nearest even, or keeps the low bits for an integer type."""
    if x.dtype == dtype.numpy:
        return x
    if dtype.kind == "bool":
        return np.asarray(x & 1 != 0)
    if dtype.kind == "float" and dtype.bits < 64:
        if x.dtype.kind in "iu":
            x = _integer_to_odd_f64(x)
        if dtype.numpy.type.__module__ == "ml_dtypes":
            x = _to_odd_f32(as_float(x))  # It rounds to f32 first.
    return x.astype(dtype.numpy)


def saturate(x: Array, bits: int, signed: bool) -> Array:
    """Truncates toward zero and clamps to an integer type's range. NaN gives 0."""
    low, high = (-(1 << bits - 1), (1 << bits - 1) - 1) if signed else (0, (1 << bits) - 1)
    integer = np.int64 if signed else np.uint64
    x = as_float(x)
    # `high` may not be exact as a float, but the power of two above it is.
    above = x >= float(high + 1)
    inside = np.where(above | np.isnan(x), 0.0, np.maximum(x, float(low)))
    return np.where(above, integer(high), inside.astype(integer))


def convert(x: Array, dtype: DType) -> Array:
    """What `gemm.convert` gives, before `narrow`. Integers stay so, as f64 holds no i64."""
    if dtype.kind == "bool":
        return np.asarray(as_float(x) != 0)
    if dtype.is_narrow_float:
        return np.clip(as_float(x), *dtype.finite_range)
    if x.dtype.kind not in "iu":
        is_signed = dtype.kind == "signed"
        return as_float(x) if dtype.kind == "float" else saturate(x, dtype.bits, is_signed)
    return x if dtype.kind == "float" else np.clip(x.astype(np.int64), *dtype.finite_range)


# Rounding twice can break a tie that was not one. It cannot if the first step rounds to odd:
# toward zero or down, with the last bit set when anything was lost.


def _to_odd_f32(x: Array) -> Array:
    nearest = x.astype(np.float32)
    toward_zero = nearest.view(np.uint32) - (np.abs(nearest) > np.abs(x))
    inexact = (nearest != x) & ~np.isnan(x)
    return np.asarray(toward_zero | inexact, np.uint32).view(np.float32)


def _integer_to_odd_f64(x: Array) -> Array:
    if x.dtype.itemsize < 8:
        return as_float(x)
    last_bit = x.dtype.type(1 << 11)  # With those above it, the 53 that a float64 holds.
    lost = x % last_bit
    odd = np.where(lost != 0, (x - lost) | last_bit, x)
    return as_float(np.where(np.abs(as_float(x)) < 2.0**53, x, odd))
