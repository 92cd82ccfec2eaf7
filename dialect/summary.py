"""Reduces a problem-level function to the `Workload` that the selection passes read."""

from __future__ import annotations

from mlir import ir

from gemmc.dialect.attributes import read
from gemmc.dialect.elements import dtype_of_value
from gemmc.dialect.extents import extents_of
from gemmc.dialect.indexing import (
    Use,
    body_of,
    product_of,
    result_uses,
    uses_in_order,
)
from gemmc.dialect.operands import OperandChain, Scaling, operand_chains
from gemmc.dialect.problem_ops import Broadcast, Transpose
from gemmc.dialect.settings import SWAPPED
from gemmc.dialect.shapes import alignments
from gemmc.dialect.workload import WHOLE, Access, Blocking, K, M, N, Product, Workload
from gemmc.runtime.dtypes import DTYPES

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

    def operand_access(chain: OperandChain) -> Access:
        argument, position = chain.argument, arguments.index(chain.argument.value)
        return Access(
            chain.dtype, argument.axes, aligns[position], tuple(map(blocking_of, chain.scalings))
        )

    chains = operand_chains(product)
    lhs, rhs = map(operand_access, chains)
    late_scales = [
        Access(blocking.dtype, (axis,))
        for operand, axis in ((lhs, M), (rhs, N))
        for blocking in operand.scalings
        if (blocking.outer, blocking.depth) == (1, WHOLE)
    ]
    results = result_uses(function)
    epilogue = [use for use in uses_in_order(results) if use.axes and K not in use.axes]
    workload = Workload(
        lhs,
        rhs,
        (
            *late_scales,
            *(argument_access(u) for u in epilogue if isinstance(u.value.owner, ir.Block)),
        ),
        tuple(access(use, len(arguments) + i) for i, use in enumerate(results)),
        len(late_scales) + sum(_cost(use) for use in epilogue if M in use.axes and N in use.axes),
        Product(
            dtype_of_value(product.result).name,
            product.op,
            product.acc,
            product.precision,
            product.fast_accum,
            _tail_bits(function, chains),
        ),
    )
    return workload.swapped() if read(function, SWAPPED, False) else workload


def blocking_of(scaling: Scaling) -> Blocking:
    outer = scaling.block.get(M) or scaling.block[N]
    dtype = dtype_of_value(scaling.scales.value).name
    return Blocking(dtype, outer, scaling.block[K], scaling.zeros is not None)


def static_depth(function: ir.OpView) -> int | None:
    """K, if a type fixes it."""
    extents = extents_of(function)
    return extents.static.get(extents.of_axis[K])


def _tail_bits(function: ir.OpView, chains: tuple[OperandChain, OperandChain]) -> int:
    """An operand that is not packed ends exactly, and its zeros silence the other's tail."""
    bits = max(DTYPES[chain.dtype].bits for chain in chains)
    return (static_depth(function) or 0) * bits % 8


def _cost(use: Use) -> int:
    op = use.value.owner
    if isinstance(op, (ir.Block, Broadcast, Transpose)):
        return 0
    name = op.operation.name
    return _COSTS.get(name, _MATH_COST if name.startswith("math.") else 1)
