"""Labels the axes of the product, and of each value that takes its shape from it."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain, count, islice
from typing import NamedTuple

from gemmc.dialect.plan.granularity import Grain
from gemmc.dialect.plan.workload import WHOLE, M, N, swap_last_two
from gemmc.frontend.errors import error_at
from gemmc.frontend.specialize.labels import (
    Labels,
    Shape,
    base_and_grain,
    base_of,
    in_blocks,
    in_parts,
    is_leading,
    is_whole,
)
from gemmc.frontend.tracing.graph import MATMUL, RESHAPES, SPLIT, SPREAD, TRANSPOSE, Graph, Node
from gemmc.runtime.errors import Error


class Labelled(NamedTuple):
    """`dropped` holds the product's axes that a reduction has removed."""

    labels: Labels
    dropped: frozenset[str] = frozenset()

    @property
    def grains(self) -> dict[str, Grain]:
        """By the product's axis. One that the value has never had is left out."""
        return dict.fromkeys(self.dropped, Grain(WHOLE)) | dict(map(base_and_grain, self.labels))


def label_dependents(graph: Graph, shapes: Sequence[Shape]) -> dict[int, Labelled]:
    labeller = _Labeller(graph)
    for number, node in enumerate(graph.nodes):
        try:
            labeller.visit(number, node, shapes[number])
        except Error as error:
            raise error_at(graph.sites[number], str(error)) from None
    return labeller.known


class _Labeller:
    def __init__(self, graph: Graph) -> None:
        lhs, rhs, *_ = (graph.nodes[x].ndim for x in graph.nodes[graph.product].operands)
        self._inner_first = (N,) * (rhs > 1) + (M,) * (lhs > 1)
        self._extents: dict[str, int] = {}
        self.known: dict[int, Labelled] = {}

    def visit(self, number: int, node: Node, shape: Shape) -> None:
        operands = [self.known[operand] for operand in node.operands if operand in self.known]
        if node.op == MATMUL:
            result = Labelled(self._outside((), node.ndim))
        elif not operands:
            return
        elif node.op == TRANSPOSE:
            result = operands[0]._replace(labels=swap_last_two(operands[0].labels))
        elif node.op == SPREAD:
            result = operands[1]
        elif node.op in RESHAPES:
            result = _reshaped(node, operands[0])
        else:
            result = self._broadcast(operands, shape)
        self.known[number] = result
        for label, extent in zip(result.labels, shape, strict=True):
            self._extents.setdefault(label, extent)

    def _outside(self, labels: Labels, added: int) -> Labels:
        """So many of the axes that come before all of `labels`."""
        order = chain(self._inner_first, (f"b{axis}" for axis in count()))
        bases = set(map(base_of, labels))
        while bases:
            bases.discard(next(order))
        return tuple(islice(order, added))[::-1]

    def _broadcast(self, operands: list[Labelled], shape: Shape) -> Labelled:
        rank = max(len(operand.labels) for operand in operands)
        labels = tuple(
            _common([x.labels[axis] for x in operands if len(x.labels) >= -axis])
            for axis in range(-rank, 0)
        )
        if len(set(map(base_of, labels))) < rank:
            raise Error(_CROSSED)
        dropped = frozenset.intersection(*(operand.dropped for operand in operands))
        added = self._outside(labels, len(shape) - rank)
        labels = (*(in_blocks(x, WHOLE) if x in dropped else x for x in added), *labels)
        labels = tuple(map(self._widened, labels, shape))
        return Labelled(labels, dropped.difference(map(base_of, labels)))

    def _widened(self, label: str, extent: int) -> str:
        """An argument may spread a reduced value back along the axis that it came from."""
        if not is_whole(label) or extent == 1:
            return label
        along = {x: size for x, size in self._extents.items() if base_of(x) == base_of(label)}
        if extent not in along.values():
            sizes = " or ".join(map(str, sorted({1, *along.values()})))
            raise Error(
                f"a reduced axis is broadcast to {extent} elements; it can only have as many as "
                f"the product had there, {sizes}"
            )
        return next(x for x, size in along.items() if size == extent)


def _reshaped(node: Node, source: Labelled) -> Labelled:
    for axis, (label, size) in enumerate(zip(source.labels, node.block, strict=True)):
        if is_leading(label) and size > 1:
            raise Error(
                f"axis {axis} is a leading axis of the product, so it cannot be divided by {size}; "
                "only rows and columns can"
            )
    labels = tuple(map(in_parts if node.op == SPLIT else in_blocks, source.labels, node.block))
    if node.ndim == len(labels):
        return source._replace(labels=labels)
    kept = tuple(x for x, size in zip(labels, node.block, strict=True) if size != WHOLE)
    return Labelled(kept, source.dropped.union(base_of(x) for x in labels if x not in kept))


def _common(labels: list[str]) -> str:
    """Of the labels that meet on one axis. A reduced axis is broadcast, so it fits any."""
    first, *others = dict.fromkeys(label for label in labels if not is_whole(label)) or labels[:1]
    if not others:
        return first
    (base, grain), (other_base, other) = base_and_grain(first), base_and_grain(others[0])
    if base != other_base:
        raise Error(_CROSSED)
    sizes = " and ".join(each.spell(base, is_exact=True) for each in (grain, other))
    raise Error(
        f"values of extents {sizes} are combined; slices, parts and windows that meet must be "
        "cut from the product in the same way"
    )


_CROSSED = (
    "the product is combined with its own transpose, or with a reduction that lines up with "
    "another axis; an axis must meet itself, so reduce with keepdims=True"
)
