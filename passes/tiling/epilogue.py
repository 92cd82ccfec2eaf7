"""Emits a tile's epilogue: one tile of each value that the results need, and their stores.

A `gemm.reduce` runs within the tile, and across tiles if its windows are larger. The results of
each range of the product are computed in a branch of their own, which only the tiles over it take.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeGuard

from mlir import ir
from mlir.dialects import arith

from gemmc.dialect.analysis.axes import (
    Range,
    Use,
    crop_of,
    labelled_uses,
    operand_uses,
    products_of,
    result_uses,
    uses_in_order,
)
from gemmc.dialect.analysis.group_windows import Lead, leads_of
from gemmc.dialect.hardware.layouts import Point
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import dtype_of_value, element_of
from gemmc.dialect.ir.index_builder import Int, both, i32
from gemmc.dialect.ir.scf_builder import branch, when
from gemmc.dialect.ir.types import global_type, tile_shape, tile_type
from gemmc.dialect.ops.grid_reduce import Accumulate, Chunk, GridReduce, Partials
from gemmc.dialect.ops.problem import (
    Broadcast,
    Iota,
    Matmul,
    PerGroup,
    Reduce,
    Slice,
    Sweep,
    Take,
    Transpose,
)
from gemmc.dialect.ops.problem_heads import Crop, Exchange
from gemmc.dialect.ops.tile import LOWER, UPPER, Store
from gemmc.dialect.ops.tile_reduce import SUM, Pick, TileReduce
from gemmc.dialect.plan.workload import BATCH, WHOLE, K, M, N, swap_last_two
from gemmc.dialect.rules.axes import Label
from gemmc.dialect.rules.graph import depth_first
from gemmc.passes.tiling import tiles
from gemmc.passes.tiling.index_maps import IndexMap, IndexMaps, Tensor
from gemmc.passes.tiling.work_tile import Cover, Sampling, WorkTile, coarser
from gemmc.passes.utils.rewriting import recreate

# A mean over a ragged axis counts its elements in a second buffer.
_BUFFERS_EACH = 2


class _Wanted(NamedTuple):
    """A value at its user's `cover`, and before a split, at one `part` of that.

    Along an axis that the value lacks, its tile repeats to suit the cover.
    """

    use: Use
    cover: Cover
    part: int


class Epilogue:
    """What a function computes from its products. It must be made before arguments become memory.

    `split` labels a part of the product. Up to a split, the epilogue is emitted once for each part,
    on those parts of its tensors.
    """

    def __init__(self, function: ir.OpView, results: Sequence[Use] = ()) -> None:
        """It computes those `results`, by default all of the function's."""
        self.results = list(results or result_uses(function))
        uses = [use for use in uses_in_order(self.results) if K not in use.axes]
        self._needed = {use: operand_uses(use) for use in uses}
        self._products, self._leads = products_of(function), leads_of(function)
        self._labels = labelled_uses(function)
        self._crops = {result: crop_of(result) for result in self.results}
        labels = (label for each in self._labels.values() for label in each)
        self.split = next((label for label in labels if label.parts > 1), Label(N))

    def emit(self, sums: Sequence[Value], work: WorkTile, destinations: Sequence[Tensor]) -> None:
        """Computes and stores the results for one slice of each accumulator."""
        self._sums = sums
        self.emit_sweep(tile_shape(sums[0]), work, destinations)

    def emit_sweep(self, shape: Point, work: WorkTile, destinations: Sequence[Tensor]) -> None:
        """Computes and stores the results for a tile of that shape."""
        self._shape, self._work = shape, work
        by_crop: dict[Range | None, list[tuple[Use, Tensor]]] = defaultdict(list)
        for result, destination in zip(self.results, destinations, strict=True):
            by_crop[self._crops[result]].append((result, destination))
        # Ranges come first, since a result of all the tiles may replace an input of theirs.
        whole = by_crop.pop(None, [])
        self._emit_ranges(sorted(filter(None, by_crop)), by_crop)
        self._emit_results(whole)

    def _emit_ranges(
        self, ranges: Sequence[Range], results: Mapping[Range | None, Sequence[tuple[Use, Tensor]]]
    ) -> None:
        """Where a tile lies in only one of them, its sums' registers are free once it has begun."""
        if not ranges:
            return
        own, *others = ranges
        axis, start, stop = own
        first, size = self._work.start(axis), self._shape[tiles.RESULT_DIMS[axis]]
        is_within = both(first + size > start, first < stop)
        emit_own = functools.partial(self._emit_results, results[own])
        emit_others = functools.partial(self._emit_ranges, others, results)
        if others and all(x.axis == axis and x.start // size * size >= stop for x in others):
            branch(is_within, [], emit_own, emit_others)
            return
        with when(is_within):
            emit_own()
        emit_others()

    def _emit_results(self, results: Sequence[tuple[Use, Tensor]]) -> None:
        work = self._work
        self._tiles: dict[_Wanted, Value] = {}
        stores = [
            (self._as_it_is(result, part), destination)
            for result, destination in results
            for part in range(self._parts_in(result))
        ]
        # The parts come first, so that their loads are under way before any is joined to another.
        roots = [self._as_it_is(use, 0) for use in self._needed if _is_split(use.value.owner)]
        for wanted in depth_first(roots + [wanted for wanted, _ in stores], self._operands):
            if wanted not in self._tiles:
                with wanted.use.value.location:
                    self._emit(wanted)
        for wanted, destination in stores:
            destination, maps = self._own_part(wanted, destination), self._maps(wanted)
            tile = self._zeroed(self._tiles[wanted], wanted)
            if crop := self._crops[wanted.use]:
                axis, start, _ = crop
                dim = tiles.RESULT_DIMS[axis]
                maps[axis] = IndexMap((work.start(axis) - start).value, dim)
                destination.store(tile, maps, early=dim if start % self._shape[dim] else None)
            elif work.triangle:
                _store_mirrored(tile, destination, maps, work.triangle)
            else:
                destination.store(tile, maps)

    def _blocks_of(self, use: Use) -> dict[str, int]:
        return {label.axis: label.block for label in self._labels[use]}

    def _as_it_is(self, use: Use, part: int) -> _Wanted:
        blocks = self._blocks_of(use)
        return _Wanted(use, (blocks.get(M, WHOLE), blocks.get(N, WHOLE)), part)

    def _parts_in(self, use: Use) -> int:
        """All of the split's parts, if the value has an element for each index of its axis."""
        return self.split.parts if Label(self.split.axis) in self._labels[use] else 1

    def _own_part(self, wanted: _Wanted, tensor: Tensor) -> Tensor:
        return tensor.part(self.split.axis, wanted.part, self._parts_in(wanted.use))

    def _sampling(self, wanted: _Wanted) -> Sampling:
        work, lead = replace(self._work, part=wanted.part), self._leads.get(wanted.use.value)
        return Sampling(work, self._shape, lead=lead or Lead()).at(wanted.cover)

    def _maps(self, wanted: _Wanted) -> dict[str, IndexMap]:
        sampling = self._sampling(wanted)

        def along(label: Label) -> IndexMap:
            axis = label.axis
            if label.is_whole:
                return IndexMap(Int(0).value, tiles.RESULT_DIMS[axis])
            if axis == BATCH:
                return sampling.work.batch(sampling.shape)
            start = sampling.start(axis).value
            return sampling.work.maps[axis]._replace(start=start, period=label.length)

        return {label.axis: along(label) for label in self._labels[wanted.use]}

    def _zeroed(self, tile: Value, wanted: _Wanted) -> Value:
        sampling = self._sampling(wanted)
        block = self._blocks_of(wanted.use).get(sampling.work.ragged_axis, WHOLE)
        return tile if block == WHOLE else sampling.work.zeroed(tile, block, sampling.lead)

    def _operands(self, wanted: _Wanted) -> list[_Wanted]:
        (use, cover, part), op = wanted, wanted.use.value.owner
        if isinstance(op, Matmul) or not isinstance(use.value.type, ir.ShapedType):
            return []
        uses = self._needed[use]
        if _is_split(op):
            part = max(op.part)
        if isinstance(op, (Exchange, Slice, Reduce)):
            return [self._as_it_is(uses[0], part)]
        if isinstance(op, Broadcast):
            cover = coarser(cover, uses[0].axes, op.blocks)
        return [_Wanted(each, cover, part) for each in uses]

    def _emit(self, wanted: _Wanted) -> None:
        use, shape = wanted.use, self._sampling(wanted).shape
        op: Any = use.value.owner
        operands = [self._tiles[operand] for operand in self._operands(wanted)]
        match op:
            case _ if not isinstance(use.value.type, ir.ShapedType):
                tile = use.value
            case Matmul():
                tile = self._sums[self._products.index(op) + wanted.part]
            case ir.Block() | Take():
                tile = self._own_part(wanted, Tensor(*use)).load(self._maps(wanted), shape)
            case Transpose() | Broadcast() | Crop() | PerGroup() | Sweep():
                tile = tiles.spread(operands[0], shape)
            case Slice():
                tile = self._sliced(op, wanted, operands[0], shape)
            case Exchange():
                dim = tiles.RESULT_DIMS[use.axes[op.axis]]
                turned = Exchange.emit(operands, [operands[0].type], axis=dim, window=op.window)
                tile = tiles.spread(turned.result, shape)
            case Reduce():
                tile = tiles.spread(self._reduced(op, wanted, operands[0]), shape)
            case Iota():
                counted = self._maps(wanted)[axis := use.axes[op.axis]]
                if axis == self.split.axis and self._parts_in(use) > 1:
                    counted = counted.shifted(self._work.extents[axis] * wanted.part)
                tile = counted.indices(shape)
            case arith.ConstantOp():
                scalar = op.attributes["value"].get_splat_value()
                tile = tiles.splat(arith.ConstantOp(scalar.type, scalar).result, shape)
            case _:
                types = [tile_type(shape, element_of(result)) for result in op.results]
                for result, tile in zip(op.results, recreate(op, operands, types), strict=True):
                    self._tiles[wanted._replace(use=Use(result, use.axes))] = tile
                return
        self._tiles[wanted] = tile

    def _sliced(self, op: Slice, wanted: _Wanted, tile: Value, shape: Point) -> Value:
        axes = wanted.use.axes
        if not op.is_split:
            offsets = dict(zip(axes[-2:], op.offset, strict=True))
            type_ = tile_type(shape, element_of(tile))
            tile = Pick.emit([tile], [type_], offset=(offsets[M], offsets[N])).result
        # One that starts late can lie past the end of a ragged axis, in a window that does not.
        is_cut = dict(zip(axes, op.divisors, strict=True)).get(self._work.ragged_axis, 1) > 1
        is_late = is_cut and self._sampling(wanted).lead != Lead()
        return self._zeroed(tile, wanted) if is_late else tile

    def _reduced(self, op: Reduce, wanted: _Wanted, tile: Value) -> Value:
        """Emits a reduction once, however many shapes its users want."""
        own, (source,) = self._as_it_is(wanted.use, wanted.part), self._operands(wanted)
        if own not in self._tiles:
            reductions = [each for each in self._needed if isinstance(each.value.owner, Reduce)]
            has_batch = self._blocks_of(source.use).get(BATCH) == 1
            buffer = _BUFFERS_EACH * reductions.index(wanted.use)
            tiler = _ReductionTiler(op, source.use.axes, has_batch, self._sampling(source), buffer)
            self._tiles[own] = tiler.emit(tile)
        return self._tiles[own]


def _store_mirrored(tile: Value, destination: Tensor, maps: IndexMaps, triangle: str) -> None:
    """Stores the elements within a triangle of the product, and again across the diagonal.

    No other tile has them, so nothing else writes either place. An input that the result replaces
    may thus change early only outside the triangle, where no element that counts reads it.
    """
    other = UPPER if triangle == LOWER else LOWER
    for axes in (destination.axes, swap_last_two(destination.axes)):
        starts, dims = [maps[a].start for a in axes], tuple(maps[a].dim for a in axes)
        side = triangle if axes[-1] == N else other
        Store.emit([tile, destination.memory, *starts], dims=dims, triangle=side)


def _is_split(op: object) -> TypeGuard[Slice]:
    return isinstance(op, Slice) and op.is_split


class _Run(NamedTuple):
    """`width` tiles from the `first` on, with `room` for their partials. The last may be short."""

    first: Int
    width: Int
    room: Int


@dataclass(frozen=True)
class _ReductionTiler:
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
        """Its window along each axis where something is left to reduce."""
        pairs = zip(self.axes, self.op.blocks, strict=True)
        return {
            axis: block
            for axis, block in pairs
            if block != 1 and (self.has_batch if axis == BATCH else self.fine.window(axis) != WHOLE)
        }

    @property
    def _whole_axes(self) -> list[str]:
        return [a for a in (BATCH, M, N) if self._blocks.get(a) == WHOLE]

    @property
    def _crossed_axes(self) -> list[str]:
        """The axes along which several tiles contribute to one result."""
        spanned = [a for a in (M, N) if a in self._blocks and self.coarse.tiles_spanned(a) > 1]
        return [axis for axis in self._whole_axes if axis != self.fine.work.held_axis] + spanned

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
        # A window that divides the extent lies wholly inside it or wholly in the padding.
        is_exact = self.op.exact and axis != self.fine.work.ragged_axis
        return not is_exact or axis in self._crossed_axes

    def _counted(self, axis: str) -> Int:
        """How many of the tile's elements count. One that several tiles hold is the first's."""
        fine = self.fine
        left = fine.end(axis) - fine.start(axis)
        return left.where(fine.starts_window(axis), 0) if fine.tiles_spanned(axis) > 1 else left

    def _run_along(self, axis: str, index: Int, count: Int) -> _Run:
        """The chunk or the window that holds tile `index`, of `count`."""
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
        conditions += map(coarse.starts_window, shared_axes)
        matrix = (batch * partials + partial).where(
            functools.reduce(both, conditions), batches * partials
        )
        maps = {BATCH: IndexMap(matrix.value)}
        maps |= {a: IndexMap(coarse.start(a).value, tiles.RESULT_DIMS[a]) for a in (M, N)}
        target = Tensor(buffer, tuple(maps))
        for axis in (M, N):
            if coarse.work.maps[axis].end is not None and coarse.window(axis) != WHOLE:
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
        return functools.reduce(arith.mulf, factors or [tiles.filled(1, dtype, self.coarse.shape)])


def _values(integers: Sequence[Int]) -> list[Value]:
    return [integer.value for integer in integers]
