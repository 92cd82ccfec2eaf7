"""Records `quantize` as a reduction and elementwise ops, so that every target has it."""

from __future__ import annotations

from gemmc.dialect.rules.graph import REDUCE, SLICE
from gemmc.frontend.tracing import record_reshape
from gemmc.frontend.tracing.arithmetic import (
    absolute,
    add,
    bitwise,
    compare,
    divide,
    maximum,
    minimum,
    multiply,
    round_to_even,
    shift,
    subtract,
    where,
)
from gemmc.frontend.tracing.graph import Value, record
from gemmc.frontend.tracing.promotion import cast, is_float
from gemmc.runtime.dtypes import DTYPES

SCALE_TYPES = ("f32", "e8m0", "e4m3")
_F32, _E2M1 = DTYPES["f32"], DTYPES["e2m1"]
# As f32, in which 2^-127 is subnormal.
_INFINITY_BITS, _LEAST_E8M0_BITS = 0x7F80_0000, 0x0040_0000
_E2M1_SIGN = 8


def quantized(
    value: Value, dtype: str, block: list[int], limit: float, scale_type: str
) -> tuple[Value, Value]:
    """The elements and the scales. A block's largest magnitude becomes about `limit`."""
    largest = record_reshape.reduced(REDUCE, absolute(value), "max", block)
    scales, inverses = _rounded_scales(divide(largest, limit), scale_type)
    # One division for each block, and a multiplication for each element.
    scaled = multiply(value, record_reshape.spread(inverses, value))
    if dtype == "e2m1":
        return _packed(_e2m1_codes(scaled)), scales
    return cast(scaled if is_float(dtype) else round_to_even(scaled), dtype), scales


def _rounded_scales(exact: Value, dtype: str) -> tuple[Value, Value]:
    """Scales of that type, none of them zero, and their reciprocals in f32."""
    if dtype == "e8m0":
        # Any bit of the mantissa carries into the exponent. An infinity or a NaN gives NaN's code.
        bits = minimum(_bitcast(absolute(exact), "i32"), _INFINITY_BITS)
        codes = shift(">>", add(bits, (1 << _F32.mantissa) - 1), _F32.mantissa)
        codes = where(compare(">", bits, _LEAST_E8M0_BITS), codes, 0)
        inverses = shift("<<", subtract(2 * _F32.bias, codes), _F32.mantissa)
        inverses = maximum(inverses, _LEAST_E8M0_BITS)
        return _bitcast(record("arith.trunci", "i8", codes), dtype), _bitcast(inverses, "f32")
    # The reciprocal of a subnormal f32 would not be finite.
    least = _F32.smallest_normal if dtype == "f32" else DTYPES[dtype].magnitude(1)
    scales = cast(maximum(exact, least), dtype)
    return scales, divide(1, scales)


def _e2m1_codes(value: Value) -> Value:
    """The nearest, with ties to even. Codes count in halves below 2, in ones to 4, then in twos."""
    size = where(compare("<", absolute(value), _E2M1.largest), absolute(value), _E2M1.largest)
    is_low, is_middle = compare("<", size, 2), compare("<", size, 4)
    steps = round_to_even(multiply(size, where(is_low, 2.0, where(is_middle, 1.0, 0.5))))
    codes = cast(add(steps, where(is_low, 0.0, where(is_middle, 2.0, 4.0))), "i32")
    return bitwise("|", codes, bitwise("&", shift(">>", _bitcast(value, "i32"), 28), _E2M1_SIGN))


def _packed(codes: Value) -> Value:
    """Two to a byte along the last axis, the first in the low bits."""
    outer = codes.ndim - 1
    low, high = (
        record_reshape.sliced(SLICE, codes, (*(0,) * outer, first), (*(1,) * outer, 2))
        for first in (0, 1)
    )
    return cast(bitwise("|", low, shift("<<", high, _E2M1.bits)), "u8")


def _bitcast(value: Value, dtype: str) -> Value:
    return record("arith.bitcast", dtype, value)
