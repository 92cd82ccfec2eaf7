"""Views of parts of tensors, and the list of groups with the launch that writes it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from itertools import accumulate, pairwise

from mlir.dialects import llvm, math, nvvm

from gemmc.dialect.hardware.layouts import CELL_BYTES, WORD_BYTES
from gemmc.dialect.hardware.targets import WARP_SIZE
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.index_builder import Int, i32, integer_type
from gemmc.dialect.ir.scf_builder import when
from gemmc.dialect.ir.types import is_tile
from gemmc.dialect.ops.group_table import (
    ENTRY_WORDS,
    Clip,
    CountEntries,
    FindEntry,
    ListGroups,
    Part,
    ReadEntry,
    UsedRows,
)
from gemmc.lowering.core import inline_ptx
from gemmc.lowering.core.fragments import Fragment, pack, reinterpret, unpack
from gemmc.lowering.core.memory import GlobalTensor, advance
from gemmc.lowering.core.state import State, launch_before, rolled_loop, rule, shuffle, uniform
from gemmc.runtime.dtypes import DTYPES

# The word of an entry that holds its group's end.
_END = 2
_GROUPS_PER_LANE = 4


@rule(Part.OPERATION_NAME)
def _part(op: Part, state: State) -> list[GlobalTensor]:
    return [state[op.source].part(op.dim, op.part, op.parts)]


@rule(Clip.OPERATION_NAME)
def _clip(op: Clip, state: State) -> list[GlobalTensor]:
    return [replace(state[op.source], clip=(op.dim, state.integer(op.end)))]


@rule(UsedRows.OPERATION_NAME)
def _used_rows(op: UsedRows, state: State) -> None:
    """A hint that no pass has taken."""


@rule(ListGroups.OPERATION_NAME)
def entries_of(op: ListGroups, state: State) -> list[GlobalTensor]:
    """It lies in the workspace, after one more entry that holds the count and a counter."""
    bound = f"({state[op.ends].sizes[0]} + 1)"
    if op.height:
        extent = f"{state[op.source].sizes[op.dim]} * {op.per_element}"
        bound = f"({bound} + {extent} // {op.height})"
    address = state.parameters.workspace(op.result, f"({bound} + 1) * {CELL_BYTES}")
    sizes, strides = (bound, str(ENTRY_WORDS)), (str(ENTRY_WORDS), "1")
    first = f"{address} + {CELL_BYTES}"
    return [GlobalTensor(state.parameters, DTYPES["i32"], first, sizes, strides)]


def _entry(entries: GlobalTensor, index: Int) -> Value:
    return entries.address([index, Int(0)], CELL_BYTES)


def _count(entries: GlobalTensor) -> Value:
    return advance(_entry(entries, Int(0)), -CELL_BYTES)


def tile_counter(entries: GlobalTensor) -> Value:
    """It counts the work tiles that have been claimed."""
    return advance(_count(entries), WORD_BYTES)


@rule(CountEntries.OPERATION_NAME)
def _count_entries(op: CountEntries, state: State) -> list[Value]:
    return [uniform(Int(llvm.load(i32(), _count(state[op.entries]), alignment=WORD_BYTES))).value]


@rule(ReadEntry.OPERATION_NAME)
def _read_entry(op: ReadEntry, state: State) -> list[Value]:
    return [uniform(word).value for word in read_entry(state[op.entries], state.integer(op.index))]


def read_entry(entries: GlobalTensor, index: Int) -> list[Int]:
    """Its group, its start and its group's end."""
    address = _entry(entries, index)
    words = llvm.load(inline_ptx.access_type(CELL_BYTES), address, alignment=CELL_BYTES)
    return list(map(Int, unpack(words, _END + 1)))


@rule(FindEntry.OPERATION_NAME)
def _find_entry(op: FindEntry, state: State) -> list[Value | Fragment]:
    entries, index = state[op.entries], state[op.index]
    if not is_tile(op.index):
        return [uniform(Int(_search(entries, [index])[index])).value]
    elements = index.elements()
    found = _search(entries, list(dict.fromkeys(elements)))
    return [Fragment(index.layout, [found[element] for element in elements])]


def _search(entries: GlobalTensor, indices: list[Value]) -> dict[Value, Value]:
    """Binary searches, side by side so that their loads overlap. Each round settles one bit."""
    last = entries.size(0) - 1
    bits = Int(32) - Int(math.ctlz(last.value))

    def settle(round_: Int, passed: list[Value]) -> list[Value]:
        run = Int(1) << bits - 1 - round_

        def further(count: Int, index: Int) -> Value:
            tried = (count + run).min(last)
            address = entries.address([tried - 1, Int(_END)], WORD_BYTES)
            end = Int(llvm.load(i32(), address, alignment=WORD_BYTES))
            return tried.where(end <= index, count).value

        return list(map(further, map(Int, passed), map(Int, indices)))

    found = rolled_loop(Int(0), bits, Int(1), [Int(0).value] * len(indices), settle).results
    return dict(zip(indices, found, strict=True))


@launch_before(ListGroups, "groups", WARP_SIZE)
def _write_list(op: ListGroups, state: State) -> str:
    """One warp does this. Each lane takes a few neighbouring groups, whose loads overlap."""
    ends, (entries,), lane = state[op.ends], entries_of(op, state), state.threads.lane
    groups, extent = ends.size(0), state[op.source].size(op.dim, op.per_element)

    def write(index: Int, *fields: Int) -> None:
        words = pack([field.value for field in (*fields, Int(0))])
        llvm.store(words, _entry(entries, index), alignment=CELL_BYTES)

    def entry_count(start: Int, end: Int) -> Int:
        if op.height:
            return (end - start).ceildiv(op.height)
        return Int(1).where(start < end, 0) if op.compact else Int(1)

    def write_group(first: Int, count: Int, group: Int, start: Int, end: Int) -> None:
        def write_run(run: Int, _: list[Value]) -> None:
            write(first + run, group, start + run * (op.height or 0), end)

        rolled_loop(Int(0), count, Int(1), [], write_run)

    def list_some(first_group: Int, carried: list[Value]) -> list[Value]:
        last_end, listed = map(Int, carried)
        own = [first_group + lane * _GROUPS_PER_LANE + step for step in range(_GROUPS_PER_LANE)]
        # A load past the last end gives 0, so that group is empty.
        given = [_read_end(ends, group, group < groups) for group in own]
        bounds = _running(last_end, [end.min(extent) for end in given], Int.max, lane)
        spans = list(pairwise(bounds))
        counts = [
            entry_count(*span).where(g < groups, 0) for g, span in zip(own, spans, strict=True)
        ]
        places = _running(listed, counts, Int.__add__, lane)
        for first, count, group, span in zip(places, counts, own, spans, strict=False):
            write_group(first, count, group, *span)
        return [shuffle(x[-1], nvvm.ShflKind.idx, WARP_SIZE - 1).value for x in (bounds, places)]

    zeros, step = [Int(0).value] * 2, Int(WARP_SIZE * _GROUPS_PER_LANE)
    last_end, listed = map(Int, rolled_loop(Int(0), groups, step, zeros, list_some).results)
    total = listed + entry_count(last_end, extent)

    def write_rest(index: Int, _: list[Value]) -> None:
        start = last_end + (index - listed) * (op.height or 0)
        write(index, groups, start.where(index < total, extent), extent)

    rolled_loop(listed + lane, entries.size(0), Int(WARP_SIZE), [], write_rest)
    with when(lane.equals(0)):
        llvm.store(total.value, _count(entries), alignment=WORD_BYTES)
        llvm.store(Int(0).value, tile_counter(entries), alignment=WORD_BYTES)
    return "1"


def _read_end(ends: GlobalTensor, group: Int, exists: Value) -> Int:
    """An i64 saturates, since it is clamped to the extent in any case."""
    size = ends.dtype.bytes
    words = inline_ptx.load_global(ends.address([group], size), exists, size)
    if size == WORD_BYTES:
        return Int(words)
    return Int(reinterpret(words, integer_type(64)), 64).max(0).min(2**31 - 1).narrow(32)


def _running(
    first: Int, values: list[Int], combine: Callable[[Int, Int], Int], lane: Int
) -> list[Int]:
    """The total of `first` and all lanes' values: before this lane's, and after each of them."""
    total = reduce(combine, values)
    for level in range(WARP_SIZE.bit_length() - 1):
        earlier = shuffle(total, nvvm.ShflKind.up, 1 << level)
        total = total.where(lane < 1 << level, combine(total, earlier))
    before = combine(first, shuffle(total, nvvm.ShflKind.up, 1)).where(lane > 0, first)
    return list(accumulate(values, combine, initial=before))
