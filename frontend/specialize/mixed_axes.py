"""Rewrites a graph whose axes do not fit a kernel's batch, rows and columns.

That is so where work treats some leading axes unlike the others, or lays one axis across another.
These rewrites cost sweeps, so a call takes them only if it would otherwise be refused.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence

from gemmc.dialect.plan.workload import WHOLE
from gemmc.dialect.rules.graph import (
    ARGUMENT,
    COPY,
    IOTA,
    MATMUL,
    REDUCE,
    SPREAD,
    Dataflow,
    Node,
    Nodes,
    depth_first,
    following,
    is_elementwise,
)
from gemmc.dialect.rules.one_kernel import is_one_kernel
from gemmc.dialect.rules.orientation import Orientation
from gemmc.frontend.specialize.placement import row_major
from gemmc.frontend.specialize.rewriting import GraphBuilder, spans, with_views_placed
from gemmc.frontend.specialize.shape_inference import Shape
from gemmc.frontend.tracing.graph import Graph
from gemmc.runtime.arrays import ArrayView
from gemmc.runtime.format.aliases import CONCAT, RANGE, REFOLD


def with_tables_spread(graph: Graph, shapes: Sequence[Shape]) -> Graph:
    """Repeats each table over all the leading axes of the value that reads it.

    A table varies along only some of those axes, and not along the rows. A kernel has one batch
    axis, so it cannot read `(S, 1, W)` for `(B, S, H, W)`. It can read `(B, S, 1, W)`, which a
    sweep over one row of each matrix stores. The graph itself, if it has no table.
    """
    nodes, builder = graph.nodes, GraphBuilder(graph)
    # Tables of one shape run over the same rows, and so share a sweep.
    rows: dict[Shape, int] = {}

    def spread(table: int, user: int) -> int:
        own, shape, value = shapes[table], shapes[user], builder.numbers[table]
        is_table = _is_partial(own, shape) and spans(shape, -2) and not spans(own, -2)
        array = _array_beside(nodes, shapes, user) if is_table else None
        if array is None or shapes[array] != shape:
            return value
        if (key := (*shape[:-2], shape[-1])) not in rows:
            rows[key] = builder.add(_first_along(nodes[array], -2), [builder.early(array)], user)
        return builder.add(Node(SPREAD, nodes[table].dtype, len(shape)), [value, rows[key]], user)

    for number, node in enumerate(nodes):
        builder.numbers.append(
            builder.add(node, [spread(x, number) for x in node.operands], number)
        )
    if not rows:
        return graph
    return with_views_placed(builder.finish([builder.numbers[x] for x in graph.results]))


def with_axes_apart(
    graph: Graph, flow: Dataflow, views: Mapping[int, ArrayView], outs: Sequence[ArrayView]
) -> Graph:
    """Gives a sweep of its own to each reduction, iota and broadcast along some of the leading
    axes, and cuts where axes cross. The graph itself, if it has none of these."""
    is_one = is_one_kernel(flow)
    # A cut would change which work skips the rows past the last group.
    if is_one and any(node.op == MATMUL and node.operands[2:] for node in graph.nodes):
        return graph
    separator = _Separator(graph, flow.shapes, [at for at in views if _is_dense(views[at])])
    return separator.run(_crossed(graph.nodes) if is_one else (), all(map(_is_dense, outs)))


class _Separator:
    """Cuts a graph with views that change nothing, since no kernel reaches across a view."""

    def __init__(self, graph: Graph, shapes: Sequence[Shape], dense: Collection[int]) -> None:
        self._graph, self._shapes, self._dense = graph, shapes, dense
        self._builder = GraphBuilder(graph)
        # The latest view of each new value that has been cut off.
        self._views: dict[int, int] = {}
        self._origin = 0

    def run(self, crossed: Collection[tuple[int, int]], has_dense_results: bool) -> Graph:
        graph, shapes, numbers = self._graph, self._shapes, self._builder.numbers
        for number, node in enumerate(graph.nodes):
            self._origin = number
            operands = [
                self._cut(numbers[x]) if (number, x) in crossed else self._spread(x, number)
                for x in node.operands
            ]
            if node.op == CONCAT:
                operands = list(map(self._movable, operands))
            if node.op == REDUCE and len(node.block) > 3 and set(node.block) == {1, WHOLE}:
                value = self._reduced(node, *operands)
            elif node.op == IOTA and node.ndim > 3 and int(node.detail) < node.ndim - 2:
                value = self._cut(self._add(node, self._cut(*operands)))
            else:
                value = self._add(node, *operands)
            # Such a product has no choice of folding, so its epilogue may not suit it.
            if node.op == MATMUL and any(
                _is_partial(shapes[x], shapes[number]) for x in node.operands
            ):
                value = self._cut(value)
            numbers.append(value)
        results = [
            numbers[x] if has_dense_results else self._movable(numbers[x]) for x in graph.results
        ]
        return self._builder.finish(results) if self._views else graph

    def _reduced(self, node: Node, value: int) -> int:
        """Takes one run of axes at a time. Every kind of total is also the total of its parts'."""
        for run in _runs([axis for axis, size in enumerate(node.block) if size == WHOLE]):
            rank = self._builder.node(value).ndim
            block = tuple(WHOLE if axis in run else 1 for axis in range(rank))
            ndim = rank - len(run) * (node.ndim < len(node.block))
            source = self._cut(value) if run[0] < rank - 2 else value
            value = self._cut(self._add(node._replace(ndim=ndim, block=block), source))
        return value

    def _spread(self, operand: int, user: int) -> int:
        """Repeats an operand over the leading axes that it lacks, one run of axes at a time."""
        nodes, shapes, numbers = self._graph.nodes, self._shapes, self._builder.numbers
        own, shape, value = shapes[operand], shapes[user], numbers[operand]
        if not _is_partial(own, shape) or (array := _array_beside(nodes, shapes, user)) is None:
            return value
        if not _arrays_in(nodes, shapes, [operand]):  # No sweep can store a row times a column.
            parts = [self._spread(x, user) for x in nodes[operand].operands]
            rank = max(self._builder.node(x).ndim for x in parts)
            return self._add(nodes[operand]._replace(ndim=rank), *parts)
        axes = range(-len(shape), 0)
        lacking = [axis for axis in axes if spans(shapes[array], axis) and not spans(own, axis)]
        # Any kernel can repeat it along the rows.
        wanted = [axis for axis in lacking if spans(shape, axis) and axis != -2]
        # An empty axis has no first line, so an empty value takes all its axes at once.
        for run in _runs(wanted) if all(shape) else [wanted]:
            like = self._builder.early(array)
            for axis in (axis for axis in lacking if axis < run[0] or axis not in wanted):
                if shape[axis]:
                    like = self._add(_first_along(nodes[array], axis), like)
            spread = Node(SPREAD, nodes[operand].dtype, len(shape))
            value = self._cut(self._add(spread, self._cut(value), self._cut(like)))
        return value

    def _cut(self, value: int) -> int:
        """A new view of a value, which lies densely so that any of its axes fold."""
        node = self._builder.node(value)
        if value not in self._views:
            is_dense = value in self._views.values() or (
                node.op == ARGUMENT and node.detail in self._dense
            )
            self._views[value] = value if is_dense else self._copy(value)
        view = Node(REFOLD, node.dtype, node.ndim, (), node.ndim - 1, block=(-1,), start=(1,))
        self._views[value] = self._add(view, self._views[value])
        return self._views[value]

    def _movable(self, value: int) -> int:
        """A value that was cut off must stay dense, so a place with gaps gets a copy of it."""
        return self._copy(value) if value in self._views.values() else value

    def _copy(self, value: int) -> int:
        node = self._builder.node(value)
        return self._add(Node(COPY, node.dtype, node.ndim, detail=0), value)

    def _add(self, node: Node, *operands: int) -> int:
        return self._builder.add(node, operands, self._origin)


def _crossed(nodes: Nodes) -> set[tuple[int, int]]:
    """Each (user, operand) in which the operand lies across the product's tile."""
    behind = {number for number, node in enumerate(nodes) if node.op == MATMUL}
    orientation = Orientation(nodes, behind)
    for number, node in enumerate(nodes):
        leads = sorted((x for x in node.operands if x in behind), key=lambda x: -nodes[x].ndim)
        behind.update([number] * orientation.add(number, leads, behind))
    return orientation.crossed


def _array_beside(nodes: Nodes, shapes: Sequence[Shape], user: int) -> int | None:
    """An array at hand with the rank of some elementwise work and all its axes, to sweep over.

    A table times a column has none among its operands, and takes that of the work which reads it.
    """
    rank = nodes[user].ndim
    work = [n for n, node in enumerate(nodes) if is_elementwise(node) and node.ndim == rank]
    readers = sorted(following(nodes, [user], work)) if user in work else []
    arrays = _arrays_in(nodes, shapes, readers)
    return next((x for x in arrays if x < user or nodes[x].op == ARGUMENT), None)


def _arrays_in(nodes: Nodes, shapes: Sequence[Shape], work: Sequence[int]) -> list[int]:
    """Those that elementwise work has its shape from."""

    def alike(number: int) -> list[int]:
        operands = nodes[number].operands if is_elementwise(nodes[number]) else ()
        return [x for x in operands if shapes[x] == shapes[number]]

    return [x for x in depth_first(work, alike) if not is_elementwise(nodes[x])]


def _is_partial(own: Shape, reader: Shape) -> bool:
    """Whether it varies along some of its reader's leading axes, but not along all."""
    leading = (axis for axis in range(-len(reader), -2) if spans(reader, axis))
    return len({spans(own, axis) for axis in leading}) > 1


def _is_dense(view: ArrayView) -> bool:
    return view.strides == row_major(view).strides


def _first_along(array: Node, axis: int) -> Node:
    return Node(RANGE, array.dtype, array.ndim, (), array.ndim + axis, block=(0, 1))


def _runs(axes: Sequence[int]) -> list[list[int]]:
    """Those of neighbouring axes, innermost first."""
    runs = itertools.groupby(enumerate(axes), lambda pair: pair[1] - pair[0])
    return [[axis for _, axis in run] for _, run in runs][::-1]
