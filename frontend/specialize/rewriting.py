"""Rewrites a traced graph for a call's sizes, so that its views need few copies and kernels."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from gemmc.dialect.plan.workload import WHOLE
from gemmc.dialect.rules.graph import (
    ARGUMENT,
    CONSTANT,
    COPY,
    MATMUL,
    REDUCE,
    SCALE,
    SPREAD,
    Node,
    Nodes,
    ancestors,
    depth_first,
    is_elementwise,
)
from gemmc.dialect.rules.views import share_memory
from gemmc.frontend.errors import Site
from gemmc.frontend.specialize.shape_inference import Shape, infer_shapes
from gemmc.frontend.tracing.graph import Graph
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.format.aliases import CONCAT, RANGE, REFOLD, VIEWS

# A node and the position of one of its operands; with None, that of a result.
Edge = tuple[int | None, int]


class _Parts(NamedTuple):
    """Those of a concatenation, along an `axis` that is counted from the end."""

    axis: int
    widths: tuple[int, ...]


class GraphBuilder:
    """Makes a graph anew. `numbers` has the new node for each old one so far."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.numbers: list[int] = []
        self._added: dict[Node, tuple[int, Site | None]] = {}

    def add(self, node: Node, operands: Sequence[int], origin: int) -> int:
        entry = len(self._added), self.graph.sites[origin]
        return self._added.setdefault(node._replace(operands=tuple(operands)), entry)[0]

    def early(self, old: int) -> int:
        """The new node for an old one, which may be an argument whose turn has not come."""
        is_added = old < len(self.numbers)
        return self.numbers[old] if is_added else self.add(self.graph.nodes[old], (), old)

    def node(self, number: int) -> Node:
        return next(itertools.islice(self._added, number, None))

    def finish(self, results: Sequence[int]) -> Graph:
        sites = tuple(site for _, site in self._added.values())
        return Graph(tuple(self._added), tuple(results), self.graph.returns_tuple, sites)


def with_views_settled(graph: Graph, shapes: Sequence[Shape]) -> Graph:
    """The graph itself, if it has no view."""
    if not any(node.op in VIEWS for node in graph.nodes):
        return graph
    nodes = (_keeping_rows(node, shapes) for node in graph.nodes)
    arguments = {
        int(node.detail): shape
        for node, shape in zip(graph.nodes, shapes, strict=True)
        if node.op == ARGUMENT
    }
    graph = _by_parts(replace(graph, nodes=tuple(nodes)), shapes)
    graph = _by_halves(graph, infer_shapes(graph, arguments))
    return with_views_placed(_with_dense_columns(graph, infer_shapes(graph, arguments)))


def with_views_placed(graph: Graph) -> Graph:
    """Copies each value that cannot lie where a view needs it. All other nodes keep their order."""
    _, copies = share_memory(graph.nodes, graph.results)
    # Each goes to a place of its own, so no two are one.
    return with_copies(graph, {copy[:2]: (0, (at,)) for at, copy in enumerate(copies)})


def with_copies(graph: Graph, copies: Mapping[Edge, tuple[int, tuple[int, ...]]]) -> Graph:
    """Puts a copy on each edge, with that `detail` and `start`."""
    builder = GraphBuilder(graph)

    def across(user: int | None, operands: Sequence[int]) -> list[int]:
        numbers = [builder.numbers[x] for x in operands]
        for at, operand in enumerate(operands):
            if (fields := copies.get((user, at))) is not None:
                source = graph.nodes[operand]
                copy = Node(COPY, source.dtype, source.ndim, detail=fields[0], start=fields[1])
                numbers[at] = builder.add(copy, [numbers[at]], operand if user is None else user)
        return numbers

    for number, node in enumerate(graph.nodes):
        builder.numbers.append(builder.add(node, across(number, node.operands), number))
    return builder.finish(across(None, graph.results))


def _with_dense_columns(graph: Graph, shapes: Sequence[Shape]) -> Graph:
    """Copies a range of one column, since a kernel that broadcasts it takes it as a vector."""
    nodes = graph.nodes

    def is_column(number: int) -> bool:
        node, shape = nodes[number], shapes[number]
        is_last = node.op == RANGE and node.detail == node.ndim - 1
        return is_last and shape[-1] == 1 and node.ndim > 1

    users = (user for user, node in enumerate(nodes) if node.op != CONCAT)
    edges = (
        (user, at) for user in users for at, x in enumerate(nodes[user].operands) if is_column(x)
    )
    return with_copies(graph, dict.fromkeys(edges, (0, ())))


def _keeping_rows(node: Node, shapes: Sequence[Shape]) -> Node:
    """A reshape to `(-1, ...)` that leaves the first axis as it is need not join it to the rest."""
    if node.op != REFOLD or node.detail or node.block[0] != -1 or min(node.start) < 2:
        return node
    rest = shapes[node.operands[0]][1 : node.start[0]]
    is_kept = node.block[1:] and math.prod(node.block[1:]) == math.prod(rest)
    return node._replace(detail=1, block=node.block[1:], start=(len(rest),)) if is_kept else node


def _by_parts(graph: Graph, shapes: Sequence[Shape]) -> Graph:
    """Moves the elementwise work after a concatenation before it, where no kernel is then left."""
    nodes, builder, stored = graph.nodes, GraphBuilder(graph), _in_memory(graph)
    parts_of: dict[int, _Parts] = {}
    for number in (n for n in ancestors(nodes, graph.results) if nodes[n].op == CONCAT):
        axis = int(nodes[number].detail) - nodes[number].ndim
        parts = _Parts(axis, tuple(shapes[x][axis] for x in nodes[number].operands))
        work = _work_after(graph, shapes, stored, number)
        parts_of = dict.fromkeys([number, *work], parts) | parts_of

    @functools.cache
    def part(number: int, parts: _Parts, index: int) -> int:
        node, own = nodes[number], parts_of.get(number)
        if not spans(shapes[number], parts.axis):
            return builder.numbers[number]
        if node.op == CONCAT and own == parts:
            return builder.numbers[node.operands[index]]
        if own == parts or (is_elementwise(node) and number not in stored):
            return builder.add(node, [part(x, parts, index) for x in node.operands], number)
        ends = [0, *itertools.accumulate(parts.widths[:-1])][index : index + 2]
        view = Node(RANGE, node.dtype, node.ndim, (), node.ndim + parts.axis, block=tuple(ends))
        return builder.add(view, [builder.numbers[number]], number)

    for number, node in enumerate(nodes):
        operands = [builder.numbers[x] for x in node.operands]
        if node.op != CONCAT and (own := parts_of.get(number)):
            operands = [part(number, own, index) for index in range(len(own.widths))]
            node = Node(CONCAT, node.dtype, node.ndim, detail=node.ndim + own.axis)
        builder.numbers.append(builder.add(node, operands, number))
    return builder.finish([builder.numbers[result] for result in graph.results])


def _work_after(graph: Graph, shapes: Sequence[Shape], stored: set[int], concat: int) -> set[int]:
    """Its elementwise work, if that reads only what is in memory, and only stores follow."""
    nodes, shape = graph.nodes, shapes[concat]
    axis, work = int(nodes[concat].detail) - len(shape), {concat}
    for number in ancestors(nodes, graph.results):
        if work.isdisjoint(nodes[number].operands) or nodes[number].op in (*VIEWS, MATMUL, SCALE):
            continue
        if not is_elementwise(nodes[number]) or shapes[number] != shape:
            return set()
        work.add(number)

    def read_by(number: int) -> list[int]:
        is_read = number in stored and (number == concat or number not in work)
        return [] if is_read else [x for x in nodes[number].operands if spans(shapes[x], axis)]

    read = depth_first(sorted(work), read_by)
    is_local = spans(shape, axis) and all(n in stored or is_elementwise(nodes[n]) for n in read)
    return work if is_local else set()


def _by_halves(graph: Graph, shapes: Sequence[Shape]) -> Graph:
    """Computes each half of a value by itself, where only those are read: it is then not stored.

    A row's sum becomes that of its halves' sum, so a head's norm joins its rotation's sweep.
    """
    nodes, builder = graph.nodes, GraphBuilder(graph)
    if not (halved := {n for n in _read_by_halves(graph, shapes) if _is_local(nodes, shapes, n)}):
        return graph
    # For each new value that is made of a total, what that total is of.
    summed: dict[int, int] = {}

    @functools.cache
    def half(number: int, ends: tuple[int, ...]) -> int:
        node = nodes[number]
        if node.op == REDUCE:
            return total(number)
        if is_elementwise(node):
            operands = [half(x, ends) for x in node.operands]
            if spans(shapes[number], -1):
                return builder.add(node, [spread(x, number) for x in operands], number)
            return noted(builder.add(node, operands, number), *map(summed.get, operands))
        if not spans(shapes[number], -1):
            return builder.numbers[number]
        view = Node(RANGE, node.dtype, node.ndim, (), node.ndim - 1, block=ends)
        return builder.add(view, [builder.numbers[number]], number)

    def total(number: int) -> int:
        node, (source,) = nodes[number], nodes[number].operands
        halves = [half(source, ends) for ends in _ends_of_halves(shapes[source])]
        both = builder.add(Node("arith.addf", node.dtype, node.ndim), halves, number)
        found = builder.add(node, [both], number)
        if node.detail == "mean":
            share = builder.add(Node(CONSTANT, node.dtype, 0, detail="0.5"), [], number)
            found = builder.add(Node("arith.mulf", node.dtype, node.ndim), [found, share], number)
        return noted(found, both)

    def noted(value: int, *sources: int | None) -> int:
        summed.update((value, source) for source in sources if source is not None)
        return value

    def spread(value: int, origin: int) -> int:
        """A total takes its source's shape, or only the half that is swept could meet it."""
        if value not in summed:
            return value
        dtype, ndim = builder.node(value).dtype, builder.node(summed[value]).ndim
        return builder.add(Node(SPREAD, dtype, ndim), [value, summed[value]], origin)

    for number, node in enumerate(nodes):
        if node.op == RANGE and node.operands[0] in halved:
            builder.numbers.append(half(node.operands[0], node.block))
        else:
            operands = [builder.numbers[x] for x in node.operands]
            builder.numbers.append(builder.add(node, operands, number))
    return builder.finish([builder.numbers[result] for result in graph.results])


def _ends_of_halves(shape: Shape) -> tuple[tuple[int, ...], ...]:
    return (0, shape[-1] // 2), (shape[-1] // 2,)


def _read_by_halves(graph: Graph, shapes: Sequence[Shape]) -> Iterator[int]:
    """The values of which only the two halves of each row are read, by work in which they meet."""
    nodes, needed = graph.nodes, ancestors(graph.nodes, graph.results)
    parts = [set(ancestors(nodes, nodes[n].operands[:1])) for n in needed if nodes[n].op == CONCAT]
    for source in {nodes[n].operands[0] for n in needed if nodes[n].op == RANGE} - {*graph.results}:
        shape, readers = shapes[source], {n for n in needed if source in nodes[n].operands}
        wanted = {(RANGE, len(shape) - 1, ends) for ends in _ends_of_halves(shape)}
        is_halved = {(nodes[n].op, nodes[n].detail, nodes[n].block) for n in readers} == wanted
        if is_halved and shape[-1] % 2 == 0 and shape[-1] > 2 and any(map(readers.issubset, parts)):
            yield source


def _is_local(nodes: Nodes, shapes: Sequence[Shape], value: int) -> bool:
    """Whether a value is made of arguments and views, by elementwise work and sums of its rows."""

    def is_work(number: int) -> bool:
        node = nodes[number]
        if node.op != REDUCE:
            return is_elementwise(node)
        is_of_rows = node.block == (*[1] * (node.ndim - 1), WHOLE)
        is_as_wide = shapes[node.operands[0]] == shapes[value]
        is_sum = node.detail in ("sum", "mean") and DTYPES[node.dtype].kind == "float"
        return is_of_rows and is_as_wide and is_sum

    behind = depth_first([value], lambda number: nodes[number].operands * is_work(number))
    return is_work(value) and all(is_work(n) or nodes[n].op in (ARGUMENT, *VIEWS) for n in behind)


def _in_memory(graph: Graph) -> set[int]:
    views = [n for n in ancestors(graph.nodes, graph.results) if graph.nodes[n].op in VIEWS]
    arguments = (number for number, node in enumerate(graph.nodes) if node.op == ARGUMENT)
    return {*arguments, *views, *(x for view in views for x in graph.nodes[view].operands)}


def spans(shape: Shape, axis: int) -> bool:
    return len(shape) >= -axis and shape[axis] != 1
