"""Partial results in the workspace: those of a reduction's tiles, and those of a tile's K slices.

Of a K slice's, a thread reads back just what the same thread of a peer wrote.
"""

from __future__ import annotations

import math
from dataclasses import replace

from mlir.dialects import arith, llvm

from gemmc.dialect.hardware.layouts import CELL_BYTES, COLUMN, ROW, WORD_BYTES, copies_in
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import dtype_of_value, element_of, shape_of
from gemmc.dialect.ir.index_builder import Int, both, i32
from gemmc.dialect.ir.scf_builder import branch, loop
from gemmc.dialect.ir.types import register_layout
from gemmc.dialect.ops.grid_reduce import Accumulate, Chunk, GridReduce, Partials
from gemmc.dialect.ops.split_k import Arrive, PartialSums, PutPartial, SplitKReduce
from gemmc.lowering.core import inline_ptx
from gemmc.lowering.core.fragments import Fragment, reinterpret, run_type, unpack
from gemmc.lowering.core.memory import GLOBAL_SPACE, GlobalTensor, advance, pointer_type
from gemmc.lowering.core.state import State, rolled_loop, rule, uniform
from gemmc.lowering.core.workspace import Bounds, Cut, width_of
from gemmc.lowering.epilogue.tile_reduce import Reducer, bits_in
from gemmc.lowering.launch.grid import chunks_beside, current_chunk, host_expression
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.format.expressions import names_in

# A thread waits once for this many loads.
_LOADS_IN_FLIGHT = 64
# A thread loads up to this many bytes before it adds them, as each round trip to L2 is slow.
_BYTES_IN_FLIGHT = 256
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
    many = max(1, _LOADS_IN_FLIGHT // len(points))

    def read(partial: Int) -> list[Value]:
        exists, matrix = partial < count, first + partial.min(count - 1)
        addresses = (source.address([matrix, *point], size) for point in points)
        values = [llvm.load(reducer.type, address, alignment=size) for address in addresses]
        return [arith.select(exists, value, reducer.neutral()) for value in values]

    def add(at_once: int, start: Int, stop: Int, totals: list[Value]) -> list[Value]:
        def add_batch(first: Int, totals: list[Value]) -> list[Value]:
            terms = [read(first + own_turn + turn * readers) for turn in range(at_once)]
            return [reducer.fold(each) for each in zip(totals, *terms, strict=True)]

        return list(loop(start, stop, Int(readers * at_once), totals, add_batch).results)

    # Large batches wait least often, but a few partials should not pay for a whole one.
    totals, start = [reducer.neutral()] * len(points), Int(0)
    stop = count.where(has_elements, 0)
    if many > _MOST_PARTIALS_AT_ONCE:
        start = stop - stop % (readers * many)
        totals = add(many, Int(0), start, totals)
    totals = add(min(many, _MOST_PARTIALS_AT_ONCE), start, stop, totals)
    return [Fragment(layout, [reducer.across_lanes(total, sum(copies)) for total in totals])]


@rule(PartialSums.OPERATION_NAME)
def _partial_sums(op: PartialSums, state: State) -> list[GlobalTensor]:
    count, size = host_expression(op.count, op, state), str(shape_of(op.result)[-1])
    address = state.parameters.workspace(PartialSums, f"{count} * {size}")
    return [GlobalTensor(state.parameters, DTYPES["i8"], address, (count, size), (size, "1"))]


class _Accesses:
    """A thread's part of a tile, in accesses that are neighbours from thread to thread."""

    def __init__(self, op: PutPartial | SplitKReduce, state: State) -> None:
        self._state, self._op = state, op
        self.dtype = dtype_of_value(op.tile)
        self.fragment: Fragment = state[op.tile]
        self.bytes = len(self.fragment.layout.offsets) * self.dtype.bytes
        self.width = math.gcd(self.bytes, CELL_BYTES)
        self.run = self.width // self.dtype.bytes

    def addresses(self, partial: Int) -> list[Value]:
        threads = self._state.threads
        own = threads.index * self.width + self._op.offset
        start = self._state[self._op.partials].address([partial, own], self.width)
        return [advance(start, at * threads.count) for at in range(0, self.bytes, self.width)]


@rule(PutPartial.OPERATION_NAME)
def _put_partial(op: PutPartial, state: State) -> None:
    accesses = _Accesses(op, state)
    values = accesses.fragment.packed(accesses.run)
    for value, address in zip(values, accesses.addresses(state.integer(op.partial)), strict=True):
        llvm.store(value, address, alignment=accesses.width)


@rule(Arrive.OPERATION_NAME)
def _arrive(op: Arrive, state: State) -> list[Value]:
    """One thread's release and acquire cover its consumer group, by the barriers around them."""
    counters = state.parameters.scalar("pointer", "counters", pointer_type(GLOBAL_SPACE))
    last = state.integer(op.count) - 1

    def count() -> list[Value]:
        counter = advance(counters, state.integer(op.counter) * WORD_BYTES)
        return [inline_ptx.count_arrival(counter, last.value)]

    state.threads.sync()
    (before,) = branch(state.threads.index.equals(0), [i32()], count, lambda: [Int(-1).value])
    is_last = state.threads.sync_any(last.equals(Int(before)))
    return [uniform(Int(1).where(is_last, 0)) > 0]


@rule(SplitKReduce.OPERATION_NAME)
def _splitk_reduce(op: SplitKReduce, state: State) -> list[Fragment]:
    """The first two terms commute, so their owners start from their registers and not from zero."""
    accesses = _Accesses(op, state)
    first, index, count = map(state.integer, (op.first, op.index, op.count))
    own = list(accesses.fragment.elements())
    element, is_float = own[0].type, accesses.dtype.kind == "float"
    zero = arith.constant(element, 0.0 if is_float else 0)
    add = arith.addf if is_float else arith.addi
    keeps_own = index < 2
    terms, skipped = count - Int(1).where(keeps_own, 0), index.where(keeps_own, count)
    batch = min(max(1, _BYTES_IN_FLIGHT // accesses.bytes), _MOST_PARTIALS_AT_ONCE)

    def load(term: Int) -> list[Value]:
        partial = first + term + Int(0).where(term < skipped, 1)
        exists = term < terms if batch > 1 else None
        addresses = accesses.addresses(partial)
        words = [inline_ptx.load_global(a, exists, accesses.width, ".cg") for a in addresses]
        vectors = [reinterpret(word, run_type(element, accesses.run)) for word in words]
        return [value for vector in vectors for value in unpack(vector, accesses.run)]

    def add_batch(term: Int, sums: list[Value]) -> list[Value]:
        for loaded in [load(term + later) for later in range(batch)]:
            sums = list(map(add, sums, loaded))
        return sums

    start = [arith.select(keeps_own, value, zero) for value in own]
    sums = rolled_loop(Int(0), terms, Int(batch), start, add_batch).results
    return [Fragment(accesses.fragment.layout, list(sums))]
