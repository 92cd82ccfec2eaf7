"""One call of a jitted function, and what tells it from others."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from gemmc.frontend.arguments import Argument, describe, fingerprint
from gemmc.frontend.errors import error_here
from gemmc.frontend.graph import Graph
from gemmc.frontend.tracing import Trace
from gemmc.runtime.arrays import ArrayView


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
