"""Chooses a kernel's config. It needs no MLIR, so a cached kernel is found without loading it."""

from gemmc.passes.planning.choice import (
    Ranked,
    best_candidate,
    layer_configs,
    ranked,
    row_class,
    row_octave,
)
from gemmc.passes.planning.search import rejected

__all__ = [
    "Ranked",
    "best_candidate",
    "layer_configs",
    "ranked",
    "rejected",
    "row_class",
    "row_octave",
]
