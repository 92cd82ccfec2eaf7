from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from gemmc.dialect.attributes import read, write
from gemmc.dialect.definition import Value
from gemmc.dialect.elements import element_of, shape_of
from gemmc.dialect.indexing import body_of, product_of
from gemmc.dialect.problem_ops import Broadcast, Iota, Matmul, Transpose
from gemmc.dialect.settings import SWAPPED, preset_of
from gemmc.passes.base import Pass
from gemmc.passes.rewriting import erase_unused, recreate


@dataclass(frozen=True)
class SwapOperands(Pass):
    """Computes the transposed product, if the config says `swap_ab`.

    Before:  return matmul(x, w) + broadcast(bias, dims = [1])
    After:   return transpose(matmul(transpose(w), transpose(x)) + broadcast(bias, dims = [0]))

    A small M then lies on the instruction's flexible side, and a column-major result on the side
    that stores best. Transposes end up on arguments and results, where they cost nothing.
    """

    name = "gemm-swap-operands"

    def run_on_function(self, function: ir.OpView) -> None:
        product = product_of(function)
        if product is None or not preset_of(function).get("swap_ab") or read(function, SWAPPED):
            return
        *ops, terminator = body_of(function)
        transposer = _Transposer()
        dependent = {product.result}
        for op in ops:
            if op == product or not dependent.isdisjoint(op.operands):
                dependent.update(op.results)
                with ir.InsertionPoint(op), op.location:
                    transposer.rebuild(op)
        with ir.InsertionPoint(terminator):
            for index, value in enumerate(terminator.operands):
                terminator.operands[index] = _transpose(transposer.of(value))
        erase_unused(function)
        write(function, SWAPPED, True)


class _Transposer:
    """Holds the transpose of each value that depends on the product."""

    def __init__(self) -> None:
        self._transposes: dict[Value, Value] = {}

    def of(self, value: Value) -> Value:
        if value not in self._transposes:
            self._transposes[value] = _transpose(value) if shape_of(value) else value
        return self._transposes[value]

    def rebuild(self, op: ir.OpView) -> None:
        self._transposes.update(zip(op.results, self._transposed_results(op), strict=True))

    def _transposed_results(self, op: ir.OpView) -> list[Value]:
        types = [_transposed_type(result) for result in op.results]
        match op:
            case Matmul():
                return recreate(op, [self.of(op.rhs), self.of(op.lhs)], types)
            case Transpose():
                return [_transpose(self.of(op.source))]
            case Iota():
                axis = _swapped_dim(op.axis, op.result)
                return [Iota.emit([self.of(op.like)], types, axis=axis).result]
            case Broadcast():
                source, dims = op.source, [_swapped_dim(dim, op.result) for dim in op.dims]
                if dims != sorted(dims):
                    source = self.of(source)
                like = self.of(op.like)
                return [Broadcast.emit([source, like], types, dims=tuple(sorted(dims))).result]
        return recreate(op, [self.of(operand) for operand in op.operands], types)


def _transpose(value: Value) -> Value:
    if isinstance(value.owner, Transpose):
        return value.owner.source
    return Transpose.emit([value], [_transposed_type(value)]).result


def _transposed_type(value: Value) -> ir.Type:
    *batch, rows, columns = shape_of(value)
    return ir.RankedTensorType.get([*batch, columns, rows], element_of(value))


def _swapped_dim(dim: int, value: Value) -> int:
    rank = len(shape_of(value))
    return dim if dim < rank - 2 else 2 * rank - 3 - dim
