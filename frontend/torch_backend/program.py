"""A traced function as text. PyTorch's graphs hold no callables, and outlive the process."""

from __future__ import annotations

import json
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx.experimental.symbolic_shapes import guard_or_false

from gemmc.dialect.rules.graph import Node, Packing, ProductOptions
from gemmc.frontend.jit.dispatcher import parse_options
from gemmc.frontend.jit.replay import GraphFunction
from gemmc.frontend.specialize.shape_inference import infer_shapes
from gemmc.frontend.tracing.graph import Graph
from gemmc.runtime.errors import Error

VERSION = 2
TENSOR, NUMBER, STATIC = "t", "n", "-"
# Stands in for a size that depends on data. Every block of scales divides it.
_UNKNOWN_SIZE = 128


@dataclass(frozen=True)
class TracedProgram:
    """A graph with the `options` of `gemmc.jit`, and in `kinds` a letter for each argument."""

    name: str
    kinds: str
    graph: Graph
    options: Mapping[str, Any]

    def __str__(self) -> str:
        graph = {name: value for name, value in vars(self.graph).items() if name != "sites"}
        fields = {"version": VERSION, **vars(self), "graph": graph}
        return json.dumps(fields, separators=(",", ":"))

    @classmethod
    def parse(cls, text: str) -> TracedProgram:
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

    def argument_shapes(self, shapes: Sequence[Sequence[Any]]) -> dict[int, tuple[Any, ...]]:
        """The tensors' shapes by position, as the shape rules take them."""
        positions = [position for position, kind in enumerate(self.kinds) if kind == TENSOR]
        pairs = zip(positions, shapes, strict=True)
        return {position: tuple(map(_hashable, shape)) for position, shape in pairs}

    def result_shapes(self, shapes: Sequence[Sequence[Any]]) -> list[list[Any]]:
        """The results' shapes from those of the tensors, which may be symbolic."""
        found = infer_shapes(self.graph, self.argument_shapes(shapes))
        return [list(map(plain_size, found[result])) for result in self.graph.results]

    def dispatcher(self) -> GraphFunction:
        """A function that always returns a tuple."""
        return GraphFunction(self.name, self.graph, *parse_options(**self.options))


def _graph(fields: dict[str, Any]) -> Graph:
    graph = {name: _tuples(value) for name, value in fields.items()}
    nodes = [Node(*node) for node in graph["nodes"]]
    graph["nodes"] = tuple(
        n._replace(packing=n.packing and Packing(*n.packing), options=ProductOptions(*n.options))
        for n in nodes
    )
    return Graph(**graph, sites=(None,) * len(nodes))


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _arithmetic(function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """An operator's method and its reflection."""
    return (
        lambda a, b: _hashable(function(a.size, plain_size(b))),
        lambda a, b: _hashable(function(plain_size(b), a.size)),
    )


def _comparison(function: Callable[[Any, Any], Any]) -> Any:
    return lambda a, b: guard_or_false(function(a.size, plain_size(b)))


class _Extent:
    """A symbolic size that the shape rules, which are written for integers, can take.

    A `SymInt` cannot be hashed, nor compared if it depends on data. This is then unequal.
    """

    def __init__(self, size: Any) -> None:
        self.size = size

    def __hash__(self) -> int:
        # Two symbols may be equal, so a set must compare them.
        return 0

    def __repr__(self) -> str:
        return str(self.size)

    def __index__(self) -> int:
        """Fixes the size, so that another compiles anew."""
        return int(self.size)

    def __float__(self) -> float:
        """An estimate, which fixes nothing."""
        return float(size_hint(self.size))

    def __neg__(self) -> Any:
        return _hashable(-self.size)

    def __bool__(self) -> bool:
        return bool(guard_or_false(self.size != 0))

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv)
    __mod__, __rmod__ = _arithmetic(operator.mod)
    __eq__ = _comparison(operator.eq)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)


def _hashable(size: Any) -> Any:
    return size if isinstance(size, int) else _Extent(size)


def plain_size(extent: Any) -> Any:
    return extent.size if isinstance(extent, _Extent) else extent


def size_hint(size: Any) -> int:
    """A size in the call that is being compiled."""
    if isinstance(size, int):
        return size
    if size.node.hint is not None:
        return int(size.node.hint)
    expression = size.node.expr
    return int(expression.subs(dict.fromkeys(expression.free_symbols, _UNKNOWN_SIZE)))
