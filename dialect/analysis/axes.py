"""Finds the problem axis (batch, m, n or k) that each dimension of each value runs along.

The product fixes the axes of whatever depends on it. Every other value takes its axes from its
user, and may be used in several ways: `x @ x.T` reads `x` as (m, k) and as (n, k).
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from mlir import ir

from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.diagnostics import LocatedError
from gemmc.dialect.ir.elements import shape_of
from gemmc.dialect.ops.problem import Broadcast, Iota, Matmul, Scale, Transpose
from gemmc.dialect.ops.problem_groups import GroupedMatmul, PerGroup
from gemmc.dialect.ops.problem_reshape import Reduce, Slice
from gemmc.dialect.plan.workload import BATCH, WHOLE, K, M, N, swap_last_two

Axes = tuple[str, ...]
T = TypeVar("T")


class Use(NamedTuple):
    """A value, with the axis of each of its dimensions."""

    value: Value
    axes: Axes


def body_of(function: ir.OpView) -> ir.Block:
    return function.regions[0].blocks[0]


def products_of(function: ir.OpView) -> list[Matmul]:
    """The function's products, grouped or not. It has none unless it is at the problem level."""
    return [op for block in function.regions[0].blocks for op in block if isinstance(op, Matmul)]


def product_of(function: ir.OpView) -> Matmul | None:
    """The first product. Any others have its types, its options and one of its operands."""
    blocks = function.regions[0].blocks
    return next((op for block in blocks for op in block if isinstance(op, Matmul)), None)


def dependent_axes(body: ir.Block) -> dict[Value, Axes]:
    """The axes of every value that takes its elements or its shape from a product."""
    known: dict[Value, Axes] = {}
    for op in body:
        if len(op.results) and (axes := _forward_axes(op, known)) is not None:
            known.update((result, axes) for result in op.results)
    return known


def result_uses(function: ir.OpView) -> list[Use]:
    """The returned values. Each must depend on the product."""
    known = dependent_axes(body_of(function))
    *_, terminator = body_of(function)
    for position, value in enumerate(terminator.operands):
        if value not in known:
            raise LocatedError(
                terminator.location,
                f"result {position} does not depend on the product; every result must",
            )
    return [Use(value, known[value]) for value in terminator.operands]


def operand_uses(use: Use, *, shapes: bool = False) -> list[Use]:
    """What a value is computed from.

    `shapes` adds the operands that only lend their shape, the ends of groups, and a `gemm.scale`'s
    scales and zeros, whose dimensions count blocks of their axes.
    """
    op: Any = use.value.owner
    axes = use.axes
    match op:
        case ir.Block():
            return []
        case Matmul():
            *_, rows, columns = axes
            operands = [_fit(op.lhs, (BATCH, rows, K)), _fit(op.rhs, (BATCH, K, columns))]
            has_ends = shapes and isinstance(op, GroupedMatmul)
            return [*operands, Use(op.operands[2], (BATCH,))] if has_ends else operands
        case Scale() if not shapes:
            return [Use(op.source, axes)]
        case Transpose():
            return [Use(op.source, swap_last_two(axes))]
        case Broadcast():
            source = Use(op.source, tuple(axes[dim] for dim in op.dims))
            return [source, Use(op.like, axes)] if shapes else [source]
        case PerGroup():
            source = Use(op.source, (BATCH, axes[1 - op.axis])[: len(shape_of(op.source))])
            return [source, Use(op.ends, (BATCH,)), Use(op.like, axes)] if shapes else [source]
        case Iota():
            return [Use(op.like, axes)] if shapes else []
        case Reduce() if len(axes) < len(op.blocks):
            # The result no longer names the axes that it dropped.
            return [Use(op.source, dependent_axes(op.operation.block)[op.source])]
    return [_fit(operand, axes) for operand in op.operands]


def uses_in_order(roots: list[Use], *, shapes: bool = False) -> Iterator[Use]:
    """Every use that `roots` depend on, once, operands first."""
    return depth_first(roots, lambda use: operand_uses(use, shapes=shapes))


def depth_first(roots: list[T], operands_of: Callable[[T], list[T]]) -> Iterator[T]:
    seen: set[T] = set()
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


def is_reduced_over_batch(use: Use) -> bool:
    """Whether a value is computed from a reduction over the batch axis."""
    return any(
        isinstance(op := each.value.owner, Reduce)
        and (operand_uses(each)[0].axes[0], op.blocks[0]) == (BATCH, WHOLE)
        for each in uses_in_order([use], shapes=True)
    )


def _forward_axes(op: ir.OpView, known: dict[Value, Axes]) -> Axes | None:
    match op:
        case Matmul():
            return product_use(op).axes
        case Iota() | PerGroup():
            return known.get(op.like)
        case Slice() | Reduce() if op.source not in known:
            raise op.error(
                "takes a value that does not depend on the product; "
                "broadcast it over the product first, or pass it ready-made as an argument"
            )
        case Reduce():
            return tuple(known[op.source][dim] for dim in op.kept_dims)
        case Transpose():
            return swap_last_two(known[op.source]) if op.source in known else None
        case Broadcast() if op.source in known and op.like not in known:
            if not {M, N}.issubset(known[op.source]) or set(op.blocks) != {1}:
                raise op.error(
                    "spreads a reduced value, so its 'like' must depend on the product too"
                )
            return _fit(op.result, (BATCH, *known[op.source][-2:])).axes
        case Broadcast():
            return known.get(op.like)
    found = {known[operand] for operand in op.operands if operand in known}
    if len({frozenset(axes) for axes in found}) > 1:
        first, second, *_ = (f"({', '.join(axes)})" for axes in sorted(found))
        raise LocatedError(
            op.location,
            f"'{op.name}' combines values along {first} and {second}; "
            "broadcast them over the same axes first",
        )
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
