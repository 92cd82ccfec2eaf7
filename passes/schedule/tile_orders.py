"""Which tiles of a matrix are computed, and where the one with each number lies.

Rows and columns count clusters' tiles here. The host works out the `count` too.
"""

from __future__ import annotations

from gemmc.dialect.hardware.layouts import Point
from gemmc.dialect.ir.index_builder import Int
from gemmc.dialect.ops.tile import LOWER


class Rectangle:
    """All the tiles, in raster groups that run down first and then across.

    They alternate in direction, so each starts on the columns that are still in L2. Few columns get
    lower raster groups, so that neighbouring tiles still share both operands.
    """

    def __init__(self, rows: Int, columns: Int) -> None:
        self._rows, self._columns = rows, columns
        self.count = rows * columns

    def place(self, tile: Int, raster: Int) -> tuple[Int, Int]:
        rows, columns = self._rows, self._columns
        full_height = (columns // 2).max(1).min(raster)
        per_group = columns * rows.min(full_height)
        group = tile // per_group
        first_row, within = full_height * group, tile - group * per_group
        height = (rows - first_row).min(full_height)
        column = within // height
        row = first_row + (within - column * height)
        return row, column.where((group & 1).equals(0), columns - 1 - column)


class RowMajor(Rectangle):
    """All the tiles, row by row. Where they share no operand, a raster would only cost time."""

    def place(self, tile: Int, raster: Int) -> tuple[Int, Int]:
        return tile // self._columns, tile % self._columns


class Triangle:
    """The tiles of that `shape` that reach the diagonal, or lie on one `side` of it.

    The lower ones form a staircase. Its short steps are turned to fill up its long ones, which
    makes a rectangle. So no square root is needed, and raster groups still read few operands:

        a                c c c b b
        b b        ->    d d d d a
        c c c
        d d d d

    Rows below the last whole step follow as a second rectangle. Unless one side of a tile divides
    the other, the staircase also takes some tiles from beyond the diagonal.
    """

    def __init__(self, rows: Int, columns: Int, shape: Point, side: str) -> None:
        self._is_lower, (height, width) = side == LOWER, shape
        if not self._is_lower:
            rows, columns, height, width = columns, rows, width, height
        self._columns = columns
        self._rise, self._run = max(width // height, 1), -(-height // width)
        steps = (rows // self._rise).min(self._columns // self._run)
        self._stair_rows, self._short_rows = steps * self._rise, steps // 2 * self._rise
        self._folded_columns = (steps // 2 * 2 + 1) * self._run
        self._folded = (self._stair_rows - self._short_rows) * self._folded_columns
        self._last_rows = rows - self._stair_rows
        self.count = self._folded + self._last_rows * self._columns

    def place(self, tile: Int, raster: Int) -> tuple[Int, Int]:
        is_folded = tile < self._folded
        rows = (self._stair_rows - self._short_rows).where(is_folded, self._last_rows)
        columns = self._folded_columns.where(is_folded, self._columns)
        tile = tile.where(is_folded, tile - self._folded)
        if self._is_lower:
            down, across = Rectangle(rows, columns).place(tile, raster)
        else:
            # Raster groups still run down the kernel's own rows, as the cost model expects.
            across, down = Rectangle(columns, rows).place(tile, raster)
        row = down + self._short_rows.where(is_folded, self._stair_rows)
        is_upright = across < (row // self._rise + 1) * self._run
        row = row.where(is_upright, self._short_rows - 1 - down)
        column = across.where(is_upright, self._folded_columns - 1 - across)
        return (row, column) if self._is_lower else (column, row)
