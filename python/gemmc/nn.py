"""Layers for PyTorch: quantised ones, whole checkpoints of them, experts, and a fused loss."""

from typing import TYPE_CHECKING

from gemmc.frontend.nn.cross_entropy import linear_cross_entropy
from gemmc.frontend.nn.experts_interface import register_with_transformers
from gemmc.frontend.nn.linear import Linear
from gemmc.frontend.nn.mixture import experts
from gemmc.frontend.weights.layer import Activations

if TYPE_CHECKING:
    from gemmc.frontend.nn.pretrained import from_pretrained

__all__ = ["Activations", "Linear", "experts", "from_pretrained", "linear_cross_entropy"]

register_with_transformers()

if not TYPE_CHECKING:  # Only this name needs transformers.

    def __getattr__(name):
        if name != "from_pretrained":
            raise AttributeError(f"module 'gemmc.nn' has no attribute '{name}'")
        from gemmc.frontend.nn.pretrained import from_pretrained

        return from_pretrained
