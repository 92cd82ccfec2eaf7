"""Small builders for ops on tiles."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from mlir import ir
from mlir.dialects import arith

from gemmc.dialect.analysis.axes import Use
from gemmc.dialect.analysis.operand_chains import Scaling
from gemmc.dialect.hardware.layouts import COLUMN, ROW, Point
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import dtype_of_value, element_of
from gemmc.dialect.ir.index_builder import Int, i32
from gemmc.dialect.ir.types import is_tile, tile_shape, tile_type
from gemmc.dialect.ops.problem import Convert
from gemmc.dialect.ops.tile import FIXED, Gather, Load, Range, Splat
from gemmc.dialect.plan.workload import BATCH, WHOLE, K, M, N
from gemmc.runtime.dtypes import DTYPES

# Where a tile starts, by problem axis. One that spans groups has a tile of them for its batch.
Origin = Mapping[str, Value]
RESULT_DIMS = {BATCH: FIXED, M: ROW, N: COLUMN}


def element_named(dtype: str) -> ir.Type:
    return ir.Type.parse(DTYPES[dtype].mlir)


def splat(scalar: Value, shape: Point) -> Value:
    return Splat.emit([scalar], [tile_type(shape, scalar.type)]).result


def filled(number: float, dtype: str, shape: Point) -> Value:
    if DTYPES[dtype].kind == "unsigned":
        # `arith` has only signless constants.
        return convert(filled(number, "i32", shape), dtype)
    value = float(number) if DTYPES[dtype].kind == "float" else number
    return splat(arith.ConstantOp(element_named(dtype), value).result, shape)


def counting(start: Value, dim: int, shape: Point) -> Value:
    return Range.emit([start], [tile_type(shape, i32())], dim=dim).result


def convert(tile: Value, dtype: str) -> Value:
    if dtype_of_value(tile).name == dtype:
        return tile
    return Convert.emit([tile], [tile_type(tile_shape(tile), element_named(dtype))]).result


def fusable(op: Any, lhs: Value, rhs: Value) -> Value:
    """A float multiply or add that may become part of one FMA."""
    result: Value = op(lhs, rhs, fastmath=arith.FastMathFlags.contract)
    return result


def gather(memory: Value, indices: Sequence[Value]) -> Value:
    """Some of the indices are tiles; a scalar serves every element."""
    shape = tile_shape(next(filter(is_tile, indices)))
    spread = [index if is_tile(index) else splat(index, shape) for index in indices]
    return Gather.emit([memory, *spread], [tile_type(shape, element_of(memory))]).result


def load(use: Use, origin: Origin, shape: Point) -> Value:
    """The part of an argument that lies under a tile of the result."""
    indices, dims = [origin[axis] for axis in use.axes], [RESULT_DIMS[axis] for axis in use.axes]
    return _load(use.value, indices, dims, shape)


def load_factor(
    factor: Use, scaling: Scaling, origin: Origin, shape: Point, **attributes: int
) -> Value:
    """Scales or zeros, in f32, for a tile that lies within one block along K."""
    indices, dims, outer_block = [], [], 1
    for axis in factor.axes:
        block = scaling.block.get(axis, 1)
        if block == WHOLE or axis == K:
            indices.append(Int(0).value if block == WHOLE else (Int(origin[K]) // block).value)
            dims.append(FIXED)
        else:
            start = Int(scaling.start) if scaling.start and axis != BATCH else Int(0)
            indices.append((Int(origin[axis]) + start).value)
            dims.append(RESULT_DIMS[axis])
            outer_block = max(outer_block, block)
    return convert(_load(factor.value, indices, dims, shape, outer_block, **attributes), "f32")


def _load(
    memory: Value,
    indices: list[Value],
    dims: list[int],
    shape: Point,
    block: int = 1,
    granule: int | None = None,
    staged: int | None = None,
) -> Value:
    def of_each_element(start: Value, dim: int) -> Value:
        counted = counting(start, dim, shape)
        return arith.divui(counted, filled(block, "i32", shape)) if block > 1 else counted

    if any(map(is_tile, indices)):
        pairs = zip(indices, dims, strict=True)
        return gather(memory, [i if dim == FIXED else of_each_element(i, dim) for i, dim in pairs])
    return Load.emit(
        [memory, *indices],
        [tile_type(shape, element_of(memory))],
        dims=tuple(dims),
        block=block if block > 1 else None,
        granule=granule if block > 1 else None,
        staged=staged,
    ).result
