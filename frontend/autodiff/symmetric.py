"""Keeps `symmetric=True` from mirroring the values that a derivative adds to a function."""

from __future__ import annotations

from collections.abc import Sequence

from gemmc.dialect.rules.graph import MATMUL, Nodes, ancestors, depth_first
from gemmc.dialect.rules.promises import promised_values
from gemmc.frontend.tracing.graph import Graph


def still_vouched_for(graph: Graph, nodes: Nodes, saved: Sequence[int]) -> set[int]:
    """The graph's products that lead to no `saved` value but those that their promise covers.

    The `nodes` start with the graph's. A saved factor such as `d[:, None] * p` is not symmetric,
    although the result that it is a part of may be.
    """
    products = [n for n in ancestors(nodes, graph.results) if nodes[n].op == MATMUL]
    covered = promised_values(nodes, graph.results).union(products)
    others = [number for number in saved if number not in covered]
    behind = depth_first(others, lambda n: () if nodes[n].op == MATMUL else nodes[n].operands)
    return set(products).difference(behind)
