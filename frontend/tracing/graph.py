"""What tracing records: a list of typed operations, with no sizes and no MLIR."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gemmc.dialect.rules.graph import Node, depth_first
from gemmc.frontend.errors import Site, current_site, error_here


@dataclass(frozen=True)
class Graph:
    """A traced function. Two that differ only in their lines are equal, and print the same."""

    nodes: tuple[Node, ...]
    results: tuple[int, ...]
    returns_tuple: bool
    sites: tuple[Site | None, ...] = field(compare=False, repr=False)


class Value(NamedTuple):
    """A node of the graph that is being recorded.

    A `weak` value is one of Python's numbers. If that is an integer or a bool, `formula` is how the
    host computes it. `in_f64` records the value anew in f64, if its own type is only a default.
    """

    number: int
    node: Node
    weak: bool = False
    formula: str = ""
    in_f64: Callable[[], Value] | None = None

    def strong(self) -> Value:
        """The same value, with its type settled."""
        return Value(self.number, self.node)

    @property
    def dtype(self) -> str:
        return self.node.dtype

    @property
    def ndim(self) -> int:
        return self.node.ndim


class Traced:
    """The base class of `Tracer`, for the modules below it to recognise one by."""

    __slots__ = ()


class Recorder:
    """Collects nodes. Repeated work is recorded once, so `x @ w` written twice is one product."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.sites: list[Site | None] = []
        self._numbers: dict[Node, int] = {}

    def add(self, node: Node) -> Value:
        number = self._numbers.setdefault(node, len(self.nodes))
        if number == len(self.nodes):
            self.nodes.append(node)
            self.sites.append(current_site())
        return Value(number, node)

    def operand_of(self, value: Value) -> Value:
        number = value.node.operands[0]
        return Value(number, self.nodes[number])


_active: ContextVar[Recorder | None] = ContextVar("recorder", default=None)


@contextmanager
def recording() -> Iterator[Recorder]:
    recorder = Recorder()
    token = _active.set(recorder)
    try:
        yield recorder
    finally:
        _active.reset(token)


def is_recording() -> bool:
    return _active.get() is not None


def active_recorder() -> Recorder:
    recorder = _active.get()
    if recorder is None:
        raise error_here("this operation works only inside a function decorated with gemmc.jit")
    return recorder


def record(op: str, dtype: str, *operands: Value, detail: int | str = "") -> Value:
    """Records an op whose rank is that of its operands, broadcast together."""
    ndim = max((operand.ndim for operand in operands), default=0)
    numbers = tuple(operand.number for operand in operands)
    value = active_recorder().add(Node(op, dtype, ndim, numbers, detail))
    return value._replace(weak=bool(operands) and all(operand.weak for operand in operands))


def rewritten(graph: Graph, rule: Callable[[Node, list[Value]], Value]) -> Graph:
    """Records the graph anew. `rule` gets each node with its new operands, and keeps its line."""
    values: list[Value] = []
    with recording() as recorder:
        for node, site in zip(graph.nodes, graph.sites, strict=True):
            first = len(recorder.nodes)
            values.append(rule(node, [values[number] for number in node.operands]))
            recorder.sites[first:] = [site] * (len(recorder.nodes) - first)
    results = tuple(values[number].number for number in graph.results)
    return Graph(tuple(recorder.nodes), results, graph.returns_tuple, tuple(recorder.sites))


def redirected(graph: Graph, moved: Mapping[int, int]) -> Graph:
    """The readers of each key read its value, which may be a later node. Unused nodes go."""

    def operands_of(number: int) -> list[int]:
        return [moved.get(x, x) for x in graph.nodes[number].operands]

    results = [moved.get(x, x) for x in graph.results]
    needed = sorted(depth_first(results, operands_of))
    numbers = {old: new for new, old in enumerate(depth_first(needed, operands_of))}
    nodes = tuple(
        graph.nodes[old]._replace(operands=tuple(numbers[x] for x in operands_of(old)))
        for old in numbers
    )
    sites = tuple(graph.sites[old] for old in numbers)
    return Graph(nodes, tuple(numbers[x] for x in results), graph.returns_tuple, sites)


def record_like(node: Node, operands: Sequence[Value], **fields: Any) -> Value:
    numbers = tuple(operand.number for operand in operands)
    return active_recorder().add(node._replace(operands=numbers, **fields))
