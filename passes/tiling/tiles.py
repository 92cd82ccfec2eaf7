"""Small builders for ops on tiles."""

from __future__ import annotations

from typing import Any

from mlir import ir
from mlir.dialects import arith

from gemmc.dialect.hardware.layouts import COLUMN, ROW, Point
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import dtype_of_value, element_of
from gemmc.dialect.ir.index_builder import Int, i32
from gemmc.dialect.ir.types import is_tile, tile_shape, tile_type
from gemmc.dialect.ops.problem import Convert
from gemmc.dialect.ops.tile import FIXED, Range, Splat
from gemmc.dialect.ops.tile_reduce import Repeat
from gemmc.dialect.plan.workload import BATCH, M, N
from gemmc.runtime.dtypes import DTYPES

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


def upper_half(tile: Value) -> Value:
    """The bf16 of an f32 that it holds exactly. Arithmetic can read that half where it lies."""
    shape = tile_shape(tile)
    bits = arith.shrui(arith.bitcast(tile_type(shape, i32()), tile), filled(16, "i32", shape))
    half = arith.trunci(tile_type(shape, element_named("i16")), bits)
    result: Value = arith.bitcast(tile_type(shape, element_named("bf16")), half)
    return result


def fusable(op: Any, lhs: Value, rhs: Value) -> Value:
    """A float multiply or add that may become part of one FMA."""
    result: Value = op(lhs, rhs, fastmath=arith.FastMathFlags.contract)
    return result


def spread(source: Value, shape: Point) -> Value:
    """A scalar, or a tile with fewer rows or columns, repeated to fill that shape."""
    if not is_tile(source):
        return splat(source, shape)
    if tile_shape(source) == shape:
        return source
    return Repeat.emit([source], [tile_type(shape, element_of(source))]).result


def is_below(indices: Value, end: Int) -> Value:
    """Which of them lie from 0 to `end`. The comparison is unsigned, so that it tests both."""
    limit = splat(end.value, tile_shape(indices))
    inside: Value = arith.cmpi(arith.CmpIPredicate.ult, indices, limit)
    return inside


def zero_unless(condition: Value, tile: Value) -> Value:
    zeros = filled(0, dtype_of_value(tile).name, tile_shape(tile))
    kept: Value = arith.select(condition, tile, zeros)
    return kept
