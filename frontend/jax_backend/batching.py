"""Maps a graph over a new first axis of some arguments, so that a batch needs no loop."""

from __future__ import annotations

import functools
from collections.abc import Collection

from gemmc.dialect.rules.graph import (
    ARGUMENT,
    IOTA,
    LONE,
    MATMUL,
    RESHAPES,
    SCALE,
    SPREAD,
    TRANSPOSE,
    UNPACK,
    Node,
    is_elementwise,
)
from gemmc.frontend.tracing.graph import (
    Graph,
    Value,
    active_recorder,
    record,
    record_like,
    rewritten,
)
from gemmc.frontend.tracing.record_matmul import multiply_matrices
from gemmc.frontend.tracing.record_views import refolded, with_new_axis
from gemmc.runtime.errors import Error
from gemmc.runtime.format.aliases import VIEWS

# Their `detail` is an axis, counted from the front.
_ALONG_AN_AXIS = (IOTA, LONE, *VIEWS)


def batched(graph: Graph, positions: Collection[int]) -> tuple[Graph, tuple[bool, ...]]:
    """The graph for a batch of the arguments at `positions`, and which results have its axis.

    It raises an `Error` at an op that takes no batch.
    """
    batcher = _Batcher(positions)
    mapped = rewritten(graph, batcher.rule)
    return mapped, tuple(result in batcher.mapped for result in mapped.results)


def _broadcasts(node: Node) -> bool:
    """Whether it lines its operands up by their last axes, and lets the others through."""
    return is_elementwise(node) or node.op in (TRANSPOSE, UNPACK, SCALE)


class _Batcher:
    """`mapped` numbers the new values that have the batch as their first axis."""

    def __init__(self, positions: Collection[int]) -> None:
        self._positions = positions
        self.mapped: set[int] = set()
        self._widened = functools.cache(self._widen)

    def rule(self, node: Node, operands: list[Value]) -> Value:
        is_source = node.op == ARGUMENT and node.detail in self._positions
        if not is_source and not any(map(self._is_mapped, operands)):
            return record_like(node, operands)
        return self._marked(self._map(node, operands))

    def _map(self, node: Node, operands: list[Value]) -> Value:
        ndim = node.ndim + 1
        if node.op == ARGUMENT or _broadcasts(node):
            return record_like(node, [self._of_rank(x, ndim) for x in operands], ndim=ndim)
        if node.op == MATMUL and len(operands) == 2:
            return self._product(node, *operands)
        if all(map(self._is_mapped, operands)):
            if node.op in _ALONG_AN_AXIS:
                return record_like(node, operands, ndim=ndim, detail=int(node.detail) + 1)
            if node.op in RESHAPES:
                start = (0, *node.start) if node.start else ()
                return record_like(node, operands, ndim=ndim, block=(1, *node.block), start=start)
            if node.op == SPREAD:
                return record_like(node, operands, ndim=ndim)
        raise Error(f"{node.op} takes no batch")

    def _product(self, node: Node, lhs: Value, rhs: Value) -> Value:
        """A batch of vectors that share the other operand is the rows of one product."""
        is_row, is_column = (self._is_mapped(x) and x.ndim == 2 for x in (lhs, rhs))
        if is_row and not self._is_mapped(rhs) and rhs.ndim <= 2:
            return record_like(node, [lhs, rhs], ndim=node.ndim + 1)
        if is_column and not self._is_mapped(lhs) and lhs.ndim <= 2:
            turned = record(TRANSPOSE, lhs.dtype, lhs) if lhs.ndim == 2 else lhs
            return multiply_matrices(rhs, turned, node.options, None)
        # Any other batch of vectors becomes one of matrices, and the product loses that axis again.
        lhs = self._widened(lhs) if is_row else lhs
        if is_column:
            rhs = self._marked(record(TRANSPOSE, rhs.dtype, self._widened(rhs)))
        rank = max(x.ndim + (not self._is_mapped(x)) for x in (lhs, rhs))
        ndim = node.ndim + 1 + is_row + is_column
        product = record_like(node, [self._of_rank(x, rank) for x in (lhs, rhs)], ndim=ndim)
        if ndim == node.ndim + 1:
            return product
        return refolded("a batch", product, node.ndim, ndim - node.ndim, -1)

    def _of_rank(self, value: Value, ndim: int) -> Value:
        """Keeps the batch in front of the axes that broadcasting would add."""
        while self._is_mapped(value) and value.ndim < ndim:
            value = self._widened(value)
        return value

    def _widen(self, value: Value) -> Value:
        """Puts an axis after the batch's, as early as may be: a view of a result is stored."""
        if not _broadcasts(value.node):
            return self._marked(with_new_axis(value, 1))
        nodes = active_recorder().nodes
        operands = [self._of_rank(Value(x, nodes[x]), value.ndim + 1) for x in value.node.operands]
        return self._marked(record_like(value.node, operands, ndim=value.ndim + 1))

    def _is_mapped(self, value: Value) -> bool:
        return value.number in self.mapped

    def _marked(self, value: Value) -> Value:
        self.mapped.add(value.number)
        return value
