"""Widens 4-bit values, a whole register at a time."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import arith, llvm

from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.index_builder import Int, i32, integer_type
from gemmc.lowering.core import fragments, inline_ptx

_BOTH_HALVES = 0x10001
# The `BIASES` of `gemm.unpack_interleaved`, encoded.
_BIAS_BITS = {"f16": 0x6400, "bf16": 0x4300}
_LOW_NIBBLES, _SIGNS = 0x0F0F0F0F, 0x08080808
# Times a nibble's sign bit, this fills the nibble above it.
_SIGN_FILL = 0x1E
# Selectors that interleave the lower, and the upper, halves of two registers.
_INTERLEAVE = (0x5140, 0x7362)
# Placed in an f16's fields, e2m1's exponent is short of its bias by this factor.
_E2M1_RESCALE = 2.0**14


def unpack(bytes_: Value, count: int, packed: str) -> Value:
    """From a scalar or vector of `count` bytes, a vector of twice as many elements."""
    word_bytes = min(count, 4)
    words = fragments.reinterpret(
        bytes_, fragments.run_type(integer_type(8 * word_bytes), count // word_bytes)
    )
    widened = []
    for word in fragments.unpack(words, count // 4) if count > 4 else [words]:
        value = Int(word if word_bytes == 4 else llvm.zext(i32(), word))
        widened += (
            _to_halves(value, word_bytes)
            if packed == "e2m1"
            else _to_bytes(value, word_bytes, packed)
        )
    element = ir.F16Type.get() if packed == "e2m1" else integer_type(8)
    return fragments.reinterpret(fragments.pack(widened), ir.VectorType.get([2 * count], element))


def biased_pair(word: Value, pair: int, element: ir.Type) -> Value:
    """Nibbles `pair` and `pair + 4` of a word, as the low bits of two 16-bit floats."""
    bias = _BIAS_BITS[str(element)] * _BOTH_HALVES
    shifted = Int(fragments.reinterpret(word, i32())) // (1 << 4 * pair)
    bits = inline_ptx.masked_or(shifted.value, 0xF * _BOTH_HALVES, bias)
    return fragments.reinterpret(bits, ir.VectorType.get([2], element))


def _to_bytes(word: Int, count: int, packed: str) -> list[Value]:
    even, odd = word & _LOW_NIBBLES, word // 16 & _LOW_NIBBLES
    results = []
    for selector in _INTERLEAVE[: -(-count // 2)]:
        operands = [even.value, odd.value, Int(selector).value]
        four = Int(llvm.call_intrinsic(i32(), "llvm.nvvm.prmt", operands, [], []))
        results.append(four + (four & _SIGNS) * _SIGN_FILL if packed == "i4" else four)
    return [(four.narrow(16) if count == 1 else four).value for four in results]


def _to_halves(word: Int, count: int) -> list[Value]:
    pair = ir.VectorType.get([2], ir.F16Type.get())
    factor = ir.DenseElementsAttr.get_splat(
        pair, ir.FloatAttr.get(pair.element_type, _E2M1_RESCALE)
    )
    results = []
    for index in range(count):
        byte = word // (1 << 8 * index) & 0xFF
        # One nibble at the foot of each half.
        spread = byte | byte << 12
        bits = (spread & 0x70007) << 9 | (spread & 0x80008) << 12
        values = arith.mulf(llvm.bitcast(pair, bits.value), llvm.mlir_constant(factor))
        results.append(llvm.bitcast(i32(), values))
    return results
