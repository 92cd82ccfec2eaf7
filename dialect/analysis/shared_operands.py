"""Finds a function's gates: the accumulators that one tile carries through the mainloop."""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from gemmc.dialect.analysis.axes import operand_uses, products_of, result_uses, uses_in_order
from gemmc.dialect.analysis.operand_chains import operand_chains
from gemmc.dialect.ops.problem_reshape import Slice
from gemmc.dialect.plan.workload import M, N


@dataclass(frozen=True)
class Gates:
    """`count` products, or parts of one, that differ along `axis` and share the other operand."""

    count: int = 1
    axis: str = N
    is_split: bool = False


def gates_of(function: ir.OpView) -> Gates:
    """With the axes that the product itself sees, also after the operands have been swapped."""
    first, *others = products_of(function)
    if others:
        lhs = operand_chains(first)[0]
        shares_lhs = all(operand_chains(other)[0] == lhs for other in others)
        return Gates(1 + len(others), N if shares_lhs else M)
    for use in uses_in_order(result_uses(function), shapes=True):
        op = use.value.owner
        if isinstance(op, Slice) and op.is_split:
            parts, axis = max(zip(op.divisors, operand_uses(use)[0].axes, strict=True))
            return Gates(parts, axis, is_split=True)
    return Gates()
