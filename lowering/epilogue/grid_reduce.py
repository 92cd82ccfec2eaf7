"""The workspace's buffers of partial results, and the reading of their totals."""

from __future__ import annotations

from dataclasses import replace

from mlir.dialects import arith, llvm

from gemmc.dialect.hardware.layouts import COLUMN, ROW, copies_in
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import dtype_of_value, element_of
from gemmc.dialect.ir.index_builder import Int, both, i32
from gemmc.dialect.ir.scf_builder import loop
from gemmc.dialect.ir.types import register_layout
from gemmc.dialect.ops.grid_reduce import Accumulate, Band, GridReduce, Partials
from gemmc.lowering.core.chunks import Buffer, Cut, width_of
from gemmc.lowering.core.fragments import Fragment
from gemmc.lowering.core.memory import GlobalTensor
from gemmc.lowering.core.state import State, rule
from gemmc.lowering.epilogue.warp_reduce import Reducer, bits_in
from gemmc.lowering.launch.grid import bands_beside, current_band, host_expression
from gemmc.runtime.format.expressions import names_in

# A thread waits once for this many loads.
_LOADS_IN_FLIGHT = 32
_MOST_SLOTS_AT_ONCE = 8


@rule(Partials.OPERATION_NAME)
def _partials(op: Partials, state: State) -> list[GlobalTensor]:
    dtype, bands = dtype_of_value(op.result), bands_beside(op)
    batches, most, rows, columns = (host_expression(size, op, state) for size in op.operands)

    def slots_if(widths: dict[Value, str]) -> str:
        return host_expression(op.slots, op, state, widths)

    def bytes_of(slots: str) -> str:
        return f"{batches} * {slots} * {rows} * {columns} * {dtype.bytes}"

    slots = slots_if(current_band(op))
    least = slots_if({band.width: _cut(band, state).narrowest for band in bands})
    axes = frozenset(band.axis for band in bands if width_of(band.axis) in names_in(slots))
    range_ = Buffer(bytes_of(most), bytes_of(least), axes)
    address = state.parameters.workspace((Partials, op.number), bytes_of(slots), range_)
    sizes, strides = (
        (f"({batches} * {slots})", rows, columns),
        (f"{rows} * {columns}", columns, "1"),
    )
    return [GlobalTensor(state.parameters, dtype, address, sizes, strides)]


@rule(Band.OPERATION_NAME)
def _band(op: Band, state: State) -> list[Value]:
    if op not in bands_beside(op):
        raise op.error("must lie ahead of the loop over tiles; run gemm-split-launches first")
    state.parameters.cut(op.axis, _cut(op, state))
    known = current_band(op)
    return [state.parameters.scalar("i32", known[result], i32()) for result in op.results]


def _cut(band: Band, state: State) -> Cut:
    return Cut(host_expression(band.count, band, state), band.unit)


@rule(Accumulate.OPERATION_NAME)
def _accumulate(op: Accumulate, state: State) -> list[GlobalTensor]:
    return [replace(state[op.source], accumulates=(op.kind, state[op.condition]))]


@rule(GridReduce.OPERATION_NAME)
def _total(op: GridReduce, state: State) -> list[Fragment]:
    """The lanes that hold the same elements share out the slots, and then meet."""
    layout, reducer = register_layout(op.result), Reducer(op.kind, element_of(op.result))
    source: GlobalTensor = state[op.source]
    size, slots = source.dtype.bytes, state.integer(op.slots)
    first = state.integer(op.batch) * state.integer(op.partials.slots)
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
