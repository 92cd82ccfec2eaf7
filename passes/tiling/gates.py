"""The operands and the epilogue of a tile with several gates, each with its own accumulator.

Gates are products that share an operand, or the parts of one product that is split. Up to the
split, such a product's epilogue is made once for each part, on views of its tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from mlir import ir

from gemmc.dialect.analysis.axes import (
    Use,
    operand_uses,
    product_use,
    products_of,
    result_uses,
    uses_in_order,
)
from gemmc.dialect.analysis.extents import granularity, parts_of
from gemmc.dialect.analysis.group_windows import leads_of
from gemmc.dialect.analysis.operand_chains import OperandChain, Scaling, contractions_of
from gemmc.dialect.hardware.layouts import Point
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import element_of, shape_of
from gemmc.dialect.ir.index_builder import Int
from gemmc.dialect.ir.types import global_type
from gemmc.dialect.ops.group_table import Part
from gemmc.dialect.ops.problem import Iota
from gemmc.dialect.ops.problem_reshape import Slice
from gemmc.dialect.plan.workload import BATCH, WHOLE, K, M, N, operands_on
from gemmc.passes.tiling import tiles
from gemmc.passes.tiling.epilogue import EpilogueTiler
from gemmc.passes.tiling.groups import Place
from gemmc.passes.tiling.ragged_parts import ragged_start


class GateTiler:
    """It reads the problem when it is made, which must be before the arguments become memory."""

    def __init__(self, function: ir.OpView) -> None:
        products = products_of(function)
        self._contractions = contractions_of(function)
        lhs, rhs = self._contractions[0].lhs, self._contractions[0].rhs
        self._axis, self._count = (M, lhs.parts) if lhs.parts > 1 else (N, rhs.parts)
        self._products = list(map(product_use, products))
        self.results = result_uses(function)
        uses = [use for use in uses_in_order(self.results) if K not in use.axes]
        self._needed = {use: operand_uses(use) for use in uses}
        self._blocks, self._parts = granularity(function), parts_of(function)
        self._leads = leads_of(function)

    @property
    def chains(self) -> list[OperandChain]:
        return [chain for each in self._contractions for chain in (each.lhs, each.rhs)]

    def gates_on(self, side: int) -> list[tuple[OperandChain, Callable[[Use], Use]]]:
        """For each gate, or the one that all share: its whole chain, and what takes its part."""
        chains = operands_on(side, self._contractions)
        if chains[0].parts == 1:
            return [(chain, lambda use: use) for chain in chains]

        def taking(part: int) -> Callable[[Use], Use]:
            return lambda use: self._part(use, part)

        return [(chain, taking(part)) for part, chain in enumerate(chains)]

    def finish(
        self,
        sums: Sequence[Value],
        place: Place,
        extents: tiles.Origin,
        shape: Point,
        scalars: Mapping[Value, Value],
        destinations: Sequence[Use],
    ) -> None:
        """Emits the epilogue for one accumulator of each gate."""

        def tiler(known: Mapping[Use, Value], part: int = 0) -> EpilogueTiler:
            known = {Use(value, ()): value for value in scalars} | dict(known)
            at = place._replace(part=part)
            return EpilogueTiler(self._needed, known, at, shape, self._blocks, self._leads, extents)

        parts = []
        if self._count > 1:
            for part, total in enumerate(sums):
                known = self._leaves(part, place, extents, shape)
                parts.append(tiler(known | {self._products[0]: total}, part))
            sliced = tiler({}).sliced
            joined = tiler({use: sliced(parts[p].tile(x), use) for use, x, p in self._splits()})
        else:
            joined = tiler(dict(zip(self._products, sums, strict=True)))

        stores = []
        for result, destination in zip(self.results, destinations, strict=True):
            if parts and self._is_unsplit(result):
                views = (self._part(destination, part).value for part in range(len(parts)))
                stores += [
                    (t, t.tile(result), result, v) for t, v in zip(parts, views, strict=True)
                ]
            else:
                stores.append((joined, joined.tile(result), result, destination.value))
        for epilogue, tile, result, memory in stores:
            pairs = zip(result.axes, self._blocks[result], strict=True)
            axes = tuple("" if block == WHOLE else axis for axis, block in pairs)
            tile, memory = place.stored(tile, axes, memory)
            epilogue.store(tile, result, memory)

    def _splits(self) -> list[tuple[Use, Use, int]]:
        """Each part that the epilogue takes, with the value that it is a part of and its number."""
        return [
            (use, operands[0], max(use.value.owner.part))
            for use, operands in self._needed.items()
            if isinstance(use.value.owner, Slice) and use.value.owner.is_split
        ]

    def _is_unsplit(self, use: Use) -> bool:
        """Whether it has an element for each index of the gates' axis."""
        if self._axis not in use.axes:
            return False
        dim = use.axes.index(self._axis)
        return (self._blocks[use][dim], self._parts[use][dim]) == (1, 1)

    def _leaves(
        self, part: int, place: Place, extents: tiles.Origin, shape: Point
    ) -> dict[Use, Value]:
        """The loads and the indices in which one part's epilogue differs from another's."""
        axis, leaves = self._axis, {}
        origin = {**place.origin, BATCH: place.batch_of(shape)}
        for use in filter(self._is_unsplit, self._needed):
            op = use.value.owner
            if isinstance(op, ir.Block):
                leaves[use] = tiles.load(self._part(use, part), origin, shape)
            elif isinstance(op, Iota) and use.axes[op.axis] == axis:
                start = Int(place.origin[axis]) + Int(extents[axis]) * part
                leaves[use] = tiles.counting(start.value, tiles.RESULT_DIMS[axis], shape)
        return leaves

    def _part(self, use: Use, part: int) -> Use:
        if self._axis not in use.axes:
            return use
        dim, parts = use.axes.index(self._axis), self._count
        shape = list(shape_of(use.value))
        if shape[dim] > 0:
            shape[dim] //= parts
        type_ = global_type(shape, element_of(use.value))
        return Use(
            Part.emit([use.value], [type_], dim=dim, part=part, parts=parts).result, use.axes
        )


def viewed(chain: OperandChain, view: Callable[[Use], Use], axis: str) -> OperandChain:
    """A chain on views of its tensors. A scale for the whole of `axis` serves every part."""
    argument = view(chain.argument)

    def scaling(whole: Scaling) -> Scaling:
        if whole.block[axis] == WHOLE:
            return whole
        if whole.block[axis] > 1 and (start := ragged_start(argument)):
            return replace(whole, start=start)
        return replace(whole, scales=view(whole.scales), zeros=whole.zeros and view(whole.zeros))

    scalings = tuple(map(scaling, chain.scalings))
    return replace(chain, argument=argument, scalings=scalings)
