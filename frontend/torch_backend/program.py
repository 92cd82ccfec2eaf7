"""A traced function as text. PyTorch's graphs hold no callables, and outlive the process."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gemmc.frontend.jit.function import Jitted, jit
from gemmc.frontend.specialize.shape_inference import infer_shapes
from gemmc.frontend.torch_backend.extents import hashable, plain
from gemmc.frontend.tracing.graph import (
    MATMUL,
    Graph,
    Node,
    Packing,
    ProductOptions,
    Value,
    active_recorder,
)
from gemmc.frontend.tracing.tracer import Tracer
from gemmc.runtime.errors import Error

VERSION = 1
TENSOR, NUMBER, STATIC = "t", "n", "-"


@dataclass(frozen=True)
class Program:
    """`kinds` has a letter for each argument, and `options` are those of `gemmc.jit`."""

    name: str
    kinds: str
    graph: Graph
    options: Mapping[str, Any]

    def __str__(self) -> str:
        graph = {name: value for name, value in vars(self.graph).items() if name != "sites"}
        fields = {"version": VERSION, **vars(self), "graph": graph}
        return json.dumps(fields, separators=(",", ":"))

    @classmethod
    def parse(cls, text: str) -> Program:
        try:
            fields = json.loads(text)
            if (version := fields.pop("version")) != VERSION:
                raise Error(f"the program has version {version}, not {VERSION}; compile it again")
            return cls(**fields | {"graph": _graph(fields["graph"])})
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise Error(f"gemmc.run takes a program that gemmc wrote: {error!r}") from None

    def arguments(self, tensors: Iterable[Any], numbers: Iterable[Any]) -> list[Any]:
        """What was specialised is in the graph already, and only keeps its position."""
        sources = {TENSOR: iter(tensors), NUMBER: iter(numbers)}
        return [None if kind == STATIC else next(sources[kind]) for kind in self.kinds]

    def result_types(self) -> list[str]:
        return [self.graph.nodes[result].dtype for result in self.graph.results]

    def result_shapes(self, shapes: Sequence[Sequence[Any]]) -> list[list[Any]]:
        """From the tensors' shapes, which may be symbolic."""
        positions = [position for position, kind in enumerate(self.kinds) if kind == TENSOR]
        given = {
            at: tuple(map(hashable, shape)) for at, shape in zip(positions, shapes, strict=True)
        }
        found = infer_shapes(self.graph, given)
        return [list(map(plain, found[result])) for result in self.graph.results]

    def jitted(self) -> Jitted:
        """A function that always returns a tuple."""
        return jit(_replaying(self.graph, self.name), **self.options)


def _graph(fields: dict[str, Any]) -> Graph:
    graph = {name: _tuples(value) for name, value in fields.items()}
    nodes = [Node(*node) for node in graph["nodes"]]
    graph["nodes"] = tuple(n._replace(packing=n.packing and Packing(*n.packing)) for n in nodes)
    graph["options"] = ProductOptions(*graph["options"])
    return Graph(**graph, sites=(None,) * len(nodes))


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _replaying(graph: Graph, name: str) -> Callable[..., tuple[Tracer, ...]]:
    def replay(*argument: object) -> tuple[Tracer, ...]:
        recorder = active_recorder()
        if [recorder.add(node).number for node in graph.nodes] != list(range(len(graph.nodes))):
            raise Error(f"{name} was traced for arguments of other types or ranks")
        recorder.products = [number for number, node in enumerate(graph.nodes) if node.op == MATMUL]
        recorder.options = graph.options
        return tuple(Tracer(Value(result, graph.nodes[result]), "") for result in graph.results)

    replay.__name__ = name
    return replay
