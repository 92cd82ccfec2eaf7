"""Places the arrays behind one operand of the product: its elements, scales and zero points.

A kernel reads each part of a split on its own, which asks more of the arrays that span them all.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

from gemmc.dialect.plan.workload import BATCH
from gemmc.dialect.rules.axes import Labels, Use, operand_labels
from gemmc.dialect.rules.graph import SCALE
from gemmc.frontend.specialize.axis_labelling import Labelling
from gemmc.frontend.specialize.placement import Groups, Placement, byte_view, groups_at, place
from gemmc.frontend.tracing.graph import Graph
from gemmc.runtime.arrays import ArrayView
from gemmc.runtime.dtypes import DTYPES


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
        _, labels = operand_labels(graph.nodes[link.node], link.labels, [len(link.labels)] * 2)
        blocks = groups_at(groups, labels)
        if blocks is None:
            return None
        extents = labelling.extents | {x: x.count(labelling.extents[x.full]) for x in labels}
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


def parts_along(labelling: Labelling) -> dict[str, int]:
    """The number of parts of each axis that is split."""
    return {label.axis: label.parts for label in labelling.extents if label.parts > 1}


def aligned_for_parts(placement: Placement, dtype: str, parts: Mapping[str, int]) -> Placement:
    """A part may start less aligned than its array."""
    for axis in placement.axes[-1] if placement.axes else ():
        if (label := placement.labels[axis]) and label.axis in parts and label.parts == 1:
            element = 1 if placement.packed_axis is not None else DTYPES[dtype].bytes
            start = -(-placement.shape[axis] // parts[label.axis]) * element
            return placement._replace(align=math.gcd(placement.align, start))
    return placement


def has_ragged_parts(labelling: Labelling) -> bool:
    """Whether a part starts inside a block of scales."""
    parts = parts_along(labelling)
    return any(
        label.axis in parts and block > 1 and labelling.extents[label] // parts[label.axis] % block
        for use in labelling.uses
        if (node := labelling.graph.nodes[use.node]).op == SCALE
        for label, block in zip(use.labels[-2:], node.block, strict=True)
    )
