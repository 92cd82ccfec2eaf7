"""From the stored words of 2:4 metadata to the register that an instruction takes."""

from __future__ import annotations

from typing import Any, NamedTuple

from mlir.dialects import llvm

from gemmc.dialect.hardware.atoms import Atom
from gemmc.dialect.hardware.layouts import Point
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.index_builder import Int, i32
from gemmc.lowering.core import inline_ptx
from gemmc.lowering.core.fragments import Fragment
from gemmc.runtime.weights import METADATA_DEPTH, METADATA_FLIP, METADATA_ROWS, METADATA_WORDS

_EACH_NIBBLE = 0x1111_1111
# The selectors with which `prmt` joins the low halves of two words, or the high ones.
_LOW_HALVES, _HIGH_HALVES = 0x5410, 0x7632


class SparseOperand(NamedTuple):
    """What a `gemm.sparse` becomes."""

    tile: Any
    metadata: Fragment
    first: int


class Metadata:
    """Gives the register and the selector of the instruction at a row, and at a K of B.

    At 16 bits, a block's words serve two instructions as they are: the selector picks the first two
    lanes of each four, or the last two. At 8 bits they serve one, and a lane has one row, not two.
    """

    def __init__(self, operand: SparseOperand, atom: Atom, lane: Int) -> None:
        self._first, self._depth = operand.first, atom.k
        words, offsets = operand.metadata.elements(), operand.metadata.layout.offsets
        if atom.k == METADATA_DEPTH:
            halves = ((lane & 1) * (_HIGH_HALVES - _LOW_HALVES) + _LOW_HALVES).value
            words = [
                llvm.call_intrinsic(i32(), "llvm.nvvm.prmt", [*pair, halves], [], [])
                for pair in zip(words[::2], words[1::2], strict=True)
            ]
            offsets = offsets[::2]
        words = [(Int(word) ^ METADATA_FLIP * _EACH_NIBBLE).value for word in words]
        if atom.asynchronous:
            # They must be ready before the fence.
            words = list(map(inline_ptx.pin, words))
        self._words = dict(zip(offsets, words, strict=True))

    def __getitem__(self, origin: Point) -> tuple[Value, int]:
        row, k = origin
        block, within = divmod(self._first + k, METADATA_DEPTH)
        return self._words[row // METADATA_ROWS, block * METADATA_WORDS], within // self._depth


def with_metadata(operand: Any, atom: Atom, lane: Int) -> tuple[Any, Metadata | None]:
    """An MMA's left operand, and its metadata or None."""
    return (operand.tile, Metadata(operand, atom, lane)) if atom.sparse else (operand, None)
