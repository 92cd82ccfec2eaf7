"""Places the arrays behind one operand of the product: its elements, scales and zero points."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from gemmc.dialect.plan.workload import BATCH
from gemmc.frontend.specialize.axis_labelling import Labelling, Use, scale_labels
from gemmc.frontend.specialize.labels import Labels, base_and_grain
from gemmc.frontend.specialize.placement import Groups, Placement, byte_view, groups_at, place
from gemmc.frontend.tracing.graph import SCALE, Graph
from gemmc.runtime.arrays import ArrayView


def place_operand(
    graph: Graph,
    labelling: Labelling,
    views: Mapping[int, ArrayView],
    operand: Use,
    groups: Groups,
    required: Collection[str],
) -> dict[Use, Placement] | None:
    """None if one of the arrays cannot fold into `groups`."""
    *links, stored = labelling.chain(operand)
    view = views[int(graph.nodes[stored.node].detail)]
    packing = graph.nodes[links[-1].node].packing if links else None
    if packing:
        elements = _place_bytes(view, packing.axis, stored.labels, groups, labelling, required)
    else:
        elements = place(view, stored.labels, groups, labelling.extents, required)
    if elements is None:
        return None

    placements = {stored: elements}
    # Scales have the batch only if the operand has.
    groups = {dim: group for dim, group in groups.items() if dim in elements.dims}
    for link in links:
        if graph.nodes[link.node].op != SCALE:
            continue
        labels = scale_labels(link.labels, graph.nodes[link.node].block)
        blocks = groups_at(groups, labels)
        if blocks is None:
            return None
        extents = labelling.extents | {label: _extent(label, labelling) for label in labels}
        dims = groups.keys() - {BATCH}
        arrays = [factor for factor in labelling.uses[link][1:] if factor.labels]
        for factor in map(labelling.argument_behind, arrays):
            view = views[int(graph.nodes[factor.node].detail)]
            placement = place(view, factor.labels, blocks, extents, dims)
            if placement is None:
                return None
            placements[factor] = placement
    return placements


def _place_bytes(
    view: ArrayView,
    axis: int,
    labels: Labels,
    groups: Groups,
    labelling: Labelling,
    required: Collection[str],
) -> Placement | None:
    view, gathered = byte_view(view, axis)
    extents = labelling.extents | {labels[axis]: view.shape[axis]}
    blocks = groups_at(groups, labels)
    assert blocks is not None, "nothing folds into K"
    placement = place(view, labels, blocks, extents, required)
    return placement and placement._replace(packed_axis=axis, gathered=gathered)


def _extent(label: str, labelling: Labelling) -> int:
    base, grain = base_and_grain(label)
    return grain.count(labelling.extents[base])
