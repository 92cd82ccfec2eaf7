"""Index arithmetic written with Python's operators, which emit `arith` ops or fold constants."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from mlir import ir
from mlir.dialects import arith

from gemmc.dialect.ir.definition import Value

_POOL: ContextVar[tuple[ir.Block, dict[ir.Attribute, Value]] | None] = ContextVar(
    "constants", default=None
)


class Int:
    """An integer of 32 or 64 bits. Division and shifts are unsigned, comparisons signed."""

    __slots__ = ("bits", "term")

    def __init__(self, term: Value | int, bits: int = 32) -> None:
        self.term = term
        self.bits = bits

    @property
    def value(self) -> Value:
        if not isinstance(self.term, int):
            return self.term
        half = 1 << (self.bits - 1)
        wrapped = (self.term + half) % (2 * half) - half
        type_ = integer_type(self.bits)
        return emit_constant(ir.IntegerAttr.get(type_, wrapped), type_)

    def is_constant(self, number: int) -> bool:
        return isinstance(self.term, int) and self.term == number

    def __add__(self, other: Int | int) -> Int:
        return self._commutative(other, arith.AddIOp, operator.add, identity=0)

    def __sub__(self, other: Int | int) -> Int:
        return self._apply(other, arith.SubIOp, operator.sub, identity=0)

    def __mul__(self, other: Int | int) -> Int:
        if self.is_constant(0) or self._coerce(other).is_constant(0):
            return Int(0, self.bits)
        return self._commutative(other, arith.MulIOp, operator.mul, identity=1)

    def __floordiv__(self, other: Int | int) -> Int:
        return self._apply(other, arith.DivUIOp, operator.floordiv, identity=1)

    def __mod__(self, other: Int | int) -> Int:
        if self._coerce(other).is_constant(1):
            return Int(0, self.bits)
        return self._apply(other, arith.RemUIOp, operator.mod)

    def __lshift__(self, other: Int | int) -> Int:
        return self._apply(other, arith.ShLIOp, operator.lshift, identity=0)

    def __and__(self, other: Int | int) -> Int:
        if self._coerce(other).is_constant(0):
            return Int(0, self.bits)
        return self._apply(other, arith.AndIOp, operator.and_)

    def __or__(self, other: Int | int) -> Int:
        return self._commutative(other, arith.OrIOp, operator.or_, identity=0)

    def __xor__(self, other: Int | int) -> Int:
        return self._commutative(other, arith.XOrIOp, operator.xor, identity=0)

    def __lt__(self, other: Int | int) -> Value:
        return self._compare(other, arith.CmpIPredicate.slt)

    def __le__(self, other: Int | int) -> Value:
        return self._compare(other, arith.CmpIPredicate.sle)

    def __gt__(self, other: Int | int) -> Value:
        return self._compare(other, arith.CmpIPredicate.sgt)

    def equals(self, other: Int | int) -> Value:
        return self._compare(other, arith.CmpIPredicate.eq)

    def ceildiv(self, divisor: Int | int) -> Int:
        return (self + (divisor - 1)) // divisor

    def min(self, other: Int | int) -> Int:
        return self._apply(other, arith.MinSIOp, min)

    def max(self, other: Int | int) -> Int:
        return self._apply(other, arith.MaxSIOp, max)

    def where(self, condition: Value, otherwise: Int | int) -> Int:
        chosen = arith.SelectOp(condition, self.value, self._coerce(otherwise).value)
        return Int(chosen.result, self.bits)

    def wide(self) -> Int:
        """The same non-negative number in 64 bits."""
        if isinstance(self.term, int):
            return Int(self.term, 64)
        return Int(arith.ExtUIOp(integer_type(64), self.term).result, 64)

    def narrow(self, bits: int) -> Int:
        return Int(arith.TruncIOp(integer_type(bits), self.value).result, bits)

    def _coerce(self, other: Int | int) -> Int:
        return other if isinstance(other, Int) else Int(other, self.bits)

    def _commutative(
        self, other: Int | int, op: Any, fold: Callable[[int, int], int], identity: int
    ) -> Int:
        if self.is_constant(identity):
            return self._coerce(other)
        return self._apply(other, op, fold, identity)

    def _apply(
        self,
        other: Int | int,
        op: Any,
        fold: Callable[[int, int], int],
        identity: int | None = None,
    ) -> Int:
        right = self._coerce(other)
        if identity is not None and right.is_constant(identity):
            return self
        if isinstance(self.term, int) and isinstance(right.term, int):
            return Int(fold(self.term, right.term), self.bits)
        return Int(op(self.value, right.value).result, self.bits)

    def _compare(self, other: Int | int, predicate: Any) -> Value:
        condition: Value = arith.CmpIOp(predicate, self.value, self._coerce(other).value).result
        return condition


def integer_type(width: int) -> ir.Type:
    return ir.IntegerType.get_signless(width)


def i32() -> ir.Type:
    return integer_type(32)


def both(first: Value, second: Value) -> Value:
    condition: Value = arith.AndIOp(first, second).result
    return condition


@contextmanager
def shared_constants(entry: ir.Block) -> Iterator[None]:
    """Emits each constant once, at the start of `entry`. They would be a third of a kernel."""
    token = _POOL.set((entry, {}))
    try:
        yield
    finally:
        _POOL.reset(token)


def emit_constant(value: ir.Attribute, type_: ir.Type) -> Value:
    pool = _POOL.get()
    if pool is None:
        return _create(value, type_, None)
    entry, known = pool
    if (found := known.get(value)) is None:
        found = known[value] = _create(value, type_, ir.InsertionPoint.at_block_begin(entry))
    return found


def _create(value: ir.Attribute, type_: ir.Type, place: ir.InsertionPoint | None) -> Value:
    attributes = {"value": value}
    return ir.Operation.create("arith.constant", [type_], attributes=attributes, ip=place).result
