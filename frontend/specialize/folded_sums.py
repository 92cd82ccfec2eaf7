"""Folds a traced graph's sums of products, where `rules/sums.py` finds that it can."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from gemmc.dialect.plan.workload import DEFAULT_ALIGN
from gemmc.dialect.rules.graph import APPEND, ARGUMENT, MATMUL, Node
from gemmc.dialect.rules.sums import ADD, MULTIPLY, Fold, Piece, next_fold
from gemmc.frontend.specialize.shape_inference import dataflow_of
from gemmc.frontend.tracing.graph import Graph, redirected
from gemmc.runtime.arrays import ArrayView
from gemmc.runtime.dtypes import DTYPES


def with_sums_folded(graph: Graph, views: Mapping[int, ArrayView]) -> Graph:
    """The graph itself, if it has no such sum."""
    while sum(node.op == MATMUL for node in graph.nodes) > 1:
        unaligned = {
            number
            for number, node in enumerate(graph.nodes)
            if node.op == ARGUMENT and node.ndim and not _is_aligned(views[int(node.detail)])
        }
        if (fold := next_fold(dataflow_of(graph, views), unaligned)) is None:
            break
        graph = _folded(graph, fold)
    return graph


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
