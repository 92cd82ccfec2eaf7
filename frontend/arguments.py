"""Sorts a call's arguments into arrays, run-time numbers and values that tracing sees."""

from __future__ import annotations

import inspect
import itertools
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gemmc.frontend.errors import error_here
from gemmc.frontend.promotion import type_of
from gemmc.frontend.tracer import as_number, scalar_type
from gemmc.runtime.arrays import ArrayView, is_array, view_of
from gemmc.runtime.arrays.layout import MAX_ALIGNMENT
from gemmc.runtime.bounded_cache import BoundedCache
from gemmc.runtime.dtypes import is_jax_type
from gemmc.runtime.errors import Error
from gemmc.runtime.weights import PARTS, Encoding, Weight

_MAX_SPELLINGS = 64


@dataclass(frozen=True, slots=True)
class Number:
    """A run-time scalar. Python's own are `weak`, and NumPy's have a type."""

    dtype: str
    weak: bool


@dataclass(frozen=True, slots=True)
class Static:
    """A value that the function receives as it is, and is specialised on."""

    value: Hashable


Argument = ArrayView | Number | Static


class _Place(int):
    """Stands for the value at this index of a call's arguments."""


class _Order(NamedTuple):
    """Picks from a call's arguments, followed by the `defaults`."""

    indices: list[int]
    defaults: list[Any]
    keywords: tuple[str, ...]


class Binder:
    """Lines arguments up as the function declares them, however the caller spelled them."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        try:
            self._signature = inspect.signature(function)
        except (TypeError, ValueError):
            raise error_here(f"gemmc.jit takes a Python function, found {function!r}") from None
        self._name = name
        parameters = self._signature.parameters.values()
        for reserved in ("out", "stream"):
            if reserved in self._signature.parameters:
                raise error_here(
                    f"{name} has a parameter named '{reserved}', which calls of a jitted function "
                    "keep for themselves; rename it"
                )
        self._positional = [
            p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        ]
        self._variadic = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "")
        self._orders: BoundedCache[_Order] = BoundedCache(_MAX_SPELLINGS)
        self._plain_count = len(parameters) if len(parameters) == len(self._positional) else None

    def bind(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], tuple[str, ...]]:
        """Every value, and the keywords of those at the end that must be passed by keyword.

        A weight becomes its encoding, followed by its arrays.
        """
        if len(args) == self._plain_count and not kwargs:
            return _open_weights(args), ()
        spelling = len(args), *kwargs
        order, defaults, keywords = self._orders.get(spelling) or self._orders.put(
            spelling, self._order(len(args), kwargs)
        )
        given = *args, *kwargs.values(), *defaults
        return _open_weights(tuple([given[index] for index in order])), keywords

    def _order(self, count: int, names: Iterable[str]) -> _Order:
        """Binds the places of a call's values instead of them, which serves every such call."""
        places = {name: _Place(index) for index, name in enumerate(names, count)}
        try:
            bound = self._signature.bind(*map(_Place, range(count)), **places)
        except TypeError as error:
            parameters = ", ".join(self._signature.parameters)
            raise error_here(f"{self._name}({parameters}): {error}") from None
        bound.apply_defaults()
        values = (*bound.args, *bound.kwargs.values())
        unused = itertools.count(count + len(places))
        return _Order(
            [int(value) if type(value) is _Place else next(unused) for value in values],
            [value for value in values if type(value) is not _Place],
            tuple(bound.kwargs),
        )

    def names(self, values: Sequence[Any], keywords: tuple[str, ...]) -> tuple[str, ...]:
        weights = {at: v.array_count for at, v in enumerate(values) if isinstance(v, Encoding)}
        extra = range(len(values) - sum(weights.values()) - len(keywords) - len(self._positional))
        names: list[str] = []
        for name in (*self._positional, *(f"{self._variadic}{i}" for i in extra), *keywords):
            names += [name, *(f"{name}_{part}" for part in PARTS[: weights.get(len(names), 0)])]
        return tuple(names)


def _open_weights(values: tuple[Any, ...]) -> tuple[Any, ...]:
    if Weight not in map(type, values):
        return values
    opened: list[Any] = []
    for value in values:
        opened += (value.encoding, *value.arrays) if type(value) is Weight else (value,)
    return tuple(opened)


def is_dtype(value: object) -> bool:
    torch = sys.modules.get("torch")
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
    if callable(value):
        return isinstance(value, Hashable)
    return value is None or isinstance(value, (str, Encoding)) or is_dtype(value)


def with_views(values: Sequence[Any]) -> list[Any]:
    """Each array as its view, so that a call reads it once."""
    return [view_of(value) if is_array(value) else value for value in values]


def fingerprint(value: object) -> object:
    """All that the choice of kernel depends on, of one of the values that `with_views` gives."""
    if type(value) is ArrayView:
        return value.dtype, value.shape, value.strides, value.address % MAX_ALIGNMENT, value.device
    # With the type first, a dtype is never compared with a string or None, which it may equal.
    kind = type(value)
    return kind if kind is float or kind is int else (kind, classify(value))


def describe(name: str, value: object, needs_data: bool) -> Argument:
    """Like `classify`, with errors that name the argument."""
    try:
        return classify(value) if needs_data else _classify_example(value)
    except Error as error:
        raise error_here(f"argument '{name}': {error}") from None


def _classify_example(value: Any) -> Argument:
    """Only the layout counts, so a tensor may need a gradient or be on the meta device."""
    if not (is_array(value) and hasattr(value, "is_meta")):
        return classify(value)
    if not value.is_meta:
        return view_of(value.detach())
    return view_of(value.new_ones(1, device="cpu"))._replace(
        shape=tuple(value.shape),
        strides=value.stride(),
        address=value.storage_offset() * value.element_size(),
    )
