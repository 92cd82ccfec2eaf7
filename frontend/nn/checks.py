"""Checks the types and shapes of the tensors that are given to a layer."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import torch

from gemmc.frontend.errors import error_here
from gemmc.frontend.weights.layer import Activations
from gemmc.frontend.weights.sparse import LEAST_DEPTH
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


def check_pairing(scheme: Activations | None, weight: Weight) -> None:
    """Refuses quantised activations that no kernel multiplies by this weight."""
    if scheme is None:
        return
    if weight.encoding.element == "nf4":
        raise error_here("an nf4 weight takes no quantised activations, only f16 or bf16")
    if weight.encoding.sparse and (scheme.group_size or 0) % LEAST_DEPTH:
        raise error_here(
            f"the activations' group_size is {scheme.group_size}, but beside a 2:4 weight an "
            f"instruction sums {LEAST_DEPTH} at a time; use a multiple of that"
        )


def refuse_assignment(name: str) -> NoReturn:
    """`torch.func.functional_call` assigns whatever it is given, and a kernel would not see it."""
    raise error_here(
        f"'{name}' was repacked on loading, so neither an assignment nor functional_call can "
        "replace it; use load_state_dict, or give functional_call another layer's named_buffers()"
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
