"""Rewrites a traced graph to take fewer kernels. Each gives the graph itself if it cannot."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from gemmc.dialect.rules.factors import move_factors
from gemmc.dialect.rules.graph import MATMUL
from gemmc.dialect.rules.heads import fuse_heads
from gemmc.dialect.rules.rewrites import Rewrite
from gemmc.dialect.rules.siblings import is_stored_whole, joins
from gemmc.frontend.specialize.shape_inference import dataflow_of
from gemmc.frontend.tracing.graph import Graph, redirected
from gemmc.runtime.arrays import ArrayView
from gemmc.runtime.format.aliases import VIEWS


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
