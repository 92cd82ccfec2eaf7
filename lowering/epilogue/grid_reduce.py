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
from gemmc.dialect.ops.grid_reduce import Accumulate, Chunk, GridReduce, Partials
from gemmc.lowering.core.fragments import Fragment
from gemmc.lowering.core.memory import GlobalTensor
from gemmc.lowering.core.state import State, rule
from gemmc.lowering.core.workspace import Bounds, Cut, width_of
from gemmc.lowering.epilogue.tile_reduce import Reducer, bits_in
from gemmc.lowering.launch.grid import chunks_beside, current_chunk, host_expression
from gemmc.runtime.format.expressions import names_in

# A thread waits once for this many loads.
_LOADS_IN_FLIGHT = 32
_MOST_PARTIALS_AT_ONCE = 8


@rule(Partials.OPERATION_NAME)
def _partials(op: Partials, state: State) -> list[GlobalTensor]:
    dtype, chunks = dtype_of_value(op.result), chunks_beside(op)
    batches, most, rows, columns = (host_expression(size, op, state) for size in op.operands)

    def count_if(widths: dict[Value, str]) -> str:
        return host_expression(op.count, op, state, widths)

    def bytes_of(count: str) -> str:
        return f"{batches} * {count} * {rows} * {columns} * {dtype.bytes}"

    count = count_if(current_chunk(op))
    least = count_if({chunk.width: _cut(chunk, state).narrowest for chunk in chunks})
    axes = frozenset(chunk.axis for chunk in chunks if width_of(chunk.axis) in names_in(count))
    bounds = Bounds(bytes_of(most), bytes_of(least), axes)
    address = state.parameters.workspace((Partials, op.number), bytes_of(count), bounds)
    sizes, strides = (
        (f"({batches} * {count})", rows, columns),
        (f"{rows} * {columns}", columns, "1"),
    )
    return [GlobalTensor(state.parameters, dtype, address, sizes, strides)]


@rule(Chunk.OPERATION_NAME)
def _chunk(op: Chunk, state: State) -> list[Value]:
    if op not in chunks_beside(op):
        raise op.error("must lie ahead of the loop over tiles; run gemm-split-launches first")
    state.parameters.cut(op.axis, _cut(op, state))
    known = current_chunk(op)
    return [state.parameters.scalar("i32", known[result], i32()) for result in op.results]


def _cut(chunk: Chunk, state: State) -> Cut:
    return Cut(host_expression(chunk.count, chunk, state), chunk.unit)


@rule(Accumulate.OPERATION_NAME)
def _accumulate(op: Accumulate, state: State) -> list[GlobalTensor]:
    return [replace(state[op.source], accumulates=(op.kind, state[op.condition]))]


@rule(GridReduce.OPERATION_NAME)
def _grid_reduce(op: GridReduce, state: State) -> list[Fragment]:
    """Lanes that hold the same elements take the partials in turn, then reduce their totals."""
    layout, reducer = register_layout(op.result), Reducer(op.kind, element_of(op.result))
    source: GlobalTensor = state[op.source]
    size, count = source.dtype.bytes, state.integer(op.count)
    first = state.integer(op.batch) * state.integer(op.partials.count)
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
    own_turn = sum(
        (state.threads.lane // bit % 2 * (1 << place) for place, bit in enumerate(copies)), Int(0)
    )
    readers = 1 << len(copies)
    at_once = max(1, min(_LOADS_IN_FLIGHT // len(points), _MOST_PARTIALS_AT_ONCE))

    def read(partial: Int) -> list[Value]:
        exists, matrix = partial < count, first + partial.min(count - 1)
        addresses = (source.address([matrix, *point], size) for point in points)
        values = [llvm.load(reducer.type, address, alignment=size) for address in addresses]
        return [arith.select(exists, value, reducer.neutral()) for value in values]

    def add(start: Int, totals: list[Value]) -> list[Value]:
        terms = [read(start + own_turn + turn * readers) for turn in range(at_once)]
        return [reducer.fold(each) for each in zip(totals, *terms, strict=True)]

    neutral = [reducer.neutral()] * len(points)
    totals = loop(
        Int(0), count.where(has_elements, 0), Int(readers * at_once), neutral, add
    ).results
    return [Fragment(layout, [reducer.across_lanes(total, sum(copies)) for total in totals])]
