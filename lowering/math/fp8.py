"""8-bit floats, which LLVM lacks: a thread holds their codes as `i8`.

The instructions convert two at a time, so pairs come first here. A target without them gets bit
operations that give the same values, with no branch.
"""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from gemmc.dialect.hardware.targets import Target
from gemmc.dialect.ir.index_builder import integer_type
from gemmc.lowering.core.scalar import Scalar, constant, pair_of, pair_type

# Multiplying a 16-bit pattern by this repeats it in both halves of a word.
BOTH_HALVES = 0x0001_0001
E8M0 = "f8E8M0FNU"

_F32_MANTISSA_BITS = 23
_F32_BIAS = 127
_F32_EXPONENT = 0x7F80_0000
_F32_QUIET = 0x0040_0000
_NAN_CODE = 0x7F


@dataclass(frozen=True)
class Float8:
    """A sign, an exponent and a mantissa. `name` is PTX's."""

    name: str
    mantissa_bits: int
    bias: int
    largest: float


E4M3 = Float8("e4m3", 3, 7, 448.0)
E5M2 = Float8("e5m2", 2, 15, 57344.0)
FLOAT8 = {"f8E4M3FN": E4M3, "f8E5M2": E5M2}


def is_narrow_float(element: ir.Type) -> bool:
    return isinstance(element, ir.FloatType) and str(element) in (*FLOAT8, E8M0)


def decode_pair(codes: Scalar, source: Float8, result: ir.Type, target: Target) -> Scalar:
    """Two codes as f16, bf16 or f32, each of which holds them exactly."""
    f16, f32 = ir.F16Type.get(), ir.F32Type.get()
    if target.has_fp8_convert:
        both = codes.bitcast(integer_type(16))
        pair = both.intrinsic(f"nvvm.{source.name}x2.to.f16x2.rn", to=pair_type(f16))
    elif source is E5M2:
        pair = _in_upper_bytes(codes).bitcast(pair_type(f16))  # It is the upper byte of an f16.
    else:
        pair = _decode_e4m3_pair(codes, f16 if result == f32 else result)
    if pair.type != pair_type(result):
        pair = pair.apply("arith.extf", to=pair_type(f32))
    if pair.type != pair_type(result):
        pair = pair.apply("arith.truncf", to=pair_type(result))
    return pair


def decode(code: Scalar, source: str, target: Target) -> Scalar:
    """The value of a code of the type that MLIR spells `source`, as an f16 or an f32."""
    if source == E8M0:
        return _decode_e8m0(code)
    codes = code.apply("arith.extui", to=integer_type(16)).bitcast(pair_type(code.type))
    return decode_pair(codes, FLOAT8[source], ir.F16Type.get(), target).halves()[0]


def encode_pair(pair: Scalar, result: Float8, target: Target) -> Scalar:
    """Rounds two f32 to nearest even. All beyond the range saturates, and NaN stays NaN."""
    low, high = pair.halves()
    if target.has_fp8_convert:
        both = high.intrinsic(f"nvvm.ff.to.{result.name}x2.rn", low, to=integer_type(16))
        return both.bitcast(pair_type(integer_type(8)))
    return pair_of(_encode_by_bits(low, result), _encode_by_bits(high, result))


def encode(x: Scalar, result: Float8, target: Target) -> Scalar:
    if target.has_fp8_convert:
        return encode_pair(pair_of(x, x), result, target).halves()[0]
    return _encode_by_bits(x, result)


def permute_bytes(pair: Scalar, filler: int, selector: int) -> Scalar:
    """A word of the bytes that `selector`'s digits name: 0 and 1 are `pair`'s, 4 is `filler`."""
    word = pair.bitcast(integer_type(16)).apply("arith.extui", to=integer_type(32))
    return word.intrinsic("nvvm.prmt", filler, selector)


def _in_upper_bytes(codes: Scalar) -> Scalar:
    return permute_bytes(codes, 0, 0x1404)


def _decode_e4m3_pair(codes: Scalar, result: ir.Type) -> Scalar:
    """Moves the fields into place, and corrects the bias by a product, which also normalises."""
    spare_bits = 1 if isinstance(result, ir.F16Type) else 4  # Of the wider exponent.
    word = _in_upper_bytes(codes)
    magnitude = (word >> spare_bits) & (0x7F00 >> spare_bits) * BOTH_HALVES
    # Adding one carries out of NaN's code alone. That carry then fills the exponent.
    carry = (magnitude + (0x100 >> spare_bits) * BOTH_HALVES) & (0x8000 >> spare_bits) * BOTH_HALVES
    bits = (magnitude + carry * ((1 << spare_bits) - 1)) | (word & 0x8000 * BOTH_HALVES)
    result_bias = (8 << spare_bits) - 1
    return bits.bitcast(pair_type(result)) * 2.0 ** (result_bias - E4M3.bias)


def _decode_e8m0(code: Scalar) -> Scalar:
    """The code is an f32's exponent. At both ends one more bit is set: for 2^-127, and for NaN."""
    bits = code.apply("arith.extui", to=integer_type(32)) << _F32_MANTISSA_BITS
    at_an_end = (code + 1).compare("ult", 2)
    return (bits | _F32_QUIET).where(at_an_end, bits).bitcast(ir.F32Type.get())


def _encode_by_bits(x: Scalar, result: Float8) -> Scalar:
    i32 = integer_type(32)
    dropped = _F32_MANTISSA_BITS - result.mantissa_bits
    lowest_exponent = (_F32_BIAS + 1 - result.bias) << _F32_MANTISSA_BITS
    magnitude = abs(x).apply("arith.minnumf", result.largest)
    exponent = (magnitude.bitcast(i32) & _F32_EXPONENT).apply("arith.maxui", lowest_exponent)
    # The adder rounds: this power of two has the result's spacing, so the sum's last bits count
    # the result's steps. That count includes the leading one, and so carries into the exponent.
    power = (exponent + (dropped << _F32_MANTISSA_BITS)).bitcast(x.type)
    code = (magnitude + power).bitcast(i32) + ((exponent - lowest_exponent) >> dropped)
    code = constant(_NAN_CODE, i32).where(x.compare("uno", x), code)
    sign = (x.bitcast(i32) >> 24) & 0x80
    return (code | sign).apply("arith.trunci", to=integer_type(8))
