"""Loads and stores of tiles, each as a tensor and an index map for every axis.

The work tile gives the maps: they hold a group's first row, its end, and its number as the batch
index. A tensor refines them, if it has an element for each block or is a part of a split.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mlir import ir
from mlir.dialects import arith

from gemmc.dialect.analysis.axes import Axes
from gemmc.dialect.hardware.layouts import COLUMN, ROW, Point
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import element_of, shape_of
from gemmc.dialect.ir.index_builder import Int, i32
from gemmc.dialect.ir.types import global_type, is_tile, tile_type
from gemmc.dialect.ops.group_table import Clip, Either, Part
from gemmc.dialect.ops.mma import Bricks
from gemmc.dialect.ops.tile import FIXED, Extent, Gather, Load, Store
from gemmc.dialect.plan.workload import WHOLE, K
from gemmc.passes.tiling import tiles


class IndexMap(NamedTuple):
    """Gives position `i` along a tile's dimension `dim` the index `(start + i) // block`.

    If `dim` is FIXED, `i` is 0, and `start` may be a tile that has each element's own: a gather.
    Nothing is stored from `end` on. A start that `is_aligned` is a multiple of the tile's extent.
    With a `period`, the index is taken modulo that.
    """

    start: Value
    dim: int = FIXED
    block: int = 1
    end: Value | None = None
    is_aligned: bool = True
    period: int = 0

    def shifted(self, offset: Int) -> IndexMap:
        return self._replace(start=(Int(self.start) + offset).value)

    def in_blocks(self, block: int) -> IndexMap:
        if self.dim == FIXED and not is_tile(self.start):
            return self._replace(start=(Int(self.start) // block).value)
        return self._replace(block=self.block * block)

    def indices(self, shape: Point) -> Value:
        """Each element's index, as a tile."""
        start, dim = self.start, self.dim
        counted = tiles.spread(start, shape) if dim == FIXED else tiles.counting(start, dim, shape)
        if self.block > 1:
            counted = arith.divui(counted, tiles.filled(self.block, "i32", shape))
        if self.period:
            counted = arith.remui(counted, tiles.filled(self.period, "i32", shape))
        return counted


IndexMaps = Mapping[str, IndexMap]


class Tensor(NamedTuple):
    """A tensor in global memory, with the axis that each of its dimensions runs along.

    One element covers its `blocks` entry of an axis, if it has one. Along an axis with an entry in
    `offsets`, index 0 lies that far into the tensor, counted before any blocks. Each `appended`
    memory takes over `along` an axis, from the index that comes with it.
    """

    memory: Value
    axes: Axes
    blocks: tuple[tuple[str, int], ...] = ()
    offsets: tuple[tuple[str, Value], ...] = ()
    appended: tuple[tuple[Value, Value], ...] = ()
    along: str = K

    def extent(self, axis: str, **attributes: int | None) -> Int:
        dim = self.axes.index(axis)
        if self.appended and axis == self.along != K:
            start, last = self.appended[-1]
            return Int(start) + Tensor(last, self.axes).extent(axis)
        return Int(Extent.emit([self.memory], [i32()], dim=dim, **attributes).result)

    def part(self, axis: str, part: int, parts: int) -> Tensor:
        """One of `parts` equal runs along an axis. It is a view, so that it has its own edge."""
        if parts == 1 or axis not in self.axes or (axis, WHOLE) in self.blocks:
            return self
        dim, shape = self.axes.index(axis), list(shape_of(self.memory))
        if shape[dim] > 0:
            shape[dim] //= parts
        type_ = global_type(shape, element_of(self.memory))
        view = Part.emit([self.memory], [type_], dim=dim, part=part, parts=parts)
        return self._replace(memory=view.result)

    def followed_by(self, others: Sequence[Tensor], starts: Sequence[Int], axis: str) -> Tensor:
        pairs = zip(starts, others, strict=True)
        return self._replace(appended=tuple((at.value, x.memory) for at, x in pairs), along=axis)

    def unswizzled(self) -> Tensor:
        """Its swizzled scales, each in the place that a plain one has."""
        dynamic = [ir.ShapedType.get_dynamic_size()] * 2
        type_ = global_type([*shape_of(self.memory)[:-2], *dynamic], element_of(self.memory))
        return self._replace(memory=Bricks.emit([self.memory], [type_]).result)

    def clipped(self, axis: str, end: Value) -> Tensor:
        view = Clip.emit([self.memory, end], [self.memory.type], dim=self.axes.index(axis))
        return self._replace(memory=view.result)

    def load(
        self,
        maps: IndexMaps,
        shape: Point,
        element: ir.Type | None = None,
        **attributes: int | None,
    ) -> Value:
        """Loads a tile. `element` may read an integer as unsigned; `attributes` go on the op."""
        if self.appended:
            piece, start = self._piece_at(Int(maps[self.along].start))
            maps = {**maps, self.along: maps[self.along]._replace(start=start.value)}
            return piece.load(maps, shape, element, **attributes)
        own, type_ = self._own(maps), tile_type(shape, element or element_of(self.memory))
        if any(is_tile(each.start) for each in own):
            indices = (each.indices(shape) for each in own)
            return Gather.emit([self.memory, *indices], [type_]).result
        # Unless the tile is aligned, a block's edge may lie anywhere in it.
        blocked = next((each for each in own if each.block > 1), None)
        attributes["block"] = blocked and blocked.block
        attributes["granule"] = blocked and (attributes.get("granule") if blocked.is_aligned else 1)
        starts, dims = [each.start for each in own], tuple(each.dim for each in own)
        periods = {each.dim: each.period for each in own if each.period}
        period = (periods.get(ROW, 0), periods.get(COLUMN, 0)) if periods else None
        operands = [self.memory, *starts]
        return Load.emit(operands, [type_], dims=dims, period=period, **attributes).result

    def store(
        self, tile: Value, maps: IndexMaps, direct: bool | None = None, early: int | None = None
    ) -> None:
        own, target = self._own(maps), self
        for axis, each in zip(self.axes, own, strict=True):
            target = target if each.end is None else target.clipped(axis, each.end)
        starts, dims = [each.start for each in own], tuple(each.dim for each in own)
        Store.emit([tile, target.memory, *starts], dims=dims, direct=direct, early=early)

    def _piece_at(self, index: Int) -> tuple[Tensor, Int]:
        """The memory that has an index, and its own index for that."""
        memory, first = self.memory, Int(0)
        type_ = global_type([ir.ShapedType.get_dynamic_size()] * len(self.axes), element_of(memory))
        for start, following in self.appended:
            is_before = index < Int(start)
            memory = Either.emit([is_before, memory, following], [type_]).result
            first = first.where(is_before, Int(start))
        return self._replace(memory=memory, appended=()), index - first

    def _own(self, maps: IndexMaps) -> list[IndexMap]:
        """The map of each dimension."""
        own, blocks = dict(maps), dict(self.blocks)
        for axis, offset in self.offsets:
            own[axis] = own[axis].shifted(Int(offset))._replace(is_aligned=False)
        return [
            IndexMap(Int(0).value) if blocks.get(a) == WHOLE else own[a].in_blocks(blocks.get(a, 1))
            for a in self.axes
        ]
