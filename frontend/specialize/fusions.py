"""Rewrites a traced graph to take fewer kernels. Each gives the graph itself if it cannot."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from gemmc.dialect.plan.workload import DEFAULT_ALIGN
from gemmc.dialect.rules.factors import move_factors
from gemmc.dialect.rules.graph import APPEND, ARGUMENT, MATMUL, Node
from gemmc.dialect.rules.heads import fuse_heads
from gemmc.dialect.rules.rewrites import Rewrite
from gemmc.dialect.rules.siblings import is_stored_whole, joins
from gemmc.dialect.rules.sums import ADD, MULTIPLY, Fold, Piece, next_fold
from gemmc.frontend.specialize.shape_inference import dataflow_of
from gemmc.frontend.tracing.graph import Graph, redirected
from gemmc.runtime.arrays import ArrayView
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.format.aliases import VIEWS


def with_sums_folded(graph: Graph, views: Mapping[int, ArrayView]) -> Graph:
    while _has_several_products(graph):
        unaligned = {
            number
            for number, node in enumerate(graph.nodes)
            if node.op == ARGUMENT and node.ndim and not _is_aligned(views[int(node.detail)])
        }
        if (fold := next_fold(dataflow_of(graph, views), unaligned)) is None:
            break
        graph = _folded(graph, fold)
    return graph


def with_heads_fused(graph: Graph, views: Mapping[int, ArrayView]) -> Graph:
    if not any(node.op in VIEWS for node in graph.nodes):
        return graph
    return _applied(graph, fuse_heads(dataflow_of(graph, views)))


def with_products_joined(graph: Graph, views: Mapping[int, ArrayView]) -> Graph:
    """Its heads are then fused too, which gives each of the products its own work back."""
    for rewrite in joins(dataflow_of(graph, views)) if _has_several_products(graph) else ():
        joined = with_heads_fused(_applied(graph, rewrite), views)
        if not is_stored_whole(joined.nodes):
            # The nodes have new numbers, so any further set is found anew.
            return with_products_joined(joined, views)
    return graph


def with_factors_moved(graph: Graph, views: Mapping[int, ArrayView]) -> Graph:
    if not _has_several_products(graph):
        return graph
    return _applied(graph, move_factors(dataflow_of(graph, views)))


def _has_several_products(graph: Graph) -> bool:
    return sum(node.op == MATMUL for node in graph.nodes) > 1


def _applied(graph: Graph, rewrite: Rewrite) -> Graph:
    if not rewrite.moved:
        return graph
    nodes = (*graph.nodes, *(each.node for each in rewrite.added))
    sites = (*graph.sites, *(graph.sites[each.origin] for each in rewrite.added))
    return redirected(replace(graph, nodes=nodes, sites=sites), rewrite.moved)


def _is_aligned(view: ArrayView) -> bool:
    """The pitch of a lone row counts too, so that one row and many give the same bits."""
    pitches = (stride * DTYPES[view.dtype].bytes for stride in view.strides if stride != 1)
    return not any(each % DEFAULT_ALIGN for each in (view.address, *pitches))


def _folded(graph: Graph, fold: Fold) -> Graph:
    nodes, sites, (first, second) = list(graph.nodes), list(graph.sites), fold

    def add(node: Node, origin: int) -> int:
        nodes.append(node)
        sites.append(sites[origin])
        return len(nodes) - 1

    def value_of(piece: Piece) -> int:
        if piece.factor is None:
            return piece.node
        cast = nodes[piece.node]
        scaled = add(Node(MULTIPLY, "f32", cast.ndim, (*cast.operands, piece.factor)), piece.node)
        return add(cast._replace(operands=(scaled,)), piece.node)

    def appended(side: int) -> int:
        source, *tails = map(value_of, fold.pieces(side))
        dtype, ndim = nodes[source].dtype, nodes[source].ndim
        for earlier, tail in enumerate(tails):
            node = Node(APPEND, dtype, ndim, (source, tail), ndim - 1 - side, start=(earlier,))
            source = add(node, second.product)
        return source

    total = add(nodes[first.product]._replace(operands=(appended(0), appended(1))), first.product)
    (rest,) = set(nodes[second.addition].operands) - {second.value}
    moved = {first.value: total, second.addition: total if rest == first.value else rest}
    graph = redirected(replace(graph, nodes=tuple(nodes), sites=tuple(sites)), moved)
    kept: list[Node] = []
    for node in graph.nodes:
        # An addition may have lost the term that gave it its axes.
        ndim = max(kept[x].ndim for x in node.operands) if node.op == ADD else node.ndim
        kept.append(node._replace(ndim=ndim))
    return replace(graph, nodes=tuple(kept))
