"""Reduces a problem-level function to the `Workload` that the selection passes read."""

from __future__ import annotations

from mlir import ir

from gemmc.dialect.attributes import read
from gemmc.dialect.elements import dtype_of_value
from gemmc.dialect.indexing import (
    Use,
    argument_behind,
    body_of,
    operand_uses,
    product_of,
    product_use,
    result_uses,
    uses_in_order,
)
from gemmc.dialect.problem_ops import Broadcast, Transpose
from gemmc.dialect.shapes import alignments
from gemmc.dialect.workload import Access, K, M, N, Workload

# Instructions per element, where it is more than one.
_COSTS = {"arith.divf": 4, "arith.remf": 20, "arith.divsi": 20, "arith.remsi": 20, "math.exp2": 3}
_MATH_COST = 10


def describe(function: ir.OpView) -> Workload:
    """In the caller's orientation, also after the operands have been swapped."""
    product = product_of(function)
    assert product is not None, "only a problem-level function has a workload"
    arguments = list(body_of(function).arguments)
    aligns = alignments(function)

    def access(use: Use, position: int) -> Access:
        return Access(dtype_of_value(use.value).name, use.axes, aligns[position])

    def argument_access(use: Use) -> Access:
        return access(use, arguments.index(use.value))

    lhs, rhs = (argument_access(argument_behind(use)) for use in operand_uses(product_use(product)))
    results = result_uses(function)
    epilogue = [use for use in uses_in_order(results) if use.axes and K not in use.axes]
    workload = Workload(
        lhs,
        rhs,
        tuple(argument_access(use) for use in epilogue if isinstance(use.value.owner, ir.Block)),
        tuple(access(use, len(arguments) + i) for i, use in enumerate(results)),
        sum(_cost(use) for use in epilogue if M in use.axes and N in use.axes),
    )
    return workload.swapped() if read(function, "gemm.swapped", False) else workload


def _cost(use: Use) -> int:
    op = use.value.owner
    if isinstance(op, (ir.Block, Broadcast, Transpose)):
        return 0
    name = op.operation.name
    return _COSTS.get(name, _MATH_COST if name.startswith("math.") else 1)
