"""Rebuilds what only moves elements between the parts of a joined function, as the dialect's views.

Reshapes and transposes just change a tensor's labels, until a part asks for it in some shape.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mlir import ir

from gemmc.dialect.analysis.axes import ProblemGraph
from gemmc.dialect.ir.attributes import read
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import element_of
from gemmc.dialect.ir.index_builder import integer_type
from gemmc.dialect.ops.problem import Broadcast
from gemmc.dialect.ops.problem_checks import MAX_RANK
from gemmc.dialect.ops.problem_views import Concat, Reshape, Span
from gemmc.dialect.rules.views import share_memory
from gemmc.passes.linalg import ops
from gemmc.passes.linalg.kernel import Port, Scope, constant, create, transposed
from gemmc.passes.linalg.labels import (
    ONE,
    ZERO,
    Digit,
    Folding,
    Labels,
    Shape,
    Size,
    extent_of,
    joined,
    outermost_first,
    product,
    reshaped,
    tensor_type,
)
from gemmc.passes.linalg.ops import Structured
from gemmc.passes.linalg.remarks import Declined, blaming

# The one axis of these labels: an element's place in row-major order.
_PLACE = "place"


@dataclass(frozen=True)
class Array:
    """A tensor of the joined function, with a byte for each element of a mask."""

    value: Value
    shape: Shape


@dataclass(frozen=True)
class Placed:
    """Where a host's tensor lies in an array, or in an argument that has no folding yet."""

    base: Array | Value
    labels: Labels


class Views:
    """Gives the host's tensors to the joined function. `refusal` is why an op is in no part."""

    def __init__(self, scope: Scope, refusal: Callable[[Any], Declined]) -> None:
        self._scope = scope
        self._shape = scope.sizes.shape
        self._refusal = refusal
        self._placed: dict[Value, Placed] = {}
        self._arguments: dict[Value, Array] = {}
        # Products are gates only if they have the very same operand.
        self._made: dict[tuple[Array, Shape | None], Array] = {}

    def define(self, value: Value, computed: Value) -> None:
        self._placed[value] = _densely(Array(computed, self._shape(value)), self._shape(value))

    def operand(self, value: Value) -> Value:
        """A tensor that a part takes, in its own shape."""
        return self._in_shape(self._place(value), self._shape(value)).value

    def result(self, value: Value) -> Port:
        shape = self._shape(value)
        array = self._in_order(self._place(value), _plain_folding(shape).folded)
        folding = _folding(shape, array.shape) or _plain_folding(shape)
        given = self._refolded(array, folding.folded).value
        if isinstance(given.owner, ir.Block):
            given = create("gemm.convert", [given], given.type)
        return self._scope.kernel.result(Port(value, folding), given)

    def _place(self, value: Value) -> Placed:
        if value not in self._placed:
            op: Any = value.owner
            if isinstance(op, ir.Block):
                return _densely(value, self._shape(value))
            if not ops.viewed(op):
                raise self._refusal(op)
            with blaming(op), op.location:
                self._placed[value] = self._view(op, self._shape(value))
        return self._placed[value]

    def _view(self, op: ir.OpView, shape: Shape) -> Placed:
        name, source = ops.name_of(op), self._place(op.operands[0])
        if ZERO in shape:
            raise Declined("it is empty")
        if name == ops.CONCAT:
            return self._concatenated(list(map(self._place, op.operands)), read(op, "dim"), shape)
        if structured := Structured.of(op):
            loops = structured.solve(0, source.labels, self._shape)
            return replace(source, labels=structured.labels(1, loops, self._shape))
        if name == "arith.trunci":
            array = self._in_order(source, _plain_folding(shape).folded)
            return _densely(replace(array, value=_lowest_bit(array.value)), shape)
        if name == ops.SLICE:
            source = self._sliced(source, op)
        return self._reshaped(source, shape)

    def _reshaped(self, source: Placed, shape: Shape) -> Placed:
        try:
            return replace(source, labels=reshaped(source.labels, shape))
        except Declined:
            # The new dimensions cut across transposed ones, so those must be in order first.
            return _densely(self._in_order(source, _plain_folding(shape).folded), shape)

    def _sliced(self, source: Placed, op: ir.OpView) -> Placed:
        number = self._scope.sizes.number
        fields = (map(number, ops.mixed_list(op, n)) for n in ("offsets", "sizes", "strides"))
        for dim, (offset, size, step) in enumerate(zip(*fields, strict=True)):
            extent = _shape_of(source)[dim]
            if (offset, size) == (ZERO, extent) and ONE in (step, size):
                continue
            match offset, size, ONE if size == ONE else step, extent:
                case Size(start, ()), Size(count, ()), Size(1, ()), _:
                    source = self._range(source, dim, start, count)
                case Size(start, ()), Size(count, ()), Size(by, ()), Size(end, ()) if by > 1:
                    source = self._stepped(source, dim, range(start, start + count * by, by), end)
                case _:
                    raise Declined("a slice needs a static place and size; slice before the call")
        return source

    def _range(self, source: Placed, dim: int, start: int, count: int) -> Placed:
        if (shape := _shape_of(source))[dim] == Size(count):
            return source
        array, axis, unit = self._along(source, dim)
        own, ends = _with(array.shape, axis, Size(count * unit)), (start, start + count)
        type_ = tensor_type(own, element_of(array.value))
        span = Span.emit([array.value], [type_], axis=axis, ends=tuple(n * unit for n in ends))
        return _densely(Array(span.result, own), _with(shape, dim, Size(count)))

    def _stepped(self, source: Placed, dim: int, taken: range, extent: int) -> Placed:
        """Takes a range of whole steps, and one index of each."""
        shape, count, step = _shape_of(source), len(taken), taken.step
        if (start := min(taken.start, extent - count * step)) < 0:
            raise Declined(f"its step of {step} does not divide the axis; slice before the call")
        whole = self._range(source, dim, start, count * step)
        steps = self._reshaped(whole, (*shape[:dim], Size(count), Size(step), *shape[dim + 1 :]))
        picked = self._range(steps, dim + 1, taken.start - start, 1)
        return self._reshaped(picked, _with(shape, dim, Size(count)))

    def _concatenated(self, parts: Sequence[Placed], dim: int, shape: Shape) -> Placed:
        widths = [_shape_of(part)[dim] for part in parts]
        if shape[dim].static is None or any(width.static is None for width in widths):
            raise Declined("the axis of a concatenation needs static sizes")
        first, axis, unit = self._along(parts[0], dim)
        values = [
            self._in_shape(part, _with(first.shape, axis, width * Size(unit))).value
            for part, width in zip(parts, widths, strict=True)
        ]
        own, element = _with(first.shape, axis, shape[dim] * Size(unit)), element_of(first.value)
        if len(set(widths)) > 1:
            # The op takes operands of one type, so their widths must be hidden.
            common = tensor_type(_with(own, axis, Size(1, (0,))), element)
            values = [stored(value, common) for value in values]
        whole = Concat.emit(values, [tensor_type(own, element)], axis=axis)
        return _densely(Array(whole.result, own), shape)

    def _along(self, placed: Placed, dim: int) -> tuple[Array, int, int]:
        """An array with an axis that starts with a dimension, and how long one index of that is."""
        shape = _shape_of(placed)
        before, after = product(shape[:dim]), product(shape[dim + 1 :])
        if after == ONE:
            apart: Shape = (before, shape[dim])
        else:
            apart = (shape[dim], after) if before == ONE else (before, shape[dim], after)
        array = self._in_order(placed, apart)
        for axis, size in enumerate(array.shape):
            unit = size.over(shape[dim]) if product(array.shape[:axis]) == before else None
            if unit and unit.static and size != ONE:
                return array, axis, unit.static
        return self._refolded(array, apart), int(after == ONE or before != ONE), 1

    def _in_shape(self, placed: Placed, shape: Shape) -> Array:
        return self._refolded(self._in_order(placed, shape), shape)

    def _in_order(self, placed: Placed, preferred: Shape) -> Array:
        """An array of the elements in the tensor's order, in whatever shape takes least work.

        Each transpose brings one more digit to its place, by rotating those that are not yet there.
        """
        base, wanted = placed.base, list(joined(placed.labels))
        digits = outermost_first((tuple(wanted),), _PLACE, {_PLACE: product(_shape_of(placed))})
        for place, digit in enumerate(wanted):
            if (found := digits.index(digit)) != place:
                runs = digits[:place], digits[place:found], digits[found:]
                shape = tuple(extent_of(tuple(run)) for run in runs if run)
                base = self._transposed(self._refolded(self._array(base, shape), shape))
                digits = runs[0] + runs[2] + runs[1]
        return self._array(base, preferred)

    def _array(self, base: Array | Value, preferred: Shape) -> Array:
        """An argument folds as its first reader would have it, and the others take views."""
        if isinstance(base, Array):
            return base
        if base not in self._arguments:
            shape = self._shape(base)
            folding = _folding(shape, preferred) or _plain_folding(shape)
            value = self._scope.kernel.argument(Port(base, folding))
            self._arguments[base] = Array(value, folding.folded)
        return self._arguments[base]

    def _transposed(self, array: Array) -> Array:
        if (array, None) not in self._made:
            self._made[array, None] = Array(transposed(array.value), _swapped(array.shape))
        return self._made[array, None]

    def _refolded(self, array: Array, shape: Shape) -> Array:
        if array.shape == shape:
            return array
        if ONE in shape[-2:] and _swapped(array.shape) == shape:
            return self._transposed(array)
        if (array, shape) not in self._made:
            self._made[array, shape] = Array(_reshape(array, shape), shape)
        return self._made[array, shape]


def stored(value: Value, type_: ir.Type | None = None) -> Value:
    """A reshape that changes nothing. Like any view, it makes a kernel store its source."""
    return Reshape.emit([value], [type_ or value.type], axis=0, count=1, sizes=(-1,)).result


def add_copies(body: ir.Block) -> None:
    """Copies each value that a view or a result cannot share the memory of."""
    graph, terminator = ProblemGraph(body), list(body)[-1]
    for user, position, _ in share_memory(graph.nodes, graph.results)[1]:
        op: Any = terminator if user is None else graph.values[user].owner
        with ir.InsertionPoint(op), op.location:
            source = op.operands[position]
            op.operands[position] = create("gemm.convert", [source], source.type)


def _densely(base: Array | Value, shape: Shape) -> Placed:
    return Placed(base, reshaped(((Digit(_PLACE, ONE, product(shape)),),), shape))


def _shape_of(placed: Placed) -> Shape:
    return tuple(map(extent_of, placed.labels))


def _with(shape: Shape, dim: int, size: Size) -> Shape:
    return (*shape[:dim], size, *shape[dim + 1 :])


def _swapped(shape: Shape) -> Shape:
    return shape[:-2] + shape[-2:][::-1]


def _plain_folding(shape: Shape) -> Folding:
    """As a matrix at least, since that is what a sweep can copy."""
    dims = [dim for dim, size in enumerate(shape) if size != ONE]
    if 2 <= len(shape) <= MAX_RANK:
        return Folding(shape, tuple((dim,) * (dim in dims) for dim in range(len(shape))))
    return Folding(shape, (tuple(dims[:-1]), tuple(dims[-1:])))


def _folding(shape: Shape, folded: Shape) -> Folding | None:
    """The folding that a reshape makes, if it only joins dimensions."""
    dims, groups = [dim for dim, size in enumerate(shape) if size != ONE], []
    for size in folded:
        group: list[int] = []
        while size != ONE and dims and (rest := size.over(shape[dims[0]])):
            size, group = rest, [*group, dims.pop(0)]
        groups.append(tuple(group))
    folding = Folding(shape, tuple(groups))
    return folding if not dims and folding.folded == folded else None


def _reshape(array: Array, shape: Shape) -> Value:
    """Leaves the axes at both ends alone, as those may be dynamic or have gaps."""
    old, new, axis = list(array.shape), list(shape), 0
    while old[1:] and new[1:] and old[0] == new[0]:
        old, new, axis = old[1:], new[1:], axis + 1
    while old[1:] and new[1:] and old[-1] == new[-1]:
        old, new = old[:-1], new[:-1]
    sizes = tuple(size.static or -1 for size in new)
    if sizes.count(-1) > 1:
        raise Declined("it divides an axis into two dynamic sizes; make one of them static")
    type_ = tensor_type(shape, element_of(array.value))
    return Reshape.emit([array.value], [type_], axis=axis, count=len(old), sizes=sizes).result


def _lowest_bit(value: Value) -> Value:
    op: Any = value.owner
    if ops.name_of(op) == "arith.extui" and str(element_of(op.operands[0])) == "i1":
        return value
    ones = Broadcast.emit([constant(1, integer_type(8)), value], [value.type], dims=()).result
    return create("arith.andi", [value, ones], value.type)
