"""Casts between element types.

A float result is rounded once, to nearest. An integer result is truncated and saturated, and NaN
gives 0.
"""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from gemmc.dialect.ir.index_builder import integer_type
from gemmc.lowering.core.scalar import Scalar, constant, width_of
from gemmc.runtime.dtypes import DTYPES

_F32_BITS_OF_2_TO_23 = 0x4B00_0000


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


def to_f32_for_rounding(x: Scalar, source: Format) -> Scalar:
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
