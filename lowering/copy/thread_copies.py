"""Copies between global and shared memory in which neighbouring threads move neighbouring bytes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from mlir.dialects import llvm, nvvm

from gemmc.dialect.hardware.layouts import CELL_BYTES, COLUMN, WORD_BYTES, ScaleLayout
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.index_builder import Int, both
from gemmc.dialect.ir.scf_builder import branch, when
from gemmc.lowering.core import inline_ptx
from gemmc.lowering.core.fragments import pack, reinterpret, unpack
from gemmc.lowering.core.memory import GlobalTensor, SharedTile
from gemmc.lowering.core.state import rolled_loop
from gemmc.lowering.math import conversions
from gemmc.runtime.dtypes import DTYPES

T = TypeVar("T")
# A thread makes up to this many accesses in a row; more become a loop. One that copies block scales
# beside TMA has few registers for their addresses.
_BATCH, _SCALES_BATCH = 16, 4


@dataclass(frozen=True)
class _Access:
    """`shared` has an address for each cell. `remaining` counts the elements left in the row."""

    shared: list[Value]
    global_: Value
    row_exists: Value
    remaining: Int

    def is_inside(self) -> Value:
        return both(self.row_exists, self.remaining > 0)

    def store_shared(self, value: Value, size: int) -> None:
        value = reinterpret(value, inline_ptx.access_type(size))
        cells = [value]
        if size > CELL_BYTES:
            words, count = unpack(value, size // WORD_BYTES), CELL_BYTES // WORD_BYTES
            cells = [pack(words[first : first + count]) for first in range(0, len(words), count)]
        for cell, address in zip(cells, self.shared, strict=True):
            llvm.store(cell, address, alignment=min(size, CELL_BYTES))


@dataclass(frozen=True)
class ThreadCopy:
    """A tile and the part of a tensor at `indices`, shared out among `threads` threads.

    If the tensor is `packed`, each of its bytes becomes two of the tile's.
    """

    tile: SharedTile
    tensor: GlobalTensor
    indices: Sequence[Int]
    threads: int
    thread: Int
    packed: str | None = None

    def load_async(self, width: int) -> None:
        """`cp.async` fills whatever it does not read with zeros."""
        size = self.tile.layout.element_bytes
        # Only the widest form can bypass L1.
        kinds = nvvm.LoadCacheModifierKind
        cache = kinds.CG if width == CELL_BYTES else kinds.CA

        def start(batch: list[_Access]) -> None:
            for access in batch:
                inside = access.remaining.max(0).min(width // size) * size
                count = inside.where(access.row_exists, 0).value
                nvvm.cp_async_shared_global(
                    access.shared[0], access.global_, width, cache, cp_size=count
                )

        is_scales = isinstance(self.tile.layout, ScaleLayout)
        self._sweep(width, start, _SCALES_BATCH if is_scales else _BATCH)

    def load(self, width: int) -> None:
        """Through registers: to unpack, or for a tensor too unaligned for anything else."""
        self._unless_ragged(width, lambda: self._load(width, _BATCH), self._load)

    def store(self, width: int, store_whole: Callable[[], None] | None = None) -> None:
        """`store_whole` is a faster way to write accesses of `width` bytes, but cannot clip."""

        def whole() -> None:
            if store_whole is None:
                self._store(width, _BATCH)
            elif self.tensor.clip is None:
                store_whole()
            else:
                dim, end = self.tensor.clip
                crosses = end - self.indices[dim] < self.tile.layout.rows
                branch(crosses, [], lambda: self._store(width, 1), store_whole)

        self._unless_ragged(width, whole, self._store)

    def _unless_ragged(
        self, width: int, whole: Callable[[], None], by_width: Callable[[int, int], None]
    ) -> None:
        """Goes element by element instead, if the tensor's rows end inside one of the accesses."""
        layout = self.tile.layout
        if width == layout.element_bytes:
            whole()
            return
        length = self.tensor.size(len(self.indices) - 1)
        ends_here = length - self.indices[-1] < layout.shape[layout.contiguous] // self._growth
        ragged = both(ends_here, length % (width // layout.element_bytes) > 0)
        branch(ragged, [], lambda: by_width(layout.element_bytes, 1), whole)

    def _load(self, width: int, batch_size: int) -> None:
        def move(batch: list[_Access]) -> None:
            values = [inline_ptx.load_global(a.global_, a.is_inside(), width) for a in batch]
            for access, value in zip(batch, values, strict=True):
                value = conversions.unpack(value, width, self.packed) if self.packed else value
                access.store_shared(value, width * self._growth)

        self._sweep(width, move, batch_size)

    def _store(self, width: int, batch_size: int) -> None:
        def move(batch: list[_Access]) -> None:
            type_ = inline_ptx.access_type(width)
            values = [llvm.load(type_, access.shared[0], alignment=width) for access in batch]
            for access, value in zip(batch, values, strict=True):
                inline_ptx.store_global_if(access.global_, value, access.is_inside(), width)

        self._sweep(width, move, batch_size)

    @property
    def _growth(self) -> int:
        return DTYPES[self.packed].per_byte if self.packed else 1

    def _sweep(
        self, width: int, emit: Callable[[list[_Access]], None], batch_size: int = _BATCH
    ) -> None:
        """Covers the tile once. Here rows and columns are the tensor's, not the tile's."""
        layout = self.tile.layout
        elements = width // layout.element_bytes
        growth = self._growth
        columns = layout.shape[layout.contiguous] // growth
        cells = range(0, width * growth, CELL_BYTES)
        across = math.gcd(columns // elements, self.threads)
        down = math.gcd(self.threads // across, layout.rows)
        own_row, own_column = self.thread // across, self.thread % across * elements
        column_steps = range(0, columns, across * elements)
        batch_rows = down * max(1, batch_size // len(column_steps))
        if batch_rows < layout.rows:
            batch_rows = max(down, math.gcd(1 << batch_rows.bit_length() - 1, layout.rows))
        batch_rows = min(batch_rows, layout.rows)

        def run_batch(first_row: Int, _: object = None) -> None:
            *batch, row, column = self.indices
            row, column = row + first_row + own_row, column + own_column
            cursor = self.tile.cursor(self._in_tile(first_row + own_row, own_column * growth))
            start = self.tensor.address(own := [*batch, row, column], width)
            rows_left = self.tensor.size(len(batch)) - row
            for index in batch:
                # The rows past the last group have no matrix, and a pipeline copies ahead anyway.
                rows_left = rows_left.where(index < self.tensor.size(0), 0)
            columns_left = self.tensor.size(len(batch) + 1) - column
            emit([
                _Access(
                    [cursor(self._in_tile(r, c * growth + cell)) for cell in cells],
                    self.tensor.nearby(start, own, [*[0] * len(batch), r, c]),
                    rows_left > r,
                    columns_left - c,
                )
                for r in range(0, batch_rows, down)
                for c in column_steps
            ])  # fmt: skip

        def run() -> None:
            if batch_rows == layout.rows:
                run_batch(Int(0))
            else:
                rolled_loop(Int(0), Int(layout.rows), Int(batch_rows), [], run_batch)

        if across * down < self.threads:
            with when(own_row < down):
                run()
        else:
            run()

    def _in_tile(self, row: T, column: T) -> tuple[T, T]:
        return (row, column) if self.tile.layout.contiguous == COLUMN else (column, row)
