"""Tile-level ops through which tiles meet. What one launch stores, only a later one may read."""

from __future__ import annotations

from collections.abc import Hashable
from typing import cast

from mlir import ir

from gemmc.dialect.block_ops import check_reduction
from gemmc.dialect.definition import Attribute, Op, Operand, Result, Value
from gemmc.dialect.elements import element_of, shape_of
from gemmc.dialect.tile_rules import check_global, check_indices, check_registers

# On a function: the name of the kernel of which it is one launch. Launches run in the IR's order.
LAUNCH_OF = "gemm.launch_of"
# On a launch without a product: the digits of the accumulator's layout, which its tiles follow.
FOLLOWS = "gemm.follows"


def formula_of(value: Value) -> Hashable:
    """Equal for values that copies of one function compute alike from their arguments."""
    op = value.owner
    if isinstance(op, ir.Block):
        return ir.BlockArgument(value).arg_number
    attributes = (op.attributes[name] for name in op.attributes)
    return op.name, *attributes, *map(formula_of, op.operands)


class Partials(Op, name="gemm.partials"):
    """A buffer in the workspace: `slots` matrices for each batch, one after another.

    %p = "gemm.partials"(%batches, %slots, %rows, %columns) {number = 0}
        : (i32, i32, i32, i32) -> memref<?x?x?xf32, strided<[?, ?, 1]>>

    All those of a kernel that have one `number` are the same buffer. The host must be able to work
    out the sizes.
    """

    batches = Operand()
    slots = Operand()
    rows = Operand()
    columns = Operand()
    number = Attribute(int)
    result = Result()

    def check(self) -> None:
        check_indices(self, *self.operands)
        check_global(self, self.result)
        if len(shape_of(self.result)) != 3:
            raise self.error(f"gives a memref of rank 3, not {self.result.type}")


class Total(Op, name="gemm.total"):
    """The tile at `row` and `column` of the sum, maximum or minimum of one batch's slots.

    %sums = "gemm.total"(%p, %batch, %row, %zero) {kind = "sum"} : (...) -> tensor<128x1xf32>

    It sees what every tile has stored there, so gemm-split-launches puts it in a later launch.
    The slots meet in a fixed order.
    """

    source = Operand()
    batch = Operand()
    row = Operand()
    column = Operand()
    kind = Attribute(str)
    result = Result()

    @property
    def partials(self) -> Partials:
        return cast(Partials, self.source.owner)

    def check(self) -> None:
        if not isinstance(self.source.owner, Partials):
            raise self.error(f"needs the result of a 'gemm.partials', not {self.source.type}")
        check_indices(self, self.batch, self.row, self.column)
        check_registers(self, self.result, "its result", assigned=False)
        check_reduction(self, self.kind, self.result)
        if element_of(self.result) != element_of(self.source):
            raise self.error(f"takes {element_of(self.result)} from {self.source.type}")
