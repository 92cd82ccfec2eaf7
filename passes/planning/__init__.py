"""Chooses a kernel's config. It needs no MLIR, so a cached kernel is found without loading it."""

from gemmc.passes.planning.choice import (
    LayerPlan,
    Ranked,
    best_candidate,
    is_layer,
    plan_layer,
    ranked,
)
from gemmc.passes.planning.search import rejected
from gemmc.passes.planning.size_classes import (
    row_class,
    row_octave,
    sums_over_rows,
    with_depth_class,
)

__all__ = [
    "LayerPlan",
    "Ranked",
    "best_candidate",
    "is_layer",
    "plan_layer",
    "ranked",
    "rejected",
    "row_class",
    "row_octave",
    "sums_over_rows",
    "with_depth_class",
]
