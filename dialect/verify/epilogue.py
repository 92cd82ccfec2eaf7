"""Verifies that each value after the product keeps to the axes that the product gave it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mlir import ir

from gemmc.dialect.analysis.axes import (
    Axes,
    body_of,
    dependent_axes,
    is_reduced_over_batch,
    products_of,
    result_uses,
    uses_in_order,
)
from gemmc.dialect.analysis.block_sizes import dependent_grains
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.diagnostics import LocatedError
from gemmc.dialect.ops.problem import Broadcast, Matmul, Transpose
from gemmc.dialect.ops.problem_groups import GroupedMatmul, PerGroup
from gemmc.dialect.ops.problem_reshape import Reduce, Slice
from gemmc.dialect.plan.granularity import FULL
from gemmc.dialect.plan.workload import BATCH, K, M, N

_LINES = {M: "rows", N: "columns"}


def check_epilogue(function: ir.OpView) -> None:
    known = dependent_axes(body_of(function))
    for op in body_of(function):
        _check_axes(op, known)
    _check_groups(function, known)
    _check_batches(function)
    _check_orientation(function, known)


def _check_axes(op: ir.OpView, known: Mapping[Value, Axes]) -> None:
    if not isinstance(op, Broadcast | Reduce | Slice | Transpose) or op.source not in known:
        return
    axes = known[op.source]
    if isinstance(op, Broadcast) and {M, N}.issubset(axes):
        # The product's rows and columns are the tile's, so they cannot be laid along other axes.
        rank = len(known[op.result])
        if op.dims[-2:] != (rank - 2, rank - 1):
            raise op.error(
                f"has dims = {list(op.dims)} for a value that depends on the product, "
                "which can only gain a batch axis: dims = [1, 2]"
            )
    if isinstance(op, Slice | Transpose) and BATCH in axes[-2:]:
        raise op.error(
            f"needs rows and columns, but its source runs along ({', '.join(axes)}); "
            "keep the reduced axis, with extent 1"
        )
    if isinstance(op, Broadcast | Reduce) and axes[:1] == (BATCH,) and op.blocks[0] > 1:
        raise op.error(f"has a block of {op.blocks[0]} along the batch; that takes 1 or -1")


def _check_groups(function: ir.OpView, known: Mapping[Value, Axes]) -> None:
    product = products_of(function)[0]
    grouped = None if product.grouped_axis == K else product.grouped_axis
    if isinstance(product, GroupedMatmul) and not isinstance(product.ends.owner, ir.Block):
        raise product.error("needs an argument as its ends; compute them before the call")
    for op in body_of(function):
        if isinstance(op, PerGroup):
            _check_per_group(function, op, product, known)
        if grouped is None or not len(op.results) or op.results[0] not in known:
            continue
        if BATCH in known[op.results[0]]:
            raise LocatedError(
                op.location,
                f"'{op.name}' gives a batch axis to a product whose {_LINES[grouped]} are grouped; "
                "for a value of each group, use 'gemm.per_group'",
            )


def _check_per_group(
    function: ir.OpView, op: PerGroup, product: Matmul, known: Mapping[Value, Axes]
) -> None:
    if not isinstance(product, GroupedMatmul) or product.grouped_axis == K:
        raise op.error(
            "needs a product whose rows or columns are grouped; "
            "a value of each batch, or of each group along K, takes 'gemm.broadcast'"
        )
    if op.ends != product.ends:
        raise op.error("must take the same ends as the product")
    if op.source in known or op.like not in known:
        raise op.error("needs a 'like' that depends on the product, and a source that does not")
    grains = dependent_grains(function)[op.like]
    if (known[op.like][op.axis], grains[op.axis]) != (product.grouped_axis, FULL):
        raise op.error(
            f"has axis = {op.axis}, but the product's groups do not run along that dimension "
            "of its 'like'"
        )


def _check_batches(function: ir.OpView) -> None:
    """A result without the batch axis would be written once for each batch."""
    results = result_uses(function)
    has_batch = {BATCH in use.axes or is_reduced_over_batch(use) for use in results}
    if len(has_batch) > 1:
        raise LocatedError(
            function.location,
            "some results have a batch axis and some do not; all or none must, "
            "but for those that reduce it",
        )


def _check_orientation(function: ir.OpView, known: Mapping[Value, Axes]) -> None:
    for use in uses_in_order(result_uses(function), shapes=True):
        if (own := known.get(use.value, use.axes)) != use.axes:
            op: Any = use.value.owner
            raise LocatedError(
                op.location,
                f"'{op.name}' gives ({', '.join(own)}) but is also used as "
                f"({', '.join(use.axes)}); a result must use the product in one orientation",
            )
