"""Reads any structured op of `linalg`, named or generic, as loops, subscripts and a body."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mlir import ir
from mlir.dialects import linalg

from gemmc.dialect.ir.definition import Value
from gemmc.passes.linalg.labels import ONE, Label, Labels, Shape, Size, extent_of, joined, reshaped
from gemmc.passes.linalg.ops import is_tensor_or_scalar
from gemmc.passes.linalg.remarks import Declined

# A sum of (coefficient, loop) terms, largest coefficient first. No terms is the constant 0, and
# None is any other expression.
Subscript = tuple[tuple[int, int], ...] | None
ShapeOf = Callable[[Value], Shape]


@dataclass(frozen=True)
class Structured:
    """A structured op, whose `operands` are the inputs and then one `outs` for each result."""

    op: ir.OpView
    operands: tuple[Value, ...]
    maps: tuple[tuple[Subscript, ...], ...]
    loop_count: int

    @staticmethod
    def of(op: Any) -> Structured | None:
        """Reads a structured op; None for any other, and for one on memrefs or sparse tensors."""
        if isinstance(op, ir.Block) or not op.operation.name.startswith("linalg."):
            return None
        attribute = linalg.get_indexing_maps(op)
        if attribute is None or not all(map(is_tensor_or_scalar, op.operands)):
            return None
        maps = [each.value for each in attribute]
        subscripts = tuple(tuple(map(_subscript, each.results)) for each in maps)
        return (
            Structured(op, tuple(op.operands), subscripts, maps[0].n_dims) if op.results else None
        )

    @property
    def body(self) -> ir.Block:
        return self.op.regions[0].blocks[0]

    @property
    def input_count(self) -> int:
        return len(self.operands) - len(self.op.results)

    def loops_in(self, position: int) -> list[int]:
        """The loops that an operand varies along, in the order of its dimensions."""
        return [loop for subscript in self.maps[position] for _, loop in subscript or ()]

    def loop_dimensions(self) -> list[tuple[int, Value, int]]:
        """Each (loop, operand, dimension) whose subscript is that loop and nothing else."""
        return [
            (subscript[0][1], operand, dim)
            for operand, subscripts in zip(self.operands, self.maps, strict=True)
            for dim, subscript in enumerate(subscripts)
            if subscript and len(subscript) == 1 and subscript[0][0] == 1
        ]

    def extents(self, shape_of: ShapeOf) -> list[Size]:
        found = {loop: shape_of(operand)[dim] for loop, operand, dim in self.loop_dimensions()}
        return [found[loop] for loop in range(self.loop_count)]

    def reduced_loops(self, result: int) -> list[int]:
        kept = self.loops_in(self.input_count + result)
        return [loop for loop in range(self.loop_count) if loop not in kept]

    def labels(self, position: int, loops: Labels, shape_of: ShapeOf) -> Labels:
        """An operand's labels, given those of the loops."""
        shape = shape_of(self.operands[position])
        pairs = zip(self.maps[position], shape, strict=True)
        return tuple(_label(subscript, loops, size) for subscript, size in pairs)

    def solve(self, position: int, labels: Labels, shape_of: ShapeOf) -> Labels:
        """The loops' labels, given those of an operand that varies along all of them."""
        extents = self.extents(shape_of)
        found: dict[int, Label] = {}
        for subscript, label in zip(self.maps[position], labels, strict=True):
            own = [loop for _, loop in subscript or ()]
            try:
                found.update(zip(own, reshaped((label,), [extents[i] for i in own]), strict=True))
            except Declined:
                raise Declined(_NOT_A_TILING) from None
        loops = tuple(found.get(loop, ()) for loop in range(self.loop_count))
        if list(map(extent_of, loops)) != extents:
            raise Declined("it repeats the product along a new axis")
        if self.labels(position, loops, shape_of) != labels:
            raise Declined(_NOT_A_TILING)
        return loops


_NOT_A_TILING = "an indexing map skips elements or visits them twice"


def _label(subscript: Subscript, loops: Sequence[Label], size: Size) -> Label:
    if subscript is None:
        raise Declined("an indexing map is neither 0 nor a sum of multiples of loops")
    terms = [(coefficient, loops[loop]) for coefficient, loop in subscript if loops[loop]]
    covered = ONE
    for coefficient, label in reversed(terms):
        if Size(coefficient) != covered:
            raise Declined(_NOT_A_TILING)
        covered *= extent_of(label)
    if covered != size:
        raise Declined(_NOT_A_TILING)
    return joined(label for _, label in terms)


def _subscript(expression: ir.AffineExpr) -> Subscript:
    match expression:
        case ir.AffineDimExpr():
            return ((1, expression.position),)
        case ir.AffineConstantExpr(value=0):
            return ()
        case ir.AffineMulExpr(lhs=ir.AffineDimExpr() as loop, rhs=ir.AffineConstantExpr() as by):
            return ((by.value, loop.position),)
        case ir.AffineAddExpr():
            left, right = _subscript(expression.lhs), _subscript(expression.rhs)
            if left is not None and right is not None:
                return tuple(sorted(left + right, reverse=True))
    return None
