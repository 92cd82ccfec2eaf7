"""One tile of each value that the results need, beyond the product."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mlir import ir
from mlir.dialects import arith

from gemmc.dialect.definition import Value
from gemmc.dialect.elements import element_of
from gemmc.dialect.indexing import Use
from gemmc.dialect.layouts import Point
from gemmc.dialect.problem_ops import Broadcast, Iota, Matmul, Transpose
from gemmc.dialect.tile_ops import Store
from gemmc.dialect.tile_types import is_tile, tile_type
from gemmc.dialect.workload import BATCH
from gemmc.passes.rewriting import recreate
from gemmc.passes.tiling import tiles


class EpilogueTiler:
    """`needed` holds each use with its operands, operands first. `scalars` are already emitted."""

    def __init__(
        self,
        needed: Mapping[Use, list[Use]],
        scalars: Mapping[Value, Value],
        origin: tiles.Origin,
        shape: Point,
    ) -> None:
        self._needed = needed
        self._origin = origin
        self._shape = shape
        self._tiles = {Use(value, ()): scalar for value, scalar in scalars.items()}

    def emit(self, product: Value, results: list[Use], destinations: list[Use]) -> None:
        for use in self._needed:
            if isinstance(use.value.owner, Matmul):
                self._tiles[use] = product
            elif use not in self._tiles:
                with use.value.location:
                    self._emit(use)
        for use, destination in zip(results, destinations, strict=True):
            indices = [self._origin[axis] for axis in use.axes]
            dims = tuple(tiles.RESULT_DIMS[axis] for axis in use.axes)
            Store.emit([self._tiles[use], destination.value, *indices], dims=dims)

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
