"""Emits a tile's epilogue: one tile of each value that the results need, and their stores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeGuard

from mlir import ir
from mlir.dialects import arith

from gemmc.dialect.analysis.axes import (
    Use,
    labelled_uses,
    operand_uses,
    products_of,
    result_uses,
    uses_in_order,
)
from gemmc.dialect.analysis.group_windows import Lead, leads_of
from gemmc.dialect.analysis.operand_chains import OperandChain
from gemmc.dialect.hardware.layouts import Point
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import element_of
from gemmc.dialect.ir.index_builder import Int
from gemmc.dialect.ir.types import tile_shape, tile_type
from gemmc.dialect.ops.problem import Broadcast, Iota, Matmul, PerGroup, Reduce, Slice, Transpose
from gemmc.dialect.ops.tile_reduce import Pick
from gemmc.dialect.plan.workload import BATCH, WHOLE, K, M, N
from gemmc.dialect.rules.axes import Label
from gemmc.dialect.rules.graph import depth_first
from gemmc.passes.tiling import tiles
from gemmc.passes.tiling.index_maps import IndexMap, Tensor
from gemmc.passes.tiling.reduction import BUFFERS_EACH, ReductionTiler
from gemmc.passes.tiling.work_tile import Cover, Sampling, WorkTile, coarser
from gemmc.passes.utils.rewriting import recreate


class _Wanted(NamedTuple):
    """A value at its user's `cover`, and before a split, at one `part` of that.

    Along an axis that the value lacks, its tile repeats to suit the cover.
    """

    use: Use
    cover: Cover
    part: int


class Epilogue:
    """What a function computes from its products. It must be made before arguments become memory.

    `split` is the operand that has the most parts. Up to a split, the epilogue is emitted once for
    each part of the product, on those parts of its tensors.
    """

    def __init__(self, function: ir.OpView, split: OperandChain) -> None:
        self.results = result_uses(function)
        uses = [use for use in uses_in_order(self.results) if K not in use.axes]
        self._needed = {use: operand_uses(use) for use in uses}
        self._products, self._leads = products_of(function), leads_of(function)
        self._labels = labelled_uses(function)
        self._split_axis, self._split_parts = M if M in split.argument.axes else N, split.parts

    def emit(self, sums: Sequence[Value], work: WorkTile, destinations: Sequence[Tensor]) -> None:
        """Computes and stores the results for one slice of each accumulator."""
        self._sums, self._work = sums, work
        self._tiles: dict[_Wanted, Value] = {}
        stores = [
            (self._as_it_is(result, part), destination)
            for result, destination in zip(self.results, destinations, strict=True)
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
            destination.store(self._zeroed(self._tiles[wanted], wanted), maps)

    def _blocks_of(self, use: Use) -> dict[str, int]:
        return {label.axis: label.block for label in self._labels[use]}

    def _as_it_is(self, use: Use, part: int) -> _Wanted:
        blocks = self._blocks_of(use)
        return _Wanted(use, (blocks.get(M, WHOLE), blocks.get(N, WHOLE)), part)

    def _parts_in(self, use: Use) -> int:
        """All of the split's parts, if the value has an element for each index of its axis."""
        return self._split_parts if Label(self._split_axis) in self._labels[use] else 1

    def _own_part(self, wanted: _Wanted, tensor: Tensor) -> Tensor:
        return tensor.part(self._split_axis, wanted.part, self._parts_in(wanted.use))

    def _sampling(self, wanted: _Wanted) -> Sampling:
        work, lead = replace(self._work, part=wanted.part), self._leads.get(wanted.use.value)
        return Sampling(work, tile_shape(self._sums[0]), lead=lead or Lead()).at(wanted.cover)

    def _maps(self, wanted: _Wanted) -> dict[str, IndexMap]:
        sampling = self._sampling(wanted)

        def along(axis: str, block: int) -> IndexMap:
            if block == WHOLE:
                return IndexMap(Int(0).value, tiles.RESULT_DIMS[axis])
            if axis == BATCH:
                return sampling.work.batch(sampling.shape)
            return sampling.work.maps[axis]._replace(start=sampling.start(axis).value)

        return {axis: along(axis, block) for axis, block in self._blocks_of(wanted.use).items()}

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
        if isinstance(op, (Slice, Reduce)):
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
            case ir.Block():
                tile = self._own_part(wanted, Tensor(*use)).load(self._maps(wanted), shape)
            case Transpose() | Broadcast() | PerGroup():
                tile = tiles.spread(operands[0], shape)
            case Slice():
                tile = self._sliced(op, wanted, operands[0], shape)
            case Reduce():
                tile = tiles.spread(self._reduced(op, wanted, operands[0]), shape)
            case Iota():
                counted = self._maps(wanted)[axis := use.axes[op.axis]]
                if axis == self._split_axis and self._parts_in(use) > 1:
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
            buffer = BUFFERS_EACH * reductions.index(wanted.use)
            tiler = ReductionTiler(op, source.use.axes, has_batch, self._sampling(source), buffer)
            self._tiles[own] = tiler.emit(tile)
        return self._tiles[own]


def _is_split(op: object) -> TypeGuard[Slice]:
    return isinstance(op, Slice) and op.is_split
