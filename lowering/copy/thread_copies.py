"""Copies between global and shared memory in which neighbouring threads move neighbouring bytes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from mlir.dialects import arith, llvm, nvvm

from gemmc.dialect.hardware.copy_kinds import COPY_BATCH, coverage
from gemmc.dialect.hardware.layouts import CELL_BYTES, COLUMN, WORD_BYTES, ScaleLayout
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.index_builder import Int, both, integer_type
from gemmc.dialect.ir.scf_builder import branch, when
from gemmc.dialect.ops.tile import LOWER
from gemmc.lowering.copy.gathers import GatheredTensor, Step
from gemmc.lowering.core import inline_ptx
from gemmc.lowering.core.fragments import pack, reinterpret, unpack
from gemmc.lowering.core.memory import GlobalTensor, SharedTile
from gemmc.lowering.core.state import rolled_loop
from gemmc.lowering.math import nibbles
from gemmc.runtime.dtypes import DTYPES

T = TypeVar("T")
# A thread that copies block scales beside TMA has few registers for their addresses.
_SCALES_BATCH = 4
# Every row of tiles crosses the diagonal, so unlike a ragged edge it repays some unrolling.
_DIAGONAL_BATCH = 4
# Gives the addresses in shared memory of the access at a step.
_Cells = Callable[[Step], list[Value]]


class _Share(NamedTuple):
    """A thread's accesses to a batch of `rows`, at `steps` from its own `row` and `column`.

    The threads cover `down` rows at a time.
    """

    row: Int
    column: Int
    steps: list[Step]
    rows: int
    down: int
    has_idle_threads: bool


@dataclass(frozen=True)
class _Access:
    """`shared` has an address for each cell. `remaining` counts the elements left in the row."""

    shared: list[Value]
    global_: Value
    row_exists: Value
    remaining: Int

    def is_inside(self) -> Value:
        return both(self.row_exists, self.remaining > 0)

    def only_if(self, condition: Value) -> _Access:
        return replace(self, row_exists=both(self.row_exists, condition))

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

    If the tensor is `packed`, each of its bytes becomes two of the tile's. A store with a
    `triangle` leaves the rest of the tensor alone.
    """

    tile: SharedTile
    tensor: GlobalTensor | GatheredTensor
    indices: Sequence[Int]
    threads: int
    thread: Int
    packed: str | None = None
    triangle: str | None = None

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

        def start_whole(batch: list[_Access]) -> None:
            for access in batch:
                inline_ptx.copy_or_zero(
                    access.shared[0], access.global_, access.is_inside(), width, str(cache)
                )

        if not isinstance(self.tensor, GatheredTensor):
            self._sweep(width, start, self._async_batch)
            return
        # A size takes further instructions, so only a ragged tile's copies are given one.
        afresh = replace(self, tensor=replace(self.tensor, known={}))
        self._unless_ragged(
            width,
            lambda: self._sweep(width, start_whole, self._async_batch),
            lambda _, batch_size: afresh._sweep(width, start, batch_size),
        )

    def looked_up(self, width: int) -> GatheredTensor:
        """The tensor with this thread's rows for `load_async`, if they make one batch."""
        assert isinstance(self.tensor, GatheredTensor)
        share, (*batch, row, column) = self._share(width, self._async_batch), self.indices
        if share.rows < self.tile.layout.rows:
            return self.tensor
        return self.tensor.looked_up([*batch, row + share.row, column], share.steps)

    def load(self, width: int) -> None:
        """Through registers: to unpack, or for a tensor too unaligned for anything else."""
        self._unless_ragged(width, lambda: self._load(width, COPY_BATCH), self._load)

    def store(self, width: int, store_whole: Callable[[], None] | None = None) -> None:
        """`store_whole` is a faster way to write accesses of `width` bytes, but cannot clip."""

        def whole() -> None:
            assert isinstance(self.tensor, GlobalTensor)
            if store_whole is None:
                self._store(width, COPY_BATCH)
            elif self.tensor.clip is None:
                store_whole()
            else:
                dim, end = self.tensor.clip
                crosses = end - self.indices[dim] < self.tile.layout.rows
                branch(crosses, [], lambda: self._store(width, 1), store_whole)

        if self.triangle is None:
            self._unless_ragged(width, whole, self._store)
            return
        with when(self._margins[1] > -1):
            self._unless_ragged(width, whole, self._store)

    @property
    def _margins(self) -> tuple[Int, Int]:
        """How far within the triangle the tile's outermost corner lies, and its innermost."""
        layout, (*_, row, column) = self.tile.layout, self.indices
        corners = (
            (row, column + (layout.shape[layout.contiguous] - 1)),
            (row + (layout.rows - 1), column),
        )
        outer, inner = corners if self.triangle == LOWER else corners[::-1]
        return self._margin(*outer), self._margin(*inner)

    def _margin(self, row: Int, column: Int) -> Int:
        """How far within the triangle an element lies. Outside it, that is negative."""
        return row - column if self.triangle == LOWER else column - row

    def _unless_ragged(
        self, width: int, whole: Callable[[], None], by_width: Callable[[int, int], None]
    ) -> None:
        """Goes element by element instead, if a row or the triangle ends inside an access."""
        layout = self.tile.layout
        if width == layout.element_bytes:
            whole()
            return
        length = self.tensor.size(len(self.indices) - 1)
        ends_here = length - self.indices[-1] < layout.shape[layout.contiguous] // self._growth
        ragged = both(ends_here, length % (width // layout.element_bytes) > 0)
        batch_size = 1
        if self.triangle:
            ragged, batch_size = arith.ori(ragged, self._margins[0] < 0), _DIAGONAL_BATCH
        branch(ragged, [], lambda: by_width(layout.element_bytes, batch_size), whole)

    def _load(self, width: int, batch_size: int) -> None:
        def move(batch: list[_Access]) -> None:
            values = [inline_ptx.load_global(a.global_, a.is_inside(), width) for a in batch]
            for access, value in zip(batch, values, strict=True):
                if self.packed:
                    value = nibbles.unpack(value, width, DTYPES[self.packed], integer_type(8))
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

    @property
    def _async_batch(self) -> int:
        return _SCALES_BATCH if isinstance(self.tile.layout, ScaleLayout) else COPY_BATCH

    def _share(self, width: int, batch_size: int) -> _Share:
        layout = self.tile.layout
        elements = width // layout.element_bytes
        columns = layout.shape[layout.contiguous] // self._growth
        down, across, rows = coverage(layout.rows, columns // elements, self.threads, batch_size)
        own_row, own_column = self.thread // across, self.thread % across * elements
        column_steps = range(0, columns, across * elements)
        batch = (0,) * (len(self.indices) - 2)
        steps = [(*batch, r, c) for r in range(0, rows, down) for c in column_steps]
        return _Share(own_row, own_column, steps, rows, down, across * down < self.threads)

    def _sweep(
        self, width: int, emit: Callable[[list[_Access]], None], batch_size: int = COPY_BATCH
    ) -> None:
        """Covers the tile once. Here rows and columns are the tensor's, not the tile's."""
        share, rows, growth = self._share(width, batch_size), self.tile.layout.rows, self._growth
        cells = range(0, width * growth, CELL_BYTES)

        def run_batch(first_row: Int, _: object = None) -> None:
            *batch, row, column = self.indices
            own = [*batch, row + first_row + share.row, column + share.column]
            cursor = self.tile.cursor(self._in_tile(first_row + share.row, share.column * growth))

            def cells_at(step: Step) -> list[Value]:
                return [cursor(self._in_tile(step[-2], step[-1] * growth + x)) for x in cells]

            if isinstance(self.tensor, GatheredTensor):
                emit(_gathered(self.tensor, own, share.steps, width, cells_at))
                return
            accesses = _dense(self.tensor, own, share.steps, width, cells_at)
            # Wider accesses are made only where the whole tile lies within the triangle.
            if self.triangle and width == self.tile.layout.element_bytes:
                margins = (self._margin(own[-2] + r, own[-1] + c) for *_, r, c in share.steps)
                accesses = [x.only_if(m > -1) for x, m in zip(accesses, margins, strict=True)]
            emit(accesses)

        with when(share.row < share.down) if share.has_idle_threads else nullcontext():
            if share.rows == rows:
                run_batch(Int(0))
            else:
                rolled_loop(Int(0), Int(rows), Int(share.rows), [], run_batch)

    def _in_tile(self, row: T, column: T) -> tuple[T, T]:
        return (row, column) if self.tile.layout.contiguous == COLUMN else (column, row)


def _dense(
    tensor: GlobalTensor, own: list[Int], steps: list[Step], width: int, cells_at: _Cells
) -> list[_Access]:
    """The accesses at `steps` from a thread's `own` element."""
    *batch, row, column = own
    start, rows_left = tensor.address(own, width), tensor.size(len(batch)) - row
    for index in batch:
        # The rows past the last group have no matrix, and a pipeline copies ahead anyway.
        rows_left = rows_left.where(index < tensor.size(0), 0)
    left = tensor.size(len(batch) + 1) - column
    return [
        _Access(cells_at(at), tensor.nearby(start, own, at), rows_left > at[-2], left - at[-1])
        for at in steps
    ]


def _gathered(
    tensor: GatheredTensor, own: list[Int], steps: list[Step], width: int, cells_at: _Cells
) -> list[_Access]:
    """The same, where each row may lie anywhere."""
    stored, length = tensor.stored, tensor.stored.size(len(tensor.stored.sizes) - 1)
    return [
        _Access(cells_at(step), tensor.address(at, width), stored.contains(at), length - at[-1])
        for step, at in zip(steps, tensor.resolved(own, steps), strict=True)
    ]
