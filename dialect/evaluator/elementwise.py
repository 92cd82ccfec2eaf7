"""What each op of `arith` and `math` means, as a table of NumPy rules.

An op is legal beside a product exactly when it has a rule. A rule computes in 64 bits, and the
evaluator narrows what it gives to the op's result type. Where MLIR leaves a result undefined (a
division by zero, a shift past the width), a rule gives some value and a kernel may give another.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from mlir import ir

from gemmc.dialect.ir.attributes import read
from gemmc.dialect.ir.casts import (
    Array,
    as_float,
    as_signed,
    as_unsigned,
    bits_of,
    narrow,
    saturate,
)
from gemmc.dialect.ir.elements import dtype_of_value, element_type, shape_of

# Takes the op and an array per operand. Gives an array, or a tuple with one per result.
Rule = Callable[..., Any]


def _rules(read_as: Callable[[Array], Array], functions: dict[str, Rule]) -> dict[str, Rule]:
    """Rules for functions that need nothing of the op but its operands, widened by `read_as`."""

    def rule(function: Rule) -> Rule:
        return lambda op, *operands: function(*map(read_as, operands))

    return {name: rule(function) for name, function in functions.items()}


def _same(x: Array) -> Array:
    return x


def _of_each(function: Callable[[float], float]) -> Rule:
    """Applies a function that NumPy lacks. `np.vectorize` would hold an object for each element."""
    return lambda x: np.fromiter(map(function, x.ravel().data), np.float64, x.size).reshape(x.shape)


def _maximum(a: Array, b: Array, pick: Rule = np.maximum) -> Array:
    """Unlike in NumPy, -0 is less than +0."""
    return np.where(a == b, np.where(np.signbit(a), b, a), pick(a, b))


def _minimum(a: Array, b: Array, pick: Rule = np.minimum) -> Array:
    return np.where(a == b, np.where(np.signbit(a), a, b), pick(a, b))


def _round_half_away(x: Array) -> Any:
    whole = np.trunc(x)
    return whole + np.copysign(np.abs(x - whole) >= 0.5, x)


def _fused_multiply_add(a: Array, b: Array, c: Array) -> Any:
    """Adds back what the product (Dekker) and the sum (Knuth) lose to rounding."""

    def halves(x: Array) -> tuple[Array, Array]:
        scaled = x * (2.0**27 + 1)
        high = scaled - (scaled - x)
        return high, x - high

    (a_high, a_low), (b_high, b_low) = halves(a), halves(b)
    product = a * b
    lost = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    total = product + c
    added = total - product
    lost = lost + ((product - (total - added)) + (c - added))
    return np.where(np.isfinite(lost) & (lost != 0), total + lost, total)


def _ceiling_divide(a: Array, b: Array) -> Any:
    return a // b + (a % b != 0)


def _integer_power(base: Array, exponent: Array) -> Array:
    reciprocal = np.where(np.abs(base) == 1, base ** (exponent & 1), 0)
    return np.where(exponent < 0, reciprocal, base ** np.maximum(exponent, 0))


def _count_ones(x: Array) -> Any:
    return sum(((x >> np.uint64(bit)) & np.uint64(1)).astype(np.int64) for bit in range(64))


def _leading_zeros(op: ir.OpView, x: Array) -> Any:
    smeared = as_unsigned(x)
    for shift in (1, 2, 4, 8, 16, 32):
        smeared = smeared | (smeared >> np.uint64(shift))
    return bits_of(x) - _count_ones(smeared)


def _trailing_zeros(op: ir.OpView, x: Array) -> Any:
    word = as_unsigned(x)
    return np.minimum(_count_ones(~word & (word - np.uint64(1))), bits_of(x))


def _add_with_carry(op: ir.OpView, a: Array, b: Array) -> tuple[Array, Array]:
    return as_unsigned(a) + as_unsigned(b), as_unsigned(a) > as_unsigned(~b)


def _multiply_extended(read_as: Callable[[Array], Array]) -> Rule:
    def rule(op: ir.OpView, a: Array, b: Array) -> tuple[Array, Array]:
        bits, a, b = bits_of(a), read_as(a), read_as(b)
        # Only Python's own integers hold a product of 128 bits.
        full = a.astype(object) * b.astype(object) if bits == 64 else a * b
        return a * b, np.asarray(full >> bits, a.dtype)

    return rule


def _float_to_integer(signed: bool) -> Rule:
    """MLIR leaves the result undefined out of range; it saturates here."""
    return lambda op, x: saturate(x, ir.IntegerType(element_type(op.result.type)).width, signed)


def _extend_unsigned(op: ir.OpView, x: Array) -> Any:
    """An `i4` is held in a wider type, with its sign extended."""
    width = ir.IntegerType(element_type(op.operands[0].type)).width
    return as_unsigned(x) & np.uint64((1 << width) - 1)


def _bitcast(op: ir.OpView, x: Array) -> Array:
    return narrow(x, dtype_of_value(op.operands[0])).view(dtype_of_value(op.result).numpy)


def _is_normal(op: ir.OpView, x: Array) -> Any:
    size = np.abs(as_float(x))
    return np.isfinite(size) & (size >= dtype_of_value(op.operands[0]).smallest_normal)


def _constant(op: ir.OpView) -> Array:
    value: Any = op.attributes["value"]
    if isinstance(value, ir.DenseElementsAttr):
        value = value.get_splat_value()
    scalar = narrow(np.asarray(value.value), dtype_of_value(op.result))
    return np.broadcast_to(scalar, shape_of(op.result))


_ORDERINGS = (np.less, np.less_equal, np.greater, np.greater_equal)
# In the order of MLIR's enumeration: eq, ne, slt, sle, sgt, sge, ult, ule, ugt, uge.
_INTEGER_PREDICATES: list[tuple[Callable[[Array], Array], Rule]] = [
    *((as_signed, compare) for compare in (np.equal, np.not_equal, *_ORDERINGS)),
    *((as_unsigned, compare) for compare in _ORDERINGS),
]
# The outcomes for which each predicate holds, "?" being unordered. In the same order: false, oeq,
# ogt, oge, olt, ole, one, ord, ueq, ugt, uge, ult, ule, une, uno, true.
_ORDERED = ("=", ">", ">=", "<", "<=", "<>")
_FLOAT_PREDICATES = ("", *_ORDERED, "<=>", *(f"{holds}?" for holds in _ORDERED), "?", "<=>?")


def _compare_integers(op: ir.OpView, a: Array, b: Array) -> Any:
    read_as, compare = _INTEGER_PREDICATES[read(op, "predicate")]
    return compare(read_as(a), read_as(b))


def _compare_floats(op: ir.OpView, a: Array, b: Array) -> Array:
    a, b = as_float(a), as_float(b)
    outcomes = {"<": a < b, "=": a == b, ">": a > b, "?": np.isnan(a) | np.isnan(b)}
    holds = np.zeros(a.shape, np.bool_)
    for outcome in _FLOAT_PREDICATES[read(op, "predicate")]:
        holds |= outcomes[outcome]
    return holds


_ON_FLOATS: dict[str, Rule] = {
    "arith.addf": np.add,
    "arith.subf": np.subtract,
    "arith.mulf": np.multiply,
    "arith.divf": np.divide,
    "arith.remf": np.fmod,
    "arith.negf": np.negative,
    "arith.maximumf": _maximum,
    "arith.minimumf": _minimum,
    "arith.maxnumf": lambda a, b: _maximum(a, b, np.fmax),
    "arith.minnumf": lambda a, b: _minimum(a, b, np.fmin),
    "arith.extf": _same,
    "arith.truncf": _same,
    "math.absf": np.abs,
    "math.acos": np.arccos,
    "math.acosh": np.arccosh,
    "math.asin": np.arcsin,
    "math.asinh": np.arcsinh,
    "math.atan": np.arctan,
    "math.atan2": np.arctan2,
    "math.atanh": np.arctanh,
    "math.cbrt": np.cbrt,
    "math.ceil": np.ceil,
    "math.clampf": lambda x, low, high: _maximum(_minimum(x, high), low),
    "math.copysign": np.copysign,
    "math.cos": np.cos,
    "math.cosh": np.cosh,
    "math.erf": _of_each(math.erf),
    "math.erfc": _of_each(math.erfc),
    "math.exp": np.exp,
    "math.exp2": np.exp2,
    "math.expm1": np.expm1,
    "math.floor": np.floor,
    "math.fma": _fused_multiply_add,
    "math.isfinite": np.isfinite,
    "math.isinf": np.isinf,
    "math.isnan": np.isnan,
    "math.log": np.log,
    "math.log10": np.log10,
    "math.log1p": np.log1p,
    "math.log2": np.log2,
    "math.powf": np.power,
    "math.round": _round_half_away,
    "math.roundeven": np.rint,
    "math.rsqrt": lambda x: 1 / np.sqrt(x),
    "math.sin": np.sin,
    "math.sincos": lambda x: (np.sin(x), np.cos(x)),
    "math.sinh": np.sinh,
    "math.sqrt": np.sqrt,
    "math.tan": np.tan,
    "math.tanh": np.tanh,
    "math.trunc": np.trunc,
}

_ON_SIGNED: dict[str, Rule] = {
    "arith.addi": np.add,
    "arith.subi": np.subtract,
    "arith.muli": np.multiply,
    "arith.divsi": lambda a, b: (a - np.fmod(a, b)) // b,
    "arith.ceildivsi": _ceiling_divide,
    "arith.floordivsi": np.floor_divide,
    "arith.remsi": np.fmod,
    "arith.maxsi": np.maximum,
    "arith.minsi": np.minimum,
    "arith.andi": np.bitwise_and,
    "arith.ori": np.bitwise_or,
    "arith.xori": np.bitwise_xor,
    "arith.shrsi": np.right_shift,
    "arith.extsi": _same,
    "arith.trunci": _same,
    "arith.sitofp": _same,
    "math.absi": np.abs,
    "math.ipowi": _integer_power,
}

_ON_UNSIGNED: dict[str, Rule] = {
    "arith.divui": np.floor_divide,
    "arith.ceildivui": _ceiling_divide,
    "arith.remui": np.remainder,
    "arith.maxui": np.maximum,
    "arith.minui": np.minimum,
    "arith.shli": np.left_shift,
    "arith.shrui": np.right_shift,
    "arith.uitofp": _same,
    "math.ctpop": _count_ones,
}

RULES: dict[str, Rule] = {
    **_rules(as_float, _ON_FLOATS),
    **_rules(as_signed, _ON_SIGNED),
    **_rules(as_unsigned, _ON_UNSIGNED),
    "arith.addui_extended": _add_with_carry,
    "arith.bitcast": _bitcast,
    "arith.cmpf": _compare_floats,
    "arith.cmpi": _compare_integers,
    "arith.constant": _constant,
    "arith.extui": _extend_unsigned,
    "arith.fptosi": _float_to_integer(signed=True),
    "arith.fptoui": _float_to_integer(signed=False),
    "arith.mulsi_extended": _multiply_extended(as_signed),
    "arith.mului_extended": _multiply_extended(as_unsigned),
    "arith.select": lambda op, condition, a, b: np.where(condition, a, b),
    "math.ctlz": _leading_zeros,
    "math.cttz": _trailing_zeros,
    "math.fpowi": lambda op, x, n: as_float(x) ** as_signed(n),
    "math.isnormal": _is_normal,
}

# The rest of the two dialects, each with the reason.
REFUSED = {
    "arith.index_cast": "no value has type index; 'gemm.iota' gives indices as i32",
    "arith.index_castui": "no value has type index; 'gemm.iota' gives indices as i32",
    "arith.scaling_extf": "write 'arith.extf' and 'arith.mulf'",
    "arith.scaling_truncf": "write 'arith.divf' and 'arith.truncf'",
}
