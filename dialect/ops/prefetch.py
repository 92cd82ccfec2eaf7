"""A hint to the memory system, which changes no result."""

from __future__ import annotations

from gemmc.dialect.hardware.layouts import COLUMN, ROW
from gemmc.dialect.ir.definition import I32, Attribute, Op, Operand, Operands
from gemmc.dialect.ir.elements import shape_of
from gemmc.dialect.ops.tile import FIXED
from gemmc.dialect.ops.tile_checks import GLOBAL, check_has_tma


class Prefetch(Op, name="gemm.prefetch", pure=False):
    """Starts to bring the tile that a `gemm.load` at `indices` reads into L2.

    "gemm.prefetch"(%x, %row, %column) {dims = array<i64: 0, 1>, tile = array<i64: 128, 256>} : ...
    """

    source = Operand(GLOBAL)
    indices = Operands(I32)
    dims = Attribute(tuple)
    tile = Attribute(tuple)

    def check(self) -> None:
        check_has_tma(self, "a prefetch")  # LLVM selects the instruction only for those targets.
        if not len(self.indices) == len(self.dims) == len(shape_of(self.source)):
            raise self.error(f"needs an index and a dim for each dimension of {self.source.type}")
        if {*self.dims[-2:]} != {ROW, COLUMN} or {*self.dims[:-2]} - {FIXED}:
            raise self.error(f"has dims {list(self.dims)}; the last two are 0 and 1, and others -1")
        if len(self.tile) != 2 or min(self.tile) < 1:
            raise self.error(f"has tile {list(self.tile)}; it needs two positive sizes")
