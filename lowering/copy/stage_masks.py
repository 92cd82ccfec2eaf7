"""Clears, in shared memory, the elements of a k-tile that belong to other groups."""

from __future__ import annotations

from mlir.dialects import arith, llvm

from gemmc.dialect.hardware.layouts import CELL_BYTES, LINE_BYTES, WORD_BYTES, SharedLayout
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.index_builder import Int
from gemmc.dialect.ir.scf_builder import when
from gemmc.dialect.ops.pipeline import MaskStage
from gemmc.lowering.copy.pipelines import fence_async_proxy, stage_of
from gemmc.lowering.core import inline_ptx
from gemmc.lowering.core.fragments import pack, unpack
from gemmc.lowering.core.memory import advance
from gemmc.lowering.core.state import State, rolled_loop, rule

_WORDS = CELL_BYTES // WORD_BYTES
_EACH_BYTE = 0x01010101


@rule(MaskStage.OPERATION_NAME)
def _mask_stage(op: MaskStage, state: State) -> None:
    """Only a group's first and last k-tiles have anything to clear."""
    tile, threads = stage_of(op.buffer, op.pipeline_index, state), state.threads
    layout, start, stop = tile.layout, state.integer(op.start), state.integer(op.stop)

    def clear_cell(offset: Int, _: list[Value]) -> None:
        address = advance(tile.shared, tile.offset + offset)
        cell = llvm.load(inline_ptx.access_type(CELL_BYTES), address, alignment=CELL_BYTES)
        masks = _kept_bits(layout, op, offset, start, stop)
        words = [(Int(w) & m).value for w, m in zip(unpack(cell, _WORDS), masks, strict=True)]
        llvm.store(pack(words), address, alignment=CELL_BYTES)

    with when(arith.ori(start > 0, stop < layout.shape[op.dim] * op.per_element)):
        first, step = threads.index * CELL_BYTES, Int(threads.count * CELL_BYTES)
        rolled_loop(first, Int(layout.bytes), step, [], clear_cell)
        if state.target.has_tma:
            fence_async_proxy()
        state.threads.sync()


def _kept_bits(
    layout: SharedLayout, op: MaskStage, offset: Int, start: Int, stop: Int
) -> list[Int]:
    """For each word of the cell at a swizzled `offset`."""
    bits = 8 * layout.element_bytes // op.per_element
    if op.dim != layout.contiguous:
        k = offset % layout.panel_bytes // layout.swizzle * op.per_element
        if op.per_element == 1:
            return [Int(0).where(arith.ori(k < start, stop <= k), -1)] * _WORDS
        return [bits_between((start - k) * bits, (stop - k) * bits, 8) * _EACH_BYTE] * _WORDS
    in_panel = (offset ^ (offset // (LINE_BYTES // CELL_BYTES) & layout.cell_mask)) % layout.swizzle
    bit = (offset // layout.panel_bytes * layout.swizzle + in_panel) * 8
    low, high = start * bits - bit, stop * bits - bit
    return [bits_between(low - 32 * word, high - 32 * word, 32) for word in range(_WORDS)]


def bits_between(low: Int, high: Int, width: int) -> Int:
    """A mask. It shifts 64 bits, since a shift by a word's whole width is undefined."""
    below_low, below_high = (
        (Int(1, 64) << end.max(0).min(width).wide()) - 1 for end in (low, high)
    )
    return (below_high & (below_low ^ -1)).narrow(32)
