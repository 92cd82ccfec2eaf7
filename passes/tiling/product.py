"""The mainloop that computes one tile of the product, and the scales that follow it."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import NamedTuple

from mlir import ir
from mlir.dialects import arith, scf

from gemmc.dialect.hardware.layouts import Point
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.index_builder import Int
from gemmc.dialect.ir.scf_builder import SHORT, mainloop
from gemmc.dialect.ir.types import tile_type
from gemmc.dialect.ops.mma import Mma
from gemmc.dialect.plan.workload import BATCH, WHOLE, M, N
from gemmc.passes.planning.candidate import Candidate
from gemmc.passes.tiling import tiles
from gemmc.passes.tiling.operand import OperandExpression, OperandTile, SliceTerms
from gemmc.passes.tiling.scaled_sums import HUGE, promote, promote_narrow, scaled_total, times
from gemmc.passes.tiling.work_tile import WorkTile
from gemmc.runtime.dtypes import DTYPES


class _Strip(NamedTuple):
    """An operand's rows or columns within the accumulator slice of that `number`."""

    operand: OperandExpression
    number: int
    work: WorkTile


class ProductTiler:
    """Emits a tile's mainloop, which carries a sum for each left strip with each right one.

    `operands` has those of each row of the grid of accumulators, and those of each column.
    """

    def __init__(
        self, candidate: Candidate, operands: list[list[OperandExpression]], work: WorkTile
    ):
        self._recipe = candidate.recipe
        self._dtype = candidate.workload.product.dtype
        self._shape = candidate.accumulator_shape
        self._depth = candidate.config.tile[2]
        self._work = work
        self._is_narrow = all(DTYPES[path.access.dtype].bits <= 8 for path in self._recipe.paths)
        self._strips = [
            _Strip(operand, number, replace(work.moved(axis, number, self._shape[side]), part=part))
            for side, axis in enumerate((M, N))
            for number in range(candidate.accumulator_slices[side])
            for part, operand in enumerate(operands[side])
        ]
        sides = (
            [i for i, s in enumerate(self._strips) if s.operand.side == side] for side in (0, 1)
        )
        self._pairs = list(itertools.product(*sides))
        self._spent: Value | None = None
        # A loop of two k-tiles is gone once it is skewed, and all sums visibly start at zero. ptxas
        # then takes partial sums in the same registers to be equal, and keeps only the first total.
        atom, k = self._recipe.atom, operands[0][0].depth.term
        self._is_short = self._recipe.promotes and isinstance(k, int) and k <= 2 * self._depth
        self._may_reuse = atom.asynchronous and not (atom.uses_tensor_memory or self._is_short)

    def emit(self) -> dict[Point, list[Value]]:
        """Gives the sums of each accumulator slice, in the order of the grid of accumulators."""
        dtype = self._dtype if self._recipe.promotes else self._recipe.atom.accumulator
        zeros = [tiles.filled(0, dtype, self._shape) for _ in self._pairs]
        loop = mainloop(self._work.k_tiles, zeros, self._add_k_tile)
        if self._is_short:
            loop.attributes[SHORT] = ir.UnitAttr.get()
        by_slice: dict[Point, list[Value]] = {}
        for total, pair in zip(loop.results, self._pairs, strict=True):
            lhs, rhs = (self._strips[index] for index in pair)
            by_slice.setdefault((lhs.number, rhs.number), []).append(self._finish(total, lhs, rhs))
        return by_slice

    def _add_k_tile(self, iteration: Int, sums: list[Value]) -> list[Value]:
        k_tile, work = self._work.k_tile(iteration), self._work
        k, batch = k_tile.number * self._depth, {BATCH: k_tile.batch}
        loaded = [
            OperandTile(strip.operand, {**strip.work.maps, **batch}, k, self._depth, work.k_range)
            for strip in self._strips
        ]
        for index, (left, right) in enumerate(self._pairs):
            kept = _along_ragged(self._strips[left], self._strips[right]).mask(k_tile, self._shape)
            for start in range(0, self._depth, self._recipe.span):
                sums[index] = self._add_span(sums[index], loaded[left], loaded[right], start, kept)
        return sums

    def _add_span(
        self, total: Value, lhs: OperandTile, rhs: OperandTile, start: int, kept: Value | None
    ) -> Value:
        """Adds one span's products to the total; with `kept`, to only those of its elements."""
        recipe = self._recipe
        partial_sum = None if recipe.promotes else total
        for k in range(start, start + recipe.span, recipe.slice):
            partial_sum = self._multiply(
                lhs.slice(k, recipe.slice), rhs.slice(k, recipe.slice), partial_sum
            )
        assert partial_sum is not None
        if not recipe.promotes:
            return partial_sum
        # Before anything needs the sum, so that they can arrive while it is computed.
        loaded = [x for operand in (lhs, rhs) for x in operand.promoted_scales(start, self._shape)]
        scales = [scale for scale, _ in loaded]
        if self._is_narrow and len(scales) == 2:
            suspects = [scale for scale, largest in loaded if largest > HUGE]
            added = promote_narrow(total, partial_sum, scales, suspects)
        else:
            added = promote(total, partial_sum, scales)
        # A branch already keeps the next instruction back.
        self._spent = None if isinstance(added.owner, scf.IfOp) else partial_sum
        # A select, since the other elements of the term may be anything, and NaN times zero is NaN.
        result: Value = added if kept is None else arith.select(kept, added, total)
        return result

    def _multiply(self, lhs: SliceTerms, rhs: SliceTerms, total: Value | None) -> Value:
        """Multiplies the smallest terms first, while the sum is small enough to keep their bits."""
        atom = self._recipe.atom
        type_ = tile_type(self._shape, tiles.element_named(atom.accumulator))
        packed = [atom.lhs, atom.rhs] if DTYPES[atom.lhs].packed else None
        for a, b in ((lhs.low, rhs.high), (lhs.high, rhs.low), (lhs.whole, rhs.whole)):
            if a is not None and b is not None:
                # Unless it is given the last partial sum's registers, ptxas starts an asynchronous
                # instruction in others while that sum is still being added, and spills.
                reused = self._spent if total is None and self._may_reuse else None
                operands = [tile for tile in (a, b, total, reused) if tile is not None]
                overwrites = reused is not None or None
                total = Mma.emit(
                    operands, [type_], atom=atom.name, packed=packed, overwrites=overwrites
                ).result
        assert total is not None
        return total

    def _finish(self, total: Value, lhs: _Strip, rhs: _Strip) -> Value:
        batch = _along_ragged(lhs, rhs).batch(self._shape)
        maps = {BATCH: batch, M: lhs.work.maps[M], N: rhs.work.maps[N]}
        counts = [
            tiles.convert(strip.operand.bit_counts.load(maps, self._shape), self._dtype)
            for strip in (lhs, rhs)
            if strip.operand.bit_counts
        ]
        if counts:
            total = arith.subi(arith.addi(*counts), arith.addi(total, total))
        total = tiles.convert(total, self._dtype)
        if (headroom := lhs.operand.headroom * rhs.operand.headroom) > 1:
            total = times(total, [tiles.filled(headroom, self._dtype, self._shape)])
        scales = [each.load(maps, self._shape) for each in lhs.operand.of_sum + rhs.operand.of_sum]
        depths = {x.depth for path in self._recipe.paths for x in path.access.scalings}
        return scaled_total(total, scales, self._is_narrow and depths == {WHOLE})


def _along_ragged(lhs: _Strip, rhs: _Strip) -> WorkTile:
    """The work tile of the strip that runs along the ragged axis."""
    return rhs.work if rhs.work.ragged_axis == N else lhs.work
