"""Makes one product of those that share their left operand, as queries, keys and values do.

Their weights are appended along N, so nothing is copied, and each result is a range of the whole.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import replace

from gemmc.dialect.ir.limits import CROP_UNIT, MAX_TERMS
from gemmc.dialect.rules.cuts import Dataflow
from gemmc.dialect.rules.graph import APPEND, ARGUMENT, MATMUL, TRANSPOSE, Node, ancestors
from gemmc.dialect.rules.operands import APPENDABLE
from gemmc.frontend.specialize.fused_heads import with_heads_fused
from gemmc.frontend.specialize.shape_inference import dataflow_of
from gemmc.frontend.tracing.graph import Graph, redirected
from gemmc.runtime.arrays import ArrayView
from gemmc.runtime.format.aliases import RANGE


def with_products_joined(graph: Graph, views: Mapping[int, ArrayView]) -> Graph:
    """With its heads fused too; or the graph itself, if no product would keep all its work."""
    if sum(node.op == MATMUL for node in graph.nodes) < 2:
        return graph
    for products in _siblings(dataflow_of(graph, views)):
        # Joining renumbers the nodes, so any further set is found anew.
        joined = with_heads_fused(_joined(graph, products, views), views)
        if _has_only_crops(joined):
            return with_products_joined(joined, views)
    return graph


def _siblings(flow: Dataflow) -> list[list[int]]:
    """Sets of products that could be one. Two of one shape are gates already."""
    nodes, alike = flow.nodes, defaultdict[Hashable, list[int]](list)
    for number in ancestors(nodes, flow.results):
        if (node := nodes[number]).op != MATMUL or node.operands[2:] or node.options.is_square:
            continue
        lhs, rhs = node.operands
        is_turned = nodes[rhs].op == TRANSPOSE
        weight = nodes[rhs].operands[0] if is_turned else rhs
        columns, array = flow.shapes[number][-1], nodes[weight]
        is_plain = array.op == ARGUMENT and array.ndim == 2 and array.dtype in APPENDABLE
        if is_plain and nodes[lhs].dtype == array.dtype and columns and not columns % CROP_UNIT:
            is_column_major = is_turned != (weight in flow.column_major)
            alike[lhs, node.dtype, node.options, is_column_major].append(number)
    return [
        products
        for products in alike.values()
        if len(products) <= MAX_TERMS
        and (products[2:] or len({flow.shapes[x] for x in products}) > 1)
    ]


def _joined(graph: Graph, products: list[int], views: Mapping[int, ArrayView]) -> Graph:
    nodes, sites, shapes = list(graph.nodes), list(graph.sites), dataflow_of(graph, views).shapes

    def add(node: Node, origin: int) -> int:
        nodes.append(node)
        sites.append(sites[origin])
        return len(nodes) - 1

    first, *others = products
    (lhs, rhs), ends = nodes[first].operands, [0, shapes[first][-1]]
    for other in others:
        ends.append(ends[-1] + shapes[other][-1])
        pieces, block = (rhs, nodes[other].operands[1]), tuple(ends[-2:])
        rhs = add(Node(APPEND, nodes[rhs].dtype, 2, pieces, 1, block=block), other)
    product = nodes[first]._replace(operands=(lhs, rhs))
    whole = Node(RANGE, product.dtype, product.ndim, (add(product, first),), product.ndim - 1)
    moved = {
        own: add(whole._replace(block=tuple(ends[at : at + 2])), own)
        for at, own in enumerate(products)
    }
    return redirected(replace(graph, nodes=tuple(nodes), sites=tuple(sites)), moved)


def _has_only_crops(graph: Graph) -> bool:
    """Whether no range of a joined product is left, for which it would be stored whole."""
    nodes = graph.nodes
    products = (nodes[node.operands[0]] for node in nodes if node.op == RANGE)
    weights = (nodes[node.operands[1]] for node in products if node.op == MATMUL)
    return not any(node.op == APPEND and node.block for node in weights)
