"""The element types, under our names and those of MLIR, NumPy and PyTorch."""

from __future__ import annotations

import difflib
import sys
from dataclasses import dataclass
from typing import Any, Literal, TypeGuard

import numpy as np

from gemmc.runtime.errors import Error


@dataclass(frozen=True)
class DType:
    """`bits` is what an element takes in an array: a `bool` is an `i1` stored in a byte.

    A packed type has no arrays of its own. Its elements share the bytes of a `u8` array, lowest
    bits first.
    """

    name: str
    bits: int
    kind: Literal["float", "signed", "unsigned", "bool"]
    mlir: str
    library_name: str = "uint8"
    """Of the array that holds it. NumPy (with ml_dtypes) and PyTorch agree on it."""

    @property
    def packed(self) -> bool:
        return self.bits < 8

    @property
    def per_byte(self) -> int:
        """How many elements one element of the array holds."""
        return max(8 // self.bits, 1)

    @property
    def bytes(self) -> int:
        """Of one element of the array, so 1 for a packed type."""
        return max(self.bits // 8, 1)

    @property
    def numpy(self) -> np.dtype[Any]:
        if self.library_name.startswith(("bfloat", "float8")):
            import ml_dtypes  # Slow to import, and most calls never need it.

            scalar_type: type[np.generic] = getattr(ml_dtypes, self.library_name)
            return np.dtype(scalar_type)
        return np.dtype(self.library_name)

    @property
    def torch(self) -> Any:
        import torch

        return getattr(torch, self.library_name)

    def __str__(self) -> str:
        return self.name


DTYPES: dict[str, DType] = {
    row.name: row
    for row in (
        DType("f16", 16, "float", "f16", "float16"),
        DType("bf16", 16, "float", "bf16", "bfloat16"),
        DType("f32", 32, "float", "f32", "float32"),
        DType("f64", 64, "float", "f64", "float64"),
        DType("e4m3", 8, "float", "f8E4M3FN", "float8_e4m3fn"),
        DType("e5m2", 8, "float", "f8E5M2", "float8_e5m2"),
        DType("e8m0", 8, "float", "f8E8M0FNU", "float8_e8m0fnu"),
        DType("i8", 8, "signed", "i8", "int8"),
        DType("u8", 8, "unsigned", "ui8", "uint8"),
        DType("i16", 16, "signed", "i16", "int16"),
        DType("u16", 16, "unsigned", "ui16", "uint16"),
        DType("i32", 32, "signed", "i32", "int32"),
        DType("u32", 32, "unsigned", "ui32", "uint32"),
        DType("i64", 64, "signed", "i64", "int64"),
        DType("bool", 8, "bool", "i1", "bool"),
        DType("i4", 4, "signed", "i4"),
        DType("u4", 4, "unsigned", "ui4"),
        DType("e2m1", 4, "float", "f4E2M1FN"),
        DType("b1", 1, "unsigned", "i1"),
    )
}
ARRAY_TYPES = {name: row for name, row in DTYPES.items() if not row.packed}

_BY_ANY_NAME = {row.library_name: row for row in ARRAY_TYPES.values()} | DTYPES


def dtype_of(value: object) -> DType:
    """The type that a name, or a dtype of NumPy, PyTorch or JAX, stands for."""
    if isinstance(value, DType):
        return value
    name = _name_of(value)
    if name in _BY_ANY_NAME:
        return _BY_ANY_NAME[name]
    # Only a string can hold a typo: a near miss of a real dtype is another type altogether.
    typed = isinstance(value, str)
    close = difflib.get_close_matches(name.lower(), _BY_ANY_NAME, n=1) if typed else []
    hint = f" (did you mean {_BY_ANY_NAME[close[0]]}?)" if close else ""
    raise Error(f"unknown element type {name!r}{hint}; the types are {', '.join(DTYPES)}")


def is_jax_type(value: object) -> TypeGuard[type]:
    """`jnp.bfloat16` and its like are classes of their own, which hold NumPy's dtype."""
    return isinstance(value, type) and isinstance(getattr(value, "dtype", None), np.dtype)


def _name_of(value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, np.dtype):
        return value.name if value.isnative else value.str
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if value is bool or value is int or value is float:
        return np.dtype(value).name
    if is_jax_type(value):
        return np.dtype(value).name
    if isinstance(value, type) and issubclass(value, np.generic):
        return value.__name__.removesuffix("_")
    return repr(value)
