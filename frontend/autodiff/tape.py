"""The graph that reverse mode adds to: a function's nodes, then those of its backward pass."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from gemmc.dialect.rules.graph import ARGUMENT, Node, depth_first, is_elementwise
from gemmc.frontend.errors import Site, error_at
from gemmc.frontend.specialize.shape_inference import Shape, infer_shapes
from gemmc.frontend.tracing.graph import Graph, Recorder, Value, recording
from gemmc.frontend.tracing.record_views import refolded
from gemmc.frontend.tracing.tracer import Tracer, operand_of
from gemmc.runtime.errors import Error


class Cotangent(NamedTuple):
    result: int


class Zeros(NamedTuple):
    shape: Shape
    dtype: str


class Size(NamedTuple):
    number: int


# What a backward pass is given beside the values that were saved for it.
Supplied = Cotangent | Zeros | Size


class Tape:
    """Rules record on it with the operators and functions of any traced code.

    A traced value has no sizes. So a rule that needs one is `supplied` with it when the backward
    pass runs, as a number or as the shape of an array of zeros, and the program serves all sizes.
    """

    def __init__(
        self, recorder: Recorder, shapes: Sequence[Shape], varying: Collection[int]
    ) -> None:
        self._recorder = recorder
        self._shapes = list(shapes)
        self.varying = varying
        self.nodes, self.sites = recorder.nodes, recorder.sites
        self.supplied: dict[int, Supplied] = {}
        self.pinned: set[int] = set()

    def __getitem__(self, number: int) -> Tracer:
        return Tracer(Value(number, self.nodes[number]), "")

    def node(self, x: Tracer) -> Node:
        return self.nodes[number_of(x)]

    def operands(self, x: Tracer) -> list[Tracer]:
        return [self[number] for number in self.node(x).operands]

    def varies(self, x: Tracer) -> bool:
        return number_of(x) in self.varying

    def shape(self, x: Tracer) -> Shape:
        return self.shapes()[number_of(x)]

    def shapes(self) -> list[Shape]:
        for node in self.nodes[len(self._shapes) :]:
            self._shapes.append(_shape_of(node, [self._shapes[x] for x in node.operands]))
        return self._shapes

    def supply(self, what: Supplied, dtype: str, shape: Shape) -> Tracer:
        known = (n for n, own in self.supplied.items() if type(own) is type(what) and own == what)
        if (number := next(known, None)) is None:
            self.shapes().append(shape)
            # The function's own arguments have the positions from 0 on.
            node = Node(ARGUMENT, dtype, len(shape), detail=-len(self.nodes))
            self.supplied[number := self._recorder.add(node).number] = what
        return self[number]

    def zeros(self, shape: Shape) -> Tracer:
        return self.supply(Zeros(shape, "u8"), "u8", shape)

    def size(self, count: int) -> Tracer:
        return self.supply(Size(count), "i64", ())

    def pin(self, x: Tracer) -> Tracer:
        """Has the backward pass read the very bits that the forward pass computed."""
        self.pinned.add(number_of(x))
        return x

    def filled(self, x: Tracer, shape: Shape) -> Tracer:
        """`x` broadcast to a shape, in a form that a kernel can store."""
        if self.shape(x) == shape and self.can_store(number_of(x)):
            return x
        # A kernel runs over an array, so even a lone number needs one.
        return x + self.zeros(shape) if shape else (x + self.zeros((1,))).sum()

    def can_store(self, number: int) -> bool:
        """Whether a value has its shape from one array, and not as a row times a column has."""
        shapes, nodes = self.shapes(), self.nodes

        def shaped_by(each: int) -> list[int]:
            operands = nodes[each].operands if is_elementwise(nodes[each]) else ()
            return [x for x in operands if shapes[x] == shapes[number]]

        sources = (nodes[each] for each in depth_first([number], shaped_by))
        return any(not is_elementwise(x) and (x.ndim or x.op != ARGUMENT) for x in sources)

    def refolded(self, x: Tracer, axis: int, axes: int, sizes: Sequence[int]) -> Tracer:
        """`x` with `sizes` in place of so many `axes`. The size likeliest to vary is left open."""
        varying = [at for at, size in enumerate(sizes) if not isinstance(size, int) or not size]
        free = (varying or [at for at, size in enumerate(sizes) if size != 1] or [-1])[0]
        fixed = [-1 if at == free else int(size) for at, size in enumerate(sizes)]
        return Tracer(refolded("a reshape's derivative", value_of(x), axis, axes, fixed), "")

    def with_new_axis(self, x: Tracer, axis: int) -> Tracer:
        return self.refolded(x, axis, 0, [1])

    @contextmanager
    def differentiating(self, number: int) -> Iterator[None]:
        """What is recorded meanwhile belongs to the line that made this node."""
        first = len(self.nodes)
        yield
        self.sites[first:] = [self.sites[number]] * (len(self.nodes) - first)

    def refusal(self, x: Tracer, problem: str) -> Error:
        return error_at(self.sites[number_of(x)], problem)


@contextmanager
def taping(
    nodes: Sequence[Node],
    sites: Sequence[Site | None],
    shapes: Sequence[Shape],
    varying: Collection[int],
) -> Iterator[Tape]:
    """A tape that starts with these nodes, under their own numbers."""
    with recording() as recorder:
        for node in nodes:
            recorder.add(node)
        recorder.sites[:] = sites
        yield Tape(recorder, shapes, varying)


def value_of(x: Tracer) -> Value:
    value = operand_of(x)
    assert isinstance(value, Value)
    return value


def number_of(x: Tracer) -> int:
    return value_of(x).number


def _shape_of(node: Node, operands: Sequence[Shape]) -> Shape:
    arguments = (Node(ARGUMENT, node.dtype, len(x), detail=at) for at, x in enumerate(operands))
    nodes = (*arguments, node._replace(operands=tuple(range(len(operands)))))
    alone = Graph(nodes, (), False, (None,) * len(nodes))
    return infer_shapes(alone, dict(enumerate(operands)))[-1]
