"""Finds how slices and blocks lie over a product's groups of rows, or likewise of columns.

They count from row 0, so one may straddle groups, or the end of the last. An element lies past that
end if all the rows that it is made from do.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from mlir import ir

from gemmc.dialect.analysis.axes import body_of, dependent_axes, products_of
from gemmc.dialect.analysis.block_sizes import dependent_grains, reads_of
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ops.problem import Broadcast, Iota, Matmul
from gemmc.dialect.ops.problem_groups import PerGroup
from gemmc.dialect.ops.problem_reshape import Slice
from gemmc.dialect.plan.granularity import FULL, Grain
from gemmc.dialect.plan.workload import WHOLE, K, M, N, WorkTiles


class Lead(NamedTuple):
    """The first row that a value's first element is made from: `rows` into a `part` of a split."""

    part: int = 0
    rows: int = 0


def work_tiles_of(function: ir.OpView) -> WorkTiles:
    """Tiles span groups if the epilogue has a step, a split or a window along their axis."""
    axis = products_of(function)[0].grouped_axis
    spans_groups = axis in (M, N) and any(
        grains[use.axes.index(axis)] not in (FULL, Grain(WHOLE))
        for use, grains in reads_of(function)
        if axis in use.axes and K not in use.axes
    )
    return WorkTiles(axis, spans_groups)


def leads_of(function: ir.OpView) -> dict[Value, Lead]:
    """A value that takes only its shape from the product has none, and counts as `Lead()`."""
    axis, axes = products_of(function)[0].grouped_axis, dependent_axes(body_of(function))
    grains = {
        value: each[axes[value].index(axis)]
        for value, each in dependent_grains(function).items()
        if axis in axes[value]
    }
    leads: dict[Value, Lead] = {}

    def lead_of(op: Any) -> Lead | None:
        match op:
            case Matmul():
                return Lead()
            case Iota() | PerGroup():
                return None
            case Broadcast():
                is_spread = grains.get(op.source) != grains[op.result]
                return None if is_spread else leads.get(op.source)
            case Slice():
                dim = axes[op.source][-2:].index(axis)
                part, rows = leads.get(op.source, Lead())
                return Lead(part + op.part[dim], rows + op.offset[dim] * grains[op.source].block)
        return min((leads[value] for value in op.operands if value in leads), default=None)

    for value in grains:
        if grains[value].block != WHOLE and (lead := lead_of(value.owner)) is not None:
            leads[value] = lead
    return leads
