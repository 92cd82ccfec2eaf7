"""Copies an epilogue's ops for one window at a time."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import nullcontext
from functools import reduce
from typing import Any

from mlir import ir

from gemmc.dialect.hardware.copy_kinds import PLAIN
from gemmc.dialect.hardware.layouts import CHUNK_BYTES, COLUMN, ROW, Point
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import dtype_of_value, element_of
from gemmc.dialect.ir.index_builder import Int, both
from gemmc.dialect.ir.scf_builder import when
from gemmc.dialect.ir.types import is_tile, register_layout, tile_type
from gemmc.dialect.ops.grid_reduce import GridReduce
from gemmc.dialect.ops.tile import FIXED, Load, Range, Store, Subtile, WarpOrigin
from gemmc.dialect.ops.tile_reduce import CtaReduce, TileReduce, combine
from gemmc.passes.epilogue.windows import Piece, Window, Windows
from gemmc.passes.utils.rewriting import recreate

# Storing this many one by one costs less than a trip through shared memory.
_FEW_REGISTERS = 4


class SubtileEmitter:
    """Emits each piece once. `scratch` is where warps meet, if any pool spans several."""

    def __init__(self, windows: Windows, origin: WarpOrigin, scratch: Value | None) -> None:
        self._windows = windows
        self._origin = (Int(origin.row), Int(origin.column))
        self._scratch = scratch
        self._pieces: dict[Piece, Value] = {}
        self._vectors: dict[object, Value] = {}
        self._running: dict[Piece, list[Value]] = {}
        self._done: set[tuple[Any, Point]] = set()

    def piece(self, value: Value, window: Window) -> Value:
        return self._pieces[self._windows.piece(value, window)]

    def take(self, accumulators: Iterable[Value], window: Window) -> None:
        for value in accumulators:
            if (piece := self._windows.piece(value, window)) not in self._pieces:
                part = Subtile.emit([value], [self._type(value, window)], offset=window.offset)
                self._pieces[piece] = part.result

    def emit(self, ops: Iterable[Any], window: Window) -> None:
        for op in ops:
            subject = op.operands[0] if isinstance(op, (Store, TileReduce)) else op.results[0]
            if (task := (op, self._windows.piece(subject, window).offset)) in self._done:
                continue
            self._done.add(task)
            with op.location:
                self._emit(op, window)

    def _emit(self, op: Any, window: Window) -> None:
        if isinstance(op, Store):
            self._store(op, window)
        elif isinstance(op, TileReduce):
            self._pool(op, window)
        else:
            copies = [self._load(op, window)] if isinstance(op, Load) else self._copy(op, window)
            pieces = (self._windows.piece(result, window) for result in op.results)
            self._pieces.update(zip(pieces, copies, strict=True))

    def _load(self, load: Load, window: Window) -> Value:
        """Windows share a vector along the dimension that it does not have."""
        offset = self._windows.piece(load.result, window).offset
        key = (load, window.layout, *(offset[dim] for dim in load.dims if dim != FIXED))
        if key not in self._vectors:
            (self._vectors[key],) = self._copy(load, window)
        return self._vectors[key]

    def _store(self, store: Store, window: Window) -> None:
        """Of the warps that hold an element, the first stores it."""
        block, layout = self._windows.block(store.tile), self._windows.layout
        shared = [dim for dim in (ROW, COLUMN) if block[dim] > layout.warp_extent(dim)]
        firsts = [(self._origin[dim] % block[dim]).equals(0) for dim in shared]
        attributes = {name: store.attributes[name] for name in store.attributes}
        if shared or not _is_worth_staging(store, self.piece(store.tile, window), block):
            attributes |= {"direct": True, "via": PLAIN, "width": dtype_of_value(store.tile).bytes}
        with when(reduce(both, firsts)) if firsts else nullcontext():
            Store.emit(self._operands(store, store.tile, window), **attributes)

    def _pool(self, pool: TileReduce, window: Window) -> None:
        """Adds a piece of the source to its blocks. The last one completes them."""
        windows = self._windows
        ends = (
            (Int(end) - self._shifted(Int(0), pool.source, dim, window)).value
            for end, dim in zip(pool.ends, pool.dims, strict=True)
        )
        operands = [self.piece(pool.source, window), *ends]
        (total,) = recreate(pool, operands, [self._type(pool.result, window)])
        piece = windows.piece(pool.result, window)
        if earlier := self._running.setdefault(piece, []):
            total = combine(pool.kind, earlier[-1], total)
        earlier.append(total)
        sources = {windows.piece(pool.source, w) for w in windows.sharing(pool.result, window)}
        if len(earlier) == len(sources):
            if warps := windows.warps_met(pool):
                assert self._scratch is not None
                meet = CtaReduce.emit(
                    [total, self._scratch], [total.type], kind=pool.kind, warps=warps
                )
                total = meet.result
            self._pieces[piece] = total

    def _copy(self, op: Any, window: Window) -> list[Value]:
        types = [self._type(result, window) for result in op.results]
        return recreate(op, self._operands(op, op.results[0], window), types)

    def _operands(self, op: Any, tile: Value, window: Window) -> list[Value]:
        """Tiles become their pieces, and the indices that place `tile` those of its piece."""
        operands = [self.piece(v, window) if is_tile(v) else v for v in op.operands]
        dims = _indexed_dims(op)
        for place, dim in enumerate(dims, len(operands) - len(dims)):
            if dim != FIXED:
                operands[place] = self._shifted(Int(operands[place]), tile, dim, window).value
        return operands

    def _shifted(self, start: Int, value: Value, dim: int, window: Window) -> Int:
        size = self._windows.block(value)[dim]
        if size == self._windows.layout.shape[dim]:
            return start
        return start + self._origin[dim] // size + window.offset[dim] // size

    def _type(self, value: Value, window: Window) -> ir.Type:
        layout = self._windows.piece_layout(value, window)
        return tile_type(layout.shape, element_of(value), layout)


def _indexed_dims(op: Any) -> tuple[int, ...]:
    """The tile dimension along which each of the op's last operands counts."""
    if isinstance(op, (Load, Store)):
        return op.dims
    if isinstance(op, Range):
        return (op.dim,)
    return (ROW, COLUMN) if isinstance(op, GridReduce) else ()


def _is_worth_staging(store: Store, piece: Value, block: Point) -> bool:
    """A row of it must fill a sector of memory, and a thread's run must lie in one chunk."""
    if store.direct or set(store.dims[-2:]) != {ROW, COLUMN}:
        return False
    layout, along, size = register_layout(piece), store.dims[-1], dtype_of_value(piece).bytes
    return block == (1, 1) or (
        len(layout.offsets) > _FEW_REGISTERS
        and layout.shape[along] * size >= 2 * CHUNK_BYTES
        and layout.run_length(along) * size <= CHUNK_BYTES
    )
