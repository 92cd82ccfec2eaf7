"""Copies between global and shared memory in which neighbouring threads move neighbouring bytes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from mlir.dialects import llvm, nvvm

from gemmc.dialect.definition import Value
from gemmc.dialect.integers import Int, both
from gemmc.dialect.layouts import CHUNK_BYTES, COLUMN
from gemmc.dialect.structure import branch, when
from gemmc.lowering import inline_ptx
from gemmc.lowering.memory import GlobalTensor, SharedTile, advance
from gemmc.lowering.state import rolled_loop

T = TypeVar("T")
# A thread makes up to this many accesses in a row; more become a loop.
_BATCH = 16


@dataclass(frozen=True)
class _Access:
    """`remaining` counts the elements from here to the end of the row, and may be negative."""

    shared: Value
    global_: Value
    row_exists: Value
    remaining: Int


@dataclass(frozen=True)
class ThreadCopy:
    """A tile and the window of a tensor at `indices`, shared out among `threads` threads."""

    tile: SharedTile
    tensor: GlobalTensor
    indices: Sequence[Int]
    threads: int
    thread: Int

    def load_async(self, width: int) -> None:
        """`cp.async` fills whatever it does not read with zeros."""
        size = self.tile.layout.element_bytes
        # Only the widest form can bypass L1.
        kinds = nvvm.LoadCacheModifierKind
        cache = kinds.CG if width == CHUNK_BYTES else kinds.CA

        def start(batch: list[_Access]) -> None:
            for access in batch:
                inside = access.remaining.max(0).min(width // size) * size
                count = inside.where(access.row_exists, 0).value
                nvvm.cp_async_shared_global(
                    access.shared, access.global_, width, cache, cp_size=count
                )

        self._sweep(width, start)

    def load(self) -> None:
        """Element by element, for tensors too unaligned for anything else."""
        size = self.tile.layout.element_bytes

        def move(batch: list[_Access]) -> None:
            values = [
                inline_ptx.load_global_or_zero(a.global_, both(a.row_exists, a.remaining > 0), size)
                for a in batch
            ]
            for access, value in zip(batch, values, strict=True):
                llvm.store(value, access.shared, alignment=size)

        self._sweep(size, move)

    def store_unless_ragged(self, width: int, store_whole: Callable[[], None]) -> None:
        """Goes element by element instead, if the tensor's rows end inside one of the accesses."""
        layout = self.tile.layout
        if width == layout.element_bytes:
            store_whole()
            return
        length = self.tensor.size(len(self.indices) - 1)
        ends_here = length - self.indices[-1] < layout.shape[layout.contiguous]
        ragged = both(ends_here, length % (width // layout.element_bytes) > 0)
        branch(ragged, [], lambda: self.store(layout.element_bytes, batch_size=1), store_whole)

    def store(self, width: int, batch_size: int = _BATCH) -> None:
        """Skips every access that is not wholly inside the tensor."""
        elements = width // self.tile.layout.element_bytes

        def move(batch: list[_Access]) -> None:
            type_ = inline_ptx.access_type(width)
            values = [llvm.load(type_, access.shared, alignment=width) for access in batch]
            for access, value in zip(batch, values, strict=True):
                fits = both(access.row_exists, access.remaining > elements - 1)
                inline_ptx.store_global_if(access.global_, value, fits, width)

        self._sweep(width, move, batch_size)

    def _sweep(
        self, width: int, emit: Callable[[list[_Access]], None], batch_size: int = _BATCH
    ) -> None:
        """Covers the tile once. Here rows and columns are the tensor's, not the tile's."""
        layout = self.tile.layout
        elements = width // layout.element_bytes
        columns = layout.shape[layout.contiguous]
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
            cursor = self.tile.cursor(self._in_tile(first_row + own_row, own_column))
            start = self.tensor.address([*batch, row, column], width)
            rows_left = self.tensor.size(len(batch)) - row
            columns_left = self.tensor.size(len(batch) + 1) - column
            pitch = self.tensor.stride(len(batch))
            emit([
                _Access(
                    cursor.address(self._in_tile(r, c)),
                    advance(advance(start, pitch * r), c * layout.element_bytes),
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
