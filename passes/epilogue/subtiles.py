"""The subtiles of the accumulator that one warp holds, and the order of the work on them.

A value has one *piece* for each subtile. Where its windows are larger than a subtile, the subtiles
within a window share one piece.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from gemmc.dialect.hardware.layouts import Point, RegisterLayout
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.types import is_tile, tile_shape
from gemmc.dialect.ops.tile import Load, Store
from gemmc.dialect.ops.tile_reduce import TileReduce


def window_in(layout: RegisterLayout, value: Value) -> Point:
    """The accumulator's elements that one of the value's stands for."""
    (rows, columns), (down, across) = layout.shape, tile_shape(value)
    return rows // down, columns // across


class WarpSubtile(NamedTuple):
    offset: Point
    layout: RegisterLayout


class Piece(NamedTuple):
    """`offset` counts the value's own elements, from the first that the warp holds."""

    value: Value
    offset: Point


class Subtiling:
    """How a warp's subtiles of the accumulator cut each value of the epilogue."""

    def __init__(self, layout: RegisterLayout, subtiles: Sequence[WarpSubtile]) -> None:
        self.layout = layout
        self.all = subtiles

    def window(self, value: Value) -> Point:
        return window_in(self.layout, value)

    def piece(self, value: Value, subtile: WarpSubtile) -> Piece:
        (row, column), (height, width) = subtile.offset, self.window(value)
        return Piece(value, (row // height, column // width))

    def piece_layout(self, value: Value, subtile: WarpSubtile) -> RegisterLayout:
        height, width = map(min, self.window(value), subtile.layout.shape)
        return subtile.layout.coarsened((height, width))

    def sharing(self, value: Value, subtile: WarpSubtile) -> list[WarpSubtile]:
        """The subtiles that have the same piece of the value."""
        piece = self.piece(value, subtile)
        return [other for other in self.all if self.piece(value, other) == piece]

    def reduced_warps(self, reduction: TileReduce) -> int:
        before, after = (
            self.layout.warps_within(self.window(v)) for v in (reduction.source, reduction.result)
        )
        return after & ~before


class SubtileWork(NamedTuple):
    """Ops to run on one subtile, in order. Earlier work may have run some of them."""

    subtile: WarpSubtile
    ops: list[Any]


class _Moment(NamedTuple):
    """When the `subtile` of that number is read, and a `chain` of wide reductions has ended."""

    subtile: int
    chain: int = 0


def work_in_order(epilogue: list[Any], subtiling: Subtiling) -> list[SubtileWork]:
    """Each store, and each term of a wide reduction, comes as soon as its operands can be known."""
    wide = {op for op in epilogue if isinstance(op, TileReduce) and _is_wide(op, subtiling)}
    goals: dict[tuple[_Moment, int], list[Any]] = defaultdict(list)
    known: dict[Value, list[_Moment]] = {}
    at_once = [_Moment(index) for index in range(len(subtiling.all))]
    for op in epilogue:
        operands = (known.get(value, at_once) for value in op.operands)
        ready = [max(moments) for moments in zip(at_once, *operands, strict=True)]
        if op in wide or isinstance(op, Store):
            for index, moment in enumerate(ready):
                goals[moment, index].append(op)
        if op in wide:
            by_subtile = dict(zip(subtiling.all, ready, strict=True))
            last = (
                max(map(by_subtile.__getitem__, subtiling.sharing(op.result, w)))
                for w in by_subtile
            )
            ready = [moment._replace(chain=moment.chain + 1) for moment in last]
        known.update(dict.fromkeys(op.results, ready))
    return [
        SubtileWork(subtiling.all[index], _needed_for(goals[moment, index], epilogue, wide))
        for moment, index in sorted(goals)
    ]


def _is_wide(reduction: TileReduce, subtiling: Subtiling) -> bool:
    """Whether a reduction's windows span several subtiles."""
    return len(subtiling.sharing(reduction.result, subtiling.all[0])) > 1


def _needed_for(goals: list[Any], epilogue: list[Any], finished: set[Any]) -> list[Any]:
    """A result may overwrite an input, so every load that it could spoil comes first."""
    stores = [(op.dims, op.tile.type) for op in goals if isinstance(op, Store)]
    needed = {op for op in epilogue if isinstance(op, Load) and (op.dims, op.result.type) in stores}
    needed.update(goals)
    for op in reversed(epilogue):
        if op in needed:
            needed.update(v.owner for v in op.operands if is_tile(v) and v.owner not in finished)
    return [op for op in epilogue if op in needed]
