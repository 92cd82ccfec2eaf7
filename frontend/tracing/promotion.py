"""Which type an operation computes in, and the casts that take its operands there.

The rules are NumPy's, with narrow floats widened to f32 and narrow integers to i32. Python's
numbers are weak: among themselves they are i64 and f64, and beside an array they take its type.
"""

from __future__ import annotations

from collections.abc import Collection

from gemmc.dialect.rules.graph import ARGUMENT, CONSTANT, CONVERT
from gemmc.frontend.errors import error_here
from gemmc.frontend.tracing.graph import Value, record
from gemmc.frontend.tracing.guards import within
from gemmc.runtime.dtypes import DTYPES, RESULT, types_for
from gemmc.runtime.errors import Error
from gemmc.runtime.format.scalars import checked_number

# A number in the function's text has no type of its own until an operation gives it one.
Operand = Value | bool | int | float

ELEMENT_TYPES = (*types_for(RESULT), "bool")
# What Python's numbers compute in, where arrays would compute in the key.
_AMONG_WEAK = {"bool": "bool", "i32": "i64", "f32": "f64"}


def is_float(dtype: str) -> bool:
    return DTYPES[dtype].kind == "float"


def is_weak(operand: Operand) -> bool:
    return not isinstance(operand, Value) or operand.weak


def type_of(operand: Operand) -> str:
    if isinstance(operand, Value):
        return operand.dtype
    return "bool" if isinstance(operand, bool) else "i64" if isinstance(operand, int) else "f64"


def known(operand: Operand) -> float | None:
    """The number, if it is a constant."""
    if not isinstance(operand, Value):
        return operand
    parse = float if is_float(operand.dtype) else int
    return parse(operand.node.detail) if operand.node.op == CONSTANT else None


def common_type(*operands: Operand, at_least: str = "i32") -> str:
    """The operands' common type. Weak ones and `at_least` (bool, i32, f32) only set its kind."""
    strong = {type_of(operand) for operand in operands if not is_weak(operand)}
    types = {at_least, *map(type_of, operands)}
    kind = "f32" if any(map(is_float, types)) else "bool" if types == {"bool"} else "i32"
    if not strong:
        return _AMONG_WEAK[kind]
    if kind == "i32":
        return _integer_type(strong - {"bool"})
    return "f64" if "f64" in strong else kind


def _integer_type(types: Collection[str]) -> str:
    if "i64" in types or ("u32" in types and len(types) > 1):
        return "i64"
    return "u32" if "u32" in types else "i32"


def promote(*operands: Operand, at_least: str = "i32") -> list[Value]:
    dtype, weak = common_type(*operands, at_least=at_least), all(map(is_weak, operands))
    return [coerce(operand, dtype).strong()._replace(weak=weak) for operand in operands]


def coerce(operand: Operand, dtype: str) -> Value:
    """The cast that an operation makes by itself. It refuses a Python number that does not fit."""
    if not isinstance(operand, Value):
        return constant(operand, dtype)
    if operand.weak and (number := known(operand)) is not None:
        return constant(number, dtype)
    if operand.weak and operand.dtype == "i64" and dtype in ("i32", "u32"):
        narrow = _passed_as if operand.node.op == ARGUMENT else cast
        return within(operand, narrow(operand, dtype))
    return cast(operand, dtype)


def _passed_as(number: Value, dtype: str) -> Value:
    """A number in a narrower type, which its parameter takes if all its uses agree on that."""
    return record(ARGUMENT, dtype, detail=number.node.detail)


def constant(number: float, dtype: str) -> Value:
    try:
        number = checked_number(number, DTYPES[dtype])
    except Error as error:
        raise error_here(f"this operation computes in {dtype}, and {error}") from None
    if dtype == "u32":
        return cast(constant(number, "i64"), dtype)  # `arith` has only signless constants.
    # As text, NaN equals itself and -0.0 differs from 0.0.
    return record(CONSTANT, dtype, detail=repr(number))


def cast(value: Value, dtype: str) -> Value:
    source = value.dtype
    if value.in_f64 and (dtype == "f64" or (is_float(dtype) and not is_float(source))):
        return cast(value.in_f64(), dtype)
    if source == dtype:
        return value
    if (source, dtype) == ("f64", "f32") and value.weak and value.node.op == ARGUMENT:
        return _passed_as(value, dtype)
    # Only `gemm.convert` saturates, as fp8 must.
    if not all(is_float(name) and DTYPES[name].bits >= 16 for name in (source, dtype)):
        return record(CONVERT, dtype, value)
    if DTYPES[source].bits == DTYPES[dtype].bits:
        return cast(cast(value, "f32"), dtype)
    widens = DTYPES[source].bits < DTYPES[dtype].bits
    return record("arith.extf" if widens else "arith.truncf", dtype, value)
