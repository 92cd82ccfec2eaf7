from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

from mlir import ir
from mlir.dialects import arith

from gemmc.dialect.analysis.axes import ProblemGraph, body_of, products_of
from gemmc.dialect.analysis.extents import ALIGN, parameters_of
from gemmc.dialect.analysis.kernels import dataflow_of
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import dtype_of_value, element_of, shape_of
from gemmc.dialect.ops.problem import Append, Broadcast
from gemmc.dialect.plan.workload import DEFAULT_ALIGN
from gemmc.dialect.rules.sums import Fold, Piece, next_fold
from gemmc.passes.utils.base import Pass
from gemmc.passes.utils.rewriting import erase_unused, recreate, sort_by_operands


class FoldSums(Pass):
    """Makes one product of a sum of products, where `rules/sums.py` finds that it can. Optional.

    Before:  t = truncf(matmul(x, a));     return matmul(x, w) + matmul(t, b) * s
    After:   t = truncf(matmul(x, a) * s); return matmul(append(x, t), append(w, b))

    Neither product is then stored for the other's epilogue.
    """

    name = "gemm-fold-sums"

    def run_on_function(self, function: ir.OpView) -> None:
        while len(products_of(function)) > 1:
            graph = ProblemGraph(body_of(function))
            fold = next_fold(dataflow_of(function, graph), _unaligned(function))
            if fold is None:
                return
            _apply(fold, graph.values, body_of(function))
            erase_unused(function)


def _unaligned(function: ir.OpView) -> set[int]:
    """The arguments whose stated alignment, or else whose static rows, fall short of a cell."""

    def falls_short(value: Value, align: Any) -> bool:
        length = max([0, *shape_of(value)[-1:]])
        return bool((align or length * dtype_of_value(value).bytes) % DEFAULT_ALIGN)

    arguments = parameters_of(function)[: len(body_of(function).arguments)]
    return {at for at, (x, given) in enumerate(arguments) if falls_short(x, given.get(ALIGN))}


def _apply(fold: Fold, values: Sequence[Value], body: ir.Block) -> None:
    *_, terminator = body
    first, second = fold
    product: Any = values[first.product].owner
    with ir.InsertionPoint(terminator), product.location:
        sides = ([_value_of(piece, values) for piece in fold.pieces(side)] for side in (0, 1))
        operands = [_appended(pieces, side) for side, pieces in enumerate(sides)]
        (total,) = recreate(product, operands, [product.result.type])
    addition: Any = values[second.addition].owner
    rest = 1 - list(addition.operands).index(values[second.value])
    # All but the first's value are left only where they lend a shape.
    for number in {first.product, first.value, second.product, second.value}:
        values[number].replace_all_uses_with(total)
    addition.result.replace_all_uses_with(addition.operands[rest])
    # The new product needs operands that may come after the first term's readers.
    sort_by_operands(body)


def _value_of(piece: Piece, values: Sequence[Value]) -> Value:
    if piece.factor is None:
        return values[piece.node]
    cast: Any = values[piece.node].owner
    (source,) = cast.operands
    with cast.location:
        factor = Broadcast.emit([values[piece.factor], source], [source.type], dims=()).result
        return recreate(cast, [arith.mulf(source, factor)], [values[piece.node].type])[0]


def _appended(pieces: list[Value], side: int) -> Value:
    shape = list(shape_of(pieces[0]))
    axis = len(shape) - 1 - side
    shape[axis] = ir.ShapedType.get_dynamic_size()
    type_ = ir.RankedTensorType.get(shape, element_of(pieces[0]))
    return reduce(lambda *pair: Append.emit(pair, [type_], axis=axis).result, pieces)
