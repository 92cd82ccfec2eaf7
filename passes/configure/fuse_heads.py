from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mlir import ir
from mlir.dialects import arith

from gemmc.dialect.analysis.axes import ProblemGraph, body_of, product_of
from gemmc.dialect.analysis.kernels import dataflow_of
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import shape_of
from gemmc.dialect.ir.function_attrs import CONFIG
from gemmc.dialect.ir.scf_builder import terminator_of
from gemmc.dialect.ops.problem import Broadcast, Iota, Reduce
from gemmc.dialect.ops.problem_heads import Crop, Exchange
from gemmc.dialect.ops.problem_views import Reshape
from gemmc.dialect.rules import graph
from gemmc.dialect.rules.axes import count_blocks
from gemmc.dialect.rules.graph import Node
from gemmc.dialect.rules.heads import fuse_heads
from gemmc.passes.utils.base import Pass
from gemmc.passes.utils.rewriting import erase_unused, recreate, sort_by_operands
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.format.aliases import REFOLD


class FuseHeads(Pass):
    """Moves the work on a product's ranges and heads into its epilogue, by `rules/heads.py`.

    Before:  q = reshape(span(y, [0, 4096]), [32, 128])
             return q * broadcast(cos) + concat(span(q, [64]), span(q, [0, 64])) * broadcast(sin)
    After:   r = y * broadcast(cos, period = 128) + exchange(y, 128) * broadcast(sin, period = 128)
             return reshape(crop(r, [0, 4096]), [32, 128])

    The product is then not stored for sweeps. It is optional, and leaves alone a function with a
    preset, whose tile may not hold a head.
    """

    name = "gemm-fuse-heads"

    def run_on_function(self, function: ir.OpView) -> None:
        if product_of(function) is None or CONFIG in function.attributes:
            return
        problem = ProblemGraph(body_of(function))
        added, moved = fuse_heads(dataflow_of(function, problem))
        if not moved:
            return
        values = list(problem.values)
        with ir.InsertionPoint(terminator_of(body_of(function))):
            for node, origin in added:
                with values[origin].location:
                    values.append(_emit(node, [values[x] for x in node.operands], values[origin]))
        for old, new in moved.items():
            values[new].set_type(values[old].type)
            values[old].replace_all_uses_with(values[new])
        sort_by_operands(body_of(function))
        erase_unused(function)


def _emit(node: Node, operands: Sequence[Value], origin: Value) -> Any:
    element = ir.Type.parse(DTYPES[node.dtype].mlir)
    if node.op == graph.CONSTANT:
        number = float(node.detail) if DTYPES[node.dtype].kind == "float" else int(node.detail)
        return arith.ConstantOp(element, number).result
    shape = list(shape_of(operands[-1]))
    if node.op == graph.CROP:
        shape[-1] = node.block[1] - node.block[0]
    elif node.op == graph.POOL:
        shape = list(map(count_blocks, shape, node.block))
    elif node.op == REFOLD:
        shape[-1:] = node.block[-2:]
    types = [ir.RankedTensorType.get(shape, element)]
    op: Any = origin.owner
    match node.op:
        case graph.CROP:
            return Crop.emit(operands, types, axis=node.detail, ends=node.block).result
        case graph.EXCHANGE:
            return Exchange.emit(operands, types, axis=node.detail, window=node.block[0]).result
        case graph.POOL:
            return Reduce.emit(
                operands, types, kind=node.detail, block=node.block, exact=True
            ).result
        case graph.IOTA:
            return Iota.emit(operands, types, axis=node.detail).result
        case graph.SPREAD:
            dims = tuple(range(node.ndim))
            return Broadcast.emit(operands, types, dims=dims, block=node.block).result
        case graph.BROADCAST:
            period = node.start if any(node.start) else None
            return Broadcast.emit(operands, types, dims=node.dims, period=period).result
        case _ if node.op == REFOLD:
            place = {"axis": node.detail, "count": node.start[0]}
            return Reshape.emit(operands, types, sizes=node.block, **place).result
        case _ if node.op == op.operation.name:
            return recreate(op, operands, types)[0]
        case "arith.cmpi":
            return arith.CmpIOp(arith.CmpIPredicate[str(node.detail)], *operands).result
    return ir.Operation.create(node.op, types, list(operands)).result
