"""Python's operators, as `arith` and `math` ops with NumPy's meaning."""

from __future__ import annotations

from gemmc.frontend.errors import error_here
from gemmc.frontend.graph import Value, record
from gemmc.frontend.promotion import Operand, cast, constant, is_float, promote, type_of

_PREDICATES = {
    "<": ("olt", "slt"),
    "<=": ("ole", "sle"),
    ">": ("ogt", "sgt"),
    ">=": ("oge", "sge"),
    "==": ("oeq", "eq"),
    "!=": ("une", "ne"),
}
# Beyond this, repeated multiplication of floats loses more than `pow` does.
_MAX_MULTIPLIED_EXPONENT = 8


def _either(float_op: str, integer_op: str, *operands: Operand, flags: str = "") -> Value:
    values = promote(*operands)
    dtype = values[0].dtype
    if is_float(dtype):
        return record(float_op, dtype, *values, detail=flags)
    return record(integer_op, dtype, *values)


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
    a, b = promote(a, b)
    for_floats, for_integers = _PREDICATES[symbol]
    if is_float(a.dtype):
        return record("arith.cmpf", "bool", a, b, detail=for_floats)
    return record("arith.cmpi", "bool", a, b, detail=for_integers)


def where(condition: Operand, a: Operand, b: Operand) -> Value:
    chosen = cast(promote(condition, at_least="bool")[0], "bool")
    a, b = promote(a, b, at_least="bool")
    return record("arith.select", a.dtype, chosen, a, b)


def _integers(symbol: str, *operands: Operand, at_least: str) -> list[Value]:
    for dtype in map(type_of, operands):
        if is_float(dtype):
            raise error_here(f"'{symbol}' takes integers and bools, found {dtype}; use .astype")
    return promote(*operands, at_least=at_least)


def bitwise(symbol: str, a: Operand, b: Operand) -> Value:
    a, b = _integers(symbol, a, b, at_least="bool")
    return record({"&": "arith.andi", "|": "arith.ori", "^": "arith.xori"}[symbol], a.dtype, a, b)


def invert(x: Operand) -> Value:
    (value,) = _integers("~", x, at_least="bool")
    return bitwise("^", value, True if value.dtype == "bool" else -1)


def shift(symbol: str, x: Operand, count: Operand) -> Value:
    """`arith` leaves counts outside 0 to 31 undefined; NumPy shifts every bit out."""
    op = "arith.shli" if symbol == "<<" else "arith.shrsi"
    value, bits = _integers(symbol, x, count, at_least="i32")
    if isinstance(count, int) and 0 <= count < 32:
        return record(op, "i32", value, bits)
    in_range = record("arith.cmpi", "bool", bits, constant(32, "i32"), detail="ult")
    shifted = record(op, "i32", value, where(in_range, bits, 31))
    return where(in_range, shifted, 0) if symbol == "<<" else shifted


def remainder(a: Operand, b: Operand) -> Value:
    """Has the sign of `b`."""
    a, b = promote(a, b)
    rest, is_short = _truncated_remainder(a, b)
    return where(is_short, add(rest, b), rest)


def floor_divide(a: Operand, b: Operand) -> Value:
    a, b = promote(a, b)
    rest, is_short = _truncated_remainder(a, b)
    if is_float(a.dtype):
        # floor(a / b) is one too large when the division rounds up to a whole number: 1 // 0.1.
        quotient, by_zero = round_to_even(divide(subtract(a, rest), b)), divide(a, b)
    else:
        quotient, by_zero = record("arith.divsi", "i32", a, _non_zero(b)), constant(0, "i32")
    return where(compare("==", b, 0), by_zero, subtract(quotient, is_short))


def _truncated_remainder(a: Value, b: Value) -> tuple[Value, Value]:
    """C's remainder, and whether its sign is the opposite of Python's."""
    rest = _either("arith.remf", "arith.remsi", a, b if is_float(b.dtype) else _non_zero(b))
    signs_differ = bitwise("^", compare("<", rest, 0), compare("<", b, 0))
    return rest, bitwise("&", compare("!=", rest, 0), signs_differ)


def _non_zero(divisor: Value) -> Value:
    """Integer division by zero is undefined in `arith`, and 0 in NumPy."""
    return where(compare("==", divisor, 0), 1, divisor)


def power(base: Operand, exponent: Operand) -> Value:
    if isinstance(exponent, Value):
        return _either("math.powf", "math.ipowi", base, exponent)
    value, _ = promote(base, exponent)
    if not is_float(value.dtype):
        if exponent < 0:
            raise error_here(f"an integer to the power {exponent} is no integer; use .astype first")
        return _multiplied_out(value, int(exponent))
    if exponent == 0.5:
        return float_op("math.sqrt", value)
    if exponent in range(1, _MAX_MULTIPLIED_EXPONENT + 1):
        return _multiplied_out(value, int(exponent))
    return float_op("math.powf", value, exponent)


def _multiplied_out(base: Value, exponent: int) -> Value:
    if exponent == 0:
        return add(multiply(base, 0), 1)  # Ones, in the shape of the base.
    result = base
    for bit in f"{exponent:b}"[1:]:
        result = multiply(result, result)
        if bit == "1":
            result = multiply(result, base)
    return result
