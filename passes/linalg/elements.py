"""Emits a scalar expression as elementwise ops on the kernel's tensors."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from mlir import ir

from gemmc.dialect.evaluator.elementwise import RULES
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import NARROW_FLOATS, element_of
from gemmc.dialect.ir.index_builder import integer_type
from gemmc.dialect.ops.problem import Broadcast, Iota
from gemmc.dialect.plan.workload import WHOLE
from gemmc.passes.linalg.kernel import (
    Fused,
    Port,
    Scope,
    cast,
    constant,
    create,
    like,
    without_index,
)
from gemmc.passes.linalg.labels import ONE, Label, Labels, Size, blocks_of, coarsened
from gemmc.passes.linalg.ops import integer_of, is_tensor
from gemmc.passes.linalg.remarks import Declined
from gemmc.passes.linalg.terms import Apply, Constant, Position, Read, Term
from gemmc.runtime.dtypes import FP8_TYPES

_INDEX_CASTS = {"arith.index_cast": "arith.extsi", "arith.index_castui": "arith.extui"}
_AT_MOST = 5  # The predicate `ole` of `arith.cmpf`.


class Elements:
    """Emits values in the shape of `shape`, or only scalars without one. An index is an `i64`."""

    def __init__(self, scope: Scope, shape: Fused | None) -> None:
        self._scope = scope
        self._shape = shape
        self._emitted: dict[Term, Value] = {}

    def tensor(self, term: Term) -> Value:
        return self.filled(self.emit(term))

    def filled(self, value: Value) -> Value:
        return value if is_tensor(value) else self._broadcast(value, {})

    def emit(self, term: Term) -> Value:
        """A scalar, if no tensor goes into it."""
        if term not in self._emitted:
            self._emitted[term] = self._emit(term)
        return self._emitted[term]

    def spread(self, source: Fused, labels: Labels) -> Value:
        """A value of the kernel, read at `labels`: as it is, or repeated if it was reduced."""
        blocks = blocks_of(labels, self._like.frame)
        if coarsened(labels, blocks) != source.labels:
            raise Declined("it combines elements from different places of the product")
        if source.frame == self._like.frame:
            return source.value
        if WHOLE in blocks.values() and not self._scope.spreads:
            raise Declined("it needs a whole axis reduced first, so the product would run again")
        return self._broadcast(source.value, blocks)

    @property
    def _like(self) -> Fused:
        if self._shape is None:
            raise Declined("a scale must be a scalar, or a tensor that is only loaded")
        return self._shape

    def _emit(self, term: Term) -> Value:
        match term:
            case Read(value) if value in self._scope.fused:
                return self.spread(self._scope.fused[value], term.labels)
            case Read(value) if not is_tensor(value) and (size := self._scope.sizes.number(value)):
                return self._number(term, size)
            case Read(value) if self._scope.is_worth_repeating(value):
                return self._scope.resolve(term, self.emit, self._load)
            case Read():
                return self._load(term)
            case Constant(ir.IntegerAttr(type=ir.IndexType()) as value):
                return constant(integer_of(value) or 0, integer_type(64))
            case Constant(ir.IntegerAttr() | ir.FloatAttr() | ir.BoolAttr() as value):
                return create("arith.constant", [], value.type, value=value)
            case Position(label):
                return self._position(label)
            case Apply():
                return self._apply(term)
        raise Declined("its body is no sum, maximum or minimum of elementwise work")

    def _apply(self, term: Apply) -> Value:
        op: Any = term.result.owner
        if term.name not in RULES and term.name not in _INDEX_CASTS:
            raise Declined(f"'{term.name}' is not an elementwise op of arith or math")
        operands = [self.emit(operand) for operand in term.operands]
        if any(map(is_tensor, operands)):
            operands = list(map(self.filled, operands))
        types = [like(operands[0], without_index(element_of(result))) for result in op.results]
        if term.name in _INDEX_CASTS:
            element: Any = without_index(element_of(term.result))
            name = _INDEX_CASTS[term.name] if element.width >= 64 else "arith.trunci"
            return cast(name, operands[0], element)
        is_rounding = term.name == "arith.truncf" and "roundingmode" not in op.attributes
        narrow = NARROW_FLOATS.get(str(element_of(term.result))) if is_rounding else None
        if narrow and narrow.name in FP8_TYPES and narrow.beyond == "nan":
            return self._nan_beyond(narrow.overflow, operands[0], element_of(term.result))
        attributes = {name: op.attributes[name] for name in op.attributes}
        copy = ir.Operation.create(term.name, types, operands, attributes, loc=op.location)
        return copy.results[ir.OpResult(term.result).result_number]

    def _nan_beyond(self, overflow: float, x: Value, element: ir.Type) -> Value:
        """Converts to NaN beyond the range, as upstream's cast does; `gemm.convert` saturates."""
        limit, nan = (constant(n, element_of(x)) for n in (overflow, math.nan))
        if is_tensor(x):
            limit, nan = self.filled(limit), self.filled(nan)
        operands = [create("math.absf", [x], x.type), limit]
        fits = create("arith.cmpf", operands, like(x, integer_type(1)), predicate=_AT_MOST)
        return cast("gemm.convert", create("arith.select", [fits, x, nan], x.type), element)

    def _load(self, term: Read) -> Value:
        if not is_tensor(term.value):
            self._scope.check_available(term.value)
            return self._scope.kernel.take(Port(term.value, None))
        frame = self._like.frame
        used = {digit.axis for label in term.labels for digit in label}
        used = used or set(self._scope.lone_axes(frame))
        blocks = {axis: n for axis, n in blocks_of(term.labels, frame).items() if axis in used}
        self._scope.check_tensor(term, frame, list(blocks))
        value = self._scope.argument(term, frame, list(blocks))
        return value if blocks == dict.fromkeys(frame, 1) else self._broadcast(value, blocks)

    def _number(self, term: Read, size: Size) -> Value:
        """An integer that the host works out from sizes."""
        element = without_index(term.value.type)
        if size.static is not None:
            return constant(size.static, element)
        if self._scope.whole and size in self._scope.counts:
            count = self._scope.counts[size]
            if count.frame == self._like.frame:
                return cast("arith.extsi", count.value, element)
        if self._scope.whole and not isinstance(term.value.owner, ir.Block):
            raise Declined("it computes with a dynamic size, other than to take a mean")
        return self._load(term)

    def _position(self, label: Label) -> Value:
        index = self.filled(constant(0, integer_type(32))) if not label else None
        for digit in label:
            place = list(self._like.frame).index(digit.axis)
            type_ = like(self._like.value, integer_type(32))
            value = Iota.emit([self._like.value], [type_], axis=place).result
            value = self._by_size("arith.divui", value, digit.stride)
            if digit.span != self._like.frame[digit.axis]:
                value = self._by_size("arith.remui", value, digit.extent)
            value = cast("arith.extui", value, integer_type(64))
            if index is not None:
                outer = self._by_size("arith.muli", index, digit.extent)
                value = create("arith.addi", [outer, value], value.type)
            index = value
        assert index is not None
        return cast("arith.extui", index, integer_type(64))

    def _by_size(self, name: str, value: Value, size: Size) -> Value:
        if size == ONE:
            return value
        if size.static is None or size.static >= 2**31:
            raise Declined("it counts along a dimension that is folded by a dynamic size")
        return create(
            name, [value, self.filled(constant(size.static, element_of(value)))], value.type
        )

    def _broadcast(self, source: Value, blocks: Mapping[str, int]) -> Value:
        """Broadcasts a source that has an entry in `blocks` for each of its dimensions."""
        shape = self._like.value
        dims = tuple(map(list(self._like.frame).index, blocks))
        block = tuple(blocks.values()) if set(blocks.values()) - {1} else None
        type_ = like(shape, element_of(source))
        return Broadcast.emit([source, shape], [type_], dims=dims, block=block).result
