"""Tile-level ops that work on windows of a tile's elements, and give one element for each.

A value that has one element for each window lives in the `coarsened` form of the finer value's
layout: every thread that held a part of a window holds the window's element. A result may also
take the `dealt` form of that, in which only one lane does.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from mlir import ir

from gemmc.dialect.hardware.layouts import COLUMN, ROW, Point, RegisterLayout
from gemmc.dialect.hardware.targets import WARP_SIZE
from gemmc.dialect.ir.definition import I32, Attribute, Op, Operand, Operands, Result, Value
from gemmc.dialect.ir.elements import dtype_of_value, element_of, shape_of
from gemmc.dialect.ir.types import layout_of, register_layout, tile_shape
from gemmc.dialect.ops.tile_checks import REGISTER_TILE, UNSHARED_TILE, check_between, result_of

SUM, MAX, MIN, LOG_SUM_EXP = "sum", "max", "min", "logsumexp"
KINDS = (SUM, MAX, MIN, LOG_SUM_EXP)
# For floats, and for integers. A NaN wins a maximum or a minimum.
_COMBINERS = {
    SUM: ("arith.addf", "arith.addi"),
    MAX: ("arith.maximumf", "arith.maxsi"),
    MIN: ("arith.minimumf", "arith.minsi"),
}
REDUCIBLE = ("f32", "f64", "i32", "i64")


def combine(kind: str, first: Value, second: Value) -> Value:
    """One step of a reduction, on tiles or on scalars."""
    if kind == LOG_SUM_EXP:
        return log_sum_exp(
            [first, second], partial(_apply, "math.exp"), partial(_apply, "math.log")
        )
    return _apply(_COMBINERS[kind][isinstance(element_of(first), ir.IntegerType)], first, second)


def fold(kind: str, values: Sequence[Value]) -> Value:
    """As a tree, whose steps overlap and whose rounding errors grow slowly."""
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return combine(kind, fold(kind, values[:half]), fold(kind, values[half:]))


def log_sum_exp(
    values: Sequence[Value], exp: Callable[[Value], Value], log: Callable[[Value], Value]
) -> Value:
    top = fold(MAX, values)
    total = fold(SUM, [exp(_apply("arith.subf", value, top)) for value in values])
    # An infinite top makes the total NaN, and is itself the answer.
    return _apply("arith.maxnumf", _apply("arith.addf", top, log(total)), top)


def _apply(name: str, *operands: Value) -> Value:
    return ir.Operation.create(name, [operands[0].type], list(operands)).result


def window_between(fine: Value, coarse: Value) -> Point:
    """The elements of `fine` that one element of `coarse` stands for."""
    (rows, columns), (down, across) = tile_shape(fine), tile_shape(coarse)
    return rows // down, columns // across


def check_reducible(op: Op, tile: Value) -> None:
    if dtype_of_value(tile).name not in REDUCIBLE:
        raise op.error(f"cannot reduce {element_of(tile)}; the types are {', '.join(REDUCIBLE)}")


def _check_windows(op: Op, fine: Value, coarse: Value) -> None:
    if element_of(fine) != element_of(coarse):
        raise op.error(f"keeps the element type, but has {fine.type} and {coarse.type}")
    large, small = tile_shape(fine), tile_shape(coarse)
    if large[ROW] % small[ROW] or large[COLUMN] % small[COLUMN]:
        raise op.error(f"cannot cut a tile of {list(large)} into {list(small)} equal windows")
    layout, window = layout_of(fine), window_between(fine, coarse)
    if isinstance(layout, RegisterLayout) and not layout.has_windows(window):
        raise op.error(f"has windows of {list(window)}, which straddle the digits of {fine.type}")
    wanted = [layout.coarsened(window) if isinstance(layout, RegisterLayout) else None]
    if wanted[0] and coarse == op.results[0]:
        wanted.append(wanted[0].dealt())
    if layout_of(coarse) not in wanted:
        raise op.error(f"moves no window to other threads, so {coarse.type} has the wrong layout")


class Pick(Op, name="gemm.pick"):
    """The element at `offset` in each window. The two shapes give the window's.

    %odd = "gemm.pick"(%x) {offset = array<i64: 0, 1>} : (tensor<16x64xf32>) -> tensor<16x32xf32>
    """

    source = Operand(UNSHARED_TILE)
    offset = Attribute(tuple)
    result = Result(UNSHARED_TILE)

    def check(self) -> None:
        _check_windows(self, self.source, self.result)
        window = window_between(self.source, self.result)
        if len(self.offset) != 2 or any(not 0 <= self.offset[d] < window[d] for d in (ROW, COLUMN)):
            raise self.error(f"has offset {list(self.offset)}, outside a window of {list(window)}")
        if layout_of(self.source) and register_layout(self.source).warps_within(window):
            raise self.error(f"has windows of {list(window)}, which several warps share")


class TileReduce(Op, name="gemm.tile_reduce"):
    """The sum, maximum, minimum or logsumexp of each window. The two shapes give the window's.

    %top = "gemm.tile_reduce"(%x, %columns) {kind = "max", dims = array<i64: 1>}
        : (tensor<128x256xf32>, i32) -> tensor<128x2xf32>

    Along each of `dims`, the elements from its entry of `ends` on are padding, and do not count.
    """

    source = Operand(UNSHARED_TILE)
    ends = Operands(I32)
    dims = Attribute(tuple)
    kind = Attribute(str, among=KINDS)
    result = Result(UNSHARED_TILE)

    def check(self) -> None:
        _check_windows(self, self.source, self.result)
        check_reducible(self, self.source)
        if self.dims not in ((), (ROW,), (COLUMN,), (ROW, COLUMN)):
            raise self.error(f"has dims {list(self.dims)}; they are 0, 1, both in order, or none")
        if len(self.ends) != len(self.dims):
            raise self.error(f"has {len(self.ends)} ends for {len(self.dims)} dims")


class Repeat(Op, name="gemm.repeat"):
    """Fills each window with one element. No data moves.

    %scales = "gemm.repeat"(%top) : (tensor<128x2xf32>) -> tensor<128x256xf32>
    """

    source = Operand(UNSHARED_TILE)
    result = Result(UNSHARED_TILE)

    def check(self) -> None:
        _check_windows(self, self.result, self.source)


class CtaReduce(Op, name="gemm.cta_reduce", pure=False):
    """Reduces, element by element, the tiles of the warps whose numbers differ only in the bits of
    `warps`. Each gets the result. All the warps of a consumer group must come here.

    %all = "gemm.cta_reduce"(%own, %scratch) {kind = "max", warps = 7} : ...

    `scratch` has a row of bytes for each warp of each consumer group.
    """

    source = Operand(REGISTER_TILE)
    scratch = Operand(result_of("gemm.shared"))
    kind = Attribute(str, among=KINDS)
    warps = Attribute(int)
    result = Result(source)

    def check(self) -> None:
        check_reducible(self, self.source)
        rows, columns = tile_shape(self.source)
        _check_across_warps(self, rows * columns * dtype_of_value(self.source).bytes)


class CtaExchange(Op, name="gemm.cta_exchange", pure=False):
    """The tile of the warp whose number differs in the bits of `warps`.

    %theirs = "gemm.cta_exchange"(%own, %scratch) {warps = 2} : ...

    It is called as `gemm.cta_reduce` is, but takes as many turns through `scratch` as it needs.
    """

    source = Operand(REGISTER_TILE)
    scratch = Operand(result_of("gemm.shared"))
    warps = Attribute(int)
    result = Result(source)

    def check(self) -> None:
        _check_across_warps(self, WARP_SIZE * dtype_of_value(self.source).bytes)


def _check_across_warps(op: CtaReduce | CtaExchange, size: int) -> None:
    """Each warp passes `size` bytes at a time."""
    if register_layout(op.source).warp:
        raise op.error("takes one warp's tile; this one has warp digits")
    if str(element_of(op.scratch)) != "i8":
        raise op.error(f"needs the bytes of a 'gemm.shared', not {op.scratch.type}")
    _, warps, room = shape_of(op.scratch)
    check_between(op, "warps", 1, warps - 1)
    if size > room:
        raise op.error(f"passes {size} bytes through a row of {room}")
