"""Chooses a kernel's config. It needs no MLIR, so a cached kernel is found without loading it."""

from gemmc.passes.planning.choice import (
    LayerPlan,
    Ranked,
    best_candidate,
    is_layer,
    plan_layer,
    ranked,
    row_class,
    row_octave,
)
from gemmc.passes.planning.search import rejected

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
]
