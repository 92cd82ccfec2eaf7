"""What a split asks of the arrays that span all its parts. A kernel reads each part on its own."""

from __future__ import annotations

import math
from collections.abc import Mapping

from gemmc.frontend.specialize.axis_labelling import Labelling
from gemmc.frontend.specialize.labels import base_and_grain
from gemmc.frontend.specialize.placement import Placement
from gemmc.frontend.tracing.graph import SCALE
from gemmc.runtime.dtypes import DTYPES


def parts_along(labelling: Labelling) -> dict[str, int]:
    """The number of parts of each axis that is split."""
    pairs = map(base_and_grain, labelling.extents)
    return {base: grain.parts for base, grain in pairs if grain.parts > 1}


def aligned_for_parts(placement: Placement, dtype: str, parts: Mapping[str, int]) -> Placement:
    """A part may start less aligned than its array."""
    for axis in placement.axes[-1] if placement.axes else ():
        base, grain = base_and_grain(placement.labels[axis] or "")
        if base in parts and grain.parts == 1:
            element = 1 if placement.packed_axis is not None else DTYPES[dtype].bytes
            start = -(-placement.shape[axis] // parts[base]) * element
            return placement._replace(align=math.gcd(placement.align, start))
    return placement


def has_ragged_parts(labelling: Labelling) -> bool:
    """Whether a part starts inside a block of scales."""
    parts = parts_along(labelling)
    return any(
        label in parts and block > 1 and labelling.extents[label] // parts[label] % block
        for use in labelling.uses
        if (node := labelling.graph.nodes[use.node]).op == SCALE
        for label, block in zip(use.labels[-2:], node.block, strict=True)
    )
