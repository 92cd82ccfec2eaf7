"""Ops on the windows of a warp's tile. The layout says which registers and lanes share one."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from mlir import ir
from mlir.dialects import arith, llvm, nvvm

from gemmc.dialect.hardware.layouts import COLUMN, ROW, Point, RegisterLayout, copies_in, offset_of
from gemmc.dialect.hardware.targets import WARP_SIZE
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import dtype_of_value, element_of, shape_of
from gemmc.dialect.ir.index_builder import Int, both, i32, integer_type
from gemmc.dialect.ir.scf_builder import branch, when
from gemmc.dialect.ir.types import register_layout
from gemmc.dialect.ops.problem_heads import Exchange
from gemmc.dialect.ops.tile_reduce import (
    LOG_SUM_EXP,
    MIN,
    SUM,
    CtaExchange,
    CtaReduce,
    Pick,
    Repeat,
    TileReduce,
    fold,
    log_sum_exp,
    window_between,
)
from gemmc.lowering.core.fragments import Fragment, pack, reinterpret, run_type, unpack
from gemmc.lowering.core.memory import advance
from gemmc.lowering.core.scalar import Scalar, constant, width_of
from gemmc.lowering.core.state import State, rule, shuffle
from gemmc.lowering.math import fast_math


@dataclass(frozen=True)
class Reducer:
    kind: str
    type: ir.Type

    def neutral(self) -> Value:
        limit = 2 ** (self.type.width - 1) if isinstance(self.type, ir.IntegerType) else math.inf
        return constant({SUM: 0, MIN: limit - 1}.get(self.kind, -limit), self.type).value

    def fold(self, values: Sequence[Value]) -> Value:
        if self.kind != LOG_SUM_EXP or len(values) == 1 or width_of(self.type) > 32:
            return fold(self.kind, values)
        # The sum is at least 1, and where a term's relative error grows, its size falls faster.
        return log_sum_exp(
            values,
            lambda x: fast_math.approximate_exp(Scalar(x, self.type)).value,
            lambda x: fast_math.log(Scalar(x, self.type)).value,
        )

    def across_lanes(self, value: Value, lanes: int) -> Value:
        """Over the lanes that differ in the bits of `lanes`. Each of them gets the same bits."""
        for bit in bits_in(lanes):
            value = self.fold([value, from_partner(value, bit)])
        return value


def bits_in(mask: int) -> list[int]:
    return [1 << place for place in range(mask.bit_length()) if mask >> place & 1]


def from_partner(value: Value, bit: int) -> Value:
    """From the lane whose number differs in that bit."""
    return from_lane(value, nvvm.ShflKind.bfly, bit)


def from_lane(value: Value, kind: nvvm.ShflKind, lane: Value | int) -> Value:
    """Another lane's value, of any type."""
    width = width_of(value.type)
    if width == 64:
        words = unpack(reinterpret(value, run_type(i32(), 2)), 2)
        return reinterpret(pack([shuffle(Int(w), kind, lane).value for w in words]), value.type)
    bits = reinterpret(value, integer_type(width))
    word = shuffle(Int(bits if width == 32 else llvm.zext(i32(), bits)), kind, lane).value
    return reinterpret(word if width == 32 else llvm.trunc(bits.type, word, 0), value.type)


@rule(Repeat.OPERATION_NAME)
def _repeat(op: Repeat, state: State) -> list[Fragment]:
    source, layout = state[op.source], register_layout(op.result)
    elements, window = source.elements(), window_between(op.result, op.source)
    registers = (source.layout.register_at[_window_of(offset, window)] for offset in layout.offsets)
    return [Fragment(layout, [elements[register] for register in registers])]


@rule(Pick.OPERATION_NAME)
def _pick(op: Pick, state: State) -> list[Fragment]:
    source, layout = state[op.source], register_layout(op.result)
    window, elements = window_between(op.source, op.result), source.elements()
    holder, (row, column) = _holder(source.layout, (op.offset[ROW], op.offset[COLUMN]))
    picked = {
        (r, c): elements[
            source.layout.register_at[r * window[ROW] + row, c * window[COLUMN] + column]
        ]
        for r, c in source.layout.coarsened(window).offsets
    }

    def exchange(bit: int, is_upper: Value, low: Value, high: Value) -> Value:
        """The holder keeps one of the two, and its partner gets the other."""
        if holder & bit:
            return _select(is_upper, high, from_partner(low, bit))
        return _select(is_upper, from_partner(high, bit), low)

    values, lanes = _deal(picked, source.layout, window, layout, exchange, state)
    if lanes:
        lane = state.threads.lane & ~lanes | holder & lanes
        values = [from_lane(value, nvvm.ShflKind.idx, lane.term) for value in values]
    return [Fragment(layout, values)]


def _deal(
    values: dict[Point, Value],
    fine: RegisterLayout,
    window: Point,
    layout: RegisterLayout,
    exchange: Callable[[int, Value, Value, Value], Value],
    state: State,
) -> tuple[list[Value], int]:
    """Takes a lane's own part of each window, and halves them for each bit that `layout` deals.

    Gives the layout's registers, and the bits of the lanes that have yet to be reduced.
    """
    lanes, copied = fine.lanes_within(window), copies_in(fine.coarsened(window).lane)
    for bit in bits_in(copied & ~copies_in(layout.lane)):
        is_upper, step = (state.threads.lane & bit) > 0, offset_of(layout.lane, bit)
        halved = {}
        for (row, column), low in values.items():
            if not (row & step[ROW] or column & step[COLUMN]):
                high = values[row + step[ROW], column + step[COLUMN]]
                halved[row, column] = (
                    exchange(bit, is_upper, low, high)
                    if lanes & bit
                    else _select(is_upper, high, low)
                )
        values, lanes = halved, lanes & ~bit
    return [values[offset] for offset in layout.offsets], lanes


def _select(condition: Value, chosen: Value, otherwise: Value) -> Value:
    result: Value = arith.select(condition, chosen, otherwise)
    return result


def _holder(layout: RegisterLayout, point: Point) -> tuple[int, Point]:
    """The first lane that holds an element, and the offset of its register."""
    lanes = (offset_of(layout.lane, lane) for lane in range(WARP_SIZE))
    offsets = ((point[ROW] - row, point[COLUMN] - column) for row, column in lanes)
    return next(found for found in enumerate(offsets) if found[1] in layout.register_at)


@rule(TileReduce.OPERATION_NAME)
def _tile_reduce(op: TileReduce, state: State) -> list[Fragment]:
    source, layout = state[op.source], register_layout(op.result)
    window, reducer = window_between(op.source, op.result), Reducer(op.kind, element_of(op.result))
    if source.layout.warps_within(window):
        raise op.error("spans several warps; run gemm-split-epilogue first")
    members: dict[Point, list[tuple[Point, Value]]] = defaultdict(list)
    for offset, element in zip(source.layout.offsets, source.elements(), strict=True):
        members[_window_of(offset, window)].append((offset, element))
    groups = members.values()
    ends = dict(zip(op.dims, map(state.integer, op.ends), strict=True))

    def inside() -> list[Value]:
        return [reducer.fold([element for _, element in group]) for group in groups]

    def at_edge() -> list[Value]:
        own, neutral = state.threads.origin_in(source.layout), reducer.neutral()
        left = {dim: end - own[dim] for dim, end in ends.items()}

        def masked(offset: Point, element: Value) -> Value:
            exists = reduce(both, (count > offset[dim] for dim, count in left.items()))
            return _select(exists, element, neutral)

        return [reducer.fold([masked(*member) for member in group]) for group in groups]

    if ends:
        fits = reduce(both, (Int(source.layout.shape[dim]) <= end for dim, end in ends.items()))
        folded = branch(fits, [reducer.type] * len(groups), inside, at_edge)
    else:
        folded = inside()

    def exchange(bit: int, is_upper: Value, low: Value, high: Value) -> Value:
        kept, given = _select(is_upper, high, low), _select(is_upper, low, high)
        return reducer.fold([kept, from_partner(given, bit)])

    parts = dict(zip(members, folded, strict=True))
    values, lanes = _deal(parts, source.layout, window, layout, exchange, state)
    return [Fragment(layout, [reducer.across_lanes(value, lanes) for value in values])]


@rule(CtaReduce.OPERATION_NAME)
def _cta_reduce(op: CtaReduce, state: State) -> list[Fragment]:
    source, threads = state[op.source], state.threads
    layout, size = source.layout, dtype_of_value(op.source).bytes
    reducer, room = Reducer(op.kind, element_of(op.result)), shape_of(op.scratch)[-1]
    own_row, own_column = threads.origin_in(layout)
    own = (own_row * layout.shape[COLUMN] + own_column) * size + state[op.scratch]
    places = [(row * layout.shape[COLUMN] + column) * size for row, column in layout.offsets]

    # The first barrier lets the readers of the last reduction finish.
    state.threads.sync()
    with when((threads.lane & copies_in(layout.lane)).equals(0)):
        start = advance(state.shared, threads.role_warp * room + own)
        for place, element in zip(places, source.elements(), strict=True):
            llvm.store(element, advance(start, place), alignment=size)
    state.threads.sync()

    first = advance(state.shared, (threads.role_warp & ~op.warps) * room + own)
    peers = [0]
    for bit in bits_in(op.warps):
        peers += [peer + bit for peer in peers]

    def total(place: int) -> Value:
        addresses = (advance(first, peer * room + place) for peer in peers)
        return reducer.fold([llvm.load(reducer.type, at, alignment=size) for at in addresses])

    return [Fragment(layout, list(map(total, places)))]


@rule(Exchange.OPERATION_NAME)
def _exchange(op: Exchange, state: State) -> list[Fragment]:
    layout, elements, distance = (
        register_layout(op.result),
        state[op.source].elements(),
        op.window // 2,
    )
    lane, warp = layout.bits_across(op.axis, distance)
    if warp:
        raise op.error("spans several warps; run gemm-split-epilogue first")
    if lane:
        return [Fragment(layout, [from_partner(element, lane) for element in elements])]
    row, column = (distance, 0) if op.axis == ROW else (0, distance)
    registers = (layout.register_at[r ^ row, c ^ column] for r, c in layout.offsets)
    return [Fragment(layout, [elements[register] for register in registers])]


@rule(CtaExchange.OPERATION_NAME)
def _cta_exchange(op: CtaExchange, state: State) -> list[Fragment]:
    """A lane meets the same lane of the other warp, so each has its own run of the scratch."""
    source, threads, room = state[op.source], state.threads, shape_of(op.scratch)[-1]
    width = room // WARP_SIZE
    run = math.gcd(len(source.layout.offsets), width // dtype_of_value(op.source).bytes)
    own, theirs = (
        advance(state.shared, warp * room + threads.lane * width + state[op.scratch])
        for warp in (threads.role_warp, threads.role_warp ^ op.warps)
    )
    runs = []
    for values in source.packed(run):
        # The first barrier lets the readers of the last turn finish.
        threads.sync()
        llvm.store(values, own, alignment=width)
        threads.sync()
        runs.append(llvm.load(values.type, theirs, alignment=width))
    return [Fragment(source.layout, runs, run)]


def _window_of(offset: Point, window: Point) -> Point:
    return offset[ROW] // window[ROW], offset[COLUMN] // window[COLUMN]
