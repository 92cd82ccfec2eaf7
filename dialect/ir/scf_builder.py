"""Builds and walks structured control flow."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from mlir import ir
from mlir.dialects import scf

from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.index_builder import Int

T = TypeVar("T")
LoopBody = Callable[[Int, list[Value]], Sequence[Value] | None]
# The unit attribute of an `scf.for` over k-tiles, whose body holds MMAs.
MAINLOOP = "gemm.mainloop"
# That of a mainloop with so few k-tiles that it may become straight code.
SHORT = "gemm.short"


def walk(op: ir.OpView) -> list[ir.OpView]:
    """Every op nested in `op`, each before those nested in it."""
    found: list[ir.OpView] = []

    def visit(nested: ir.Operation) -> ir.WalkResult:
        found.append(nested.opview)
        return ir.WalkResult.ADVANCE

    op.operation.walk(visit, ir.WalkOrder.PRE_ORDER)
    return found[1:]


def find_all(op: ir.OpView, kind: type[T]) -> list[T]:
    return [child for child in walk(op) if isinstance(child, kind)]


def values_read(op: ir.OpView) -> list[Value]:
    """Its operands, and those of the ops in its regions."""
    return [value for each in (op, *walk(op)) for value in each.operands]


def users_of(value: Value) -> list[Any]:
    return [use.owner for use in value.uses]


def terminator_of(block: ir.Block) -> ir.OpView:
    return block.operations[len(block.operations) - 1]


def loop(start: Int, stop: Int, step: Int, initial: Sequence[Value], body: LoopBody) -> Any:
    """Emits an `scf.for`. `body` takes the index and the carried values, and gives the next."""
    op = scf.ForOp(start.value, stop.value, step.value, list(initial))
    with ir.InsertionPoint(op.body):
        scf.YieldOp(list(body(Int(op.induction_variable), list(op.inner_iter_args)) or ()))
    return op


def while_loop(
    initial: Sequence[Value],
    condition: Callable[[list[Value]], Value],
    body: Callable[[list[Value]], Sequence[Value]],
) -> Any:
    """Emits an `scf.while`. Both functions take the carried values, and `body` gives the next."""
    types = [value.type for value in initial]
    op = scf.WhileOp(types, list(initial))
    with ir.InsertionPoint(before := op.before.blocks.append(*types)):
        scf.ConditionOp(condition(list(before.arguments)), list(before.arguments))
    with ir.InsertionPoint(after := op.after.blocks.append(*types)):
        scf.YieldOp(list(body(list(after.arguments))))
    return op


def mainloop(k_tiles: Int, sums: Sequence[Value], body: LoopBody) -> Any:
    """Emits a marked loop that counts from 0, as the passes on mainloops expect."""
    op = loop(Int(0), k_tiles, Int(1), sums, body)
    op.attributes[MAINLOOP] = ir.UnitAttr.get()
    return op


@contextmanager
def when(condition: Value) -> Iterator[Any]:
    """Emits an `scf.if` without results around what the `with` block emits."""
    op = scf.IfOp(condition)
    with ir.InsertionPoint(op.then_block):
        yield op
        scf.YieldOp([])


def branch(
    condition: Value,
    types: Sequence[ir.Type],
    then: Callable[[], Sequence[Value] | None],
    otherwise: Callable[[], Sequence[Value] | None],
) -> list[Value]:
    op = scf.IfOp(condition, list(types), has_else=True)
    for block, emit in ((op.then_block, then), (op.else_block, otherwise)):
        with ir.InsertionPoint(block):
            scf.YieldOp(list(emit() or ()))
    return list(op.results)
