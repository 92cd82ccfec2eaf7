"""Which type an operation computes in, and the casts that take its operands there."""

from __future__ import annotations

from gemmc.frontend.errors import error_here
from gemmc.frontend.graph import ARGUMENT, CONSTANT, CONVERT, Value, record
from gemmc.runtime.dtypes import DTYPES

# A number in the function's text has no type of its own until an operation gives it one.
Operand = Value | bool | int | float

ELEMENT_TYPES = (
    *("f16", "bf16", "f32", "f64", "e4m3", "e5m2"),
    *("i8", "u8", "i16", "u16", "i32", "u32", "bool"),
)


def is_float(dtype: str) -> bool:
    return DTYPES[dtype].kind == "float"


def type_of(operand: Operand) -> str:
    if isinstance(operand, Value):
        return operand.dtype
    return "bool" if isinstance(operand, bool) else "i32" if isinstance(operand, int) else "f32"


def promote(*operands: Operand, at_least: str = "i32") -> list[Value]:
    """Casts to the first of bool, i32, f32 and f64 that covers `at_least` and every operand."""
    types = {at_least, *map(type_of, operands)}
    if "f64" in types:
        dtype = "f64"
    elif any(map(is_float, types)):
        dtype = "f32"
    else:
        dtype = "bool" if types == {"bool"} else "i32"
    return [cast(x, dtype) if isinstance(x, Value) else constant(x, dtype) for x in operands]


def constant(number: float, dtype: str) -> Value:
    # As text, NaN equals itself and -0.0 differs from 0.0.
    if is_float(dtype):
        try:
            return record(CONSTANT, dtype, detail=repr(float(number)))
        except OverflowError:
            raise error_here("an integer constant is too large even for f64") from None
    if not -(2**31) <= number < 2**31:
        raise error_here(f"the constant {number} does not fit in i32, in which integers compute")
    return record(CONSTANT, dtype, detail=repr(int(number)))


def cast(value: Value, dtype: str) -> Value:
    source = value.dtype
    if source == dtype:
        return value
    # Only `gemm.convert` saturates, as fp8 must.
    if not all(is_float(name) and DTYPES[name].bits >= 16 for name in (source, dtype)):
        return record(CONVERT, dtype, value)
    if (source, dtype) == ("f32", "f64") and value.node.op == ARGUMENT and value.ndim == 0:
        # A Python float is a double. Asking for it as one keeps the digits that f32 would lose.
        return record(ARGUMENT, dtype, detail=value.node.detail)
    if DTYPES[source].bits == DTYPES[dtype].bits:
        return cast(cast(value, "f32"), dtype)
    widens = DTYPES[source].bits < DTYPES[dtype].bits
    return record("arith.extf" if widens else "arith.truncf", dtype, value)
