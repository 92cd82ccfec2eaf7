"""Floating-point arithmetic. An approximate instruction gives the correctly rounded result."""

from collections.abc import Callable

import numpy as np

from .. import floats, poison
from ..decoder import Decoder, handles
from ..floats import FORMATS, Inexact
from ..lanes import Array
from ..machine import Run
from ..symbols import TYPES

FLOAT_TYPES = ("f16", "f16x2", "bf16", "bf16x2", "f32", "f32x2", "f64")
ROUNDINGS = ("rn", "rz", "rm", "rp")

_NATIVE = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}
_ROUNDED: dict[str, tuple[int, Callable[..., Inexact]]] = {
    "add": (2, floats.exact_sum),
    "sub": (2, lambda a, b: floats.exact_sum(a, -b)),
    "mul": (2, floats.exact_product),
    "div": (2, floats.exact_quotient),
    "rcp": (1, lambda a: floats.exact_quotient(np.ones_like(a), a)),
    "sqrt": (1, floats.exact_root),
}
_APPROXIMATE: dict[str, Callable[[Array], Array]] = {
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
}


def float_values(type_: str, flush: bool) -> Callable[[Array], Array]:
    """From a register to its values in f64: two for each lane if the type is a pair."""
    format_ = FORMATS[type_.removesuffix("x2")]
    if type_ == "e2m1x2":
        return lambda carried: format_.decode(np.stack([carried & 15, carried >> 4], 1).ravel())
    element = TYPES.get(format_.name, TYPES["u8"])  # An fp8 has no type of its own.
    if flush:
        return lambda carried: format_.flush(format_.decode(carried.view(element)))
    return lambda carried: format_.decode(carried.view(element))


def saturate(value: Array) -> Array:
    return np.where(value > 0, np.minimum(value, 1.0), 0.0)


def relu(value: Array) -> Array:
    return np.where(value <= 0, 0.0, value)


def _arithmetic(decoder: Decoder, type_: str, arity: int, operation: Callable[..., Inexact]) -> Run:
    """Applies the modifiers that all arithmetic shares: rounding, .ftz, .sat and .relu.

    A second, narrower type is that of every operand but the last.
    """
    format_ = FORMATS[type_.removesuffix("x2")]
    mode = decoder.take(*ROUNDINGS) or "rn"
    flush = bool(decoder.take("ftz"))
    clamp = saturate if decoder.take("sat") else relu if decoder.take("relu") else None
    types = [decoder.take("f16", "bf16") or type_] * (arity - 1) + [type_]
    decoders = [float_values(each, flush) for each in types]
    if type_.endswith("x2"):
        decoder.flow = poison.same_halves

    def apply(*carried: Array) -> Array:
        value, error = operation(*[values(x) for values, x in zip(decoders, carried, strict=True)])
        result = format_.encode(value, mode, error)
        if flush:
            result = format_.encode(format_.flush(format_.decode(result)))
        if clamp:
            result = format_.encode(clamp(format_.decode(result)))
        return result.view(TYPES[type_])

    return decoder.elementwise(apply, *types)


def _approximate_quotient(a: Array, b: Array) -> Inexact:
    """div.approx is a * (1 / b), and that reciprocal is zero for a huge b."""
    return np.where(np.abs(b) > 2.0**126, a * np.copysign(0.0, b), a / b), None


@handles(*(_ROUNDED | _APPROXIMATE), types=FLOAT_TYPES)
def arithmetic(decoder: Decoder, opcode: str) -> Run:
    type_ = decoder.require(*FLOAT_TYPES)
    if opcode == "div" and decoder.take("approx"):
        return _arithmetic(decoder, type_, 2, _approximate_quotient)
    if opcode not in _ROUNDED or "approx" in decoder.modifiers:
        decoder.require("approx")
        function = _APPROXIMATE[opcode]
        return _arithmetic(decoder, type_, 1, lambda a: (function(a), None))
    decoder.ignore("rn", "full")
    if opcode in _NATIVE and type_ in ("f32", "f64") and not decoder.modifiers:
        return decoder.elementwise(_NATIVE[opcode], type_, type_)
    if opcode in _NATIVE and type_ == "f32x2" and not decoder.modifiers:
        native, decoder.flow = _NATIVE[opcode], poison.same_halves
        return decoder.elementwise(
            lambda a, b: native(a.view(np.float32), b.view(np.float32)).view(a.dtype), type_, type_
        )
    return _arithmetic(decoder, type_, *_ROUNDED[opcode])


@handles("fma", "mad", types=FLOAT_TYPES)
def fused_multiply_add(decoder: Decoder, opcode: str) -> Run:
    type_ = decoder.require(*FLOAT_TYPES)
    if type_ == "f64":
        return _arithmetic(decoder, type_, 3, floats.exact_fma)
    # The product of two narrower values is exact in f64.
    return _arithmetic(decoder, type_, 3, lambda a, b, c: floats.exact_sum(a * b, c))


@handles("min", "max", types=FLOAT_TYPES)
def extremum(decoder: Decoder, opcode: str) -> Run:
    type_ = decoder.require(*FLOAT_TYPES)
    choose: np.ufunc
    if decoder.take("NaN"):
        choose = np.minimum if opcode == "min" else np.maximum
    else:
        choose = np.fmin if opcode == "min" else np.fmax
    # Equal operands differ at most in the sign of zero, and -0 counts as less than +0.
    tie = np.bitwise_or if opcode == "min" else np.bitwise_and

    def apply(a: Array, b: Array) -> Inexact:
        tied = tie(a.view(np.uint64), b.view(np.uint64)).view(np.float64)
        # Multiplying by one quiets a signalling NaN, which C's fmin would not pass over.
        return np.where(a == b, tied, choose(a * 1.0, b * 1.0)), None

    if len(decoder.operands) == 4:
        return _arithmetic(decoder, type_, 3, lambda a, b, c: apply(apply(a, b)[0], c))
    return _arithmetic(decoder, type_, 2, apply)


@handles("neg", "abs", types=FLOAT_TYPES)
def change_sign(decoder: Decoder, opcode: str) -> Run:
    type_ = decoder.require(*FLOAT_TYPES)
    function = np.negative if opcode == "neg" else np.abs
    if type_ in ("f32", "f64") and not decoder.modifiers:
        return decoder.elementwise(function, type_)
    return _arithmetic(decoder, type_, 1, lambda a: (function(a), None))


@handles("copysign")
def copy_sign(decoder: Decoder, opcode: str) -> Run:
    type_ = decoder.require("f32", "f64")
    return decoder.elementwise(lambda sign, value: np.copysign(value, sign), type_, type_)
