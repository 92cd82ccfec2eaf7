"""Chooses a kernel's config. It needs no MLIR, so a cached kernel is found without loading it."""

from gemmc.passes.planning.search import best_candidate, plan

__all__ = ["best_candidate", "plan"]
