"""Sorts a call's arguments into arrays, run-time numbers and values that tracing sees."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gemmc.frontend.errors import error_here
from gemmc.frontend.tracing.promotion import type_of
from gemmc.frontend.tracing.tracer import as_number, scalar_type
from gemmc.runtime.arrays import ArrayView, is_array, view_of
from gemmc.runtime.call.fast_path import equality_is_exact
from gemmc.runtime.dtypes import is_jax_type
from gemmc.runtime.errors import Error
from gemmc.runtime.support.eager import torch_if_imported
from gemmc.runtime.views import MAX_ALIGNMENT
from gemmc.runtime.weights import Encoding


@dataclass(frozen=True, slots=True)
class Number:
    """A run-time scalar. Python's own are `weak`, and NumPy's have a type."""

    dtype: str
    weak: bool


@dataclass(frozen=True, slots=True, eq=False)
class Static:
    """A value that the function receives as it is, and is specialised on."""

    value: object

    @property
    def _key(self) -> Hashable:
        # With the type first, a dtype is never compared with a string or None, which it may equal.
        value = self.value
        return type(value), value if equality_is_exact(value) else id(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


Argument = ArrayView | Number | Static


def is_dtype(value: object) -> bool:
    torch = torch_if_imported()
    return (
        isinstance(value, np.dtype)
        or (isinstance(value, type) and issubclass(value, np.generic))
        or is_jax_type(value)
        or (torch is not None and isinstance(value, torch.dtype))
    )


def classify(value: object) -> Argument:
    if is_array(value):
        return view_of(value)
    number = as_number(value)
    if isinstance(number, bool):
        return Static(number)
    if number is not None:
        dtype = scalar_type(value)
        return Number(dtype or type_of(number), weak=dtype is None)
    # A proxy is callable, so it would pass for a function.
    if (fx := sys.modules.get("torch.fx")) and isinstance(value, fx.Proxy):
        raise Error(
            "torch.fx.symbolic_trace gives no type or rank to trace with; use torch.export, or "
            "keep the call whole with torch.fx.wrap"
        )
    if _is_static(value):
        return Static(value)
    raise Error(
        "expected a PyTorch tensor, a NumPy array, a weight, a real number, a bool, a string, a "
        f"dtype, a function, a tuple of integers or None, found {type(value).__name__}"
    )


def _is_static(value: object) -> bool:
    if type(value) is tuple:
        # Equal tuples share a trace, so they may not mix 1, 1.0 and True.
        return all(item is None or type(item) is int for item in value)
    return value is None or callable(value) or isinstance(value, (str, Encoding)) or is_dtype(value)


def with_views(values: Sequence[Any]) -> list[Any]:
    """Each array as its view, so that a call reads it once."""
    return [view_of(value) if is_array(value) else value for value in values]


def fingerprint(value: object) -> object:
    """All that the choice of kernel depends on, of one of the values that `with_views` gives."""
    if type(value) is ArrayView:
        return value.dtype, value.shape, value.strides, value.address % MAX_ALIGNMENT, value.device
    kind = type(value)
    return kind if kind is float or kind is int else (kind, classify(value))


def describe(name: str, value: object, needs_data: bool) -> Argument:
    """Classifies an argument, with errors that name it."""
    try:
        return classify(value) if needs_data else _classify_example(value)
    except Error as error:
        raise error_here(f"argument '{name}': {error}") from None


def _classify_example(value: Any) -> Argument:
    """Classifies by layout alone, so a tensor may need a gradient or be on the meta device."""
    if not (is_array(value) and hasattr(value, "is_meta")):
        return classify(value)
    if not value.is_meta:
        return view_of(value.detach())
    return view_of(value.new_ones(1, device="cpu"))._replace(
        shape=tuple(value.shape),
        strides=value.stride(),
        address=value.storage_offset() * value.element_size(),
    )
