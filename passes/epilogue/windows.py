"""The windows of the accumulator that one warp holds, and how they cut each value.

A value has one *piece* for each window. Where its blocks are larger than a window, the windows
within a block share one piece.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gemmc.dialect.hardware.layouts import Point, RegisterLayout
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.types import tile_shape
from gemmc.dialect.ops.tile_reduce import TileReduce


def block_in(layout: RegisterLayout, value: Value) -> Point:
    """The accumulator's elements that one of the value's stands for."""
    (rows, columns), (down, across) = layout.shape, tile_shape(value)
    return rows // down, columns // across


class Window(NamedTuple):
    offset: Point
    layout: RegisterLayout


class Piece(NamedTuple):
    """`offset` counts the value's own elements, from the first that the warp holds."""

    value: Value
    offset: Point


class Windows:
    def __init__(self, layout: RegisterLayout, windows: Sequence[Window]) -> None:
        self.layout = layout
        self.all = windows

    def block(self, value: Value) -> Point:
        return block_in(self.layout, value)

    def piece(self, value: Value, window: Window) -> Piece:
        (row, column), (height, width) = window.offset, self.block(value)
        return Piece(value, (row // height, column // width))

    def piece_layout(self, value: Value, window: Window) -> RegisterLayout:
        height, width = map(min, self.block(value), window.layout.shape)
        return window.layout.coarsened((height, width))

    def sharing(self, value: Value, window: Window) -> list[Window]:
        """Those that have the same piece of the value."""
        piece = self.piece(value, window)
        return [other for other in self.all if self.piece(value, other) == piece]

    def warps_met(self, pool: TileReduce) -> int:
        before, after = (
            self.layout.warps_within(self.block(v)) for v in (pool.source, pool.result)
        )
        return after & ~before
