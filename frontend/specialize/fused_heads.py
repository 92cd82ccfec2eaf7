"""Moves a traced graph's work on heads into its products' epilogues, as `rules/heads.py` finds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from gemmc.dialect.rules.heads import fuse_heads
from gemmc.frontend.specialize.shape_inference import dataflow_of
from gemmc.frontend.tracing.graph import Graph, redirected
from gemmc.runtime.arrays import ArrayView
from gemmc.runtime.format.aliases import VIEWS


def with_heads_fused(graph: Graph, views: Mapping[int, ArrayView]) -> Graph:
    """The graph itself, if it has no such work."""
    if not any(node.op in VIEWS for node in graph.nodes):
        return graph
    added, moved = fuse_heads(dataflow_of(graph, views))
    if not moved:
        return graph
    nodes = (*graph.nodes, *(each.node for each in added))
    sites = (*graph.sites, *(graph.sites[each.origin] for each in added))
    return redirected(replace(graph, nodes=nodes, sites=sites), moved)
