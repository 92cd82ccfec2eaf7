"""Finds the problem axis (batch, m, n or k) that each dimension of each value runs along.

The product fixes the axes of whatever depends on it. Every other value takes its axes from its
user, and may be used in several ways: `x @ x.T` reads `x` as (m, k) and as (n, k).
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from mlir import ir

from gemmc.dialect.definition import Value
from gemmc.dialect.diagnostics import LocatedError
from gemmc.dialect.elements import shape_of
from gemmc.dialect.problem_ops import Broadcast, Iota, Matmul, Scale, Transpose
from gemmc.dialect.workload import BATCH, K, M, N

Axes = tuple[str, ...]


class Use(NamedTuple):
    """A value, with the axis of each of its dimensions."""

    value: Value
    axes: Axes


def body_of(function: ir.OpView) -> ir.Block:
    return function.regions[0].blocks[0]


def product_of(function: ir.OpView) -> Matmul | None:
    """The function's product, if the function is at the problem level."""
    blocks = function.regions[0].blocks
    return next((op for block in blocks for op in block if isinstance(op, Matmul)), None)


def result_uses(function: ir.OpView) -> list[Use]:
    """The returned values. Each must depend on the product."""
    known: dict[Value, Axes] = {}
    *ops, terminator = body_of(function)
    for op in ops:
        axes = _forward_axes(op, known)
        if axes is not None:
            known.update((result, axes) for result in op.results)
    for position, value in enumerate(terminator.operands):
        if value not in known:
            raise LocatedError(
                terminator.location,
                f"result {position} does not depend on the product; every result must",
            )
    return [Use(value, known[value]) for value in terminator.operands]


def operand_uses(use: Use, *, shapes: bool = False) -> list[Use]:
    """What a value is computed from.

    `shapes` adds the operands that only lend their shape, and a `gemm.scale`'s scales and zeros,
    whose dimensions count blocks of their axes.
    """
    op: Any = use.value.owner
    axes = use.axes
    match op:
        case ir.Block():
            return []
        case Matmul():
            *batch, rows, columns = axes
            return [_fit(op.lhs, (*batch, rows, K)), _fit(op.rhs, (*batch, K, columns))]
        case Scale() if not shapes:
            return [Use(op.source, axes)]
        case Transpose():
            return [Use(op.source, _transposed(axes))]
        case Broadcast():
            source = Use(op.source, tuple(axes[dim] for dim in op.dims))
            return [source, Use(op.like, axes)] if shapes else [source]
        case Iota():
            return [Use(op.like, axes)] if shapes else []
    return [_fit(operand, axes) for operand in op.operands]


def uses_in_order(roots: list[Use], *, shapes: bool = False) -> Iterator[Use]:
    """Every use that `roots` depend on, once, operands first."""
    return depth_first(roots, lambda use: operand_uses(use, shapes=shapes))


def depth_first(roots: list[Use], operands_of: Callable[[Use], list[Use]]) -> Iterator[Use]:
    seen: set[Use] = set()
    pending = [(root, False) for root in reversed(roots)]
    while pending:
        use, expanded = pending.pop()
        if expanded:
            yield use
        elif use not in seen:
            seen.add(use)
            pending.append((use, True))
            pending += [(operand, False) for operand in reversed(operands_of(use))]


def product_use(product: Matmul) -> Use:
    return _fit(product.result, (BATCH, M, N))


def argument_behind(use: Use) -> Use:
    """The argument that an operand of the product, or a tensor of scales or zeros, comes from."""
    while not isinstance(use.value.owner, ir.Block):
        use = operand_uses(use)[0]
    return use


def _forward_axes(op: ir.OpView, known: dict[Value, Axes]) -> Axes | None:
    match op:
        case Matmul():
            return product_use(op).axes
        case Iota():
            return known.get(op.like)
        case Transpose():
            return _transposed(known[op.source]) if op.source in known else None
        case Broadcast() if op.source in known:
            return _fit(op.result, (BATCH, *known[op.source][-2:])).axes
        case Broadcast():
            return known.get(op.like)
    found = {known[operand] for operand in op.operands if operand in known}
    if len(found) > 1:
        raise LocatedError(
            op.location,
            f"'{op.name}' combines the product with its own transpose; "
            "a result element may depend on one element of the product only",
        )
    return next(iter(found), None)


def _fit(value: Value, axes: Axes) -> Use:
    """Keeps the trailing axes that the value has: none for a scalar."""
    return Use(value, axes[len(axes) - len(shape_of(value)) :])


def _transposed(axes: Axes) -> Axes:
    return (*axes[:-2], axes[-1], axes[-2])
