"""Labels every axis of every value that the results need with its part in the product.

The product fixes the labels of whatever depends on it. Every other value takes its labels from its
user, and may be used in several ways: `x @ x.T` reads `x` as (m, k) and as (n, k).
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from gemmc.dialect.plan.granularity import Grain
from gemmc.dialect.plan.workload import K, M, N, swap_last_two
from gemmc.frontend.errors import error_at
from gemmc.frontend.specialize.labels import (
    GROUP,
    Labels,
    Shape,
    base_and_grain,
    base_of,
    in_blocks,
    is_leading,
    label_of,
)
from gemmc.frontend.specialize.product_labels import Labelled, label_dependents
from gemmc.frontend.specialize.shape_inference import infer_shapes
from gemmc.frontend.tracing.graph import (
    IOTA,
    MATMUL,
    PER_GROUP,
    POOL,
    RESHAPES,
    SCALE,
    SLICE,
    SPLIT,
    SPREAD,
    TRANSPOSE,
    Graph,
)
from gemmc.runtime.dtypes import DTYPES


class Use(NamedTuple):
    """A node, with the label of each of its axes."""

    node: int
    labels: Labels


@dataclass(frozen=True)
class Labelling:
    """`uses` gives the operands of every use that the results need, operands first.

    `extents` has every label of those uses. `grains` goes by node, for the values that take their
    shape from the product, and then by the product's axis.
    """

    graph: Graph
    uses: dict[Use, tuple[Use, ...]]
    product: Use
    results: tuple[Use, ...]
    shapes: list[Shape]
    extents: dict[str, int]
    grains: dict[int, dict[str, Grain]]

    @property
    def leading(self) -> Labels:
        """The labels of the axes before the matrix, outermost first."""
        labels = {base_of(label) for label in self.extents if is_leading(label)}
        return tuple(sorted(labels, key=lambda label: -int(label[1:])))

    @property
    def products(self) -> list[Use]:
        return [use for use in self.uses if self.graph.nodes[use.node].op == MATMUL]

    @property
    def computed_products(self) -> list[Use]:
        """Those whose elements are needed; else the first, for its shape."""
        computed = self.computed(self.results)
        return [use for use in self.products if use in computed] or [self.product]

    @property
    def exact_labels(self) -> set[str]:
        """Those that only steps, windows and splits lead to, so that no block is short."""
        exact = {M, N}
        for use, operands in self.uses.items():
            if self.graph.nodes[use.node].op in (POOL, SLICE, SPLIT):
                pairs = zip(operands[0].labels, use.labels, strict=True)
                exact.update([label for source, label in pairs if source in exact])
        return exact

    def read_by(self, use: Use) -> list[Use]:
        """The operands whose elements a value of the epilogue is computed from."""
        op = self.graph.nodes[use.node].op
        count = 0 if op in (MATMUL, IOTA) else 1 if op in (SPREAD, PER_GROUP) else None
        return list(self.uses[use][:count])

    def computed(self, roots: Iterable[Use], stops: Collection[str] = ()) -> list[Use]:
        """The roots and all that they read, back to the products or `stops`; operands first."""
        needed: set[Use] = set()
        pending = list(roots)
        while pending:
            if (use := pending.pop()) not in needed:
                needed.add(use)
                pending += [] if self.graph.nodes[use.node].op in stops else self.read_by(use)
        return sorted(needed)

    def chain(self, operand: Use) -> Iterator[Use]:
        """An operand of the product or of a scale, and each use down to its argument."""
        yield operand
        while self.uses[operand]:
            operand = self.uses[operand][0]
            yield operand

    def argument_behind(self, operand: Use) -> Use:
        *_, argument = self.chain(operand)
        return argument


def scale_labels(labels: Labels, block: tuple[int, ...]) -> Labels:
    return (*labels[:-2], *map(in_blocks, labels[-2:], block))


def label_axes(graph: Graph, arguments: Mapping[int, Shape]) -> Labelling:
    """`arguments` holds the shape of the array at each position."""
    shapes = infer_shapes(graph, arguments)
    known = label_dependents(graph, shapes)
    results = tuple(Use(node, known[node].labels) for node in graph.results)
    uses = _uses(graph, results, known)
    grains = {use.node: known[use.node].grains for use in uses if use.node in known}
    product = Use(graph.product, known[graph.product].labels)
    labelling = Labelling(
        graph, uses, product, results, shapes, _extents(uses, product, shapes, known), grains
    )
    _check_results(labelling)
    _check_reshapes(labelling)
    return labelling


def _extents(
    uses: Mapping[Use, tuple[Use, ...]],
    product: Use,
    shapes: list[Shape],
    known: Mapping[int, Labelled],
) -> dict[str, int]:
    """Broadcasting may give an axis of extent 1 in the product more in the epilogue."""
    lhs, _, *ends = uses[product]
    extents = {K: shapes[lhs.node][-1]} | {use.labels[0]: shapes[use.node][0] for use in ends}
    for use in (use for use in uses if use.node in known):
        for label, extent in zip(use.labels, shapes[use.node], strict=True):
            if label == base_of(label) and extents.get(label, 1) == 1:
                extents[label] = extent
    for label in {label for use in uses for label in use.labels} - extents.keys():
        base, grain = base_and_grain(label)
        extents[label] = grain.count(extents[base])
    return extents


def _check_results(labelling: Labelling) -> None:
    """Each fills the problem, but for what it has sliced or reduced."""
    extents, shapes = labelling.extents, labelling.shapes
    axes = {label for label in (*labelling.leading, M, N) if extents.get(label, 1) != 1}
    for use in labelling.results:
        wanted = tuple(extents[label] for label in use.labels)
        if shapes[use.node] != wanted or not axes <= labelling.grains[use.node].keys():
            found = " and ".join(str(shapes[result.node]) for result in labelling.results)
            raise error_at(
                labelling.graph.sites[use.node],
                f"the results have shapes {found}; they must have the same, "
                "up to a transpose, a slice or a reduction",
            )
        if GROUP in extents and labelling.leading:
            raise error_at(
                labelling.graph.sites[use.node],
                "a product with groups of rows cannot be broadcast along a further axis; "
                "for a value of each group, use gemmc.per_group",
            )


def _check_reshapes(labelling: Labelling) -> None:
    """The kernel has one extent for each axis, so it cannot reduce one and then lengthen it."""
    for use, operands in labelling.uses.items():
        node = labelling.graph.nodes[use.node]
        if node.op not in RESHAPES:
            continue
        shape = labelling.shapes[operands[0].node]
        for axis, (label, size) in enumerate(zip(operands[0].labels, node.block, strict=True)):
            if size != 1 and shape[axis] != labelling.extents[label]:
                raise error_at(
                    labelling.graph.sites[use.node],
                    f"axis {axis} of shape {shape} is cut or reduced here, but broadcast to "
                    f"{labelling.extents[label]} elsewhere; broadcast an operand before the call",
                )


def _uses(
    graph: Graph, results: tuple[Use, ...], known: Mapping[int, Labelled]
) -> dict[Use, tuple[Use, ...]]:
    uses: dict[Use, tuple[Use, ...]] = {}
    pending = list(results)
    while pending:
        use = pending.pop()
        if use not in uses:
            uses[use] = tuple(
                Use(x.node, known[x.node].labels) if x.node in known else x
                for x in _operand_uses(graph, use, use.node in known)
            )
            pending += uses[use]
    return dict(sorted(uses.items()))


def _operand_uses(graph: Graph, use: Use, is_dependent: bool) -> tuple[Use, ...]:
    """Right for the operands that do not depend on the product."""

    def trailing(operand: int, labels: Labels) -> Use:
        return Use(operand, labels[len(labels) - graph.nodes[operand].ndim :])

    node = graph.nodes[use.node]
    if node.op == TRANSPOSE:
        return (Use(node.operands[0], swap_last_two(use.labels)),)
    if node.packing:
        labels = list(use.labels)
        labels[node.packing.axis] = in_blocks(K, DTYPES[node.dtype].per_byte)
        return (Use(node.operands[0], tuple(labels)),)
    if node.op == SCALE:
        source, *factors = node.operands
        blocks = scale_labels(use.labels, node.block)
        return Use(source, use.labels), *(trailing(factor, blocks) for factor in factors)
    if node.op in RESHAPES and not is_dependent:
        return (Use(node.operands[0], _uncut(graph, use)),)
    if node.op == PER_GROUP:
        if base_of(use.labels[0]) != M:
            raise error_at(
                graph.sites[use.node],
                "the first axis of per_group's value must meet the rows of the product",
            )
        value, ends = node.operands
        return Use(value, (GROUP, use.labels[1])[: graph.nodes[value].ndim]), Use(ends, (GROUP,))
    if node.op == MATMUL:
        lhs, rhs, *groups = node.operands
        leading = tuple(filter(is_leading, use.labels)) or (GROUP,) * len(groups)
        columns = (N,) if N in use.labels else ()
        operands = trailing(lhs, (*leading, M, K)), trailing(rhs, (*leading, K, *columns))
        return *operands, *(Use(ends, leading) for ends in groups)
    return tuple(trailing(operand, use.labels) for operand in node.operands)


def _uncut(graph: Graph, use: Use) -> Labels:
    """The labels of what a slice, split or pool of an argument was cut from."""
    node, labels = graph.nodes[use.node], []
    for axis, (label, size) in enumerate(zip(use.labels, node.block, strict=True)):
        base, grain = base_and_grain(label)
        if size > 1 and node.op == SPLIT and grain == Grain(1, size):
            label = base
        elif size > 1 and node.op != SPLIT and grain.block % size == 0:
            label = label_of(base, grain._replace(block=grain.block // size))
        elif size > 1:
            raise error_at(
                graph.sites[use.node],
                f"axis {axis} of an argument is cut by {size}, but meets an axis of the product "
                "that is not cut in the same way; cut the argument before the call",
            )
        labels.append(label)
    return tuple(labels)
