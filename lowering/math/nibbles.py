"""Widens 4-bit values, a whole register at a time.

Logic, shifts and `prmt` share one pipe, which takes a warp every other cycle and bounds these
loops. So where a product can move bits, it does: that runs on another pipe.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from mlir import ir
from mlir.dialects import nvvm

from gemmc.dialect.ir.casts import narrow
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.index_builder import Int, i32, integer_type
from gemmc.dialect.ops.mma import BIASES, E2M1_GAINS
from gemmc.lowering.core import fragments
from gemmc.lowering.core.scalar import BOTH_HALVES, Scalar, pair_type
from gemmc.lowering.core.state import shuffle
from gemmc.lowering.math.conversions import masked_or
from gemmc.runtime.dtypes import DTYPES, DType

_E2M1 = DTYPES["e2m1"]
_LOW_NIBBLES, _SIGNS = 0x0F0F0F0F, 0x08080808
# Times a nibble's sign bit, this fills the nibble above it.
_SIGN_FILL = 0x1E
# Selectors that interleave the lower, and the upper, halves of two registers.
_INTERLEAVE = (0x5140, 0x7362)


def unpack(bytes_: Value, count: int, packed: DType, element: ir.Type) -> Value:
    """Widens a scalar or vector of `count` bytes to a vector of twice as many elements."""
    word_bytes = min(count, 4)
    words = fragments.reinterpret(
        bytes_, fragments.run_type(integer_type(8 * word_bytes), count // word_bytes)
    )
    widened: list[Scalar] = []
    for each in fragments.unpack(words, count // 4) if count > 4 else [words]:
        word = Scalar(each, each.type)
        word = word if word_bytes == 4 else word.apply("arith.extui", to=i32())
        if packed.table:
            widened += _looked_up(word, packed, DTYPES[str(element)])[:word_bytes]
        elif packed.kind == "float":
            # The product leaves one nibble at the foot of each half.
            spread = (((word >> 8 * byte) & 0xFF) * 0x1001 for byte in range(word_bytes))
            pairs = (_e2m1_pair(both, 0, element) * E2M1_GAINS[str(element)] for both in spread)
            widened += (pair.bitcast(i32()) for pair in pairs)
        else:
            widened += _to_bytes(word, word_bytes, packed)
    joined = fragments.pack([each.value for each in widened])
    return fragments.reinterpret(joined, ir.VectorType.get([2 * count], element))


def unpack_interleaved(word: Scalar, packed: DType, element: ir.Type) -> list[Value]:
    """The four pairs in a word, as `gemm.unpack_interleaved` gives them."""
    result = DTYPES[str(element)]
    if packed.table:
        # Shuffles run on another pipe, so they take half of the look-ups.
        pairs = [*_looked_up(word, packed, result)[:2], *_shuffled(word, 16, packed, result)]
    elif packed.kind == "float":
        pairs = [_e2m1_pair(half, at, element) for half in (word, word >> 8) for at in (0, 4)]
    else:
        pairs = [_biased_pair(word >> at, result) for at in range(0, 16, 4)]
    return [fragments.reinterpret(pair.value, pair_type(element)) for pair in pairs]


def _biased_pair(word: Scalar, result: DType) -> Scalar:
    """The nibble at the foot of each half, as the low bits of a float."""
    return masked_or(word, 0xF, _bits_of([BIASES[result.name]], result).view(np.uint16).item())


def _e2m1_pair(word: Scalar, at: int, element: ir.Type) -> Scalar:
    """Moves the fields from bit `at` of each half into a float's."""
    result = DTYPES[str(element)]
    codes, foot = word & (0xF << at) * BOTH_HALVES, result.mantissa - _E2M1.mantissa
    # One copy of the code puts its magnitude in place, and another its sign.
    low, high = foot - at, result.bits - _E2M1.bits - at
    are_apart = high - low >= _E2M1.bits
    copies = codes * (1 << low | 1 << high) if are_apart else codes << low | codes << high
    bits = copies & (0x8000 | 7 << foot) * BOTH_HALVES
    return bits.bitcast(pair_type(element))


def _to_bytes(word: Scalar, count: int, packed: DType) -> list[Scalar]:
    even, odd = word & _LOW_NIBBLES, (word >> 4) & _LOW_NIBBLES
    results = [_permute(even, odd, selector) for selector in _INTERLEAVE[: -(-count // 2)]]
    if packed.kind == "signed":
        results = [four + (four & _SIGNS) * _SIGN_FILL for four in results]
    return [results[0].apply("arith.trunci", to=integer_type(16))] if count == 1 else results


def _looked_up(word: Scalar, packed: DType, result: DType) -> list[Scalar]:
    """A pair for each byte. `prmt` picks four of eight bytes, so a table is four such look-ups."""
    table = _bits_of(packed.table, result)
    # ptxas would copy a constant into a register for each look-up. It cannot tell that this is 0.
    zero = Scalar(nvvm.read_ptx_sreg_tid_y(i32()), i32())
    planes = [
        [zero + entries for entries in table[byte::2].copy().view(np.int32)] for byte in range(2)
    ]
    # A code's lower three bits pick an entry of each half of the table, and its fourth a half.
    entries = word & 0x7777_7777
    halves = masked_or(_shifted_down(word, 1), 0x4444, 0x3210)
    results = []
    for entry, half in (entries, halves), (_shifted_down(entries, 16), _shifted_down(halves, 16)):
        low, high = (
            _permute(_permute(a, b, entry), _permute(c, d, entry), half) for a, b, c, d in planes
        )
        results += [_permute(low, high, selector) for selector in _INTERLEAVE]
    return results


def _shuffled(word: Scalar, at: int, packed: DType, result: DType) -> list[Scalar]:
    """A pair for each of the two bytes from bit `at`. Each half of the warp holds the table."""
    lane = Scalar(nvvm.read_ptx_sreg_laneid(i32()), i32())
    lower = _looked_up(lane, packed, result)[0] & 0xFFFF

    def entry(table: Scalar, at: int) -> Scalar:
        found = shuffle(Int(table.value), nvvm.ShflKind.idx, (word >> at).value)
        return Scalar(found.value, i32())

    return [entry(lower, first) + entry(lower << 16, first + 4) for first in (at, at + 8)]


def _shifted_down(word: Scalar, count: int) -> Scalar:
    """A right shift, as the upper half of a product."""
    return word.intrinsic("nvvm.mulhi.ui", 1 << 32 - count)


def _permute(a: Scalar, b: Scalar, selector: Scalar | int) -> Scalar:
    return a.intrinsic("nvvm.prmt", b, selector)


def _bits_of(numbers: Sequence[float], dtype: DType) -> np.typing.NDArray[np.uint8]:
    return narrow(np.array(numbers, np.float64), dtype).view(np.uint8)
