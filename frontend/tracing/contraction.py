"""Decides which sums may take a product unrounded, as an FMA does."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from gemmc.dialect.rules.graph import MATMUL, SLICE, SPLIT, TRANSPOSE, Node, ancestors
from gemmc.frontend.tracing.graph import Graph
from gemmc.runtime.format.aliases import VIEWS

_SUMS = ("arith.addf", "arith.subf")
# Each may end in a multiplication: by a reciprocal, or by a scale.
_PRODUCTS = ("arith.mulf", "arith.divf", MATMUL)
# In a thread's registers these are no instruction at all.
_FREE = (TRANSPOSE, SLICE, SPLIT, *VIEWS, "arith.negf")


def with_shared_products_rounded(graph: Graph) -> Graph:
    """All readers of a product must see one value, or `y - y.max()` is not 0 at the maximum."""
    nodes = graph.nodes
    readers = Counter(x for n in ancestors(nodes, graph.results) for x in nodes[n].operands)

    def is_shared_product(number: int, is_shared: bool = False) -> bool:
        node, is_shared = nodes[number], is_shared or readers[number] > 1
        if node.op in _FREE:
            return any(is_shared_product(x, is_shared) for x in node.operands)
        return is_shared and node.op in _PRODUCTS

    def settled(node: Node) -> Node:
        rounds = node.op in _SUMS and any(map(is_shared_product, node.operands))
        return node._replace(detail="") if rounds else node

    return replace(graph, nodes=tuple(map(settled, nodes)))
