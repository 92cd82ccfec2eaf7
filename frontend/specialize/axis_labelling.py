"""Labels every axis of a traced graph by the table of axes, and adds what NumPy's meaning needs.

A traced product may have any number of leading axes, `b1, b0, m, n`, or lack its rows or its
columns. Values broadcast unasked, so an extent of 1 may stand for any.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, count, islice

from gemmc.dialect.plan.workload import BATCH, WHOLE, K, M, N
from gemmc.dialect.rules.axes import (
    ELEMENTWISE,
    Given,
    Label,
    Labels,
    Use,
    Uses,
    axes_of,
    result_labels,
    rule_of,
    uses_of,
)
from gemmc.dialect.rules.epilogue import check_groups, check_heads
from gemmc.dialect.rules.graph import MATMUL, RESHAPES, ROOTS, TAKE, Node, ancestors, depth_first
from gemmc.dialect.rules.violations import Violation
from gemmc.frontend.errors import Site, error_at, in_python_terms
from gemmc.frontend.specialize.shape_inference import Shape, infer_shapes
from gemmc.frontend.tracing.graph import Graph
from gemmc.runtime.arrays import ArrayView

# The groups of a product whose rows are grouped are its batch.
GROUP, ROWS, COLUMNS, DEPTH = map(Label, (BATCH, M, N, K))


@dataclass(frozen=True)
class Labelling:
    """A graph on given arrays, with the operands of every use that its results need.

    It is one kernel's, and a sweep takes the place of its `product` if it has none.

    `extents` has every label of those `uses`. `along` goes by node, for the values that take their
    shape from the product, and then by axis. One that a reduction has dropped counts as whole.
    """

    graph: Graph
    # The array at each argument position.
    views: Mapping[int, ArrayView]
    uses: Uses
    product: Use
    results: tuple[Use, ...]
    shapes: list[Shape]
    extents: dict[Label, int]
    along: dict[int, dict[str, Label]]

    def node(self, use: Use) -> Node:
        return self.graph.nodes[use.node]

    def site(self, use: Use) -> Site | None:
        return self.graph.sites[use.node]

    @property
    def parts(self) -> dict[str, int]:
        """The number of parts of each axis that is split."""
        return {label.axis: label.parts for label in self.extents if label.parts > 1}

    @property
    def leading(self) -> Labels:
        """The labels of the axes before the matrix, outermost first."""
        labels = {label.full for label in self.extents if label.is_leading} - {GROUP}
        return tuple(sorted(labels, key=lambda label: -int(label.axis[1:])))

    @property
    def products(self) -> list[Use]:
        return [use for use in self.uses if self.node(use).op in ROOTS]

    @property
    def computed_products(self) -> list[Use]:
        """Those whose elements are needed; else the first, for its shape."""
        computed = self.computed(self.results)
        return [use for use in self.products if use in computed] or [self.product]

    def read_by(self, use: Use) -> list[Use]:
        """The operands whose elements a value of the epilogue is computed from."""
        op = self.node(use).op
        return [] if op in ROOTS else list(self.uses[use][: rule_of(op).reads])

    def computed(self, roots: Sequence[Use], stops: Collection[str] = ()) -> list[Use]:
        """The roots and all that they read, back to the products or `stops`; operands first."""
        return sorted(
            depth_first(roots, lambda x: [] if self.node(x).op in stops else self.read_by(x))
        )

    def chain(self, operand: Use) -> list[Use]:
        """An argument or a take, and each use from there up to an operand of the product or of a
        scale."""
        return list(depth_first([operand], lambda x: self.uses[x][: self.node(x).op != TAKE]))


def label_axes(graph: Graph, views: Mapping[int, ArrayView]) -> Labelling:
    shapes = infer_shapes(graph, {position: view.shape for position, view in views.items()})
    needed = ancestors(graph.nodes, graph.results)
    root = next(number for number in needed if graph.nodes[number].op in ROOTS)
    labeller = _Labeller(graph, root)
    known = labeller.known
    with in_python_terms(graph.nodes, graph.sites):
        for number in needed:
            labeller.visit(number, shapes[number])
        uses = dict(sorted(uses_of(graph.nodes, graph.results, known).items()))
        check_groups(graph.nodes, root, known, uses)
        check_heads(graph.nodes, known)
    product, *results = (Use(node, known[node]) for node in (root, *graph.results))
    along = {node: labeller.along(node) for node, _ in uses if node in known}
    extents = _extents(uses, product, shapes, along)
    labelling = Labelling(graph, views, uses, product, tuple(results), shapes, extents, along)
    _check_results(labelling)
    _check_reshapes(labelling)
    return labelling


class _Labeller:
    """Labels the product, and each value that takes its shape from it."""

    def __init__(self, graph: Graph, root: int) -> None:
        self._nodes = nodes = graph.nodes
        lhs, *others = (nodes[x].ndim for x in nodes[root].operands)
        has_columns = nodes[root].op != MATMUL or others[0] > 1
        self._inner_first = (N,) * has_columns + (M,) * (lhs > 1)
        self._extents: dict[Label, int] = {}
        # For each node, the product's axes that a reduction has removed from it.
        self._dropped: dict[int, set[str]] = {}
        self.known: dict[int, Labels] = {}

    def along(self, number: int) -> dict[str, Label]:
        whole = (Label(axis, WHOLE) for axis in self._dropped[number])
        return {label.axis: label for label in (*whole, *self.known[number])}

    def visit(self, number: int, shape: Shape) -> None:
        node = self._nodes[number]
        sources = [operand for operand in node.operands if operand in self.known]
        if not sources and node.op not in ROOTS:
            return
        given = [self.known.get(operand) for operand in node.operands]
        is_elementwise = rule_of(node.op) is ELEMENTWISE
        labels = result_labels(self._nodes, number, _aligned(given) if is_elementwise else given)
        dropped = set.intersection(*[self._dropped[x] for x in sources] or [set()])
        if node.op in RESHAPES:
            dropped.update(axes_of(self.known[sources[0]]))
        labels = labels or ()  # A product has none yet, and so gains all its axes.
        added = self._outside(labels, len(shape) - len(labels))
        labels = (*(Label(axis, WHOLE if axis in dropped else 1) for axis in added), *labels)
        pairs = zip(labels, shape, strict=True)
        self.known[number] = labels = tuple(self._widened(number, *pair) for pair in pairs)
        self._dropped[number] = dropped.difference(axes_of(labels))
        for label, extent in zip(labels, shape, strict=True):
            self._extents.setdefault(label, extent)

    def _outside(self, labels: Labels, added: int) -> tuple[str, ...]:
        """So many of the axes that come before all of `labels`."""
        order = chain(self._inner_first, (f"b{axis}" for axis in count()))
        axes = set(axes_of(labels))
        while axes:
            axes.discard(next(order))
        return tuple(islice(order, added))[::-1]

    def _widened(self, number: int, label: Label, extent: int) -> Label:
        """An argument may spread a reduced value back along the axis that it came from."""
        if not label.is_whole or extent == 1:
            return label
        along = {x: size for x, size in self._extents.items() if x.axis == label.axis}
        if extent not in along.values():
            raise Violation(
                "a reduced axis is broadcast to {extent} elements; it can only have as many as "
                "the product had there, {sizes}",
                number,
                extent=extent,
                sizes=" or ".join(map(str, sorted({1, *along.values()}))),
            )
        return next(x for x, size in along.items() if size == extent)


def _aligned(operands: Given) -> Given:
    """The operands as NumPy broadcasts them: an axis that is reduced, or missing, fits any."""
    found = [labels for labels in operands if labels is not None]
    aligned: list[list[Label]] = [[] for _ in found]
    for dim in range(-max(map(len, found)), 0):
        meeting = [labels[dim] for labels in found if len(labels) >= -dim]
        common = next((label for label in meeting if not label.is_whole), meeting[0])
        for own, labels in zip(aligned, found, strict=True):
            own.append(common if len(labels) < -dim or labels[dim].is_whole else labels[dim])
    axes, *others = {axes_of(tuple(own)) for own in aligned}
    # Where axes cross, the rule is to refuse the operands as the user made them.
    return operands if others or len(set(axes)) < len(axes) else list(map(tuple, aligned))


def _extents(
    uses: Uses, product: Use, shapes: list[Shape], dependents: Collection[int]
) -> dict[Label, int]:
    """Broadcasting may give an axis of extent 1 in the product more in the epilogue."""
    lhs, *others = uses[product]
    extents = {DEPTH: shapes[lhs.node][-1] if others else 1}
    extents |= {ends.labels[0]: shapes[ends.node][0] for ends in others[1:]}
    for use in (use for use in uses if use.node in dependents):
        for label, extent in zip(use.labels, shapes[use.node], strict=True):
            if label.is_full and extents.get(label, 1) == 1:
                extents[label] = extent
    for use in uses:
        sizes = zip(use.labels, shapes[use.node], strict=True)
        extents |= {x: n for x, n in sizes if x.is_indexed or x.is_appended}
    for label in {label for use in uses for label in use.labels} - extents.keys():
        extents[label] = label.count(extents[label.full])
    return extents


def _check_results(labelling: Labelling) -> None:
    """Checks that each result fills the problem, but for what it has sliced or reduced."""
    extents, shapes = labelling.extents, labelling.shapes
    axes = {x.axis for x in (*labelling.leading, ROWS, COLUMNS) if extents.get(x, 1) != 1}
    for use in labelling.results:
        wanted = tuple(extents[label] for label in use.labels)
        if shapes[use.node] != wanted or not axes <= labelling.along[use.node].keys():
            found = " and ".join(str(shapes[result.node]) for result in labelling.results)
            raise error_at(
                labelling.site(use),
                f"the results have shapes {found}; they must have the same, "
                "up to a transpose, a slice or a reduction",
            )


def _check_reshapes(labelling: Labelling) -> None:
    """The kernel has one extent for each axis, so it cannot reduce one and then lengthen it."""
    for use, operands in labelling.uses.items():
        node = labelling.node(use)
        if node.op not in RESHAPES:
            continue
        shape = labelling.shapes[operands[0].node]
        for axis, (label, size) in enumerate(zip(operands[0].labels, node.block, strict=True)):
            if size != 1 and shape[axis] != labelling.extents[label]:
                raise error_at(
                    labelling.site(use),
                    f"axis {axis} of shape {shape} is cut or reduced here, but broadcast to "
                    f"{labelling.extents[label]} elsewhere; broadcast an operand before the call",
                )
