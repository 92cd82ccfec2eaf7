"""Python's operators, as `arith` and `math` ops with NumPy's meaning."""

from __future__ import annotations

import operator

from gemmc.frontend.errors import error_here
from gemmc.frontend.tracing.graph import Value, record
from gemmc.frontend.tracing.guards import not_negative
from gemmc.frontend.tracing.promotion import (
    Operand,
    cast,
    coerce,
    common_type,
    constant,
    is_float,
    is_weak,
    known,
    promote,
    type_of,
)
from gemmc.frontend.tracing.record_matmul import is_integer_sum
from gemmc.runtime.dtypes import DTYPES

# On floats, on integers and on constants.
_PREDICATES = {
    "<": ("olt", "slt", operator.lt),
    "<=": ("ole", "sle", operator.le),
    ">": ("ogt", "sgt", operator.gt),
    ">=": ("oge", "sge", operator.ge),
    "==": ("oeq", "eq", operator.eq),
    "!=": ("une", "ne", operator.ne),
}
# Beyond this, repeated multiplication of floats loses more than `pow` does.
_MAX_MULTIPLIED_EXPONENT = 8


def _either(float_op: str, integer_op: str, *operands: Operand, flags: str = "") -> Value:
    values = promote(*operands)
    dtype = values[0].dtype
    if is_float(dtype):
        # Python rounds after every step.
        return record(float_op, dtype, *values, detail="" if values[0].weak else flags)
    return _integer_op(integer_op, *values)


def _integer_op(op: str, *values: Value) -> Value:
    wide = list(map(signless, values))
    return wrapped(record(op, wide[0].dtype, *wide), values[0].dtype)


def signless(value: Value) -> Value:
    """`arith` takes no unsigned type, so u32 computes in i64. LLVM narrows that again."""
    return cast(value, "i64") if value.dtype == "u32" else value


def wrapped(value: Value, dtype: str) -> Value:
    """Takes the result of work on `signless` values back to their type."""
    return cast(bitwise("&", value, 2**32 - 1), dtype) if dtype == "u32" else value


def float_op(op: str, *operands: Operand, flags: str = "") -> Value:
    """An op that gives floats whatever it is given."""
    values = promote(*operands, at_least="f32")
    return record(op, values[0].dtype, *values, detail=flags)


def add(a: Operand, b: Operand) -> Value:
    return _either("arith.addf", "arith.addi", a, b, flags="contract")


def subtract(a: Operand, b: Operand) -> Value:
    return _either("arith.subf", "arith.subi", a, b, flags="contract")


def multiply(a: Operand, b: Operand) -> Value:
    return _either("arith.mulf", "arith.muli", a, b, flags="contract")


def divide(a: Operand, b: Operand) -> Value:
    return float_op("arith.divf", a, b)


def maximum(a: Operand, b: Operand) -> Value:
    return _either("arith.maximumf", "arith.maxsi", a, b)


def minimum(a: Operand, b: Operand) -> Value:
    return _either("arith.minimumf", "arith.minsi", a, b)


def positive(x: Operand) -> Value:
    return promote(x)[0]


def negative(x: Operand) -> Value:
    return float_op("arith.negf", x) if is_float(type_of(x)) else subtract(0, x)


def absolute(x: Operand) -> Value:
    return _either("math.absf", "math.absi", x)


def round_to_even(x: Operand) -> Value:
    return float_op("math.roundeven", x) if is_float(type_of(x)) else positive(x)


def compare(symbol: str, a: Operand, b: Operand) -> Value:
    """A Python integer compares by its value, even with a type that cannot hold it."""
    if isinstance(b, Value) and is_weak(a) and not (b.weak and isinstance(a, Value)):
        return compare(symbol.translate(str.maketrans("<>", "><")), b, a)
    for_floats, for_integers, on_constants = _PREDICATES[symbol]
    dtype = common_type(a, b)
    if is_float(dtype):
        return record("arith.cmpf", "bool", *promote(a, b), detail=for_floats)
    nearest, beyond = b, None
    if not isinstance(b, Value):
        low, high = DTYPES[dtype].finite_range
        nearest = min(max(b, low), high)
        beyond = None if nearest == b else on_constants(nearest, b)
    elif b.weak and b.dtype == "i64" != dtype:
        nearest = cast(b, dtype).strong()
        beyond = compare(symbol, cast(nearest, "i64"), b)
    if beyond is not None and isinstance(a, Value) and is_integer_sum(a):
        return compare(symbol, cast(a, "i64"), b)
    result = record("arith.cmpi", "bool", *map(signless, promote(a, nearest)), detail=for_integers)
    if beyond is None:
        return result
    # The elements meet the nearest number of their own type, and one scalar corrects the outcome.
    return bitwise("&" if on_constants(0, 0) else "|", result, beyond)


def where(condition: Operand, a: Operand, b: Operand) -> Value:
    (test,) = promote(condition, at_least="bool")
    dtype = common_type(a, b, at_least="bool")
    if dtype == "f64" and not test.weak and is_weak(a) and is_weak(b):
        a, b = coerce(a, "f32").strong(), coerce(b, "f32").strong()
    a, b = promote(a, b, at_least="bool")
    return record("arith.select", a.dtype, cast(test, "bool"), a, b)


def _integers(symbol: str, *operands: Operand, at_least: str) -> list[Value]:
    for dtype in map(type_of, operands):
        if is_float(dtype):
            raise error_here(f"'{symbol}' takes integers and bools, found {dtype}; use .astype")
    return promote(*operands, at_least=at_least)


def bitwise(symbol: str, a: Operand, b: Operand) -> Value:
    a, b = _integers(symbol, a, b, at_least="bool")
    return _integer_op({"&": "arith.andi", "|": "arith.ori", "^": "arith.xori"}[symbol], a, b)


def invert(x: Operand) -> Value:
    (value,) = _integers("~", x, at_least="bool")
    return bitwise("^", value, {"bool": True, "u32": 2**32 - 1}.get(value.dtype, -1))


def shift(symbol: str, x: Operand, count: Operand) -> Value:
    """`arith` leaves counts outside the width undefined; NumPy shifts every bit out."""
    op = "arith.shli" if symbol == "<<" else "arith.shrsi"
    value, bits = _integers(symbol, x, count, at_least="i32")
    width = DTYPES[value.dtype].bits
    if known(count) in range(width):
        return _integer_op(op, value, bits)
    in_range = record("arith.cmpi", "bool", *promote(signless(bits), width), detail="ult")
    shifted = _integer_op(op, value, where(in_range, bits, width - 1))
    if symbol == "<<" or value.dtype == "u32":
        return where(in_range, shifted, 0)
    if is_integer_sum(value):  # Its bits beyond i32 go too.
        return _integer_op(op, shifted, where(in_range, constant(0, "i32"), width - 1))
    return shifted


def remainder(a: Operand, b: Operand) -> Value:
    """Has the sign of `b`, even if it is zero."""
    a, b = promote(a, b)
    rest, is_short = _truncated_remainder(a, b)
    rest = where(is_short, add(rest, b), rest)
    return float_op("math.copysign", rest, b) if is_float(a.dtype) else rest


def floor_divide(a: Operand, b: Operand) -> Value:
    a, b = promote(a, b)
    rest, is_short = _truncated_remainder(a, b)
    if not is_float(a.dtype):
        quotient = _integer_op("arith.divsi", a, _non_zero(b))
        return where(compare("==", b, 0), 0, subtract(quotient, is_short))
    # floor(a / b) is one too large when the division rounds up to a whole number: 1 // 0.1.
    quotient, ratio = round_to_even(divide(subtract(a, rest), b)), divide(a, b)
    floor = float_op("math.copysign", subtract(quotient, is_short), ratio)
    return where(compare("==", b, 0), ratio, floor)


def _truncated_remainder(a: Value, b: Value) -> tuple[Value, Value]:
    """C's remainder, and whether its sign is the opposite of Python's."""
    rest = _either("arith.remf", "arith.remsi", a, b if is_float(b.dtype) else _non_zero(b))
    signs_differ = bitwise("^", compare("<", rest, 0), compare("<", b, 0))
    return rest, bitwise("&", compare("!=", rest, 0), signs_differ)


def _non_zero(divisor: Value) -> Value:
    """Integer division by zero is undefined in `arith`, and 0 in NumPy."""
    return where(compare("==", divisor, 0), 1, divisor)


def power(base: Operand, exponent: Operand) -> Value:
    number = known(exponent)
    if number is None:
        assert isinstance(exponent, Value)
        if exponent.formula and not is_weak(base) and not is_float(common_type(base, exponent)):
            exponent = not_negative(exponent.formula, exponent)
        return _either("math.powf", "math.ipowi", base, exponent)
    # Of Python's own integers, a negative power is a float.
    is_fraction = number < 0 and is_weak(base) and is_weak(exponent)
    value, _ = promote(base, exponent, at_least="f32" if is_fraction else "i32")
    if not is_float(value.dtype):
        if number < 0:
            raise error_here(f"an integer to the power {number} is no integer; use .astype first")
        return _multiplied_out(value, int(number))
    if number == 0.5:
        return float_op("math.sqrt", value)
    if number in range(1, _MAX_MULTIPLIED_EXPONENT + 1):
        return _multiplied_out(value, int(number))
    return float_op("math.powf", value, number)


def _multiplied_out(base: Value, exponent: int) -> Value:
    if exponent == 0:
        return add(multiply(base, 0), 1)  # Ones, in the shape of the base.
    result = base
    for bit in f"{exponent:b}"[1:]:
        result = multiply(result, result)
        if bit == "1":
            result = multiply(result, base)
    return result
