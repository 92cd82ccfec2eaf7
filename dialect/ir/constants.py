"""Emits scalar constants, and shares them within a kernel, a third of whose ops they would be."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from mlir import ir

from gemmc.dialect.ir.definition import Value

_POOL: ContextVar[tuple[ir.Block, dict[ir.Attribute, Value]] | None] = ContextVar(
    "constants", default=None
)


@contextmanager
def shared_constants(entry: ir.Block) -> Iterator[None]:
    """Inside, each constant is emitted once, at the start of `entry`."""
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
