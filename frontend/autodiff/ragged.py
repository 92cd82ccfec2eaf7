"""Finds the values that are zero in the rows past a product's last group, whatever they compute."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from gemmc.dialect.plan.workload import WHOLE
from gemmc.dialect.rules.cuts import cut
from gemmc.dialect.rules.epilogue import grouped_lines
from gemmc.dialect.rules.graph import (
    COPY,
    MATMUL,
    PER_GROUP,
    REDUCE,
    TAKE,
    TRANSPOSE,
    Dataflow,
    Nodes,
    ancestors,
    depends_on_product,
    is_elementwise,
)
from gemmc.dialect.rules.one_kernel import is_one_kernel
from gemmc.frontend.errors import error_at, in_python_terms
from gemmc.frontend.specialize.rewriting import with_views_placed
from gemmc.frontend.specialize.shape_inference import Shape
from gemmc.frontend.tracing.graph import Graph
from gemmc.runtime.format.aliases import VIEWS


class Rows(NamedTuple):
    """A value's grouped rows: the node of their ends, and their axis, counted from the last."""

    ends: int
    axis: int


def ragged_values(graph: Graph, shapes: Sequence[Shape]) -> dict[int, Rows]:
    """Those in the epilogue of a product over groups of rows. The cuts say how far that goes."""
    if not any(grouped_lines(graph.nodes, number) for number in range(len(graph.nodes))):
        return {}
    whole = with_views_placed(graph)
    kept = (number for number, node in enumerate(whole.nodes) if node.op != COPY)
    original = {number: at for at, number in enumerate(kept)}
    sources = (n if n in original else node.operands[0] for n, node in enumerate(whole.nodes))
    flow = Dataflow(whole.nodes, whole.results, [shapes[original[n]] for n in sources])
    if is_one_kernel(flow):
        found = ragged_among(graph.nodes, ancestors(graph.nodes, graph.results))
        _refuse_spread_totals(graph, shapes, found)
        return found
    with in_python_terms(whole.nodes, whole.sites):
        kernels = [
            [original[n] for n in each.nodes if n in original] for each in cut(flow).segments
        ]
    return {n: rows for kernel in kernels for n, rows in ragged_among(graph.nodes, kernel).items()}


def _refuse_spread_totals(graph: Graph, shapes: Sequence[Shape], ragged: Collection[int]) -> None:
    """One kernel zeroes the rows that an argument gives back to a total, and several would not."""
    nodes = graph.nodes
    for number in set(ancestors(nodes, graph.results)).difference(ragged):
        totals = [shapes[x] for x in nodes[number].operands if depends_on_product(nodes, x)]
        if is_elementwise(nodes[number]) and totals and shapes[number] not in totals:
            raise error_at(
                graph.sites[number],
                "a total of grouped rows has no derivative where it is broadcast over an argument; "
                "return the total, and broadcast it outside the function",
            )


def ragged_among(nodes: Nodes, work: Sequence[int]) -> dict[int, Rows]:
    """Those that are ragged if each product's kernel does all of this `work` that it can."""
    found: dict[int, Rows] = {}
    for number in work:
        node = nodes[number]
        rows = next((found[x] for x in node.operands if x in found), None)
        if grouped_lines(nodes, number):
            found[number] = Rows(node.operands[2], -2)
        elif rows is None or node.op in (MATMUL, TAKE, *VIEWS):
            continue
        elif node.op == TRANSPOSE:
            found[number] = rows._replace(axis=-3 - rows.axis)
        elif node.op != REDUCE:
            found[number] = rows
        elif node.block[rows.axis] != WHOLE:
            found[number] = rows._replace(axis=max(rows.axis, -node.ndim))
    return found


def is_per_group(nodes: Nodes, number: int) -> bool:
    """Whether a value is made from one of each group, and has not yet met the product."""
    is_made = any(nodes[each].op == PER_GROUP for each in ancestors(nodes, [number]))
    return is_made and not depends_on_product(nodes, number)
