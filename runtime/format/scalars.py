"""Numbers passed by value: the range of each type, and its bytes in a launch."""

from __future__ import annotations

import functools
import math
import numbers
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from gemmc.runtime.dtypes import ARRAY_TYPES, DTYPES, DType
from gemmc.runtime.errors import Error

STRUCT_CODES = {
    **{"f16": "e", "f32": "f", "f64": "d", "bool": "?", "pointer": "Q"},
    **{"i8": "b", "u8": "B", "i16": "h", "u16": "H", "i32": "i", "u32": "I", "i64": "q"},
}

SCALAR_TYPES = frozenset({*ARRAY_TYPES, "pointer"})
# Anything less rounds to a finite f32, as 3.4028235e38 does, the way that the largest is printed.
_F32_OVERFLOW = 2**128 - 2**103


def checked_number(value: Any, dtype: DType) -> int | float:
    """A caller's number as a Python one, if `dtype` can hold it."""
    if isinstance(value, np.generic):
        value = value.item()
    # The abstract classes are slow to test, so the usual types go first.
    if dtype.kind == "float":
        if not isinstance(value, (float, int, numbers.Real)):
            raise Error(f"expected a number ({dtype}), found {type(value).__name__}")
        largest = _largest(dtype.name)
        magnitude: Any = abs(value)
        if largest < magnitude < math.inf and (dtype.name != "f32" or magnitude >= _F32_OVERFLOW):
            raise Error(f"{_brief(value)} is beyond {dtype}'s largest finite value, {largest:g}")
        return float(value)
    if not isinstance(value, (int, numbers.Integral)):
        raise Error(f"expected an integer ({dtype}), found {type(value).__name__}")
    low, high = _integer_range(dtype)
    if not low <= int(value) <= high:
        raise Error(f"{_brief(value)} is outside {dtype}'s range, {low} to {high}")
    return int(value)


def packer(dtype: str) -> Callable[[Any], bytes]:
    """Gives a value's bytes, or raises `struct.error` or `OverflowError` if it does not fit."""
    if dtype in STRUCT_CODES:
        return struct.Struct("<" + STRUCT_CODES[dtype]).pack
    return lambda value: np.array(float(value)).astype(DTYPES[dtype].numpy).tobytes()


def finite_range(dtype: DType) -> tuple[float, float]:
    if dtype.kind == "float":
        return -_largest(dtype.name), _largest(dtype.name)
    return _integer_range(dtype)


def _integer_range(dtype: DType) -> tuple[int, int]:
    if dtype.kind == "bool":
        return 0, 1
    low = -(1 << dtype.bits - 1) if dtype.kind == "signed" else 0
    return low, low + (1 << dtype.bits) - 1


@functools.cache
def _largest(dtype: str) -> float:
    if dtype in STRUCT_CODES:
        return float(np.finfo(DTYPES[dtype].numpy).max)
    import ml_dtypes

    return float(ml_dtypes.finfo(DTYPES[dtype].numpy).max)


def _brief(value: Any) -> str:
    # Python refuses to print an integer of more than a few thousand digits.
    too_long = isinstance(value, int) and value.bit_length() > 128
    return f"an integer of {value.bit_length()} bits" if too_long else str(value)
