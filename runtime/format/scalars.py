"""Numbers passed by value: whether each fits its type, and its bytes in a launch."""

from __future__ import annotations

import math
import numbers
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from gemmc.runtime.dtypes import ARRAY_TYPES, DTYPES, DType
from gemmc.runtime.errors import Error

STRUCT_CODES = {name: row.struct_code for name, row in DTYPES.items() if row.struct_code}
STRUCT_CODES["pointer"] = "Q"
SCALAR_TYPES = frozenset({*ARRAY_TYPES, "pointer"})


def checked_number(value: Any, dtype: DType) -> int | float:
    """A caller's number as a Python one, if `dtype` can hold it."""
    if isinstance(value, np.generic):
        value = value.item()
    # The abstract classes are slow to test, so the usual types go first.
    if dtype.kind == "float":
        if not isinstance(value, (float, int, numbers.Real)):
            raise Error(f"expected a number ({dtype}), found {type(value).__name__}")
        largest = dtype.largest
        magnitude: Any = abs(value)
        # The largest f32 is printed as 3.4028235e38, which is larger but rounds to it.
        if largest < magnitude < math.inf and (dtype.name != "f32" or magnitude >= dtype.overflow):
            raise Error(f"{_brief(value)} is beyond {dtype}'s largest finite value, {largest:g}")
        return float(value)
    if not isinstance(value, (int, numbers.Integral)):
        raise Error(f"expected an integer ({dtype}), found {type(value).__name__}")
    low, high = dtype.finite_range
    if not low <= int(value) <= high:
        raise Error(f"{_brief(value)} is outside {dtype}'s range, {low} to {high}")
    return int(value)


def packer(dtype: str) -> Callable[[Any], bytes]:
    """Gives a value's bytes, or raises `struct.error` or `OverflowError` if it does not fit."""
    if dtype in STRUCT_CODES:
        return struct.Struct("<" + STRUCT_CODES[dtype]).pack
    return lambda value: np.array(float(value)).astype(DTYPES[dtype].numpy).tobytes()


def _brief(value: Any) -> str:
    # Python refuses to print an integer of more than a few thousand digits.
    too_long = isinstance(value, int) and value.bit_length() > 128
    return f"an integer of {value.bit_length()} bits" if too_long else str(value)
