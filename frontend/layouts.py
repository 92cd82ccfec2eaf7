"""Chooses which leading axes fold into the rows and which into the batch, and places every array.

`(B, S, K) @ (K, N)` is best one product of `B * S` rows. Strides, a per-batch vector or an iota
can rule that out, so each way to split the leading axes is tried, and the one that copies least
wins.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gemmc.dialect.workload import BATCH, K, M, N, Sizes
from gemmc.frontend.errors import error_at
from gemmc.frontend.graph import ARGUMENT, IOTA, Graph
from gemmc.frontend.operand_placement import place_operand
from gemmc.frontend.placement import Groups, Placement, place, row_major
from gemmc.frontend.shapes import Labelling, Labels, Use
from gemmc.runtime.arrays import ArrayView

RESULT_DIMS = (BATCH, M, N)


@dataclass(frozen=True)
class Layout:
    """`iotas` gives the dimension that each one counts along, or None where it is always 0."""

    groups: Groups
    arguments: dict[Use, Placement]
    results: tuple[Placement, ...]
    iotas: dict[Use, str | None]

    @property
    def placements(self) -> tuple[Placement, ...]:
        return (*self.arguments.values(), *self.results)

    def sizes(self, extents: Mapping[str, int]) -> Sizes:
        """The sizes to tune for. An empty problem runs whichever kernel suits a tiny one."""
        products = {
            dim: max(1, math.prod(extents[label] for label in group))
            for dim, group in self.groups.items()
        }
        return Sizes(**products)


def choose_layout(
    graph: Graph,
    labelling: Labelling,
    views: Mapping[int, ArrayView],
    outs: Sequence[ArrayView] | None,
) -> Layout:
    """`views` holds the array at each argument position. Without `outs`, results are row-major."""
    if outs is None:
        some = next(iter(views.values()))
        outs = [
            row_major(some._replace(dtype=graph.nodes[node].dtype, shape=labelling.shapes[node]))
            for node in graph.results
        ]
    leading = labelling.leading
    rows, columns = (tuple({label} & labelling.extents.keys()) for label in (M, N))
    layouts = []
    for split in range(len(leading) + 1):
        batch = {BATCH: leading[:split]} if split else {}
        groups = {**batch, M: leading[split:] + rows, N: columns, K: (K,)}
        if layout := _try_groups(graph, labelling, views, outs, groups):
            layouts.append(layout)
    if not layouts:
        iotas = (use.node for use in labelling.uses if graph.nodes[use.node].op == IOTA)
        shape = tuple(labelling.extents[label] for label in leading)
        raise error_at(
            graph.sites[next(iotas, graph.product)],
            f"the leading axes {shape} must fold into one batch axis, so none of them can be "
            "counted by iota or transposed on its own",
        )
    return min(layouts, key=_cost)


def _cost(layout: Layout) -> tuple[int, int]:
    placements = layout.placements
    limits = sum(len(placement.pinned) + placement.expanded for placement in placements)
    return sum(placement.copied_elements for placement in placements), limits


def _try_groups(
    graph: Graph,
    labelling: Labelling,
    views: Mapping[int, ArrayView],
    outs: Sequence[ArrayView],
    groups: Groups,
) -> Layout | None:
    def groups_of(*dims: str) -> Groups:
        return {dim: groups[dim] for dim in dims if dim in groups}

    def placed(view: ArrayView, use: Use, required: Labels = ()) -> Placement | None:
        allowed = groups_of(*RESULT_DIMS) if view.shape or required else {}
        return place(view, use.labels, allowed, labelling.extents, required)

    lhs, rhs = labelling.uses[labelling.product]
    rhs_batch = _batch_labels(labelling, rhs)
    if rhs_batch.intersection(groups[M]):
        return None
    # One operand has to carry the batch, even if only the epilogue varies along it.
    roles = (
        (lhs, groups_of(BATCH, M, K), (M, K) if rhs_batch else (BATCH, M, K)),
        (rhs, groups_of(BATCH, K, N), (BATCH, K, N) if rhs_batch else (K, N)),
    )

    arguments: dict[Use, Placement] = {}
    for operand, allowed, required in roles:
        placements = place_operand(graph, labelling, views, operand, allowed, required)
        if placements is None:
            return None
        arguments |= placements

    iotas: dict[Use, str | None] = {}
    for use in labelling.uses:
        node = graph.nodes[use.node]
        if node.op == ARGUMENT and int(node.detail) in views and use not in arguments:
            placement = placed(views[int(node.detail)], use)
            if placement is None:
                return None
            arguments[use] = placement
        elif node.op == IOTA:
            label = use.labels[int(node.detail)]
            dim = next((dim for dim, group in groups.items() if group == (label,)), None)
            counts = label in _spanned(labelling, use)
            if counts and dim is None:
                return None
            iotas[use] = dim if counts else None

    results = []
    for view, use in zip(outs, labelling.results, strict=True):
        placement = placed(view, use, RESULT_DIMS)
        if placement is None:
            return None
        results.append(placement)
    return Layout(groups, arguments, tuple(results), iotas)


def _spanned(labelling: Labelling, use: Use) -> set[str]:
    axes = zip(use.labels, labelling.shapes[use.node], strict=True)
    return {label for label, extent in axes if extent == labelling.extents[label]}


def _batch_labels(labelling: Labelling, operand: Use) -> set[str]:
    """The leading axes that an operand varies along; none if the batch shares it."""
    leading = set(labelling.leading)
    labels = _spanned(labelling, operand) & leading
    is_shared = labels != leading and all(labelling.extents[label] == 1 for label in labels)
    return set() if is_shared else labels
