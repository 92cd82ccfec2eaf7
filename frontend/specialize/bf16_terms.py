"""Rewrites a product of f32 operands as one of their bf16 terms, which any instruction takes.

A mainloop splits f32 in registers, but `wgmma` and `tcgen05` read shared memory. So sweeps split
the operands beforehand, and lay the terms along a K that is six times as long.
"""

from __future__ import annotations

import math
from collections.abc import Collection

from gemmc.dialect.plan.workload import PROMOTED
from gemmc.dialect.rules.graph import Node
from gemmc.frontend.tracing import functions
from gemmc.frontend.tracing.graph import Graph, Value, record_like, rewritten
from gemmc.frontend.tracing.record_matmul import peel
from gemmc.frontend.tracing.shape_functions import concatenate
from gemmc.frontend.tracing.tracer import Tracer, operand_of
from gemmc.runtime.dtypes import DTYPES

_HIGH, _MIDDLE, _LOW = range(3)
# The terms that meet, smallest product first. Those left out are under 2^-24 of the whole.
PAIRS = (
    (_LOW, _HIGH),
    (_HIGH, _LOW),
    (_MIDDLE, _MIDDLE),
    (_MIDDLE, _HIGH),
    (_HIGH, _MIDDLE),
    (_HIGH, _HIGH),
)


def with_bf16_terms(graph: Graph, products: Collection[int]) -> Graph:
    """The graph with those products rewritten. A new node has the line of its product."""
    chosen = {graph.nodes[number] for number in products}

    def rule(node: Node, operands: list[Value]) -> Value:
        return _of_terms(node, *operands) if node in chosen else record_like(node, operands)

    return rewritten(graph, rule)


def _of_terms(product: Node, lhs: Value, rhs: Value, *ends: Value) -> Value:
    """K is contiguous in both new operands, so their pitch does not depend on M or N."""
    first, second = peel(lhs), peel(rhs)
    is_gram = first.core == second.core and first.transposed != second.transposed
    left = _terms(Tracer(lhs, "'@'"))
    right = left if is_gram else _terms(Tracer(rhs, "'@'").mT)
    a = operand_of(concatenate([left[term] for term, _ in PAIRS], -1))
    b = operand_of(concatenate([right[term] for _, term in PAIRS], -1).mT)
    assert isinstance(a, Value) and isinstance(b, Value)
    options = product.options._replace(acc=None, precision=PROMOTED)
    if is_gram and not ends:
        # The terms lie in two orders, which hides that the operands are one array.
        options = options._replace(symmetric_sums=True)
    return record_like(product, [a, b, *ends], options=options)


def _terms(x: Tracer) -> tuple[Tracer, Tracer, Tracer]:
    """Three bf16 numbers whose sum is `x`.

    An infinity goes into the low term, which meets only high ones: a lower one may be zero, or of
    the other sign, and would give NaN. The high term then keeps just its sign.
    """
    is_finite = functions.abs(x) < math.inf
    bound = functions.where(is_finite, DTYPES["bf16"].largest, 1.0)
    high = functions.clip(x, -bound, bound).astype("bf16")
    rest = x - high
    middle = functions.where(is_finite, rest, 0).astype("bf16")
    return high, middle, (rest - middle).astype("bf16")
