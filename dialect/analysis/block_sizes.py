"""Finds how finely each value samples the problem's axes.

The product has an element for every row and column. A slice or a reduction gives fewer, and the
arguments that join it must have as few.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from mlir import ir

from gemmc.dialect.analysis.axes import (
    Axes,
    Use,
    body_of,
    dependent_axes,
    depth_first,
    operand_uses,
    result_uses,
)
from gemmc.dialect.ir.definition import Op, Value
from gemmc.dialect.ir.diagnostics import LocatedError
from gemmc.dialect.ir.limits import BLOCK_SIZES, STEPS
from gemmc.dialect.ops.problem import Broadcast, Iota, Matmul, Scale, Transpose
from gemmc.dialect.ops.problem_checks import padded
from gemmc.dialect.ops.problem_groups import PerGroup
from gemmc.dialect.ops.problem_reshape import Reduce, Slice
from gemmc.dialect.plan.granularity import FULL, Grain
from gemmc.dialect.plan.workload import WHOLE, swap_last_two

Grains = tuple[Grain, ...]
# The largest block of a gate's alternate columns spans the widest tile.
_COMPOSED_BLOCKS = (*BLOCK_SIZES, 2 * BLOCK_SIZES[-1])


class Read(NamedTuple):
    """A use, with the grain of each of its dimensions."""

    use: Use
    grains: Grains


def reads_of(function: ir.OpView) -> Iterator[Read]:
    """Every way in which the results use a value, if only for its shape. Operands come first."""
    known = dependent_grains(function)
    roots = [Read(use, known[use.value]) for use in result_uses(function)]
    return depth_first(roots, lambda read: _operand_reads(read, known))


def dependent_grains(function: ir.OpView) -> dict[Value, Grains]:
    """Of each value that takes its shape from a product. Raises where two shapes cannot agree."""
    body = body_of(function)
    axes = dependent_axes(body)
    known: dict[Value, Grains] = {}
    for op in body:
        for result in op.results:
            if result in axes:
                known[result] = _forward_grains(op, known, axes[result])
    return known


def _operand_reads(read: Read, known: dict[Value, Grains]) -> list[Read]:
    op: Any = read.use.value.owner
    own = {} if isinstance(op, Matmul) else dict(zip(read.use.axes, read.grains, strict=True))
    reads = []
    for position, use in enumerate(operand_uses(read.use, shapes=True)):
        grains = tuple(own.get(axis, FULL) for axis in use.axes)
        if isinstance(op, Broadcast) and position == 0:
            grains = tuple(map(Grain.coarser, grains, op.blocks))
        elif isinstance(op, Scale) and position > 0:
            grains = tuple(map(Grain.coarser, grains, padded(op.block, len(grains))))
        reads.append(Read(use, known.get(use.value, grains)))
    return reads


def _forward_grains(op: Any, known: dict[Value, Grains], axes: Axes) -> Grains:
    match op:
        case Matmul():
            return (FULL,) * len(axes)
        case Transpose():
            return swap_last_two(known[op.source])
        case Slice() if op.is_split:
            pairs = zip(known[op.source], op.divisors, strict=True)
            return tuple(grain._replace(parts=grain.parts * parts) for grain, parts in pairs)
        case Slice():
            return _coarser(op, known[op.source], op.divisors, STEPS)
        case Reduce():
            grains = _coarser(op, known[op.source], op.blocks, _COMPOSED_BLOCKS)
            return tuple(grains[dim] for dim in op.kept_dims)
        case Broadcast() if op.like not in known:
            return (FULL, *known[op.source])[-len(axes) :]
        case Broadcast():
            if op.source in known:
                _check_spread(op, known[op.source], known[op.like], axes)
            return known[op.like]
        case Iota() | PerGroup():
            return known[op.like]
    first, *others = (known[x] for x in op.operands if x in known)
    for other in others:
        if other != first:
            raise LocatedError(
                op.location,
                f"'{op.name}' combines shapes {_spell(first, axes)} and {_spell(other, axes)}; "
                "slices and reductions that meet must have the same shape",
            )
    return first


def _coarser(op: Op, grains: Grains, blocks: tuple[int, ...], legal: tuple[int, ...]) -> Grains:
    for dim, (grain, block) in enumerate(zip(grains, blocks, strict=True)):
        if block > 1 and grain.block == WHOLE:
            raise op.error(f"divides dimension {dim} by {block}, but it is reduced to one element")
        if block > 1 and grain.block * block not in legal:
            raise op.error(
                f"leaves one element in {grain.block * block} of the product's along dimension "
                f"{dim}; with the steps and blocks before it, that may be "
                f"{', '.join(map(str, legal))}"
            )
    return tuple(map(Grain.coarser, grains, blocks))


def _check_spread(op: Broadcast, source: Grains, like: Grains, axes: Axes) -> None:
    wanted = tuple(like[dim].coarser(block) for dim, block in zip(op.dims, op.blocks, strict=True))
    if source != wanted:
        along = tuple(axes[dim] for dim in op.dims)
        raise op.error(
            f"has a source of shape {_spell(source, along)}; block = {list(op.blocks)} "
            f"over {_spell(like, axes)} needs {_spell(wanted, along)}"
        )


def _spell(grains: Grains, axes: Axes) -> str:
    sizes = (grain.spell(axis, is_exact=True) for grain, axis in zip(grains, axes, strict=True))
    return f"({', '.join(sizes)})"
