"""The workspace's buffers of partial results, and the reading of their totals."""

from __future__ import annotations

from mlir.dialects import arith, llvm

from gemmc.dialect.definition import Value
from gemmc.dialect.elements import dtype_of_value, element_of
from gemmc.dialect.integers import Int, both
from gemmc.dialect.launch_ops import Partials, Total
from gemmc.dialect.layouts import COLUMN, ROW, copies_in
from gemmc.dialect.structure import loop
from gemmc.dialect.tile_types import register_layout
from gemmc.lowering.fragments import Fragment
from gemmc.lowering.grid import host_expression
from gemmc.lowering.memory import GlobalTensor
from gemmc.lowering.reducing import Reducer, bits_in
from gemmc.lowering.state import State, rule

# A thread waits once for this many loads.
_LOADS_IN_FLIGHT = 32
_MOST_SLOTS_AT_ONCE = 8


@rule(Partials.OPERATION_NAME)
def _partials(op: Partials, state: State) -> list[GlobalTensor]:
    batches, slots, rows, columns = (host_expression(size, op, state) for size in op.operands)
    dtype, sizes = dtype_of_value(op.result), (f"({batches} * {slots})", rows, columns)
    size = f"{' * '.join(sizes)} * {dtype.bytes}"
    address = state.parameters.workspace((Partials, op.number), size)
    strides = (f"{rows} * {columns}", columns, "1")
    return [GlobalTensor(state.parameters, dtype, address, sizes, strides)]


@rule(Total.OPERATION_NAME)
def _total(op: Total, state: State) -> list[Fragment]:
    """The lanes that hold the same elements share out the slots, and then meet."""
    layout, reducer = register_layout(op.result), Reducer(op.kind, element_of(op.result))
    source: GlobalTensor = state[op.source]
    size, slots = source.dtype.bytes, state.integer(op.partials.slots)
    first = state.integer(op.batch) * slots
    own_row, own_column = state.threads.origin_in(layout)
    row, column = state.integer(op.row) + own_row, state.integer(op.column) + own_column
    # Padding reads the last element again, so that no load needs a test.
    last_row, last_column = source.size(1) - 1, source.size(2) - 1
    has_elements = both(last_row > -1, last_column > -1)
    points = [
        ((row + offset[ROW]).min(last_row), (column + offset[COLUMN]).min(last_column))
        for offset in layout.offsets
    ]
    copies = bits_in(copies_in(layout.lane))
    share = sum(
        (state.threads.lane // bit % 2 * (1 << place) for place, bit in enumerate(copies)), Int(0)
    )
    sharers = 1 << len(copies)
    at_once = max(1, min(_LOADS_IN_FLIGHT // len(points), _MOST_SLOTS_AT_ONCE))

    def read(slot: Int) -> list[Value]:
        exists, matrix = slot < slots, first + slot.min(slots - 1)
        addresses = (source.address([matrix, *point], size) for point in points)
        values = [llvm.load(reducer.type, address, alignment=size) for address in addresses]
        return [arith.select(exists, value, reducer.neutral()) for value in values]

    def add(start: Int, totals: list[Value]) -> list[Value]:
        terms = [read(start + share + turn * sharers) for turn in range(at_once)]
        return [reducer.fold(each) for each in zip(totals, *terms, strict=True)]

    neutral = [reducer.neutral()] * len(points)
    totals = loop(
        Int(0), slots.where(has_elements, 0), Int(sharers * at_once), neutral, add
    ).results
    return [Fragment(layout, [reducer.across_lanes(total, sum(copies)) for total in totals])]
