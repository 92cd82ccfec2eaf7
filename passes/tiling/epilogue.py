"""One tile of each value that the results need, beyond the product."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, cast

from mlir import ir
from mlir.dialects import arith

from gemmc.dialect.analysis.axes import Use, depth_first
from gemmc.dialect.analysis.group_windows import Lead
from gemmc.dialect.hardware.layouts import Point
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import dtype_of_value, element_of
from gemmc.dialect.ir.index_builder import Int
from gemmc.dialect.ir.types import is_tile, tile_shape, tile_type
from gemmc.dialect.ops.problem import Broadcast, Iota, Transpose
from gemmc.dialect.ops.problem_groups import PerGroup
from gemmc.dialect.ops.problem_reshape import Reduce, Slice
from gemmc.dialect.ops.tile import Store
from gemmc.dialect.ops.tile_reduce import Pick, Repeat
from gemmc.dialect.plan.workload import BATCH, WHOLE, M, N
from gemmc.passes.tiling import tiles
from gemmc.passes.tiling.groups import Place
from gemmc.passes.tiling.reduction import BUFFERS_EACH, ReductionTiler
from gemmc.passes.tiling.sampling import Cover, Sampling, coarser
from gemmc.passes.utils.rewriting import recreate


class _Wanted(NamedTuple):
    """Along an axis that a value lacks, its tile repeats to suit its user's `cover`."""

    use: Use
    cover: Cover


class EpilogueTiler:
    """`needed` holds each use with its operands. `known` are the tiles that the mainloop gave, and
    the scalars.

    `shape` is the accumulator's. `blocks` and `leads` are the function's `granularity` and
    `leads_of`. `extents` are the whole problem's, where the `place` has a group's ends.
    """

    def __init__(
        self,
        needed: Mapping[Use, list[Use]],
        known: Mapping[Use, Value],
        place: Place,
        shape: Point,
        blocks: Mapping[Use, tuple[int, ...]],
        leads: Mapping[Value, Lead],
        extents: tiles.Origin,
    ) -> None:
        self._needed = needed
        self._known = known
        self._blocks = blocks
        self._leads = leads
        self._place = place
        self._sampling = Sampling(place.origin, place.ends, extents, shape)
        self._tiles: dict[_Wanted, Value] = {}

    def tile(self, root: Use) -> Value:
        """Emits it and all that it needs, unless that has been done."""
        wanted = self._as_it_is(root)
        for each in depth_first([wanted], self._missing):
            if each.use in self._known:
                self._tiles[each] = self._known[each.use]
            elif each not in self._tiles:
                with each.use.value.location:
                    self._emit(each)
        return self._tiles[wanted]

    def store(self, tile: Value, result: Use, destination: Value) -> None:
        """`tile` stands for `result`."""
        origin = self._origin(self._as_it_is(result))
        dims = tuple(tiles.RESULT_DIMS[axis] for axis in result.axes)
        indices = (origin[axis] for axis in result.axes)
        Store.emit([self.cleared(tile, result), destination, *indices], dims=dims)

    def cleared(self, tile: Value, use: Use) -> Value:
        """With zeros past the last group, if the tile spans groups."""
        axis = self._place.spanned_axis
        if self._blocks_of(use).get(axis, WHOLE) == WHOLE:
            return tile
        sampling, shape = self._sampling_of(use), tile_shape(tile)
        indices = tiles.counting(sampling.start(axis).value, tiles.RESULT_DIMS[axis], shape)
        end = tiles.splat(sampling.end(axis).value, shape)
        zeros = tiles.filled(0, dtype_of_value(tile).name, shape)
        kept: Value = arith.select(arith.cmpi(arith.CmpIPredicate.slt, indices, end), tile, zeros)
        return kept

    def sliced(self, tile: Value, use: Use) -> Value:
        """Only a slice that starts late can lie past the last group, in a window that does not."""
        divisors = dict(zip(use.axes, cast(Slice, use.value.owner).divisors, strict=True))
        cuts_groups = divisors.get(self._place.spanned_axis, 1) > 1
        return self.cleared(tile, use) if cuts_groups and self._lead_of(use) != Lead() else tile

    def _lead_of(self, use: Use) -> Lead:
        return self._leads.get(use.value, Lead())

    def _sampling_of(self, use: Use) -> Sampling:
        sampling = self._sampling.at(self._as_it_is(use).cover)
        return replace(sampling, ends=self._place.ends_from(self._lead_of(use)))

    def _blocks_of(self, use: Use) -> dict[str, int]:
        return dict(zip(use.axes, self._blocks[use], strict=True))

    def _as_it_is(self, use: Use) -> _Wanted:
        blocks = self._blocks_of(use)
        return _Wanted(use, (blocks.get(M, WHOLE), blocks.get(N, WHOLE)))

    def _origin(self, wanted: _Wanted) -> dict[str, Value]:
        sampling, blocks = self._sampling.at(wanted.cover), self._blocks_of(wanted.use)
        origin = {a: (Int(0) if blocks[a] == WHOLE else sampling.start(a)).value for a in blocks}
        if blocks.get(BATCH) == 1:
            origin[BATCH] = self._place.batch_of(sampling.shape)
        return origin

    def _missing(self, wanted: _Wanted) -> list[_Wanted]:
        is_done = wanted.use in self._known or wanted in self._tiles
        return [] if is_done else self._operands(wanted)

    def _operands(self, wanted: _Wanted) -> list[_Wanted]:
        op, uses = wanted.use.value.owner, self._needed[wanted.use]
        if isinstance(op, (Slice, Reduce)):
            return [self._as_it_is(uses[0])]
        if isinstance(op, Broadcast):
            return [_Wanted(uses[0], coarser(wanted.cover, uses[0].axes, op.blocks))]
        return [_Wanted(use, wanted.cover) for use in uses]

    def _emit(self, wanted: _Wanted) -> None:
        use, shape = wanted.use, self._sampling.at(wanted.cover).shape
        op: Any = use.value.owner
        operands = [self._tiles[operand] for operand in self._operands(wanted)]
        match op:
            case ir.Block():
                tile = tiles.load(use, self._origin(wanted), shape)
            case Transpose() | Broadcast() | PerGroup():
                tile = _spread(operands[0], shape)
            case Slice():
                offsets = dict(zip(use.axes[-2:], op.offset, strict=True))
                type_ = tile_type(shape, element_of(use.value))
                tile = Pick.emit(operands, [type_], offset=(offsets[M], offsets[N])).result
                tile = self.sliced(tile, use)
            case Reduce():
                tile = _spread(self._reduced(op, use, operands[0]), shape)
            case Iota():
                tile = _iota(use.axes[op.axis], self._origin(wanted), shape)
            case arith.ConstantOp():
                scalar = op.attributes["value"].get_splat_value()
                tile = tiles.splat(arith.ConstantOp(scalar.type, scalar).result, shape)
            case _:
                types = [tile_type(shape, element_of(result)) for result in op.results]
                for result, tile in zip(op.results, recreate(op, operands, types), strict=True):
                    self._tiles[_Wanted(Use(result, use.axes), wanted.cover)] = tile
                return
        self._tiles[wanted] = tile

    def _reduced(self, op: Reduce, use: Use, tile: Value) -> Value:
        """Once, however many shapes its users want."""
        own, (source,) = self._as_it_is(use), self._needed[use]
        if own not in self._tiles:
            reductions = [each for each in self._needed if isinstance(each.value.owner, Reduce)]
            self._tiles[own] = ReductionTiler(
                op,
                source.axes,
                self._blocks_of(source).get(BATCH) == 1,
                self._sampling_of(source),
                BUFFERS_EACH * reductions.index(use),
            ).emit(tile)
        return self._tiles[own]


def _spread(source: Value, shape: Point) -> Value:
    if not is_tile(source):
        return tiles.splat(source, shape)
    if tile_shape(source) == shape:
        return source
    return Repeat.emit([source], [tile_type(shape, element_of(source))]).result


def _iota(axis: str, origin: tiles.Origin, shape: Point) -> Value:
    if axis == BATCH:
        return _spread(origin[axis], shape)
    return tiles.counting(origin[axis], tiles.RESULT_DIMS[axis], shape)
