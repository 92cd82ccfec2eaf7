"""Turns a function that is not one kernel into one problem-level function.

The outliner reads it a product at a time, and then a sweep for each piece of work that is left.
Here those parts are joined again by views, so that gemm-cut-kernels decides where the kernels end.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from mlir import ir

from gemmc.dialect.analysis.axes import body_of
from gemmc.dialect.ir.attributes import read
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ops.problem import Sweep, Transpose
from gemmc.passes.linalg import ops
from gemmc.passes.linalg.fusion import SweepFusion
from gemmc.passes.linalg.kernel import Port, Scope
from gemmc.passes.linalg.labels import ONE
from gemmc.passes.linalg.obstacles import why_left
from gemmc.passes.linalg.outlining import Outliner
from gemmc.passes.linalg.remarks import Declined
from gemmc.passes.linalg.views import Views, stored
from gemmc.passes.utils.rewriting import Cloner


def join(function: ir.OpView, apart: bool) -> tuple[Scope, list[Port]]:
    """Outlines a function that is alone in its module. Gives the whole, and its results.

    Parts that are kept `apart` pass their results through memory, so no two become one kernel.
    """
    block = body_of(function)
    outliner = Outliner(function, block, joins=True)
    outliner.run()
    _outline_sweeps(outliner, block)
    parts = {read(op, "sym_name"): op for op in function.operation.block}
    scope = Scope(outliner.sizes, True, set())
    views = Views(scope, partial(why_left, outliner.failures))

    def passed(operand: Value) -> Value:
        if ops.is_tensor(operand):
            return views.operand(operand)
        if not isinstance(op := operand.owner, ir.Block):
            raise why_left(outliner.failures, op)
        return scope.kernel.argument(Port(operand, None))

    *body, terminator = block
    with ir.InsertionPoint(scope.kernel.body):
        for call in (op for op in body if ops.name_of(op) == ops.CALL):
            part = body_of(parts[ir.FlatSymbolRefAttr(call.attributes["callee"]).value])
            with call.location:
                computed = _paste(part, list(map(passed, call.operands)))
            for result, value in zip(call.results, computed, strict=True):
                views.define(result, stored(value) if apart else value)
        if not all(map(ops.is_tensor, terminator.operands)):
            raise Declined("its results must be dense tensors, if only of rank 0", terminator)
        return scope, list(map(views.result, terminator.operands))


def _outline_sweeps(outliner: Outliner, block: ir.Block) -> None:
    """Work on vectors waits, since the sweep of a matrix may do it in passing."""
    shape = outliner.sizes.shape
    while True:
        failed, arrays = [declined.op for declined in outliner.failures], set(block.arguments)
        ready: list[tuple[ir.OpView, Value]] = []
        for op in block:
            sources = ops.viewed(op)
            if ops.name_of(op) == ops.CALL or (sources and arrays.issuperset(sources)):
                arrays.update(op.results)
            elif op not in failed:
                ready += ((op, x) for x in ops.spanning_inputs(op, shape) if x in arrays)
        if not ready:
            return
        op, swept = min(ready, key=lambda pair: sum(size != ONE for size in shape(pair[1])) < 2)
        # Any dimension can be the rows, but unless it is the last but one, that takes a copy.
        for rows in (None, *range(len(shape(swept)) - 2)):
            if outliner.outline(partial(SweepFusion, swept=swept, moved=rows), [op]):
                break


def _paste(part: ir.Block, operands: Sequence[Value]) -> list[Value]:
    cloner = Cloner(dict(zip(part.arguments, operands, strict=True)))
    *inner, end = part
    for op in inner:
        before = cloner.value(op.source).owner if isinstance(op, Transpose) else None
        if isinstance(op, Sweep):
            cloner.mapping[op.result] = cloner.value(op.source)
        elif isinstance(before, Transpose):
            cloner.mapping[op.results[0]] = before.source
        else:
            cloner.clone(op)
    return list(map(cloner.value, end.operands))
