"""One call of a jitted function: how its arguments line up, and what tells it from others."""

from __future__ import annotations

import inspect
import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from gemmc.frontend.errors import error_here
from gemmc.frontend.tracing.arguments import Argument, describe, fingerprint
from gemmc.frontend.tracing.closure_guard import Declaration
from gemmc.frontend.tracing.graph import Graph
from gemmc.frontend.tracing.trace import Trace
from gemmc.runtime.arrays import ArrayView
from gemmc.runtime.support.bounded_cache import BoundedCache
from gemmc.runtime.weights import Encoding, Weight

_MAX_SPELLINGS = 64


class Call(NamedTuple):
    """A call, traced."""

    names: tuple[str, ...]
    values: Sequence[Any]
    keywords: tuple[str, ...]
    arguments: list[Argument]
    outs: list[ArrayView] | None
    trace: Trace
    graph: Graph

    @property
    def seen(self) -> list[Any]:
        """The values, with each array as its view."""
        pairs = zip(self.arguments, self.values, strict=True)
        return [view if isinstance(view, ArrayView) else value for view, value in pairs]

    @property
    def views(self) -> list[ArrayView]:
        return [view for view in self.arguments if isinstance(view, ArrayView)]


class _Place(int):
    """Stands for the value at this index of a call's arguments."""


class _Order(NamedTuple):
    """Picks from a call's arguments, followed by the `defaults`."""

    indices: list[int]
    defaults: list[Any]
    keywords: tuple[str, ...]


class Binder:
    """Lines arguments up as the function declares them, however the caller spelled them.

    It holds the defaults of the time, so it serves only while its `declaration` stands.
    """

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.declaration = Declaration(function)
        try:
            # A decorator may pass other values than the defaults of the function that it wraps.
            self._signature = inspect.signature(function, follow_wrapped=False)
            wrapped = inspect.signature(function) if hasattr(function, "__wrapped__") else None
        except (TypeError, ValueError):
            raise error_here(f"gemmc.jit takes a Python function, found {function!r}") from None
        self._name = name
        parameters = self._signature.parameters.values()
        for reserved in ("out", "stream"):
            if reserved in (*self._signature.parameters, *(wrapped.parameters if wrapped else ())):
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
        weights = {at: v.parts for at, v in enumerate(values) if isinstance(v, Encoding)}
        arrays = sum(map(len, weights.values()))
        extra = range(len(values) - arrays - len(keywords) - len(self._positional))
        names: list[str] = []
        for name in (*self._positional, *(f"{self._variadic}{i}" for i in extra), *keywords):
            names += [name, *(f"{name}_{part}" for part in weights.get(len(names), ()))]
        return tuple(names)


def _open_weights(values: tuple[Any, ...]) -> tuple[Any, ...]:
    if Weight not in map(type, values):
        return values
    opened: list[Any] = []
    for value in values:
        opened += (value.encoding, *value.arrays) if type(value) is Weight else (value,)
    return tuple(opened)


def spelled(values: Sequence[Any], keywords: tuple[str, ...]) -> Sequence[Any]:
    """Bound arguments as a shortcut takes them."""
    return (*values, keywords) if keywords else values


def listed(out: Any) -> Sequence[Any] | None:
    return out if out is None or isinstance(out, (tuple, list)) else (out,)


def warm_key(values: Sequence[Any], keywords: tuple[str, ...], outs: Sequence[Any] | None) -> Any:
    results = None if outs is None else tuple(map(fingerprint, outs))
    # The device decides the target of host arrays.
    return tuple(map(fingerprint, values)), keywords, results, os.environ.get("GEMMC_DEVICE")


def describe_out(out: object, needs_data: bool) -> ArrayView:
    view = describe("out", out, needs_data)
    if not isinstance(view, ArrayView):
        raise error_here(f"out= takes an array or a tuple of arrays, found {type(out).__name__}")
    return view
