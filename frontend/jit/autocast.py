"""What autocast means to a call that records a gradient: its products round their f32 operands."""

from __future__ import annotations

from dataclasses import replace

from gemmc.dialect.rules.graph import MATMUL, SCALE
from gemmc.frontend.errors import Site
from gemmc.frontend.tracing.graph import Graph, Value, recording
from gemmc.frontend.tracing.record_matmul import peel
from gemmc.frontend.tracing.record_views import cast_early


def with_narrow_operands(graph: Graph, dtype: str) -> Graph:
    """A product that names its precision keeps it, and all other work keeps its types."""

    def narrowed(operand: Value) -> Value:
        peeled = peel(operand)
        is_wide = peeled.core.dtype == "f32" and peeled.core.node.op != SCALE
        return peeled.oriented(cast_early(peeled.core, dtype)) if is_wide else operand

    values: list[Value] = []
    sites: list[Site | None] = []
    with recording() as recorder:
        for node, site in zip(graph.nodes, graph.sites, strict=True):
            operands = [values[x] for x in node.operands]
            if node.op == MATMUL and node.dtype == "f32" and not node.options.precision:
                operands[:2] = map(narrowed, operands[:2])
            values.append(recorder.add(node._replace(operands=tuple(x.number for x in operands))))
            sites += [site] * (len(recorder.nodes) - len(sites))
    results = tuple(values[result].number for result in graph.results)
    return replace(graph, nodes=tuple(recorder.nodes), results=results, sites=tuple(sites))
