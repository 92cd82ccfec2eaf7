"""Finds how slices and blocks lie over a product's groups of rows, or likewise of columns.

They count from row 0, so one may straddle groups, or the end of the last. An element lies past that
end if all the rows that it is made from do.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from mlir import ir

from gemmc.dialect.analysis.axes import body_of, dependent_labels, grouped_axis_of, labelled_uses
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ops.problem import Broadcast, Iota, Matmul, PerGroup, Slice
from gemmc.dialect.plan.workload import K, M, N, WorkTiles


class Lead(NamedTuple):
    """The first row that a value's first element is made from: `rows` into a `part` of a split."""

    part: int = 0
    rows: int = 0


def work_tiles_of(function: ir.OpView) -> WorkTiles:
    """Tiles span groups if the epilogue has a step, a split or a window along their axis."""
    axis = grouped_axis_of(function)
    spans_groups = axis in (M, N) and any(
        label.axis == axis and not (label.is_full or label.is_whole)
        for use, labels in labelled_uses(function).items()
        if K not in use.axes
        for label in labels
    )
    return WorkTiles(axis, spans_groups)


def leads_of(function: ir.OpView) -> dict[Value, Lead]:
    """A value that takes only its shape from the product has none, and counts as `Lead()`."""
    axis, known = grouped_axis_of(function), dependent_labels(body_of(function))
    along = {value: x for value, labels in known.items() for x in labels if x.axis == axis}
    leads: dict[Value, Lead] = {}

    def lead_of(op: Any) -> Lead | None:
        match op:
            case Matmul():
                return Lead()
            case Iota() | PerGroup():
                return None
            case Broadcast():
                is_spread = along.get(op.source) != along[op.result]
                return None if is_spread else leads.get(op.source)
            case Slice():
                dim = known[op.source][-2:].index(along[op.source])
                part, rows = leads.get(op.source, Lead())
                return Lead(part + op.part[dim], rows + op.offset[dim] * along[op.source].block)
        return min((leads[value] for value in op.operands if value in leads), default=None)

    for value in along:
        if not along[value].is_whole and (lead := lead_of(value.owner)) is not None:
            leads[value] = lead
    return leads
