"""Tries a function on the sizes of the call that is being compiled, before there is any data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from gemmc.frontend.jit.function import Jitted
from gemmc.frontend.specialize.specialization import Specialization

# Stands in for a size that depends on data. Every block of scales divides it.
_UNKNOWN_SIZE = 128


def check(function: Jitted, tensors: Sequence[tuple[Any, Sequence[Any]]], target: str) -> None:
    """Raises what a call would, on dense tensors of these types and shapes, short of compiling."""
    with _disable_current_modes():
        dense = [torch.empty([*map(_hint, shape)], dtype=t, device="meta") for t, shape in tensors]
        function._kernels.planned(function.specialize(*dense), target)


def specialize(function: Jitted, tensors: Sequence[Any]) -> Specialization:
    """For fake tensors, with their strides and alignment."""
    with _disable_current_modes():
        return function.specialize(*map(_on_meta, tensors))


def _on_meta(tensor: Any) -> Any:
    shape, strides = ([*map(_hint, numbers)] for numbers in (tensor.shape, tensor.stride()))
    empty = torch.empty(0, dtype=tensor.dtype, device="meta")
    return empty.as_strided(shape, strides, _hint(tensor.storage_offset()))


def _hint(size: Any) -> int:
    if isinstance(size, int):
        return size
    if size.node.hint is not None:
        return int(size.node.hint)
    expression = size.node.expr
    return int(expression.subs(dict.fromkeys(expression.free_symbols, _UNKNOWN_SIZE)))
