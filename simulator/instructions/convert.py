"""cvt, between any two integer or floating-point types."""

from collections.abc import Callable

import numpy as np

from .. import poison
from ..decoder import Decoder, handles
from ..floats import FORMATS, TO_INTEGER, Inexact, exact_sum
from ..lanes import WARP_SIZE, Array
from ..machine import Run
from ..symbols import INTEGER_TYPES, TYPES
from .floating import float_values, relu, saturate

Conversion = Callable[[Array], Array]

_INTEGRAL = {f"{mode}i": TO_INTEGER[mode] for mode in ("rn", "rz", "rm", "rp")}


@handles("cvt")
def convert(decoder: Decoder, opcode: str) -> Run:
    if decoder.take("pack"):
        return _pack_bytes(decoder)
    to, source = decoder.require(*TYPES), decoder.require(*TYPES)
    if to in INTEGER_TYPES:
        make = _integer_to_integer if source in INTEGER_TYPES else _float_to_integer
        return decoder.elementwise(make(decoder, to, source), source)
    conversion = _to_float(decoder, to.removesuffix("x2"), source)
    if "e2m1x2" in (to, source):
        return _convert_fp4(decoder, conversion, to, source)
    half = TYPES[to].itemsize // 2
    if source.endswith("x2"):
        decoder.flow = lambda warp, inputs: (
            inputs[0][:, : TYPES[source].itemsize].reshape(WARP_SIZE, 2, -1).max(axis=2)
        ).repeat(half, axis=1)
    if not to.endswith("x2") or source.endswith("x2"):
        return decoder.elementwise(lambda a: conversion(a).view(TYPES[to]), source)

    def pack(upper: Array, lower: Array) -> Array:
        both = np.empty(2 * len(upper), upper.dtype)
        both[::2], both[1::2] = lower, upper
        return conversion(both).view(TYPES[to])

    decoder.flow = lambda warp, inputs: np.hstack(
        [poison.worst(value).repeat(half, axis=1) for value in reversed(inputs)]
    )
    return decoder.elementwise(pack, source, source)


def _pack_bytes(decoder: Decoder) -> Run:
    """Saturates two integers to i8, and shifts the third operand up to make room for them.

    The form for u8 is refused, as ptxas may make an illegal instruction of it.
    """
    limits = np.iinfo(TYPES[decoder.require("s8")])
    for modifier in ("sat", "s32", "b32"):
        decoder.require(modifier)

    def pack(upper: Array, lower: Array, rest: Array) -> Array:
        high, low = (np.clip(x, limits.min, limits.max).view(rest.dtype) for x in (upper, lower))
        return rest << 16 | (high & 0xFF) << 8 | low & 0xFF

    decoder.flow = lambda warp, inputs: np.hstack(
        [poison.worst(inputs[1]), poison.worst(inputs[0]), inputs[2][:, :2]]
    )
    return decoder.elementwise(pack, "s32", "s32", "b32")


def _convert_fp4(decoder: Decoder, conversion: Conversion, to: str, source: str) -> Run:
    """Two elements share a byte, and so their poison."""
    decoder.forms.append(f"cvt {source} to {to}")
    if source == "e2m1x2":
        return decoder.elementwise(lambda a: conversion(a).view(TYPES[to]), source)
    return decoder.elementwise(lambda a, b: conversion(a) << 4 | conversion(b), source, source)


def _integer_to_integer(decoder: Decoder, to: str, source: str) -> Conversion:
    dtype = TYPES[to]
    if not decoder.take("sat"):
        if dtype.itemsize <= TYPES[source].itemsize:
            decoder.flow = lambda warp, inputs: inputs[0][:, : dtype.itemsize]
        return lambda a: a.astype(dtype)
    ranges = np.iinfo(dtype), np.iinfo(TYPES[source])
    low, high = max(r.min for r in ranges), min(r.max for r in ranges)
    return lambda a: np.clip(a, low, high).astype(dtype)


def _float_to_integer(decoder: Decoder, to: str, source: str) -> Conversion:
    decoder.ignore("sat")  # The result is always clamped.
    integral = _INTEGRAL[decoder.require(*_INTEGRAL)]
    values = float_values(source, flush=bool(decoder.take("ftz")))
    dtype = TYPES[to]
    limits = np.iinfo(dtype)
    # The ISA turns NaN into 0, or into the sign bit alone when either type has 64 bits.
    wide = source == "f64" or dtype.itemsize == 8
    from_nan = np.array(wide << limits.bits - 1, np.uint64).astype(dtype)

    def apply(a: Array) -> Array:
        value = integral(values(a))
        result = np.maximum(value, float(limits.min)).astype(dtype)
        result[value >= float(limits.max)] = limits.max
        result[np.isnan(value)] = from_nan
        return result

    return apply


def _integer_value(a: Array) -> Inexact:
    if a.itemsize < 8:
        return a.astype(np.float64), None
    return exact_sum((a >> 32) * 2.0**32, (a & 0xFFFFFFFF).astype(np.float64))


def _to_float(decoder: Decoder, to: str, source: str) -> Conversion:
    format_ = FORMATS[to]
    mode = decoder.take(*TO_INTEGER) or "rn"
    flush = bool(decoder.take("ftz"))  # Applies to f32 inputs and results only.
    values = None if source in INTEGER_TYPES else float_values(source, flush and source == "f32")
    # All of these commute with rounding.
    adjustments: list[Conversion] = []
    if integral := decoder.take(*_INTEGRAL):
        adjustments.append(_INTEGRAL[integral])
    if decoder.take("sat"):
        adjustments.append(saturate)
    if decoder.take("relu"):
        adjustments.append(relu)
    if decoder.take("satfinite"):
        adjustments.append(lambda value: np.clip(value, -format_.largest, format_.largest))

    def apply(a: Array) -> Array:
        value, error = (values(a), None) if values else _integer_value(a)
        for adjust in adjustments:
            value = adjust(value)
        result = format_.encode(value, mode, error)
        return format_.flush(result) if flush and to == "f32" else result

    return apply
