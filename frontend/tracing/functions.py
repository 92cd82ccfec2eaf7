"""The elementwise functions that traced code may call. Each takes traced values and numbers."""

from __future__ import annotations

import math
from functools import partial

from gemmc.dialect.rules.graph import IOTA
from gemmc.frontend.errors import error_here
from gemmc.frontend.tracing import arithmetic
from gemmc.frontend.tracing.arithmetic import add, float_op, multiply
from gemmc.frontend.tracing.graph import Value, record
from gemmc.frontend.tracing.promotion import Operand, is_float, promote
from gemmc.frontend.tracing.tracer import Tracer, apply, as_number, operand_of

Input = Tracer | float

_LOG2_E = math.log2(math.e)
# 0.5 * (1 + tanh(v)) is 1 / (1 + exp2(-2 * log2(e) * v)), and v is sqrt(2 / pi) * (x + c * x^3).
_GELU_LINEAR = -2 * _LOG2_E * math.sqrt(2 / math.pi)
_GELU_CUBIC = _GELU_LINEAR * 0.044715


def abs(x: Input) -> Tracer:
    return apply("abs", arithmetic.absolute, x)


def round(x: Input) -> Tracer:
    """To the nearest whole number; halves go to the even one."""
    return apply("round", arithmetic.round_to_even, x)


def relu(x: Input) -> Tracer:
    """`maximum(x, 0)`."""
    return apply("relu", arithmetic.maximum, x, 0)


def gelu(x: Input, approximate: str = "none") -> Tracer:
    """`x` times the normal distribution function of `x`, or its `"tanh"` approximation."""
    if approximate not in ("none", "tanh"):
        raise error_here(f'gelu\'s approximate= is "none" or "tanh", found {approximate!r}')
    return apply("gelu", _exact_gelu if approximate == "none" else _tanh_gelu, x)


def silu(x: Input) -> Tracer:
    """`x * sigmoid(x)`."""
    return apply("silu", lambda v: _logistic(v, multiply(v, -_LOG2_E)), x)


def sigmoid(x: Input) -> Tracer:
    """`1 / (1 + exp(-x))`."""
    return apply("sigmoid", lambda v: _logistic(1, multiply(v, -_LOG2_E)), x)


def tanh(x: Input) -> Tracer:
    return _math("tanh", x)


def erf(x: Input) -> Tracer:
    return _math("erf", x)


def exp(x: Input) -> Tracer:
    return _math("exp", x)


def log(x: Input) -> Tracer:
    return _math("log", x)


def sin(x: Input) -> Tracer:
    return _math("sin", x)


def cos(x: Input) -> Tracer:
    return _math("cos", x)


def sqrt(x: Input) -> Tracer:
    return _math("sqrt", x)


def rsqrt(x: Input) -> Tracer:
    """`1 / sqrt(x)`."""
    return _math("rsqrt", x)


def maximum(a: Input, b: Input) -> Tracer:
    """NaN if either is."""
    return apply("maximum", arithmetic.maximum, a, b)


def minimum(a: Input, b: Input) -> Tracer:
    """NaN if either is."""
    return apply("minimum", arithmetic.minimum, a, b)


def clip(x: Input, min: Input | None = None, max: Input | None = None) -> Tracer:
    """`minimum(maximum(x, min), max)`; None leaves that side open."""
    result = apply("'+'", arithmetic.positive, x)
    result = result if min is None else maximum(result, min)
    return result if max is None else minimum(result, max)


def where(condition: Input, a: Input, b: Input) -> Tracer:
    """`a` where the condition is not zero, else `b`."""
    # The condition's own type has no say in the width of the result.
    is_real = isinstance(condition, Tracer) and is_float(condition.dtype)
    return apply("where", arithmetic.where, condition != 0 if is_real else condition, a, b)


def iota(x: Tracer, axis: int) -> Tracer:
    """The shape of `x`, filled with each element's i32 index along `axis`."""
    like, position = operand_of(x), as_number(axis)
    if not isinstance(like, Value) or like.ndim == 0:
        raise error_here("iota needs a value with at least one axis, found a scalar")
    if type(position) is not int or not -like.ndim <= position < like.ndim:
        raise error_here(
            f"iota's axis is a constant from {-like.ndim} to {like.ndim - 1}, found {axis!r}"
        )
    return Tracer(record(IOTA, "i32", like, detail=position % like.ndim), "iota")


def _math(name: str, x: Input) -> Tracer:
    return apply(name, partial(float_op, f"math.{name}"), x)


def _exact_gelu(x: Operand) -> Value:
    """Through erfc, which unlike 1 + erf keeps its precision in the negative tail."""
    (x,) = promote(x, at_least="f32")
    argument = multiply(x, -math.sqrt(0.5))
    flags = "afn,contract" if argument.dtype == "f32" else ""
    return multiply(multiply(x, 0.5), float_op("math.erfc", argument, flags=flags))


def _tanh_gelu(x: Operand) -> Value:
    (x,) = promote(x, at_least="f32")
    return _logistic(x, multiply(x, add(multiply(multiply(x, x), _GELU_CUBIC), _GELU_LINEAR)))


def _logistic(numerator: Operand, exponent: Value) -> Value:
    """`numerator / (1 + exp2(exponent))`: in f32, two approximate instructions."""
    flags = "afn,arcp,contract" if exponent.dtype == "f32" else ""
    denominator = add(float_op("math.exp2", exponent, flags=flags), 1)
    return float_op("arith.divf", numerator, denominator, flags=flags)
