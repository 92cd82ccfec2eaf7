"""Checks the types and shapes of the tensors that are given to a layer."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from gemmc.frontend.errors import error_here
from gemmc.runtime.weights import Weight


def misfit(name: str, value: Any, shape: Sequence[int] | None = None) -> str | None:
    """Why `value` is no tensor, or none of this shape. `load_state_dict` collects such texts."""
    if not isinstance(value, torch.Tensor):
        return f"'{name}' is of type {type(value).__name__}; expected a torch.Tensor"
    if shape is not None and value.shape != tuple(shape):
        return f"'{name}' has shape {list(value.shape)}; expected {list(shape)}"
    return None


def check_weight(weight: Weight, names: Iterable[str], shape: Sequence[int] | None = None) -> None:
    """`names` are those of the tensors that it was read from."""
    if len(weight.shape) > 3:
        raise error_here(f"a layer is a matrix or one stack of them, not {list(weight.shape)}")
    if shape is not None and weight.shape != tuple(shape):
        raise error_here(
            f"{', '.join(names)} hold a weight of shape {list(weight.shape)}; "
            f"expected {list(shape)}"
        )


def check_bias(name: str, bias: Any, weight: Any) -> None:
    if bias is not None and (not is_floats(bias) or tuple(bias.shape) != tuple(weight.shape[:-1])):
        raise error_here(
            f"{name} is floats of shape {list(weight.shape[:-1])}; found {described(bias)}"
        )


def is_floats(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.ndim > 0


def described(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{value.dtype} of shape {list(value.shape)}"
    return repr(value) if isinstance(value, Weight) else f"a {type(value).__name__}"
