"""What autocast means to a call that records a gradient: its products round their f32 operands."""

from __future__ import annotations

from gemmc.dialect.rules.graph import MATMUL, SCALE, Node
from gemmc.frontend.tracing.graph import Graph, Value, record_like, rewritten
from gemmc.frontend.tracing.record_matmul import peel
from gemmc.frontend.tracing.record_views import cast_early


def with_narrow_operands(graph: Graph, dtype: str) -> Graph:
    """A product that names its precision keeps it, and all other work keeps its types."""

    def narrowed(operand: Value) -> Value:
        peeled = peel(operand)
        is_wide = peeled.core.dtype == "f32" and peeled.core.node.op != SCALE
        return peeled.oriented(cast_early(peeled.core, dtype)) if is_wide else operand

    def rule(node: Node, operands: list[Value]) -> Value:
        if node.op == MATMUL and node.dtype == "f32" and not node.options.precision:
            operands[:2] = map(narrowed, operands[:2])
        return record_like(node, operands)

    return rewritten(graph, rule)
