"""The descriptors by which `wgmma` and `tcgen05` find a matrix in shared memory."""

from __future__ import annotations

from mlir.dialects import llvm

from gemmc.dialect.hardware.layouts import CELL_BYTES, COLUMN, ROW, SWIZZLE_ROWS, Point
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.index_builder import Int, i32
from gemmc.lowering.core import inline_ptx
from gemmc.lowering.core.memory import SharedTile

# A descriptor holds byte counts in units of 16, in fields of 14 bits at these positions.
_LEADING_OFFSET, _STRIDE_OFFSET, _VERSION, _SWIZZLE_MODE = 16, 32, 46, 62
_FIELD_MASK = 0x3FFF
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3, 16: 0}


class Descriptor:
    """Describes the part of a shared tile from `position` on. The hardware does the swizzling.

    The `version` is 0 for `wgmma` and 1 for `tcgen05`.
    """

    def __init__(
        self, tile: SharedTile, position: tuple[Int, Int], k_dim: int, version: int = 0
    ) -> None:
        layout = tile.layout
        self._tile = tile
        self.is_k_major = layout.contiguous == k_dim
        # One offset leads to the next panel, and the other to the next eight rows of this one.
        leading, stride = layout.panel_bytes, SWIZZLE_ROWS * layout.swizzle
        if layout.swizzle == CELL_BYTES and not self.is_k_major:
            leading, stride = stride, leading
        fields = (
            leading // CELL_BYTES << _LEADING_OFFSET
            | stride // CELL_BYTES << _STRIDE_OFFSET
            | version << _VERSION
            | _SWIZZLE_MODES[layout.swizzle] << _SWIZZLE_MODE
        )
        # All but the stage is the same in every k-tile, and no sum carries out of its field.
        start = Int(llvm.ptrtoint(i32(), tile.shared)) + tile.unswizzled_offset(position)
        self._high, low = divmod(fields, 1 << 32)
        self._low = (start // CELL_BYTES & _FIELD_MASK | low) + tile.offset // CELL_BYTES

    def __getitem__(self, distance: Point) -> Value:
        row, column = self._tile.origin
        point = (row + distance[ROW], column + distance[COLUMN])
        low = self._low + self._tile.layout.unswizzled_offset(point) // CELL_BYTES
        return inline_ptx.with_upper_word(low.value, self._high)
