from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from mlir import ir
from mlir.dialects import arith, gpu

from gemmc.dialect.attributes import write
from gemmc.dialect.config import Config
from gemmc.dialect.definition import Value
from gemmc.dialect.elements import element_type
from gemmc.dialect.indexing import (
    Use,
    argument_behind,
    body_of,
    operand_uses,
    product_of,
    result_uses,
    uses_in_order,
)
from gemmc.dialect.integers import Int, i32
from gemmc.dialect.layouts import COLUMN, ROW
from gemmc.dialect.problem_ops import Broadcast, Iota, Matmul, Transpose
from gemmc.dialect.records import to_record
from gemmc.dialect.settings import SIGNATURE, config_of, target_of
from gemmc.dialect.shapes import alignments, hinted_sizes, signature_of
from gemmc.dialect.structure import loop
from gemmc.dialect.summary import describe
from gemmc.dialect.tile_ops import FIXED, Extent, ForEachTile, Load, Mma, Range, Splat, Store
from gemmc.dialect.tile_types import global_type, is_tile, tile_type
from gemmc.dialect.workload import BATCH, K, M, N
from gemmc.passes.base import Pass
from gemmc.passes.planning import plan
from gemmc.passes.rewriting import erase_unused, recreate

# The tile dimension of each problem axis: in the result, the left operand and the right one.
_RESULT_DIMS = {BATCH: FIXED, M: ROW, N: COLUMN}
_OPERAND_DIMS = ({BATCH: FIXED, M: ROW, K: COLUMN}, {BATCH: FIXED, K: ROW, N: COLUMN})


@dataclass(frozen=True)
class Tile(Pass):
    """Turns the problem into a sequential kernel with a loop over tiles and a loop over K.

    Before:  return relu(matmul(x, transpose(w)))
    After:   for_each_tile (batch, row, column):
               acc = for step: mma(load x[row, k], load w[column, k], acc)
               store relu(acc), result[row, column]

    Results become trailing arguments. Transposes and broadcasts disappear into the `dims` of the
    loads and stores.
    """

    name = "gemm-tile"

    def run_on_function(self, function: ir.OpView) -> None:
        if product_of(function) is None:
            return
        config = config_of(function)
        plan(describe(function), hinted_sizes(function), target_of(function), config.to_dict())
        write(function, SIGNATURE, to_record(signature_of(function)))
        aligns = alignments(function)

        block = body_of(function)
        *problem_ops, terminator = block
        results = result_uses(function)
        destinations = [
            Use(block.add_argument(global_type(use.value), function.location), use.axes)
            for use in results
        ]
        # The uses are found while the arguments still have the types that the analysis reads.
        sources = [use for use in uses_in_order(results, shapes=True) if _is_argument(use)]
        needed = {use: operand_uses(use) for use in uses_in_order(results)}
        for argument in block.arguments:
            if is_tile(argument):
                argument.set_type(global_type(argument))

        with ir.InsertionPoint(terminator):
            extents = _extents([*sources, *destinations])
            tiles = ForEachTile.emit(
                [extents[axis].value for axis in (BATCH, M, N)], tile=config.tile[:2]
            )
            body = tiles.regions[0].blocks.append(i32(), i32(), i32())
            ir.Operation.create("func.return")
        with ir.InsertionPoint(body):
            tiler = _Tiler(config, needed, extents[K], list(body.arguments))
            tiler.store(results, destinations)
            gpu.YieldOp([])

        for op in reversed([*problem_ops, terminator]):
            op.erase()
        erase_unused(function)
        _declare_arguments(function, aligns)


def _is_argument(use: Use) -> bool:
    return isinstance(use.value.owner, ir.Block)


def _extents(arguments: list[Use]) -> dict[str, Int]:
    extents: dict[str, Int] = {}
    for value, axes in arguments:
        for dim, axis in enumerate(axes):
            if axis not in extents:
                extents[axis] = Int(Extent.emit([value], [i32()], dim=dim).result)
    return {BATCH: Int(1)} | extents


def _declare_arguments(function: ir.OpView, aligns: list[int]) -> None:
    types = [argument.type for argument in body_of(function).arguments]
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(types, []))
    write(function, "arg_attrs", [{"gemm.align": align} if align else {} for align in aligns])
    if "res_attrs" in function.attributes:
        del function.attributes["res_attrs"]


class _Tiler:
    """Emits one tile of each value that the results need."""

    def __init__(
        self, config: Config, needed: dict[Use, list[Use]], depth: Int, origin: list[Value]
    ) -> None:
        self._config = config
        self._needed = needed
        self._depth = depth
        self._origin = dict(zip((BATCH, M, N), origin, strict=True))
        self._tiles: dict[Use, Value] = {}

    def store(self, results: list[Use], destinations: list[Use]) -> None:
        # The product comes first, so that all that follows its loop is the epilogue.
        uses = [use for use in self._needed if K not in use.axes]
        for use in sorted(uses, key=lambda use: not isinstance(use.value.owner, Matmul)):
            if use not in self._tiles:
                with use.value.location:
                    self._emit(use)
        for use, destination in zip(results, destinations, strict=True):
            indices = [self._origin[axis] for axis in use.axes]
            dims = tuple(_RESULT_DIMS[axis] for axis in use.axes)
            Store.emit([self._tiles[use], destination.value, *indices], dims=dims)

    def _emit(self, use: Use) -> None:
        op: Any = use.value.owner
        match op:
            case ir.Block() if isinstance(use.value.type, ir.MemRefType):
                self._tiles[use] = _load(use, self._origin, _RESULT_DIMS, self._config.tile[:2])
            case ir.Block():
                self._tiles[use] = use.value
            case Matmul():
                self._tiles[use] = self._product(use)
            case Transpose() | Broadcast():
                source = self._tiles[self._needed[use][0]]
                self._tiles[use] = source if is_tile(source) else self._splat(source)
            case Iota():
                self._tiles[use] = self._iota(use.axes[op.axis])
            case arith.ConstantOp() if is_tile(use.value):
                scalar = op.attributes["value"].get_splat_value()
                self._tiles[use] = self._splat(arith.ConstantOp(scalar.type, scalar).result)
            case _:
                operands = [self._tiles[operand] for operand in self._needed[use]]
                types = [self._type(r.type) if is_tile(r) else r.type for r in op.results]
                for result, tile in zip(op.results, recreate(op, operands, types), strict=True):
                    self._tiles[Use(result, use.axes)] = tile

    def _product(self, use: Use) -> Value:
        rows, columns, depth = self._config.tile
        operands = [argument_behind(operand) for operand in self._needed[use]]

        def k_step(step: Int, carried: list[Value]) -> list[Value]:
            origin = self._origin | {K: (step * depth).value}
            shapes = ((rows, depth), (depth, columns))
            tiles = list(map(_load, operands, (origin, origin), _OPERAND_DIMS, shapes))
            return [Mma.emit([*tiles, *carried], [carried[0].type], atom=self._config.atom).result]

        zeros = self._splat(arith.ConstantOp(element_type(use.value.type), 0.0).result)
        total: Value = loop(Int(0), self._depth.ceildiv(depth), Int(1), [zeros], k_step).result
        return total

    def _iota(self, axis: str) -> Value:
        if axis == BATCH:
            return self._splat(self._origin[axis])
        return Range.emit([self._origin[axis]], [self._type(i32())], dim=_RESULT_DIMS[axis]).result

    def _splat(self, scalar: Value) -> Value:
        return Splat.emit([scalar], [self._type(scalar.type)]).result

    def _type(self, like: ir.Type) -> ir.Type:
        return tile_type(self._config.tile[:2], element_type(like))


def _load(
    use: Use, origin: dict[str, Value], dims: dict[str, int], shape: tuple[int, int]
) -> Value:
    return Load.emit(
        [use.value, *(origin[axis] for axis in use.axes)],
        [tile_type(shape, element_type(use.value.type))],
        dims=tuple(dims[axis] for axis in use.axes),
    ).result
