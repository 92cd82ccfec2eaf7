from __future__ import annotations

from mlir import ir

from gemmc.dialect.analysis.axes import Axes, body_of, dependent_axes, product_of
from gemmc.dialect.analysis.kernels import require_one_kernel
from gemmc.dialect.ir.attributes import read, write
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import element_of, shape_of
from gemmc.dialect.ir.function_attrs import SWAPPED, preset_of
from gemmc.dialect.ops.problem import Broadcast, Iota, Matmul, PerGroup, Reduce, Slice, Transpose
from gemmc.dialect.ops.problem_heads import Crop, Exchange
from gemmc.dialect.plan.workload import M, N, swap_last_two
from gemmc.passes.utils.base import Pass
from gemmc.passes.utils.rewriting import erase_unused, recreate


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
        require_one_kernel(function)
        *ops, terminator = body_of(function)
        axes = dependent_axes(body_of(function))
        transposer = _Transposer(axes)
        for op in ops:
            if op.results[0] in axes:
                with ir.InsertionPoint(op), op.location:
                    transposer.rebuild(op)
        with ir.InsertionPoint(terminator):
            for index, value in enumerate(terminator.operands):
                swapped = transposer.of(value)
                terminator.operands[index] = (
                    _transpose(swapped) if transposer.is_matrix(value) else swapped
                )
        erase_unused(function)
        write(function, SWAPPED, True)


class _Transposer:
    """Holds the counterpart of each value that depends on the product.

    That is its transpose, unless a reduction has dropped its rows or its columns.
    """

    def __init__(self, axes: dict[Value, Axes]) -> None:
        self._axes = axes
        self._counterparts: dict[Value, Value] = {}

    def is_matrix(self, value: Value) -> bool:
        return {M, N}.issubset(self._axes[value])

    def of(self, value: Value) -> Value:
        """Its counterpart. One that does not depend on the product is transposed on the spot."""
        if value not in self._counterparts:
            self._counterparts[value] = _transpose(value) if shape_of(value) else value
        return self._counterparts[value]

    def rebuild(self, op: ir.OpView) -> None:
        self._counterparts.update(zip(op.results, self._rebuilt_results(op), strict=True))

    def _kept(self, value: Value) -> Value:
        return self.of(value) if value in self._axes else value

    def _rebuilt_results(self, op: ir.OpView) -> list[Value]:
        is_matrix = self.is_matrix(op.results[0])
        types = [_transposed_type(result) if is_matrix else result.type for result in op.results]
        match op:
            case Slice() | Reduce() if self.is_matrix(op.source):
                (result,) = recreate(op, [self.of(op.source)], types)
                for name in ("block", "offset", "step", "part", "parts"):
                    if entries := read(op, name):
                        write(result.owner, name, swap_last_two(entries))
                return [result]
            case _ if not is_matrix:
                return recreate(op, [self._kept(operand) for operand in op.operands], types)
            case Matmul():
                lhs, rhs, *ends = op.operands
                return recreate(op, [self.of(rhs), self.of(lhs), *ends], types)
            case Transpose():
                return [_transpose(self.of(op.source))]
            case Iota():
                axis = _swapped_dim(op.axis, op.result)
                return [Iota.emit([self.of(op.like)], types, axis=axis).result]
            case Crop() | Exchange():
                (result,) = recreate(op, [self.of(op.source)], types)
                write(result.owner, "axis", _swapped_dim(op.axis, result))
                return [result]
            case PerGroup():
                operands = [op.source, op.ends, self.of(op.like)]
                return [PerGroup.emit(operands, types, axis=1 - op.axis).result]
            case Broadcast():
                return [self._broadcast(op, types)]
        return recreate(op, [self.of(operand) for operand in op.operands], types)

    def _broadcast(self, op: Broadcast, types: list[ir.Type]) -> Value:
        dims = [_swapped_dim(dim, op.result) for dim in op.dims]
        source, block, period = self._kept(op.source), op.block, op.period
        if dims != sorted(dims):
            source, block = self.of(op.source), block and swap_last_two(block)
            period = period and swap_last_two(period)
        operands = [source, self.of(op.like)]
        sizes = {"block": block or None, "period": period or None}
        return Broadcast.emit(operands, types, dims=tuple(sorted(dims)), **sizes).result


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
