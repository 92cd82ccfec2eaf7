"""Tells the host how many blocks to launch, by the arithmetic that the kernel itself uses."""

from __future__ import annotations

from mlir.dialects import arith

from gemmc.dialect.definition import Value
from gemmc.dialect.tile_ops import Extent, Grid
from gemmc.lowering.state import State

# The loop over items steps past the last one, and must not overflow when it does.
_MAX_BLOCKS = 2**30
_OPERATORS = {
    "arith.addi": "({} + {})",
    "arith.subi": "({} - {})",
    "arith.muli": "({} * {})",
    "arith.divui": "({} // {})",
    "arith.minsi": "min({}, {})",
    "arith.maxsi": "max({}, {})",
}


def block_count(grid: Grid, state: State) -> str:
    items = _expression(grid.items, grid, state)
    state.parameters.assume(
        f"{items} * {grid.cluster} <= {_MAX_BLOCKS}", "the result has at most 2^30 tiles"
    )
    clusters = f"min({items}, resident_clusters)" if grid.persistent else items
    return f"{clusters} * {grid.cluster}"


def _expression(value: Value, grid: Grid, state: State) -> str:
    op = value.owner
    if isinstance(op, Extent):
        size: str = state[op.source].sizes[op.dim]
        return size
    if isinstance(op, arith.ConstantOp):
        return str(op.literal_value)
    template = _OPERATORS.get(getattr(op, "name", ""))
    if template is None:
        raise grid.error(f"needs its items computed from extents by {', '.join(_OPERATORS)}")
    return template.format(*(_expression(operand, grid, state) for operand in op.operands))
