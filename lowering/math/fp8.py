"""8-bit floats, which LLVM lacks: a thread holds their codes as `i8`.

The instructions convert two at a time, so pairs come first here. A target without them gets bit
operations that give the same values, with no branch.
"""

from __future__ import annotations

from mlir import ir

from gemmc.dialect.hardware.targets import Target
from gemmc.dialect.ir.elements import NARROW_FLOATS
from gemmc.dialect.ir.index_builder import integer_type
from gemmc.lowering.core.scalar import Scalar, constant, pair_of, pair_type
from gemmc.runtime.dtypes import DTYPES, FP8_TYPES, DType

# Multiplying a 16-bit pattern by this repeats it in both halves of a word.
BOTH_HALVES = 0x0001_0001

_F32 = DTYPES["f32"]
_F32_EXPONENT = 0x7F80_0000
_F32_QUIET = 0x0040_0000
_NAN_CODE = 0x7F

# Those that have a sign and a mantissa, by MLIR's names.
FLOAT8 = {DTYPES[name].mlir: DTYPES[name] for name in FP8_TYPES}


def is_narrow_float(element: ir.Type) -> bool:
    return isinstance(element, ir.FloatType) and str(element) in NARROW_FLOATS


def decode_pair(codes: Scalar, source: DType, result: ir.Type, target: Target) -> Scalar:
    """Two codes as f16, bf16 or f32, each of which holds them exactly."""
    f16, f32 = ir.F16Type.get(), ir.F32Type.get()
    if target.has_fp8_convert:
        both = codes.bitcast(integer_type(16))
        pair = both.intrinsic(f"nvvm.{source.ptx}x2.to.f16x2.rn", to=pair_type(f16))
    elif source.exponent == DTYPES["f16"].exponent:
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
    if source not in FLOAT8:
        return _decode_e8m0(code)
    codes = code.apply("arith.extui", to=integer_type(16)).bitcast(pair_type(code.type))
    return decode_pair(codes, FLOAT8[source], ir.F16Type.get(), target).halves()[0]


def encode_pair(pair: Scalar, result: DType, target: Target) -> Scalar:
    """Rounds two f32 to nearest even. All beyond the range saturates, and NaN stays NaN."""
    low, high = pair.halves()
    if target.has_fp8_convert:
        both = high.intrinsic(f"nvvm.ff.to.{result.ptx}x2.rn", low, to=integer_type(16))
        return both.bitcast(pair_type(integer_type(8)))
    return pair_of(_encode_by_bits(low, result), _encode_by_bits(high, result))


def encode(x: Scalar, result: DType, target: Target) -> Scalar:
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
    return bits.bitcast(pair_type(result)) * 2.0 ** (result_bias - DTYPES["e4m3"].bias)


def _decode_e8m0(code: Scalar) -> Scalar:
    """The code is an f32's exponent. At both ends one more bit is set: for 2^-127, and for NaN."""
    bits = code.apply("arith.extui", to=integer_type(32)) << _F32.mantissa
    at_an_end = (code + 1).compare("ult", 2)
    return (bits | _F32_QUIET).where(at_an_end, bits).bitcast(ir.F32Type.get())


def _encode_by_bits(x: Scalar, result: DType) -> Scalar:
    i32 = integer_type(32)
    dropped = _F32.mantissa - result.mantissa
    lowest_exponent = (_F32.bias + 1 - result.bias) << _F32.mantissa
    magnitude = abs(x).apply("arith.minnumf", result.largest)
    exponent = (magnitude.bitcast(i32) & _F32_EXPONENT).apply("arith.maxui", lowest_exponent)
    # The adder rounds: this power of two has the result's spacing, so the sum's last bits count
    # the result's steps. That count includes the leading one, and so carries into the exponent.
    power = (exponent + (dropped << _F32.mantissa)).bitcast(x.type)
    code = (magnitude + power).bitcast(i32) + ((exponent - lowest_exponent) >> dropped)
    code = constant(_NAN_CODE, i32).where(x.compare("uno", x), code)
    sign = (x.bitcast(i32) >> 24) & 0x80
    return (code | sign).apply("arith.trunci", to=integer_type(8))
