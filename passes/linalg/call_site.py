"""Calls a kernel from its host: folds the arguments, and unfolds the results."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from mlir import ir
from mlir.dialects import linalg

from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import element_of
from gemmc.passes.linalg.kernel import Port, cast, constant, create
from gemmc.passes.linalg.labels import ONE, Folding, Shape, Size, tensor_type
from gemmc.passes.linalg.sizes import SizeFacts


class CallSite:
    """Emits at the insertion point, which is in `block`."""

    def __init__(self, block: ir.Block, sizes: SizeFacts) -> None:
        self._arguments = [(value, sizes.shape(value)) for value in block.arguments]

    def can_unfold(self, folding: Folding) -> bool:
        """Whether each of a result's dynamic sizes can be had from a tensor that is at hand."""
        shapes = [folding.folded, *(shape for _, shape in self._arguments)]
        known = [size for shape in shapes for size in shape]
        dynamic = (size for size in folding.shape if size.static is None)
        return all(any(_static_ratio(each, size) for each in known) for size in dynamic)

    def call(self, name: str, arguments: Sequence[Port], results: Sequence[Port]) -> list[Value]:
        operands = list(map(self._fold, arguments))
        callee = {"callee": ir.FlatSymbolRefAttr.get(name)}
        op = ir.Operation.create("func.call", [port.type for port in results], operands, callee)
        return list(map(self._unfold, op.results, results))

    def _fold(self, port: Port) -> Value:
        if port.folding is None:
            return cast("arith.index_cast", port.value, port.type)
        shape, folded = port.folding.shape, port.folding.folded
        value = _retyped(port.value, tensor_type(shape, element_of(port.value)))
        order, ends = _in_order(port.folding)
        value = self._transposed(value, shape, order)
        if (ordered := tuple(shape[dim] for dim in order)) != folded:
            value = _collapsed(value, ordered, ends, _squeezed(folded))
            value = self._expanded(value, _squeezed(folded), _proper_dims(folded), folded)
        return cast("arith.extui", value, ir.ShapedType(port.type).element_type)

    def _unfold(self, value: Value, port: Port) -> Value:
        assert port.folding is not None, "a result is a tensor"
        shape, folded = port.folding.shape, port.folding.folded
        value = cast("arith.trunci", value, element_of(port.value))
        order, ends = _in_order(port.folding)
        if (ordered := tuple(shape[dim] for dim in order)) != folded:
            value = _collapsed(value, folded, _proper_dims(folded), _squeezed(folded))
            value = self._expanded(value, _squeezed(folded), ends, ordered)
        value = self._transposed(value, ordered, [order.index(dim) for dim in range(len(order))])
        return _retyped(value, port.value.type)

    def _transposed(self, value: Value, shape: Shape, order: list[int]) -> Value:
        if order == sorted(order):
            return value
        result = [shape[dim] for dim in order]
        sizes = self._dynamic_sizes(result, value, shape)
        empty = create("tensor.empty", sizes, tensor_type(result, element_of(value)))
        moved: Value = linalg.transpose(value, outs=[empty], permutation=order).results[0]
        return moved

    def _expanded(self, value: Value, shape: Shape, ends: Sequence[int], result: Shape) -> Value:
        if shape == result:
            return value
        return create(
            "tensor.expand_shape",
            [value, *self._dynamic_sizes(result, value, shape)],
            tensor_type(result, element_of(value)),
            reassociation=_reassociation(ends, len(result)),
            static_output_shape=tuple(size.in_type for size in result),
        )

    def _dynamic_sizes(self, wanted: Iterable[Size], value: Value, shape: Shape) -> list[Value]:
        index = ir.IndexType.get()
        tensors = [(value, shape), *self._arguments]
        values = []
        for size in (size for size in wanted if size.static is None):
            ratio, _, tensor, dim = min(
                (ratio, place, tensor, dim)
                for place, (tensor, sizes) in enumerate(tensors)
                for dim, known in enumerate(sizes)
                if (ratio := _static_ratio(known, size))
            )
            found = create("tensor.dim", [tensor, constant(dim, index)], index)
            if ratio > 1:
                found = create("arith.divui", [found, constant(ratio, index)], index)
            values.append(found)
        return values


def _static_ratio(known: Size, size: Size) -> int | None:
    ratio = known.over(size)
    return ratio.static if ratio else None


def _in_order(folding: Folding) -> tuple[list[int], list[int]]:
    """A permutation after which the groups follow one another, and where each then ends."""
    order = folding.order
    dims = list(range(len(folding.shape)))
    if order != sorted(order):
        dims = order + [dim for dim in dims if dim not in order]
    return dims, [dims.index(group[-1]) for group in folding.groups if group]


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != ONE)


def _proper_dims(shape: Shape) -> list[int]:
    return [dim for dim, size in enumerate(shape) if size != ONE]


def _reassociation(ends: Sequence[int], rank: int) -> list[list[int]]:
    """Dimensions of extent 1 join the group after them, or the last."""
    starts = [0, *(end + 1 for end in ends[:-1])] if ends else []
    return [list(range(a, b)) for a, b in zip(starts, [*starts[1:], rank], strict=False)]


def _collapsed(value: Value, shape: Shape, ends: Sequence[int], result: Shape) -> Value:
    if shape == result:
        return value
    groups, type_ = _reassociation(ends, len(shape)), tensor_type(result, element_of(value))
    return create("tensor.collapse_shape", [value], type_, reassociation=groups)


def _retyped(value: Value, type_: ir.Type) -> Value:
    return value if value.type == type_ else create("tensor.cast", [value], type_)
