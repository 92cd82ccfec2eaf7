"""Runs a graph that no Python function stands behind: a saved one, or a backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gemmc.dialect.plan.config import parse_preset
from gemmc.dialect.rules.graph import ARGUMENT
from gemmc.frontend.jit.calls import listed
from gemmc.frontend.jit.dispatcher import Dispatcher
from gemmc.frontend.jit.kernels import Options
from gemmc.frontend.tracing.arguments import Static
from gemmc.frontend.tracing.graph import Graph
from gemmc.frontend.tracing.trace import Placeholder, Trace
from gemmc.runtime.errors import Error
from gemmc.runtime.support.eager import eager


class _Recorded(Trace):
    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def graph(self) -> Graph:
        return self._graph


class GraphFunction(Dispatcher):
    """Takes the arguments by position, and returns a tuple. An unread argument may be None."""

    def __init__(self, name: str, graph: Graph, target: str | None, options: Options) -> None:
        def declaration(*argument: object) -> None:
            """It names the kernels and their arguments."""

        declaration.__name__ = name
        super().__init__(declaration, target, options)
        self._graph = replace(graph, returns_tuple=True)

    @eager
    def __call__(self, /, *values: Any, out: Any = None, stream: Any = None) -> Any:
        outs = listed(out)
        for shortcut in self._shortcuts.recent:
            if (results := shortcut(values, outs, stream)) is not None:
                return results
        return self._call_in_general(values, (), outs, stream)

    def _new_trace(self, forms: Sequence[Placeholder | Static], keywords: Sequence[str]) -> Trace:
        given = dict(enumerate(forms))
        for node in (node for node in self._graph.nodes if node.op == ARGUMENT):
            form = given.get(int(node.detail))
            # One of Python's numbers is passed in whatever type it is used in.
            is_number = isinstance(form, Placeholder) and form.weak and not node.ndim
            if not is_number and form != Placeholder(node.dtype, node.ndim):
                raise Error(
                    f"{self._name} was traced for arguments of other types or ranks; "
                    "export it again"
                )
        return _Recorded(self._graph)


def options_for_backward(options: Options) -> Options:
    """A preset is for the products as they were written."""
    return replace(options, preset=parse_preset(None))
