"""Casts between element types: one element at a time, or several of 16 bits or fewer.

A float result is rounded once, to nearest. An integer result is truncated and saturated, and NaN
gives 0.

LLVM lacks 8-bit floats, so a thread holds their codes as `i8`. The instructions convert two at a
time, and a target without them gets bit operations that give the same values, with no branch.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from mlir import ir

from gemmc.dialect.hardware.targets import Target
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import NARROW_FLOATS, element_of
from gemmc.dialect.ir.index_builder import i32, integer_type
from gemmc.lowering.core import fragments, inline_ptx
from gemmc.lowering.core.scalar import BOTH_HALVES, Scalar, constant, pair_of, pair_type, width_of
from gemmc.runtime.dtypes import DTYPES, FP8_TYPES, DType

_F32_BITS_OF_2_TO_23 = 0x4B00_0000
_F32_BITS_OF_2_TO_MINUS_127 = 0x0040_0000

_F32 = DTYPES["f32"]
_F32_EXPONENT = 0x7F80_0000
_NAN_CODE = 0x7F

# The 8-bit floats that have a sign and a mantissa, by MLIR's names.
FLOAT8 = {DTYPES[name].mlir: DTYPES[name] for name in FP8_TYPES}
_CASTS = ("gemm.convert", "arith.truncf", "arith.extf")
_ARITHMETIC = ("arith.addf", "arith.subf", "arith.mulf")
_HALVES = ("f16", "bf16")


@dataclass(frozen=True)
class Format:
    """How to read a thread's value: its integers are signless, so the sign is kept beside it."""

    type: ir.Type
    signed: bool = True

    @property
    def is_float(self) -> bool:
        return isinstance(self.type, ir.FloatType)

    @property
    def width(self) -> int:
        return width_of(self.type)

    @property
    def lowest(self) -> int:
        return -(1 << self.width - 1) if self.signed else 0

    @property
    def highest(self) -> int:
        return (1 << self.width - self.signed) - 1


def convert(x: Scalar, source: Format, result: Format) -> Scalar:
    if result.is_float:
        return resize_float(x, result.type) if source.is_float else _to_float(x, source, result)
    return _to_integer(x, result) if source.is_float else _saturate(x, source, result)


def _to_f32_for_rounding(x: Scalar, source: Format) -> Scalar:
    """An f32 that rounds to an 8-bit float as `x` does. Integers that f32 rounds all saturate."""
    f32 = ir.F32Type.get()
    if not isinstance(source.type, ir.F64Type):
        return convert(x, source, Format(f32))
    truncated = x.intrinsic("nvvm.d2f.rz", to=f32)
    return _made_odd(truncated, resize_float(truncated, x.type).compare("one", x))


def is_nonzero(x: Scalar) -> Scalar:
    return x.compare("une" if x.is_float else "ne", 0)


def resize_float(x: Scalar, result: ir.Type) -> Scalar:
    if x.type == result:
        return x
    if x.width == width_of(result):
        x = x.apply("arith.extf", to=ir.F32Type.get())
    return x.apply("arith.extf" if x.width < width_of(result) else "arith.truncf", to=result)


def _to_float(x: Scalar, source: Format, result: Format) -> Scalar:
    if source.width == 1:
        # LLVM's own cast to bf16 loses the sign of an `i1` on Hopper.
        return constant(-1 if source.signed else 1, result.type).where(x, 0)
    if source.width == 8 and result.width <= 32:
        return resize_float(_byte_to_f32(x, source), result.type)
    # f32 holds every integer in the range of f16, but not of bf16, where rounding to it and
    # then again can be wrong. LLVM does just that on a target without the direct `cvt`.
    if source.width > DTYPES["f32"].digits and isinstance(result.type, ir.BF16Type):
        return resize_float(_to_f32_rounding_to_odd(x, source), result.type)
    return x.apply("arith.sitofp" if source.signed else "arith.uitofp", to=result.type)


def _byte_to_f32(x: Scalar, source: Format) -> Scalar:
    """The last bits of 2^23 count in ones. `cvt` runs at a fraction of the adder's rate."""
    offset = -source.lowest
    bits = x.apply("arith.extui", to=integer_type(32)) ^ (_F32_BITS_OF_2_TO_23 | offset)
    return bits.bitcast(ir.F32Type.get()) - (2**23 + offset)


def _to_f32_rounding_to_odd(x: Scalar, source: Format) -> Scalar:
    truncated = x.intrinsic(f"nvvm.{_intrinsic_name(source)}2f.rz", to=ir.F32Type.get())
    restored = truncated.intrinsic(f"nvvm.f2{_intrinsic_name(source)}.rz", to=x.type)
    return _made_odd(truncated, restored.compare("ne", x))


def _made_odd(truncated: Scalar, inexact: Scalar) -> Scalar:
    """The last bit records that bits were lost, so that a second rounding sees no false tie."""
    i32 = integer_type(32)
    return (truncated.bitcast(i32) | inexact.apply("arith.extui", to=i32)).bitcast(truncated.type)


def _to_integer(x: Scalar, result: Format) -> Scalar:
    # `cvt` saturates, where LLVM's own casts give poison.
    if x.width < 32:
        x = resize_float(x, ir.F32Type.get())
    wide = Format(integer_type(max(32, result.width)), result.signed)
    whole = x.intrinsic(
        f"nvvm.{_intrinsic_name(Format(x.type))}2{_intrinsic_name(wide)}.rz", to=wide.type
    )
    if 64 in (x.width, wide.width):
        # Only the 32-bit `cvt` turns NaN into 0.
        whole = whole.unless(x.compare("uno", x), 0)
    return _saturate(whole, wide, result)


def _saturate(x: Scalar, source: Format, result: Format) -> Scalar:
    if source.lowest < result.lowest:
        x = x.apply("arith.maxsi", result.lowest)
    if source.highest > result.highest:
        x = x.apply("arith.minsi" if source.signed else "arith.minui", result.highest)
    if source.width > result.width:
        return x.apply("arith.trunci", to=result.type)
    if source.width < result.width:
        return x.apply("arith.extsi" if source.signed else "arith.extui", to=result.type)
    return x


def _intrinsic_name(format_: Format) -> str:
    """NVVM names its conversions after C's types: `f2ui` is float to unsigned int."""
    if format_.is_float:
        return {32: "f", 64: "d"}[format_.width]
    return ("" if format_.signed else "u") + {32: "i", 64: "ll"}[format_.width]


def is_narrow_float(element: ir.Type) -> bool:
    return isinstance(element, ir.FloatType) and str(element) in NARROW_FLOATS


def _decode_pair(codes: Scalar, source: DType, result: ir.Type, target: Target) -> Scalar:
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
    return _decode_pair(codes, FLOAT8[source], ir.F16Type.get(), target).halves()[0]


def upper_half(x: Scalar) -> Scalar:
    """The bf16 of a float that it holds exactly. Arithmetic can read that half where it lies."""
    wide = resize_float(x, ir.F32Type.get())
    return wide.bitcast(pair_type(ir.BF16Type.get())).halves()[1]


def _encode_pair(pair: Scalar, result: DType, target: Target) -> Scalar:
    """Rounds two f32 to nearest even. All beyond the range saturates, and NaN stays NaN."""
    low, high = pair.halves()
    if target.has_fp8_convert:
        both = high.intrinsic(f"nvvm.ff.to.{result.ptx}x2.rn", low, to=integer_type(16))
        return both.bitcast(pair_type(integer_type(8)))
    return pair_of(_encode_by_bits(low, result), _encode_by_bits(high, result))


def encode(x: Scalar, source: Format, result: DType, target: Target) -> Scalar:
    x = _to_f32_for_rounding(x, source)
    if target.has_fp8_convert:
        return _encode_pair(pair_of(x, x), result, target).halves()[0]
    return _encode_by_bits(x, result)


def _permute_bytes(pair: Scalar, filler: int, selector: int) -> Scalar:
    """A word of the bytes that `selector`'s digits name: 0 and 1 are `pair`'s, 4 is `filler`."""
    word = pair.bitcast(integer_type(16)).apply("arith.extui", to=i32())
    return word.intrinsic("nvvm.prmt", filler, selector)


def masked_or(word: Scalar, mask: int, ones: int) -> Scalar:
    """`half & mask | ones` for each half of a word."""
    return Scalar(inline_ptx.masked_or(word.value, mask * BOTH_HALVES, ones * BOTH_HALVES), i32())


def _in_upper_bytes(codes: Scalar) -> Scalar:
    return _permute_bytes(codes, 0, 0x1404)


def _decode_e4m3_pair(codes: Scalar, result: ir.Type) -> Scalar:
    """Moves the fields into place, and corrects the bias by a product, which also normalises."""
    spare_bits = 1 if isinstance(result, ir.F16Type) else 4  # Of the wider exponent.
    word = _in_upper_bytes(codes)
    magnitude = (word >> spare_bits) & (0x7F00 >> spare_bits) * BOTH_HALVES
    # Adding one carries out of NaN's code alone. That carry then fills the exponent.
    ones, tops = (0x100 >> spare_bits) * BOTH_HALVES, (0x8000 >> spare_bits) * BOTH_HALVES
    carry = (magnitude + ones) & tops
    bits = (magnitude + carry * ((1 << spare_bits) - 1)) | (word & 0x8000 * BOTH_HALVES)
    result_bias = (8 << spare_bits) - 1
    return bits.bitcast(pair_type(result)) * 2.0 ** (result_bias - DTYPES["e4m3"].bias)


def _decode_e8m0(code: Scalar) -> Scalar:
    """The code is an f32's exponent, but the least is 2^-127 and the greatest NaN."""
    bits = code.apply("arith.extui", to=i32()) << _F32.mantissa
    x = bits.apply("arith.maxui", _F32_BITS_OF_2_TO_MINUS_127).bitcast(ir.F32Type.get())
    return x.fma(0, x)  # Infinity times zero is NaN.


def _encode_by_bits(x: Scalar, result: DType) -> Scalar:
    dropped = _F32.mantissa - result.mantissa
    lowest_exponent = (_F32.bias + 1 - result.bias) << _F32.mantissa
    magnitude = abs(x).apply("arith.minnumf", result.largest)
    exponent = (magnitude.bitcast(i32()) & _F32_EXPONENT).apply("arith.maxui", lowest_exponent)
    # The adder rounds: this power of two has the result's spacing, so the sum's last bits count
    # the result's steps. That count includes the leading one, and so carries into the exponent.
    power = (exponent + (dropped << _F32.mantissa)).bitcast(x.type)
    code = (magnitude + power).bitcast(i32()) + ((exponent - lowest_exponent) >> dropped)
    code = constant(_NAN_CODE, i32()).where(x.compare("uno", x), code)
    sign = (x.bitcast(i32()) >> 24) & 0x80
    return (code | sign).apply("arith.trunci", to=integer_type(8))


def pair_rule(op: ir.OpView, target: Target) -> Callable[..., Value] | None:
    """A cheaper form of `op` on vectors of two elements, with the same values, if it has one."""
    name = op.operation.name
    if name in _ARITHMETIC and str(element_of(op.results[0])) in _HALVES:
        return lambda lhs, rhs: Scalar(lhs, lhs.type).apply(name, Scalar(rhs, rhs.type)).value
    if name == "math.absf" and str(element_of(op.results[0])) in _HALVES:
        return lambda pair: abs(Scalar(pair, pair.type)).value
    formula = _formula(op, target) if name in _CASTS else None
    if formula is None:
        return None
    return lambda pair: formula(Scalar(pair, pair.type)).value


def _formula(op: ir.OpView, target: Target) -> Callable[[Scalar], Scalar] | None:
    element = element_of(op.results[0])
    source, result = str(element_of(op.operands[0])), str(element)
    if source == "f32" and result in _HALVES:
        # ptxas can pair these itself, but then serialises `wgmma`.
        return lambda pair: pair.apply("arith.truncf", to=pair_type(element))
    if source == "f32" and result in FLOAT8 and op.operation.name == "gemm.convert":
        return lambda pair: _encode_pair(pair, FLOAT8[result], target)
    # Not for ui8, where ptxas would fold a `relu` into an instruction that the GPU calls illegal.
    if (source, result) == ("f32", "i8"):
        return _saturate_pair
    if source in FLOAT8 and result in (*_HALVES, "f32"):
        return lambda pair: _decode_pair(pair, FLOAT8[source], element, target)
    if source in ("i8", "ui8") and result in _HALVES:
        widen = _bytes_to_f16 if result == "f16" else _bytes_to_bf16
        return lambda pair: widen(pair, source == "i8")
    return None


def _saturate_pair(pair: Scalar) -> Scalar:
    low, high = (_to_integer(x, Format(i32())).value for x in pair.halves())
    word = Scalar(inline_ptx.saturated_bytes(low, high), i32())
    return word.apply("arith.trunci", to=integer_type(16)).bitcast(pair_type(integer_type(8)))


def _bytes_to_f16(pair: Scalar, signed: bool) -> Scalar:
    """Under the upper byte 0x64, a byte reads as 1024 plus itself."""
    offset = 128 * signed
    word = _permute_bytes(pair, 0x64, 0x4140) ^ offset * BOTH_HALVES
    return word.bitcast(pair_type(ir.F16Type.get())) - (1024 + offset)


def _bytes_to_bf16(pair: Scalar, signed: bool) -> Scalar:
    """Under the upper byte 0x43, seven bits read as 128 plus themselves.

    The eighth falls in the exponent, where alone it reads as 256 rather than 128: the very
    number to subtract for two's complement.
    """
    type_ = pair_type(ir.BF16Type.get())
    word = _permute_bytes(pair, 0, 0x4140)
    if not signed:
        word ^= 128 * BOTH_HALVES
    low, top = (masked_or(word, mask, 0x4300).bitcast(type_) for mask in (0x7F, 0x80))
    return low - top if signed else low - top + 128


def narrowed(low: Value, high: Value, result: DType) -> Value:
    """The codes of two pairs of f16, in an 8-bit float that holds them exactly."""
    first, second = (Scalar(pair, pair.type) for pair in (low, high))
    if result.exponent == DTYPES["f16"].exponent:
        # A code is the upper byte of its f16.
        codes = first.bitcast(i32()).intrinsic("nvvm.prmt", second.bitcast(i32()), 0x7531)
    else:
        name, half = f"nvvm.f16x2.to.{result.ptx}x2.rn", integer_type(16)
        codes = pair_of(first.intrinsic(name, to=half), second.intrinsic(name, to=half))
    return fragments.reinterpret(codes.value, fragments.run_type(integer_type(8), 4))
