"""Tells the host how many blocks to launch, by the arithmetic that the kernel itself uses."""

from __future__ import annotations

from mlir.dialects import arith

from gemmc.dialect.definition import Op, Value
from gemmc.dialect.partition_ops import CountEntries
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
    items = host_expression(grid.items, grid, state)
    state.parameters.assume(
        f"{items} * {grid.cluster} <= {_MAX_BLOCKS}", "the result has at most 2^30 tiles"
    )
    clusters = f"min({items}, resident_clusters)" if grid.persistent else items
    return f"{clusters} * {grid.cluster}"


def host_expression(value: Value, user: Op, state: State) -> str:
    """The value itself; or its largest, if it grows with a count that only the device knows."""
    op = value.owner
    if isinstance(op, (Extent, CountEntries)):
        size: str = state[op.operands[0]].sizes[op.dim if isinstance(op, Extent) else 0]
        return size
    if isinstance(op, arith.ConstantOp):
        return str(op.literal_value)
    template = _OPERATORS.get(getattr(op, "name", ""))
    if template is None:
        raise user.error(f"needs its items computed from extents by {', '.join(_OPERATORS)}")
    return template.format(*(host_expression(operand, user, state) for operand in op.operands))


def is_known_to_host(value: Value) -> bool:
    op = value.owner
    if isinstance(op, (Extent, CountEntries)):
        return isinstance(op, Extent)
    return all(map(is_known_to_host, getattr(op, "operands", ())))
