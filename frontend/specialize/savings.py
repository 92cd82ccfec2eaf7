"""Finds the kernels that a call could do without, but that save it time at its sizes.

A sweep may *repack* an operand that a product would load slowly, split f32 operands into terms, or
read a stored product that an epilogue would have to compute again.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gemmc.dialect.plan.workload import WHOLE, longest_i32_sum, rounded_rows
from gemmc.dialect.rules.epilogue import grouped_lines
from gemmc.dialect.rules.graph import (
    APPEND,
    ARGUMENT,
    MATMUL,
    REDUCE,
    TAKE,
    TRANSPOSE,
    UNPACK,
    Node,
    ancestors,
)
from gemmc.dialect.rules.segments import Cuts, Segment
from gemmc.dialect.rules.stored_arrays import StoredArray, stored_arrays
from gemmc.frontend.specialize.bf16_terms import PAIRS, with_bf16_terms
from gemmc.frontend.specialize.rewriting import Edge, with_copies
from gemmc.frontend.specialize.shape_inference import Shape, is_column_major
from gemmc.frontend.tracing.graph import Graph
from gemmc.runtime.arrays import ArrayView
from gemmc.runtime.dtypes import DTYPES, RESULT

# A product of fewer multiplications ends too soon to repay one more launch.
_LEAST_WORK = 1 << 28
# A copy of an element takes about as long as a thousand multiplications on tensor cores.
_COPY_COST = 1024
# What a product's time grows by if plain loads copy an operand, if threads gather its elements,
# and if they copy rows that an index picks.
_PLAIN_LOADS, _GATHERS, _PICKED_ROWS = 8, 1, 1 / 4
# Splitting an f32 element into terms takes as long as they save on so many multiplications.
_TERMS_COST = 320
# With fewer rows, a product takes as long as reading its other operand does.
_LEAST_ROWS = 128
# A larger array is not copied or stored, as the call may have no memory to spare for it.
_MOST_BYTES = 1 << 30


class _Product(NamedTuple):
    """Its sizes. The `rows` include any leading axes, and are rounded up."""

    rows: int
    columns: int
    depth: int


def may_cut(graph: Graph, shapes: Sequence[Shape], cuts: Cuts) -> bool:
    """Whether a function of one kernel may run as these, which a sweep of an operand can cause.

    Gates stay together, since a result may replace an array that they all read.
    """

    def prepares_operand(segment: Segment) -> bool:
        written = set(map(cuts.aliases.root, segment.outputs))
        return segment.swept is not None and written <= cuts.loaded.keys()

    others = [each for each in cuts.segments if not prepares_operand(each)]
    products = [each for each in others if each.swept is None]
    return len(products) == 1 and (others == products or _may_store(graph, shapes))


def _may_store(graph: Graph, shapes: Sequence[Shape]) -> bool:
    """Whether a function of one kernel keeps its meaning and its scale if its product is stored.

    One that is larger than every result would come as a surprise, an i32 in memory may wrap, and
    no other kernel knows which rows lie past the last group.
    """
    nodes = graph.nodes
    number = next(n for n in ancestors(nodes, graph.results) if nodes[n].op == MATMUL)
    rows, columns, depth = _sizes(nodes[number], shapes[number], shapes)
    return (
        max(math.prod(shapes[result]) for result in graph.results) >= math.prod(shapes[number])
        and rows * columns * DTYPES[nodes[number].dtype].bytes <= _MOST_BYTES
        and (nodes[number].dtype != "i32" or depth <= longest_i32_sum("u8", "u8"))
        and grouped_lines(nodes, number) is None
    )


def gains_by_storing(graph: Graph, shapes: Sequence[Shape]) -> bool:
    """Whether a function of one kernel had better store its product than compute it twice."""
    nodes, needed = graph.nodes, ancestors(graph.nodes, graph.results)
    if not any(nodes[n].op == REDUCE and WHOLE in nodes[n].block for n in needed):
        return False
    number = next(number for number in needed if nodes[number].op == MATMUL)
    rows, columns, depth = _sizes(nodes[number], shapes[number], shapes)
    is_large = max(rows, _LEAST_ROWS) * columns * depth >= _LEAST_WORK
    return is_large and depth >= min(_COPY_COST, 4 * rows)


def with_repacks(graph: Graph, shapes: Sequence[Shape], views: Mapping[int, ArrayView]) -> Graph:
    """The graph with a repack before each operand that gains by one; itself if none does."""
    repacks = {edge: (order, ()) for edge, order in _repacks(graph, shapes, views)}
    return with_copies(graph, repacks) if repacks else graph


def with_terms(graph: Graph, shapes: Sequence[Shape]) -> Graph:
    """The graph with bf16 terms for each f32 product that gains by them; itself if none does."""
    nodes = graph.nodes

    def gains(number: int) -> bool:
        _, rhs, *ends = (shapes[x] for x in nodes[number].operands)
        arrays = stored_arrays(nodes, number)
        is_plain = all(nodes[link].op == TRANSPOSE for array in arrays for link in array.links)
        is_plain &= all(nodes[x.node].dtype == "f32" and nodes[x.node].ndim > 1 for x in arrays)
        # A group along K would have to start in each term.
        if not is_plain or nodes[number].options.precision or (ends and len(rhs) == 2):
            return False
        rows, columns, depth = _sizes(nodes[number], shapes[number], shapes)
        counts = rows * depth, math.prod(rhs)
        is_large = rows * columns * depth >= _LEAST_WORK + _TERMS_COST * sum(counts)
        return is_large and max(counts) * len(PAIRS) * DTYPES["bf16"].bytes <= _MOST_BYTES

    products = [n for n in ancestors(nodes, graph.results) if nodes[n].op == MATMUL and gains(n)]
    return with_bf16_terms(graph, products) if products else graph


def _sizes(node: Node, shape: Shape, shapes: Sequence[Shape]) -> _Product:
    lhs, rhs, *_ = (shapes[x] for x in node.operands)
    columns = rhs[-1] if len(rhs) > 1 else 1
    rows = math.prod(shape) // max(columns, 1)
    return _Product(rounded_rows(rows), columns, lhs[-1])


def _repacks(
    graph: Graph, shapes: Sequence[Shape], views: Mapping[int, ArrayView]
) -> Iterator[tuple[Edge, int]]:
    """Each comes with whether the copy is column-major."""
    nodes = graph.nodes
    for number in ancestors(nodes, graph.results):
        # Only aligned arrays are appended.
        if nodes[number].op != MATMUL or nodes[nodes[number].operands[1]].op == APPEND:
            continue
        _, rhs, *ends = (shapes[x] for x in nodes[number].operands)
        rows, columns, depth = _sizes(nodes[number], shapes[number], shapes)
        # A group along K starts anywhere, however its array lies.
        if ends and len(rhs) == 2:
            continue
        operands = (each for each in stored_arrays(nodes, number) if each.role == "operand")
        reuses = columns, rows // max(math.prod(rhs[:-2]), 1)
        counts = rows * depth, math.prod(rhs)
        for side, (array, reuse) in enumerate(zip(operands, reuses, strict=True)):
            node = nodes[array.node]
            is_packed = any(nodes[link].op == UNPACK for link in array.links)
            if node.ndim < 2 or is_packed or counts[side] * DTYPES[node.dtype].bytes > _MOST_BYTES:
                continue
            # What is no argument lies in the workspace, in aligned rows.
            view, links = views[int(node.detail)] if node.op == ARGUMENT else None, array.links
            is_turned = view is not None and is_column_major(view)
            take = nodes[links[-1]] if links and nodes[links[-1]].op == TAKE else None
            # Elements that are picked one by one hold up each k-tile, however few the rows.
            is_picked = take is not None and take.detail == node.ndim - 1 - is_turned
            if max(rows, _LEAST_ROWS * is_picked) * columns * depth < _LEAST_WORK:
                continue
            delay: float = _PLAIN_LOADS * (is_picked and RESULT in DTYPES[node.dtype].serves_as)
            if view is not None and not is_picked:
                delay = _delay(view, array, take, min(reuses))
            if reuse * delay >= _COPY_COST:
                order = is_turned if array.column_major is None else array.column_major
                # It is the gathered rows that are copied, and not all that they are picked from.
                links = links[:-1] if take else links
                yield (links[-1], 0) if links else (number, side), int(order)


def _delay(view: ArrayView, array: StoredArray, take: Node | None, least_reuse: int) -> float:
    """What a repack would save. It is 0 for an array that is broadcast, or copied in any case."""
    dtype, inner = DTYPES[view.dtype], len(view.shape) - 1 - is_column_major(view)
    pitches = [s for at, s in enumerate(view.strides) if at != inner and view.shape[at] > 1]
    if RESULT not in dtype.serves_as or view.strides[inner] != 1 or 0 in pitches:
        return 0
    if math.gcd(view.address, *(pitch * dtype.bytes for pitch in pitches)) % 4:
        return _PLAIN_LOADS
    if take:
        # Slower copies show only where the tensor cores set the pace.
        return _PICKED_ROWS * (least_reuse > _LEAST_ROWS)
    return _GATHERS * (dtype.bytes == 1 and is_column_major(view) != array.column_major)
