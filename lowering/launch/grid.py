"""Tells the host how many CTAs to launch, by the arithmetic that the kernel itself uses."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mlir import ir
from mlir.dialects import arith

from gemmc.dialect.analysis.axes import body_of
from gemmc.dialect.ir.definition import Op, Value
from gemmc.dialect.ir.scf_builder import users_of
from gemmc.dialect.ops.grid_reduce import Chunk
from gemmc.dialect.ops.group_table import CountEntries
from gemmc.dialect.ops.tile import Extent, Grid, LaunchParameter
from gemmc.lowering.core import workspace
from gemmc.lowering.core.state import State

# The loop over work tiles steps past the last one, and must not overflow when it does.
_MAX_CTAS = 2**30
_OPERATORS = {
    "arith.addi": "({} + {})",
    "arith.subi": "({} - {})",
    "arith.muli": "({} * {})",
    "arith.divui": "({} // {})",
    "arith.minsi": "min({}, {})",
    "arith.maxsi": "max({}, {})",
}


def cta_count(grid: Grid, state: State) -> str:
    tiles = host_expression(grid.work_tiles, grid, state)
    state.parameters.assume(
        f"{tiles} * {grid.cluster} <= {_MAX_CTAS}", "the result has at most 2^30 tiles"
    )
    tiles = host_expression(grid.work_tiles, grid, state, current_chunk(grid))
    clusters = f"min({tiles}, resident_clusters)" if grid.persistent else tiles
    return f"{clusters} * {grid.cluster}"


def chunks_beside(op: ir.OpView) -> list[Chunk]:
    """The chunks of the op's function."""
    function: Any = op.operation.parent
    while function.name != "func.func":
        function = function.parent
    return [each for each in body_of(function) if isinstance(each, Chunk)]


def repeated_axes(op: ir.OpView) -> list[int]:
    """The axes for each of whose chunks the op's launch is repeated."""
    return sorted(chunk.axis for chunk in chunks_beside(op) if users_of(chunk.first))


def current_chunk(op: ir.OpView) -> dict[Value, str]:
    """What the results of the chunks in the op's function are in one repeat of its launch."""
    axes, known = repeated_axes(op), {}
    for chunk in chunks_beside(op):
        known[chunk.first] = workspace.first_of(chunk.axis, axes) if chunk.axis in axes else "0"
        known[chunk.width] = workspace.width_of(chunk.axis)
    return known


def host_expression(
    value: Value, user: Op, state: State, known: Mapping[Value, str] | None = None
) -> str:
    """The value itself; or its largest, if it grows with a count that only the device knows.

    A chunk that is not `known` counts as its whole axis.
    """
    op = value.owner
    if known and value in known:
        return known[value]
    if isinstance(op, Chunk):
        return "0" if value == op.first else host_expression(op.count, user, state)
    if isinstance(op, (Extent, CountEntries)):
        size: str = state[op.operands[0]].sizes[op.dim if isinstance(op, Extent) else 0]
        return size
    if isinstance(op, LaunchParameter):
        return str(op.field)
    if isinstance(op, arith.ConstantOp):
        return str(op.literal_value)
    template = _OPERATORS.get(getattr(op, "name", ""))
    if template is None:
        raise user.error(f"needs its count computed from extents by {', '.join(_OPERATORS)}")
    return template.format(*(host_expression(each, user, state, known) for each in op.operands))


def is_known_to_host(value: Value) -> bool:
    op = value.owner
    if isinstance(op, (Extent, CountEntries)):
        return isinstance(op, Extent)
    return all(map(is_known_to_host, getattr(op, "operands", ())))
