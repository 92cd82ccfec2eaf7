"""Chooses a kernel's config. It needs no MLIR, so a cached kernel is found without loading it."""

from gemmc.passes.planning.search import plan

__all__ = ["plan"]
