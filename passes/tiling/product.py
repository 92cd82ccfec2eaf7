"""The loop over K that computes one tile of the product, and the scales that follow it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce

from mlir.dialects import arith

from gemmc.dialect.definition import Value
from gemmc.dialect.indexing import Use
from gemmc.dialect.integers import Int
from gemmc.dialect.product_ops import Mma
from gemmc.dialect.structure import loop
from gemmc.dialect.tile_types import tile_type
from gemmc.dialect.workload import WHOLE, Blocking, K
from gemmc.passes.planning.candidate import Candidate
from gemmc.passes.tiling import tiles
from gemmc.passes.tiling.operand import Operand, OperandStep, Terms
from gemmc.runtime.dtypes import DTYPES


class ProductTiler:
    """The loop carries an accumulator for each part of the tile. They share the right operand."""

    def __init__(self, plan: Candidate, operands: Sequence[Operand], bit_counts: Sequence[Use]):
        self._recipe = plan.recipe
        self._dtype = plan.workload.product.dtype
        self._shape = (plan.tiled.rows, plan.tiled.columns)
        self._depth = plan.config.tile[2]
        self._operands = operands
        self._bit_counts = bit_counts
        self._spent: Value | None = None

    def emit(self, origins: Sequence[tiles.Origin]) -> list[Value]:
        dtype = self._dtype if self._recipe.promotes else self._recipe.atom.accumulator
        zeros = [tiles.filled(0, dtype, self._shape) for _ in origins]
        steps = self._operands[0].depth.ceildiv(self._depth)
        sums = loop(Int(0), steps, Int(1), zeros, partial(self._step, origins)).results
        return list(map(self._finish, sums, origins))

    def _step(self, origins: Sequence[tiles.Origin], step: Int, sums: list[Value]) -> list[Value]:
        k = (step * self._depth).value
        origins = [{**origin, K: k} for origin in origins]
        lhs_parts = [OperandStep(self._operands[0], origin, self._depth) for origin in origins]
        rhs = OperandStep(self._operands[1], origins[0], self._depth)
        for part, (lhs, origin) in enumerate(zip(lhs_parts, origins, strict=True)):
            for start in range(0, self._depth, self._recipe.span):
                sums[part] = self._add_span(sums[part], lhs, rhs, origin, start)
        return sums

    def _add_span(
        self, total: Value, lhs: OperandStep, rhs: OperandStep, origin: tiles.Origin, start: int
    ) -> Value:
        recipe = self._recipe
        origin = {**origin, K: (Int(origin[K]) + start).value}
        promoted = [path.scaled_by_promotion for path in recipe.paths]
        scales = self._scales(origin, lambda side, blocking: blocking in promoted[side])
        partial_sum = None if recipe.promotes else total
        for k in range(start, start + recipe.span, recipe.slice):
            partial_sum = self._multiply(
                lhs.slice(k, recipe.slice), rhs.slice(k, recipe.slice), partial_sum
            )
        assert partial_sum is not None
        if not recipe.promotes:
            return partial_sum
        self._spent = partial_sum
        term = tiles.convert(partial_sum, self._dtype)
        if scales:
            term = tiles.fusable(arith.mulf, term, self._combined(scales))
        return tiles.fusable(arith.addf, total, term)

    def _multiply(self, lhs: Terms, rhs: Terms, total: Value | None) -> Value:
        """The smallest terms go first, while the sum is small enough to keep their bits."""
        atom = self._recipe.atom
        type_ = tile_type(self._shape, tiles.element_named(atom.accumulator))
        packed = [atom.lhs, atom.rhs] if DTYPES[atom.lhs].packed else None
        for a, b in ((lhs.low, rhs.high), (lhs.high, rhs.low), (lhs.whole, rhs.whole)):
            if a is not None and b is not None:
                # Unless it is given the last partial sum's registers, ptxas starts an asynchronous
                # instruction in others while that sum is still being added, and spills.
                reused = self._spent if total is None and atom.reads_shared else None
                operands = [tile for tile in (a, b, total, reused) if tile is not None]
                overwrites = reused is not None or None
                total = Mma.emit(
                    operands, [type_], atom=atom.name, packed=packed, overwrites=overwrites
                ).result
        assert total is not None
        return total

    def _finish(self, total: Value, origin: tiles.Origin) -> Value:
        if self._bit_counts:
            rows, columns = (tiles.load(counts, origin, self._shape) for counts in self._bit_counts)
            total = arith.subi(arith.addi(rows, columns), arith.addi(total, total))
        total = tiles.convert(total, self._dtype)
        for scales in self._scales(origin, lambda _, blocking: blocking.depth == WHOLE):
            total = tiles.fusable(arith.mulf, total, tiles.convert(scales, self._dtype))
        return total

    def _scales(self, origin: tiles.Origin, wanted: Callable[[int, Blocking], bool]) -> list[Value]:
        return [
            tiles.load_factor(scaling.scales, scaling, origin, self._shape, operand.scalars)
            for operand in self._operands
            for scaling, blocking in zip(
                operand.chain.scalings, operand.path.access.scalings, strict=True
            )
            if wanted(operand.side, blocking)
        ]

    def _combined(self, scales: list[Value]) -> Value:
        """Scales repeat over a tile, so multiplying them together first takes fewer products."""
        return tiles.convert(reduce(arith.mulf, scales), self._dtype)
