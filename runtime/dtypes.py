"""The element types, one record each. Every other list of types is derived from these."""

from __future__ import annotations

import difflib
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeGuard

import numpy as np

from gemmc.runtime.errors import Error
from gemmc.runtime.support.eager import torch_if_imported

# What a type may serve as. `quantize` gives those that are `QUANTIZED`.
OPERAND, SCALE, ZERO, RESULT, QUANTIZED = "operand", "scale", "zero", "result", "quantized"


@dataclass(frozen=True)
class DType:
    """An element type: its encoding, what it may serve as, and what others call it.

    A packed type has no arrays of its own. Its elements share the bytes of a `u8` array, lowest
    bits first.
    """

    name: str
    # What an element takes in an array: a `bool` is an `i1` stored in a byte.
    bits: int
    kind: Literal["float", "signed", "unsigned", "bool"]
    serves_as: tuple[str, ...]
    mlir: str
    # Of the array that holds it. NumPy (with ml_dtypes) and PyTorch agree on the name.
    library_name: str = "uint8"
    dlpack_code: int = 1
    # Its letter in Python's `struct`, if it has one.
    struct_code: str = ""
    # The bits of a float's fields, and what the code after that of its largest value means.
    exponent: int = 0
    mantissa: int = 0
    beyond: Literal["inf", "nan"] | None = None
    # The type that a kernel widens a packed one to, if it can.
    unpacked: str | None = None
    # The value of each code, for a float that has no fields.
    table: tuple[float, ...] = ()

    @property
    def packed(self) -> bool:
        return self.bits < 8

    @property
    def per_byte(self) -> int:
        """How many elements one element of the array holds."""
        return max(8 // self.bits, 1)

    @property
    def bytes(self) -> int:
        """The size of one element of the array, so 1 for a packed type."""
        return max(self.bits // 8, 1)

    @property
    def is_narrow_float(self) -> bool:
        """Whether it is a float that is only stored and cast, and never computed in."""
        return self.kind == "float" and self.bits <= 8

    @property
    def digits(self) -> int:
        """The significant bits of its magnitudes."""
        if self.kind == "float":
            return self.mantissa + 1
        return self.bits - (self.kind == "signed")

    @property
    def bias(self) -> int:
        return (1 << self.exponent - 1) - 1

    def magnitude(self, code: int) -> float:
        """The value of a float's finite code, without its sign bit."""
        exponent, mantissa = divmod(code, 1 << self.mantissa)
        if exponent == 0 and self.mantissa:
            exponent = 1  # It is subnormal.
        else:
            mantissa += 1 << self.mantissa
        return math.ldexp(mantissa, exponent - self.bias - self.mantissa)

    @cached_property
    def largest(self) -> float:
        """Its greatest finite value, which for an integer type is an `int`."""
        if self.kind != "float":
            return 1 if self.kind == "bool" else (1 << self.digits) - 1
        if self.table:
            return max(self.table)
        special = 1 << self.mantissa if self.beyond == "inf" else self.beyond == "nan"
        return self.magnitude((1 << self.exponent + self.mantissa) - 1 - special)

    @cached_property
    def finite_range(self) -> tuple[float, float]:
        if self.kind == "float":
            return -self.largest, self.largest
        return -self.largest - 1 if self.kind == "signed" else 0, self.largest

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def overflow(self) -> float:
        """The tie above a float's largest value. It rounds up only if an infinity lies there."""
        return self.largest + 2.0 ** (math.frexp(self.largest)[1] - self.mantissa - 2)

    @property
    def ptx(self) -> str:
        return f"s{self.bits}" if self.kind == "signed" else self.name

    @property
    def c_name(self) -> str:
        """The C type that passes it by value. A float that C lacks is passed as its bits."""
        if self.kind == "float" and self.bits >= 32:
            return "float" if self.bits == 32 else "double"
        return f"{'int' if self.kind == 'signed' else 'uint'}{self.bits}_t"

    @cached_property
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


_ANY_USE, _FP8_USES = (OPERAND, SCALE, ZERO, RESULT), (OPERAND, RESULT, QUANTIZED)
_E4M3_USES = (*_FP8_USES, SCALE)
# QLoRA's quantiles of a normal distribution, in f32. A kernel rounds them to the other operand's
# type, so the record claims bf16's mantissa: either 16-bit float then counts as holding them.
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
DTYPES: dict[str, DType] = {
    row.name: row
    for row in (
        DType("f16", 16, "float", _ANY_USE, "f16", "float16", 2, "e", 5, 10, "inf"),
        DType("bf16", 16, "float", _ANY_USE, "bf16", "bfloat16", 4, "", 8, 7, "inf"),
        DType("f32", 32, "float", _ANY_USE, "f32", "float32", 2, "f", 8, 23, "inf"),
        DType("f64", 64, "float", (OPERAND, RESULT), "f64", "float64", 2, "d", 11, 52, "inf"),
        DType("e4m3", 8, "float", _E4M3_USES, "f8E4M3FN", "float8_e4m3fn", 10, "", 4, 3, "nan"),
        DType("e5m2", 8, "float", _FP8_USES, "f8E5M2", "float8_e5m2", 12, "", 5, 2, "inf"),
        DType("e8m0", 8, "float", (SCALE,), "f8E8M0FNU", "float8_e8m0fnu", 14, "", 8, 0, "nan"),
        DType("i8", 8, "signed", (OPERAND, ZERO, RESULT, QUANTIZED), "i8", "int8", 0, "b"),
        DType("u8", 8, "unsigned", (OPERAND, ZERO, RESULT), "ui8", "uint8", 1, "B"),
        DType("i16", 16, "signed", (ZERO, RESULT), "i16", "int16", 0, "h"),
        DType("u16", 16, "unsigned", (ZERO, RESULT), "ui16", "uint16", 1, "H"),
        DType("i32", 32, "signed", (ZERO, RESULT), "i32", "int32", 0, "i"),
        DType("u32", 32, "unsigned", (ZERO, RESULT), "ui32", "uint32", 1, "I"),
        DType("i64", 64, "signed", (RESULT,), "i64", "int64", 0, "q"),
        DType("bool", 8, "bool", (), "i1", "bool", 6, "?"),
        DType("i4", 4, "signed", (OPERAND,), "i4", unpacked="i8"),
        DType("u4", 4, "unsigned", (OPERAND,), "ui4", unpacked="u8"),
        DType(
            "e2m1",
            4,
            "float",
            (OPERAND, QUANTIZED),
            "f4E2M1FN",
            exponent=2,
            mantissa=1,
            unpacked="f16",
        ),
        DType("nf4", 4, "float", (OPERAND,), "!gemm.nf4", mantissa=7, unpacked="f16", table=_NF4),
        DType("b1", 1, "unsigned", (OPERAND,), "i1"),
    )
}
ARRAY_TYPES = {name: row for name, row in DTYPES.items() if not row.packed}
UNPACKED = {name: row.unpacked for name, row in DTYPES.items() if row.unpacked}
# The floats that arithmetic is done in, and the 8-bit ones that are not bare exponents.
WIDE_FLOATS = tuple(n for n, row in DTYPES.items() if row.kind == "float" and row.bits > 8)
FP8_TYPES = tuple(n for n, row in ARRAY_TYPES.items() if row.is_narrow_float and row.mantissa)
_BY_ANY_NAME = {row.library_name: row for row in ARRAY_TYPES.values()} | DTYPES


def types_for(use: str) -> tuple[str, ...]:
    """The names of the types that may serve as an `OPERAND`, a `SCALE` and so on."""
    return tuple(name for name, row in DTYPES.items() if use in row.serves_as)


def mlir_names(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(DTYPES[name].mlir for name in names)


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
    torch = torch_if_imported()
    if torch is not None and isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if value is bool or value is int or value is float:
        return np.dtype(value).name
    if is_jax_type(value):
        return np.dtype(value).name
    if isinstance(value, type) and issubclass(value, np.generic):
        return value.__name__.removesuffix("_")
    return repr(value)


def is_signless_scale(dtype: str, block: Iterable[int]) -> bool:
    """NVFP4's scales count without their sign, as in cuBLAS: Blackwell's instructions have none."""
    return dtype == "e4m3" and sorted(block) == [1, 16]
