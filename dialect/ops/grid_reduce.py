"""Tile-level ops that reduce across tiles. What one launch stores, only a later one may read."""

from __future__ import annotations

from collections.abc import Hashable
from typing import cast

from mlir import ir

from gemmc.dialect.ir.definition import I1, I32, Attribute, Op, Operand, Result, Value
from gemmc.dialect.ir.elements import element_of, shape_of
from gemmc.dialect.ops.tile_checks import GLOBAL, UNSHARED_TILE, check_between, result_of
from gemmc.dialect.ops.tile_reduce import KINDS, check_reducible

# On a function: the name of the kernel of which it is one launch. Launches run in the IR's order.
LAUNCH_OF = "gemm.launch_of"
# On a launch without a product: the digits of the accumulator's layout, which its tiles follow.
FOLLOWS = "gemm.follows"
# Extents leave this much room below 2^31, for chunks that reach past the edge.
MAX_CHUNK_STEP = 2**15


def formula_of(value: Value) -> Hashable:
    """Equal for values that copies of one function compute alike from their arguments."""
    op = value.owner
    if isinstance(op, ir.Block):
        return ir.BlockArgument(value).arg_number
    attributes = (op.attributes[name] for name in op.attributes)
    return op.name, *attributes, *map(formula_of, op.operands)


class Partials(Op, name="gemm.partials"):
    """A buffer in the workspace: `count` partial results, each a matrix, for each batch.

    %p = "gemm.partials"(%batches, %count, %rows, %columns) {number = 0}
        : (i32, i32, i32, i32) -> memref<?x?x?xf32, strided<[?, ?, 1]>>

    All those of a kernel that have one `number` are the same buffer. The host must be able to work
    out the sizes.
    """

    batches = Operand(I32)
    count = Operand(I32)
    rows = Operand(I32)
    columns = Operand(I32)
    number = Attribute(int)
    result = Result(GLOBAL)

    def check(self) -> None:
        if len(shape_of(self.result)) != 3:
            raise self.error(f"gives a memref of rank 3, not {self.result.type}")


class GridReduce(Op, name="gemm.grid_reduce"):
    """The tile at `row` and `column` of the sum, maximum or minimum of a batch's partials.

    %t = "gemm.grid_reduce"(%p, %count, %batch, %row, %zero) {kind = "sum"} : ...

    It sees what every tile has stored there, so gemm-split-launches puts it in a later launch.
    It reduces the first `count` partials, in a fixed order.
    """

    source = Operand(result_of("gemm.partials"))
    count = Operand(I32)
    batch = Operand(I32)
    row = Operand(I32)
    column = Operand(I32)
    kind = Attribute(str, among=KINDS)
    result = Result(UNSHARED_TILE)

    @property
    def partials(self) -> Partials:
        return cast(Partials, self.source.owner)

    def check(self) -> None:
        check_reducible(self, self.result)
        if element_of(self.result) != element_of(self.source):
            raise self.error(f"takes {element_of(self.result)} from {self.source.type}")


class Chunk(Op, name="gemm.chunk"):
    """The run of partials that this tile lies in, of the `count` along an axis of the tile loop.

    %first, %width = "gemm.chunk"(%count) {axis = 2, size = 128, unit = 2} : (i32) -> (i32, i32)

    A partial stands for `size` batches, rows or columns. The host chooses a `width` at which the
    workspace fits: `count`, or else a multiple of `unit`. It repeats a launch that uses `first`
    for each chunk in turn.
    """

    count = Operand(I32)
    axis = Attribute(int, among=range(3))
    size = Attribute(int, among=range(1, MAX_CHUNK_STEP + 1))
    unit = Attribute(int, 1)
    first = Result(I32)
    width = Result(I32)

    def check(self) -> None:
        check_between(self, "unit", 1, MAX_CHUNK_STEP // self.size)


class Accumulate(Op, name="gemm.accumulate"):
    """A tensor whose direct stores, if `condition` holds, join what an earlier launch left there.

    %view = "gemm.accumulate"(%p, %is_later) {kind = "sum"} : (memref<...>, i1) -> memref<...>
    """

    source = Operand(GLOBAL)
    condition = Operand(I1)
    kind = Attribute(str, among=KINDS)
    result = Result(source)
    is_view = True

    def check(self) -> None:
        check_reducible(self, self.source)
