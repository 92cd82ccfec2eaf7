"""Turns a function of several products into one problem-level function.

The outliner reads it a product at a time, and a sweep for each piece of work that is left. Here
those parts are joined again, so that gemm-cut-kernels decides where the kernels end.
"""

from __future__ import annotations

from typing import Any

from mlir import ir

from gemmc.dialect.analysis.axes import body_of
from gemmc.dialect.ir.attributes import read
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import element_of
from gemmc.dialect.ir.index_builder import integer_type
from gemmc.dialect.ops.problem import Sweep
from gemmc.passes.linalg import ops
from gemmc.passes.linalg.kernel import Port, Scope
from gemmc.passes.linalg.labels import ONE, Folding, Shape
from gemmc.passes.linalg.outlining import Outliner
from gemmc.passes.linalg.remarks import Declined
from gemmc.passes.utils.rewriting import Cloner


def join(function: ir.OpView) -> tuple[Scope, list[Port]]:
    """Outlines a function that is alone in its module. Gives the whole, and its results."""
    block = body_of(function)
    outliner = Outliner(function, block, joins=True)
    reasons = {declined.op: declined for declined in reversed(outliner.run())}
    parts = {read(op, "sym_name"): op for op in function.operation.block}
    scope = Scope(outliner.sizes, True, set())
    computed: dict[Value, Value] = {}

    def source_of(value: Value) -> Value:
        """An argument or a call's result, of which the host has only changed the shape."""
        op: Any = value.owner
        name = ops.name_of(op)
        if name in ops.RESHAPES or (name == "arith.extui" and _is_mask(op.operands[0])):
            return source_of(op.operands[0])
        if name == "arith.constant":
            raise Declined("pass the data as an argument", op)
        if name and value not in computed:
            raise reasons.get(op) or Declined("it fits no kernel", op)
        return value

    def passed(operand: Value, call: ir.OpView) -> Value:
        source, wanted = source_of(operand), scope.sizes.shape(operand)
        if source not in computed:
            folding = _folding(scope.sizes.shape(source), wanted, call)
            return scope.kernel.argument(Port(source, folding if ops.is_tensor(source) else None))
        if scope.sizes.shape(source) != wanted or source.type != operand.type:
            raise Declined("it folds the axes of a result otherwise than the product before", call)
        return computed[source]

    *body, terminator = block
    with ir.InsertionPoint(scope.kernel.body):
        for call in (op for op in body if ops.name_of(op) == "func.call"):
            part = body_of(parts[ir.FlatSymbolRefAttr(call.attributes["callee"]).value])
            given = (passed(operand, call) for operand in call.operands)
            cloner = Cloner(dict(zip(part.arguments, given, strict=True)))
            *inner, end = part
            for op in inner:
                if isinstance(op, Sweep):
                    cloner.mapping[op.result] = cloner.value(op.source)
                else:
                    cloner.clone(op)
            computed.update(zip(call.results, map(cloner.value, end.operands), strict=True))

    results = []
    for value in terminator.operands:
        if (source := source_of(value)) not in computed:
            raise Declined("one of its results does not follow from the product", terminator)
        folding = _folding(scope.sizes.shape(value), scope.sizes.shape(source), terminator)
        results.append(scope.kernel.result(Port(value, folding), computed[source]))
    return scope, results


def _is_mask(value: Value) -> bool:
    return ops.is_tensor(value) and element_of(value) == integer_type(1)


def _folding(shape: Shape, folded: Shape, user: ir.OpView) -> Folding:
    """The folding that a reshape makes, if it only joins dimensions."""
    dims, groups = [dim for dim, size in enumerate(shape) if size != ONE], []
    for size in folded:
        group: list[int] = []
        while size != ONE and dims and (rest := size.over(shape[dims[0]])):
            size, group = rest, [*group, dims.pop(0)]
        groups.append(tuple(group))
    if dims or (folding := Folding(shape, tuple(groups))).folded != folded:
        raise Declined("it has a tensor whose dimensions a kernel would have to divide", user)
    return folding
