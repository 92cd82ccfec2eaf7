"""Ops that are cheaper two at a time. Each gives the values that its scalar rule gives."""

from __future__ import annotations

from collections.abc import Callable

from mlir import ir

from gemmc.dialect.hardware.targets import Target
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import element_of
from gemmc.lowering.core.scalar import Scalar, pair_type
from gemmc.lowering.math.fp8 import (
    BOTH_HALVES,
    FLOAT8,
    decode_pair,
    encode_pair,
    permute_bytes,
)

_CASTS = ("gemm.convert", "arith.truncf", "arith.extf")
_ARITHMETIC = ("arith.addf", "arith.subf", "arith.mulf")
_HALVES = ("f16", "bf16")


def pair_rule(op: ir.OpView, target: Target) -> Callable[..., Value] | None:
    """From vectors of two held elements to one of two results; None if `op` has no such form."""
    name = op.operation.name
    if name in _ARITHMETIC and str(element_of(op.results[0])) in _HALVES:
        return lambda lhs, rhs: Scalar(lhs, lhs.type).apply(name, Scalar(rhs, rhs.type)).value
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
        return lambda pair: encode_pair(pair, FLOAT8[result], target)
    if source in FLOAT8 and result in (*_HALVES, "f32"):
        return lambda pair: decode_pair(pair, FLOAT8[source], element, target)
    if source in ("i8", "ui8") and result in _HALVES:
        widen = _bytes_to_f16 if result == "f16" else _bytes_to_bf16
        return lambda pair: widen(pair, source == "i8")
    return None


def _bytes_to_f16(pair: Scalar, signed: bool) -> Scalar:
    """Under the upper byte 0x64, a byte reads as 1024 plus itself."""
    offset = 128 * signed
    word = permute_bytes(pair, 0x64, 0x4140) ^ offset * BOTH_HALVES
    return word.bitcast(pair_type(ir.F16Type.get())) - (1024 + offset)


def _bytes_to_bf16(pair: Scalar, signed: bool) -> Scalar:
    """Under the upper byte 0x43, seven bits read as 128 plus themselves.

    The eighth falls in the exponent, where alone it reads as 256 rather than 128: the very
    number to subtract for two's complement.
    """
    type_ = pair_type(ir.BF16Type.get())
    word = permute_bytes(pair, 0x43, 0x4140)
    if not signed:
        word ^= 128 * BOTH_HALVES
    low, top = ((word & mask * BOTH_HALVES).bitcast(type_) for mask in (0x437F, 0x4380))
    return low - top if signed else low - top + 128
