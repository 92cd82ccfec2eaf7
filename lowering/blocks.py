"""Ops on the blocks of a warp's tile. The layout says which registers and lanes share a block."""

from __future__ import annotations

from collections import defaultdict
from functools import reduce

from mlir.dialects import arith, llvm, nvvm

from gemmc.dialect.block_ops import Meet, Pick, Pool, Repeat, block_between
from gemmc.dialect.definition import Value
from gemmc.dialect.elements import dtype_of_value, element_of, shape_of
from gemmc.dialect.integers import Int, both
from gemmc.dialect.layouts import COLUMN, ROW, Point, RegisterLayout, copies_in, offset_of
from gemmc.dialect.structure import branch, when
from gemmc.dialect.targets import WARP_SIZE
from gemmc.dialect.tile_types import register_layout
from gemmc.lowering.fragments import Fragment
from gemmc.lowering.memory import advance
from gemmc.lowering.reducing import Reducer, bits_in, from_lane
from gemmc.lowering.state import State, rule


@rule(Repeat.OPERATION_NAME)
def _repeat(op: Repeat, state: State) -> list[Fragment]:
    source, layout = state[op.source], register_layout(op.result)
    elements, block = source.elements(), block_between(op.result, op.source)
    registers = (source.layout.register_at[_block_of(offset, block)] for offset in layout.offsets)
    return [Fragment(layout, [elements[register] for register in registers])]


@rule(Pick.OPERATION_NAME)
def _pick(op: Pick, state: State) -> list[Fragment]:
    source, layout = state[op.source], register_layout(op.result)
    block, elements = block_between(op.source, op.result), source.elements()
    lane, (row, column) = _holder(source.layout, (op.offset[ROW], op.offset[COLUMN]))
    offsets = ((r * block[ROW] + row, c * block[COLUMN] + column) for r, c in layout.offsets)
    picked = [elements[source.layout.register_at[offset]] for offset in offsets]
    if lanes := source.layout.lanes_within(block):
        holder = state.threads.lane & ~lanes | lane
        sent = {v: from_lane(v, nvvm.ShflKind.idx, holder) for v in dict.fromkeys(picked)}
        picked = [sent[value] for value in picked]
    return [Fragment(layout, picked)]


def _holder(layout: RegisterLayout, point: Point) -> tuple[int, Point]:
    """The first lane that holds an element, and the offset of its register."""
    lanes = (offset_of(layout.lane, lane) for lane in range(WARP_SIZE))
    offsets = ((point[ROW] - row, point[COLUMN] - column) for row, column in lanes)
    return next(found for found in enumerate(offsets) if found[1] in layout.register_at)


@rule(Pool.OPERATION_NAME)
def _pool(op: Pool, state: State) -> list[Fragment]:
    source, layout = state[op.source], register_layout(op.result)
    block, reducer = block_between(op.source, op.result), Reducer(op.kind, element_of(op.result))
    if source.layout.warps_within(block):
        raise op.error("spans several warps; run gemm-split-epilogue first")
    members: dict[Point, list[tuple[Point, Value]]] = defaultdict(list)
    for offset, element in zip(source.layout.offsets, source.elements(), strict=True):
        members[_block_of(offset, block)].append((offset, element))
    groups = [members[offset] for offset in layout.offsets]
    ends = dict(zip(op.dims, map(state.integer, op.ends), strict=True))

    def inside() -> list[Value]:
        return [reducer.fold([element for _, element in group]) for group in groups]

    def at_edge() -> list[Value]:
        own, neutral = state.threads.origin_in(source.layout), reducer.neutral()
        left = {dim: end - own[dim] for dim, end in ends.items()}

        def masked(offset: Point, element: Value) -> Value:
            exists = reduce(both, (count > offset[dim] for dim, count in left.items()))
            chosen: Value = arith.select(exists, element, neutral)
            return chosen

        return [reducer.fold([masked(*member) for member in group]) for group in groups]

    if ends:
        fits = reduce(both, (Int(source.layout.shape[dim]) <= end for dim, end in ends.items()))
        folded = branch(fits, [reducer.type] * len(groups), inside, at_edge)
    else:
        folded = inside()
    lanes = source.layout.lanes_within(block)
    return [Fragment(layout, [reducer.across_lanes(value, lanes) for value in folded])]


@rule(Meet.OPERATION_NAME)
def _meet(op: Meet, state: State) -> list[Fragment]:
    source, threads = state[op.source], state.threads
    layout, size = source.layout, dtype_of_value(op.source).bytes
    reducer, room = Reducer(op.kind, element_of(op.result)), shape_of(op.scratch)[-1]
    own_row, own_column = threads.origin_in(layout)
    own = (own_row * layout.shape[COLUMN] + own_column) * size + state[op.scratch]
    places = [(row * layout.shape[COLUMN] + column) * size for row, column in layout.offsets]

    # The first barrier lets the readers of the last meeting finish.
    state.sync_team()
    with when((threads.lane & copies_in(layout.lane)).equals(0)):
        start = advance(state.shared, threads.storing_warp * room + own)
        for place, element in zip(places, source.elements(), strict=True):
            llvm.store(element, advance(start, place), alignment=size)
    state.sync_team()

    first = advance(state.shared, (threads.storing_warp & ~op.warps) * room + own)
    peers = [0]
    for bit in bits_in(op.warps):
        peers += [peer + bit for peer in peers]

    def total(place: int) -> Value:
        addresses = (advance(first, peer * room + place) for peer in peers)
        return reducer.fold([llvm.load(reducer.type, at, alignment=size) for at in addresses])

    return [Fragment(layout, list(map(total, places)))]


def _block_of(offset: Point, block: Point) -> Point:
    return offset[ROW] // block[ROW], offset[COLUMN] // block[COLUMN]
