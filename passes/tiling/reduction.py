"""A `gemm.reduce` on one tile: within the tile, and across tiles if its blocks are larger."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from mlir import ir
from mlir.dialects import arith

from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import dtype_of_value, element_of
from gemmc.dialect.ir.index_builder import Int, both, i32
from gemmc.dialect.ir.types import global_type, tile_type
from gemmc.dialect.ops.grid_reduce import Accumulate, Chunk, GridReduce, Partials
from gemmc.dialect.ops.problem import Reduce
from gemmc.dialect.ops.tile_reduce import SUM, TileReduce
from gemmc.dialect.plan.workload import BATCH, WHOLE, M, N
from gemmc.passes.tiling import tiles
from gemmc.passes.tiling.index_maps import IndexMap, Tensor
from gemmc.passes.tiling.work_tile import Sampling, coarser

# A mean over a ragged axis counts its elements in a second buffer.
BUFFERS_EACH = 2


class _Run(NamedTuple):
    """`width` tiles from the `first` on, with `room` for their partials. A last block is short."""

    first: Int
    width: Int
    room: Int


@dataclass(frozen=True)
class ReductionTiler:
    """Emits one reduction. Its source has `axes`, the sampling `fine`, and perhaps a batch."""

    op: Reduce
    axes: tuple[str, ...]
    has_batch: bool
    fine: Sampling
    first_buffer: int

    @property
    def coarse(self) -> Sampling:
        return self.fine.at(coarser(self.fine.cover, self.axes, self.op.blocks))

    def emit(self, source: Value) -> Value:
        kind = self.op.kind
        total = self._reduced(source, SUM if kind == "mean" else kind, self.first_buffer)
        result: Value = arith.divf(total, self._count(total)) if kind == "mean" else total
        return result

    @property
    def _blocks(self) -> dict[str, int]:
        """Its block along each axis where something is left to reduce."""
        pairs = zip(self.axes, self.op.blocks, strict=True)
        return {
            axis: block
            for axis, block in pairs
            if block != 1 and (self.has_batch if axis == BATCH else self.fine.block(axis) != WHOLE)
        }

    @property
    def _whole_axes(self) -> list[str]:
        return [a for a in (BATCH, M, N) if self._blocks.get(a) == WHOLE]

    @property
    def _crossed_axes(self) -> list[str]:
        """The axes along which several tiles contribute to one result."""
        spanned = [a for a in (M, N) if a in self._blocks and self.coarse.tiles_spanned(a) > 1]
        return self._whole_axes + spanned

    def _reduced(self, source: Value, kind: str, buffer: int) -> Value:
        padded = [axis for axis in (M, N) if axis in self._blocks and self._is_padded(axis)]
        own = TileReduce.emit(
            [source, *_values([self._counted(axis) for axis in padded])],
            [tile_type(self.coarse.shape, element_of(source))],
            kind=kind,
            dims=tuple(tiles.RESULT_DIMS[axis] for axis in padded),
        )
        return self._across_tiles(own.result, kind, buffer) if self._crossed_axes else own.result

    def _is_padded(self, axis: str) -> bool:
        # A block that divides the extent lies wholly inside it or wholly in the padding.
        is_exact = self.op.exact and axis != self.fine.work.ragged_axis
        return not is_exact or axis in self._crossed_axes

    def _counted(self, axis: str) -> Int:
        """How many of the tile's elements count. One that several tiles hold is the first's."""
        fine = self.fine
        left = fine.end(axis) - fine.start(axis)
        return left.where(fine.starts_block(axis), 0) if fine.tiles_spanned(axis) > 1 else left

    def _run_along(self, axis: str, index: Int, count: Int) -> _Run:
        """The chunk or the block that holds tile `index`, of `count`."""
        if axis in self._whole_axes:
            place = {"axis": (BATCH, M, N).index(axis), "size": self.coarse.tile_size(axis)}
            first, width = map(Int, Chunk.emit([count.value], [i32(), i32()], **place).results)
            return _Run(first, width, width)
        room = self.coarse.tiles_spanned(axis)
        first = index - index % room
        return _Run(first, (count - first).min(room).max(0), Int(room))

    def _across_tiles(self, own: Value, kind: str, number: int) -> Value:
        coarse, keeps_batch = self.coarse, self.has_batch and BATCH not in self._whole_axes
        batch, batches = coarse.work.number(BATCH, 1) if keeps_batch else (Int(0), Int(1))
        numbers = [coarse.work.number(axis, coarse.tile_size(axis)) for axis in self._crossed_axes]
        partial, filled, partials, earlier = Int(0), Int(1), Int(1), Int(0)
        for axis, (index, count) in zip(self._crossed_axes, numbers, strict=True):
            first, width, room = self._run_along(axis, index, count)
            partial = partial * width + (index - first)
            filled, partials = filled * width, partials * room
            if axis in self._whole_axes:
                earlier |= first
        sizes = (batches, partials, coarse.extent(M), coarse.extent(N))
        type_ = global_type([ir.ShapedType.get_dynamic_size()] * 3, element_of(own))
        buffer = Partials.emit(_values(sizes), [type_], number=number).result

        # A cluster may reach past the last tile, and what lies past the buffer is not stored.
        conditions = [index < count for index, count in numbers]
        # Tiles that hold the same elements would each add them to an earlier chunk's.
        shared_axes = [a for a in (M, N) if a not in self._blocks and coarse.tiles_spanned(a) > 1]
        conditions += map(coarse.starts_block, shared_axes)
        matrix = (batch * partials + partial).where(reduce(both, conditions), batches * partials)
        maps = {BATCH: IndexMap(matrix.value)}
        maps |= {a: IndexMap(coarse.start(a).value, tiles.RESULT_DIMS[a]) for a in (M, N)}
        target = Tensor(buffer, tuple(maps))
        for axis in (M, N):
            if coarse.work.maps[axis].end is not None and coarse.block(axis) != WHOLE:
                # What lies past the end is another tile's to store.
                target = target.clipped(axis, self.fine.end(axis).value)
        shared = Accumulate.emit([target.memory, earlier > 0], [type_], kind=kind).result
        target._replace(memory=shared).store(own, maps, direct=True)
        place = [filled.value, batch.value, maps[M].start, maps[N].start]
        return GridReduce.emit([buffer, *place], [own.type], kind=kind).result

    def _count(self, like: Value) -> Value:
        """How many elements went into each sum."""
        dtype, axes = dtype_of_value(like).name, self._whole_axes
        counts = [tiles.splat(self.fine.extent(a).value, self.coarse.shape) for a in axes]
        if self.fine.work.ragged_axis in axes:
            # Only the device knows where that axis ends.
            ones = tiles.filled(1, dtype, self.fine.shape)
            counts = [self._reduced(ones, SUM, self.first_buffer + 1)]
        factors = [tiles.convert(count, dtype) for count in counts]
        return reduce(arith.mulf, factors or [tiles.filled(1, dtype, self.coarse.shape)])


def _values(integers: Sequence[Int]) -> list[Value]:
    return [integer.value for integer in integers]
