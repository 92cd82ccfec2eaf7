"""One tile of each value that the results need, beyond the product."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mlir import ir
from mlir.dialects import arith

from gemmc.dialect.definition import Value
from gemmc.dialect.elements import element_of
from gemmc.dialect.indexing import Use, depth_first
from gemmc.dialect.layouts import Point
from gemmc.dialect.problem_ops import Broadcast, Iota, Transpose
from gemmc.dialect.tile_ops import Store
from gemmc.dialect.tile_types import is_tile, tile_type
from gemmc.dialect.workload import BATCH
from gemmc.passes.rewriting import recreate
from gemmc.passes.tiling import tiles


class EpilogueTiler:
    """`needed` holds each use with its operands. `known` are the tiles that the K loop gave, and
    the scalars. Along each axis, the elements from `ends` on are padding."""

    def __init__(
        self,
        needed: Mapping[Use, list[Use]],
        known: Mapping[Use, Value],
        origin: tiles.Origin,
        ends: tiles.Origin,
        shape: Point,
    ) -> None:
        self._needed = needed
        self._origin = origin
        self._shape = shape
        self._ends = ends
        self._tiles = dict(known)

    def tile(self, root: Use) -> Value:
        """Emits it and all that it needs, unless that has been done."""

        def missing(use: Use) -> list[Use]:
            return [] if use in self._tiles else self._needed[use]

        for use in depth_first([root], missing):
            if use not in self._tiles:
                with use.value.location:
                    self._emit(use)
        return self._tiles[root]

    def store(self, tile: Value, result: Use, destination: Value) -> None:
        """`tile` stands for `result`."""
        indices = [self._origin[axis] for axis in result.axes]
        dims = tuple(tiles.RESULT_DIMS[axis] for axis in result.axes)
        Store.emit([tile, destination, *indices], dims=dims)

    def _emit(self, use: Use) -> None:
        op: Any = use.value.owner
        match op:
            case ir.Block():
                self._tiles[use] = tiles.load(use, self._origin, self._shape)
            case Transpose() | Broadcast():
                source = self._tiles[self._needed[use][0]]
                self._tiles[use] = source if is_tile(source) else tiles.splat(source, self._shape)
            case Iota():
                self._tiles[use] = self._iota(use.axes[op.axis])
            case arith.ConstantOp():
                scalar = op.attributes["value"].get_splat_value()
                constant = arith.ConstantOp(scalar.type, scalar).result
                self._tiles[use] = tiles.splat(constant, self._shape)
            case _:
                operands = [self._tiles[operand] for operand in self._needed[use]]
                types = [tile_type(self._shape, element_of(result)) for result in op.results]
                for result, tile in zip(op.results, recreate(op, operands, types), strict=True):
                    self._tiles[Use(result, use.axes)] = tile

    def _iota(self, axis: str) -> Value:
        if axis == BATCH:
            return tiles.splat(self._origin[axis], self._shape)
        return tiles.counting(self._origin[axis], tiles.RESULT_DIMS[axis], self._shape)
