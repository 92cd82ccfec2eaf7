"""Works out which of a block's dynamic sizes are equal, and what its integers are in their terms.

The facts come from ops that are undefined without them: a structured op's operands agree along
each loop, and a reshape keeps the number of elements.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable
from typing import Any

from mlir import ir

from gemmc.dialect.ir.attributes import read
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import shape_of
from gemmc.passes.linalg import ops
from gemmc.passes.linalg.labels import ONE, ZERO, Shape, Size, product
from gemmc.passes.linalg.ops import Structured

# In the order of `arith.cmpi`'s predicates, less the unsigned ones.
_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)


class SizeFacts:
    """A block's sizes. Unless a 1 `stretches`, a broadcast decided at run time is taken for none.

    That is sound for a kernel that takes the function's own arguments, and so checks their sizes.
    """

    def __init__(self, block: ir.Block, stretches: bool) -> None:
        self._stretches = stretches
        self._shapes: dict[Value, Shape] = {}
        self._numbers: dict[Value, Size] = {}
        self._symbols = itertools.count()
        # Each symbol that turned out to be a product of others.
        self._known: dict[int, Size] = {}
        for argument in block.arguments:
            self.shape(argument)
        # An assertion comes before the op that proves it, so it takes a second look.
        for _ in range(2):
            for op in block:
                self.learn(op)

    def shape(self, value: Value) -> Shape:
        """A value's shape: empty for anything but a ranked tensor."""
        if value not in self._shapes:
            sizes = shape_of(value) if ops.is_tensor(value) else ()
            self._shapes[value] = tuple(Size(n) if n >= 0 else self._fresh() for n in sizes)
        return tuple(map(self._resolved, self._shapes[value]))

    def number(self, value: int | Value) -> Size | None:
        """An integer's value. An `i1` is 0 or 1."""
        if isinstance(value, int):
            return Size(value)
        if (constant := ops.constant_integer(value)) is not None:
            return Size(constant)
        return self._resolved(self._numbers[value]) if value in self._numbers else None

    def is_proven(self, op: ir.OpView) -> bool:
        """Whether an op is an assertion that cannot fail."""
        return ops.name_of(op) == "cf.assert" and self.number(op.operands[0]) == ONE

    def equate(self, first: Iterable[Size], second: Iterable[Size]) -> None:
        for pair in zip(first, second, strict=False):
            a, b = map(self._resolved, pair)
            if a == b or min(a.factor, b.factor) < 0:
                continue
            common = a.common(b) if ZERO not in (a, b) else ONE
            a, b = a.over(common) or a, b.over(common) or b
            # The newer symbol goes, so that sizes come to be in terms of the arguments'.
            lone = [s for s in (a, b) if s.factor == 1 and len(s.symbols) == 1]
            if lone:
                dropped = max(lone, key=lambda size: size.symbols)
                self._known[dropped.symbols[0]] = b if dropped is a else a

    def forget(self, op: ir.OpView) -> None:
        """Forgets an op that is about to be erased: its values' identities may be used again."""
        for result in op.results:
            self._shapes.pop(result, None)
            self._numbers.pop(result, None)

    def learn(self, op: Any) -> None:
        if structured := Structured.of(op):
            self._learn_loops(structured)
        elif len(op.results) == 1 and ops.is_tensor(op.results[0]):
            self._learn_shape(op, self.shape(op.results[0]))
        elif len(op.results) == 1 and (number := self._evaluate(op)):
            self._numbers[op.results[0]] = number

    def _learn_loops(self, structured: Structured) -> None:
        extents = structured.extents(self.shape)
        for loop, operand, dim in structured.loop_dimensions():
            self.equate([extents[loop]], [self.shape(operand)[dim]])
        outs = structured.operands[structured.input_count :]
        for result, out in zip(structured.op.results, outs, strict=True):
            self.equate(self.shape(result), self.shape(out))
        for op in () if self._stretches else structured.body:
            if stretch := ops.name_of(op) == "arith.select" and ops.stretched_index(op.results[0]):
                size, loop = stretch
                self.equate(filter(None, [self.number(size)]), [extents[loop]])

    def _learn_shape(self, op: Any, shape: Shape) -> None:
        source = self.shape(op.operands[0]) if len(op.operands) else ()
        match ops.name_of(op):
            case "tensor.cast":
                self.equate(shape, source)
            case "tensor.collapse_shape":
                groups = read(op, "reassociation")
                self.equate(shape, [product(source[dim] for dim in group) for group in groups])
            case "tensor.expand_shape":
                self.equate(shape, map(self._size, ops.mixed_list(op, "output_shape")))
                groups = read(op, "reassociation")
                self.equate(source, [product(shape[dim] for dim in group) for group in groups])
            case "tensor.reshape" if ops.is_tensor(op.operands[0]):
                sizes = op.operands[1].owner
                if ops.name_of(sizes) == "tensor.from_elements":
                    self.equate(shape, map(self._size, sizes.operands))
                self.equate([product(source)], [product(shape)])
            case "tensor.empty" | ops.SLICE as name:
                dynamic = op.sizes if name == ops.SLICE else op.operands
                dims = [dim for dim, n in enumerate(shape_of(op.results[0])) if n < 0]
                self.equate([shape[dim] for dim in dims], map(self._size, dynamic))

    def _evaluate(self, op: Any) -> Size | None:
        name, type_ = ops.name_of(op), str(op.results[0].type)
        if type_ not in ("index", "i64", "i1") or not name.startswith(("arith.", "tensor.dim")):
            return None
        numbers = [self.number(operand) for operand in op.operands]
        match name, numbers:
            case "tensor.dim", [_, Size(dim, ())] if 0 <= dim < len(self.shape(op.operands[0])):
                return self.shape(op.operands[0])[dim]
            case "arith.select", [Size(holds, ()), then, otherwise]:
                return then if holds else otherwise
            case "arith.cmpi", [Size() as a, Size() as b] if str(op.operands[0].type) != "i1":
                return _compare(read(op, "predicate"), a, b)
            case "arith.ori", _ if type_ == "i1" and ONE in numbers:
                return ONE
            case "arith.andi", [a, b] if a == b:
                return a
            case "arith.extui", [a] if str(op.operands[0].type) == "i1":
                return a
            case _ if type_ == "i1":
                return None
            case "arith.index_cast", [a] if str(op.operands[0].type) != "i1":
                return a
            case "arith.muli", [Size() as a, Size() as b]:
                return a * b
            case "arith.divsi" | "arith.floordivsi", [Size() as a, Size() as b]:
                return a.over(b)
            case "arith.addi", [Size() as a, Size() as b] if a.symbols == b.symbols:
                return Size(a.factor + b.factor) * Size(1, a.symbols)
        return None

    def _size(self, value: int | Value) -> Size:
        """An integer that an op takes as a size, which it must then be."""
        if (number := self.number(value)) is None:
            assert not isinstance(value, int)
            number = self._numbers[value] = self._fresh()
        return number

    def _fresh(self) -> Size:
        return Size(1, (next(self._symbols),))

    def _resolved(self, size: Size) -> Size:
        while not self._known.keys().isdisjoint(size.symbols):
            parts = (self._known.get(symbol, Size(1, (symbol,))) for symbol in size.symbols)
            size = Size(size.factor) * product(parts)
        return size


def _compare(predicate: int, a: Size, b: Size) -> Size | None:
    """The outcome, if it is the same whatever the symbols are."""
    if predicate >= len(_COMPARISONS):
        return None
    if a == b:
        cases = [(0, 0)]
    elif a.static is not None and b.static is not None:
        cases = [(a.static, b.static)]
    elif b.static is not None and b.static <= 0 < a.factor:
        cases = [(0, b.static), (1, b.static)]
    else:
        return None
    outcomes = {_COMPARISONS[predicate](*case) for case in cases}
    return Size(int(outcomes.pop())) if len(outcomes) == 1 else None
