"""The subtiles of the accumulator that one warp holds, and the epilogue's work on each.

A value has one *piece* for each subtile. Where its windows are larger than a subtile, the subtiles
within a window share one piece.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from functools import reduce
from typing import Any, NamedTuple

from mlir import ir

from gemmc.dialect.hardware.copy_kinds import PLAIN
from gemmc.dialect.hardware.layouts import CELL_BYTES, COLUMN, ROW, Point, RegisterLayout
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import dtype_of_value, element_of
from gemmc.dialect.ir.index_builder import Int, both, i32
from gemmc.dialect.ir.scf_builder import when
from gemmc.dialect.ir.types import is_tile, register_layout, tile_shape, tile_type
from gemmc.dialect.ops.grid_reduce import GridReduce
from gemmc.dialect.ops.problem_heads import Exchange
from gemmc.dialect.ops.tile import FIXED, Extent, Load, Range, Store, Subtile, WarpOrigin
from gemmc.dialect.ops.tile_reduce import CtaExchange, CtaReduce, TileReduce, combine
from gemmc.passes.utils.rewriting import recreate

# Storing this many one by one costs less than a trip through shared memory.
_FEW_REGISTERS = 4


def window_in(layout: RegisterLayout, value: Value) -> Point:
    """The accumulator's elements that one of the value's stands for."""
    (rows, columns), (down, across) = layout.shape, tile_shape(value)
    return rows // down, columns // across


def met_warps(layout: RegisterLayout, op: Exchange | TileReduce) -> int:
    """The bits of a warp's number that tell apart the warps whose elements an op joins."""
    if isinstance(op, Exchange):
        return layout.bits_across(op.axis, op.window // 2)[1]
    before, after = (layout.warps_within(window_in(layout, v)) for v in (op.source, op.result))
    return after & ~before


class WarpSubtile(NamedTuple):
    offset: Point
    layout: RegisterLayout


class Piece(NamedTuple):
    """A value's part in a subtile. `offset` counts its own elements, from the warp's first."""

    value: Value
    offset: Point


class Subtiling:
    """How a warp's subtiles of the accumulator cut each value of the epilogue."""

    def __init__(self, layout: RegisterLayout, subtiles: Sequence[WarpSubtile]) -> None:
        self.layout = layout
        self.all = subtiles

    def window(self, value: Value) -> Point:
        return window_in(self.layout, value)

    def piece(self, value: Value, subtile: WarpSubtile) -> Piece:
        (row, column), (height, width) = subtile.offset, self.window(value)
        return Piece(value, (row // height, column // width))

    def piece_layout(self, value: Value, subtile: WarpSubtile) -> RegisterLayout:
        height, width = map(min, self.window(value), subtile.layout.shape)
        return subtile.layout.coarsened((height, width))

    def sharing(self, value: Value, subtile: WarpSubtile) -> list[WarpSubtile]:
        """The subtiles that have the same piece of the value."""
        piece = self.piece(value, subtile)
        return [other for other in self.all if self.piece(value, other) == piece]

    def partner(self, exchange: Exchange, subtile: WarpSubtile) -> WarpSubtile:
        """The subtile with the other halves of this one's windows. It may be in another warp."""
        dim, distance = exchange.axis, exchange.window // 2
        if distance < subtile.layout.shape[dim] or met_warps(self.layout, exchange):
            return subtile
        row, column = subtile.offset
        return subtile._replace(
            offset=(row ^ distance, column) if dim == ROW else (row, column ^ distance)
        )

    def sources(self, op: Exchange | TileReduce, subtile: WarpSubtile) -> list[WarpSubtile]:
        """The subtiles that an op reads before its result has this one's piece."""
        if isinstance(op, Exchange):
            return list({subtile, self.partner(op, subtile)})
        return self.sharing(op.result, subtile)


class SubtileWork(NamedTuple):
    """Ops to run on one subtile, in order. Earlier work may have run some of them."""

    subtile: WarpSubtile
    ops: list[Any]


class _Moment(NamedTuple):
    """When the `subtile` of that number is read, and a `chain` of wide ops has ended."""

    subtile: int
    chain: int = 0


def work_in_order(epilogue: list[Any], subtiling: Subtiling) -> list[SubtileWork]:
    """Orders the stores and the terms of wide ops, each as soon as its operands allow."""
    wide = {op for op in epilogue if _is_wide(op, subtiling)}
    goals: dict[tuple[_Moment, int], list[Any]] = defaultdict(list)
    known: dict[Value, list[_Moment]] = {}
    at_once = [_Moment(index) for index in range(len(subtiling.all))]
    for op in epilogue:
        operands = (known.get(value, at_once) for value in op.operands)
        ready = [max(moments) for moments in zip(at_once, *operands, strict=True)]
        if op in wide or isinstance(op, Store):
            for index, moment in enumerate(ready):
                goals[moment, index].append(op)
        if op in wide:
            by_subtile = dict(zip(subtiling.all, ready, strict=True))
            last = (max(map(by_subtile.__getitem__, subtiling.sources(op, w))) for w in by_subtile)
            ready = [moment._replace(chain=moment.chain + 1) for moment in last]
        known.update(dict.fromkeys(op.results, ready))
    return [
        SubtileWork(subtiling.all[index], _needed_for(goals[moment, index], epilogue, wide))
        for moment, index in sorted(goals)
    ]


def _is_wide(op: Any, subtiling: Subtiling) -> bool:
    """Whether it is a reduction or an exchange whose windows span several subtiles."""
    has_windows = isinstance(op, Exchange | TileReduce)
    return has_windows and len(subtiling.sources(op, subtiling.all[0])) > 1


def _needed_for(goals: list[Any], epilogue: list[Any], finished: set[Any]) -> list[Any]:
    """The ops that the goals need, and the loads of any input that they could overwrite."""
    stores = [(op.dims, op.tile.type) for op in goals if isinstance(op, Store)]
    needed = {op for op in epilogue if isinstance(op, Load) and (op.dims, op.result.type) in stores}
    needed.update(goals)
    for op in reversed(epilogue):
        if op in needed:
            needed.update(v.owner for v in op.operands if is_tile(v) and v.owner not in finished)
    return [op for op in epilogue if op in needed]


class SubtileEmitter:
    """Copies an epilogue's ops, once for each piece. `scratch` serves ops across warps."""

    def __init__(self, subtiling: Subtiling, origin: WarpOrigin, scratch: Value | None) -> None:
        self._subtiling = subtiling
        self._origin = (Int(origin.row), Int(origin.column))
        self._scratch = scratch
        self._pieces: dict[Piece, Value] = {}
        self._vectors: dict[object, Value] = {}
        self._running: dict[Piece, list[Value]] = {}
        self._done: set[tuple[Any, Point]] = set()

    def piece(self, value: Value, subtile: WarpSubtile) -> Value:
        return self._pieces[self._subtiling.piece(value, subtile)]

    def take(self, accumulators: Iterable[Value], subtile: WarpSubtile) -> None:
        for value in accumulators:
            if (piece := self._subtiling.piece(value, subtile)) not in self._pieces:
                part = Subtile.emit([value], [self._type(value, subtile)], offset=subtile.offset)
                self._pieces[piece] = part.result

    def emit(self, ops: Iterable[Any], subtile: WarpSubtile) -> None:
        for op in ops:
            subject = op.operands[0] if isinstance(op, (Store, TileReduce)) else op.results[0]
            if (task := (op, self._subtiling.piece(subject, subtile).offset)) in self._done:
                continue
            self._done.add(task)
            with op.location:
                self._emit(op, subtile)

    def _emit(self, op: Any, subtile: WarpSubtile) -> None:
        if isinstance(op, Store):
            self._store(op, subtile)
        elif isinstance(op, TileReduce):
            self._reduce(op, subtile)
        elif isinstance(op, Exchange):
            self._exchange(op, subtile)
        else:
            copies = [self._load(op, subtile)] if isinstance(op, Load) else self._copy(op, subtile)
            pieces = (self._subtiling.piece(result, subtile) for result in op.results)
            self._pieces.update(zip(pieces, copies, strict=True))

    def _load(self, load: Load, subtile: WarpSubtile) -> Value:
        """Loads a piece. Subtiles share a vector along the dimension that it does not have."""
        offset = self._subtiling.piece(load.result, subtile).offset
        key = (load, subtile.layout, *(offset[dim] for dim in load.dims if dim != FIXED))
        if key not in self._vectors:
            (self._vectors[key],) = self._copy(load, subtile)
        return self._vectors[key]

    def _store(self, store: Store, subtile: WarpSubtile) -> None:
        """Stores a piece. Of the warps that hold an element, the first stores it."""
        window, layout = self._subtiling.window(store.tile), self._subtiling.layout
        shared = [dim for dim in (ROW, COLUMN) if window[dim] > layout.warp_extent(dim)]
        firsts = [(self._origin[dim] % window[dim]).equals(0) for dim in shared]
        attributes = {name: store.attributes[name] for name in store.attributes}
        has_runs = not shared and store.dims[-1:] != () and window[store.dims[-1]] == 1
        if store.direct and has_runs and len(self._subtiling.all) == 1:
            attributes["via"] = PLAIN  # A sweep's threads hold runs, and store them whole.
        elif shared or not _is_worth_staging(store, self.piece(store.tile, subtile), window):
            attributes |= {"direct": True, "via": PLAIN, "width": dtype_of_value(store.tile).bytes}
        with when(reduce(both, firsts)) if firsts else nullcontext():
            operands = self._operands(store, store.tile, subtile)
            if attributes.pop("early", None) is not None:
                dim = store.dims.index(store.early)
                operands[2 + dim] = _past_end_if_negative(Int(operands[2 + dim]), operands[1], dim)
            Store.emit(operands, **attributes)

    def _reduce(self, reduction: TileReduce, subtile: WarpSubtile) -> None:
        """Adds a piece of the source to its windows. The last one completes them."""
        subtiling = self._subtiling
        ends = (
            (Int(end) - self._shifted(Int(0), reduction.source, dim, subtile)).value
            for end, dim in zip(reduction.ends, reduction.dims, strict=True)
        )
        operands = [self.piece(reduction.source, subtile), *ends]
        (total,) = recreate(reduction, operands, [self._type(reduction.result, subtile)])
        piece = subtiling.piece(reduction.result, subtile)
        if earlier := self._running.setdefault(piece, []):
            total = combine(reduction.kind, earlier[-1], total)
        earlier.append(total)
        sources = {
            subtiling.piece(reduction.source, w)
            for w in subtiling.sharing(reduction.result, subtile)
        }
        if len(earlier) == len(sources):
            if warps := met_warps(subtiling.layout, reduction):
                assert self._scratch is not None
                across = CtaReduce.emit(
                    [total, self._scratch], [total.type], kind=reduction.kind, warps=warps
                )
                total = across.result
            self._pieces[piece] = total

    def _exchange(self, exchange: Exchange, subtile: WarpSubtile) -> None:
        """Gives a piece of the source to the subtile in which it ends up."""
        subtiling, piece = self._subtiling, self.piece(exchange.source, subtile)
        partner = subtiling.partner(exchange, subtile)
        if warps := met_warps(subtiling.layout, exchange):
            assert self._scratch is not None
            piece = CtaExchange.emit([piece, self._scratch], [piece.type], warps=warps).result
        elif partner == subtile:
            (piece,) = self._copy(exchange, subtile)
        self._pieces[subtiling.piece(exchange.result, partner)] = piece

    def _copy(self, op: Any, subtile: WarpSubtile) -> list[Value]:
        types = [self._type(result, subtile) for result in op.results]
        return recreate(op, self._operands(op, op.results[0], subtile), types)

    def _operands(self, op: Any, tile: Value, subtile: WarpSubtile) -> list[Value]:
        """An op's operands, with pieces for tiles, and indices that place the piece of `tile`."""
        operands = [self.piece(v, subtile) if is_tile(v) else v for v in op.operands]
        dims = _indexed_dims(op)
        for place, dim in enumerate(dims, len(operands) - len(dims)):
            if dim != FIXED:
                operands[place] = self._shifted(Int(operands[place]), tile, dim, subtile).value
        return operands

    def _shifted(self, start: Int, value: Value, dim: int, subtile: WarpSubtile) -> Int:
        size = self._subtiling.window(value)[dim]
        if size == self._subtiling.layout.shape[dim]:
            return start
        return start + self._origin[dim] // size + subtile.offset[dim] // size

    def _type(self, value: Value, subtile: WarpSubtile) -> ir.Type:
        layout = self._subtiling.piece_layout(value, subtile)
        return tile_type(layout.shape, element_of(value), layout)


def _past_end_if_negative(index: Int, destination: Value, dim: int) -> Value:
    """TMA takes no negative index for a store. Past the end it drops one, which still counts."""
    extent = Int(Extent.emit([destination], [i32()], dim=dim).result)
    return index.where(index > -1, extent.ceildiv(CELL_BYTES) * CELL_BYTES).value


def _indexed_dims(op: Any) -> tuple[int, ...]:
    """The tile dimension along which each of the op's last operands counts."""
    if isinstance(op, (Load, Store)):
        return op.dims
    if isinstance(op, Range):
        return (op.dim,)
    return (ROW, COLUMN) if isinstance(op, GridReduce) else ()


def _is_worth_staging(store: Store, piece: Value, window: Point) -> bool:
    """Whether a piece's row fills a sector of memory, and a thread's run lies in one cell."""
    if store.direct or set(store.dims[-2:]) != {ROW, COLUMN}:
        return False
    layout, along, size = register_layout(piece), store.dims[-1], dtype_of_value(piece).bytes
    return window == (1, 1) or (
        len(layout.offsets) > _FEW_REGISTERS
        and layout.shape[along] * size >= 2 * CELL_BYTES
        and layout.run_length(along) * size <= CELL_BYTES
    )
