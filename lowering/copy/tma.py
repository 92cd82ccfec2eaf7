"""Copies by the tensor memory accelerator: one box for each panel of a shared tile."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import reduce
from typing import Any

from mlir.dialects import llvm, nvvm

from gemmc.dialect.hardware.layouts import BRICK_ROWS, WORD_BYTES, ScaleLayout
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.index_builder import Int, i32
from gemmc.dialect.ir.scf_builder import when
from gemmc.dialect.ir.types import shared_layout
from gemmc.dialect.ops.pipeline import AsyncCopy
from gemmc.lowering.core.memory import (
    CLUSTER_SPACE,
    BrickTensor,
    GlobalTensor,
    SharedTile,
    advance,
    pointer_type,
)
from gemmc.lowering.core.state import State
from gemmc.lowering.core.tensor_memory import cta_group


class Loader:
    """Issues a `gemm.async_copy`. Under multicast, each CTA loads a part of the rows for all.

    TMA takes several times as long to fill a row past the edge as to copy one. So a trimmed copy
    has a second map, whose box is just the rows that are left over at the edge.
    """

    def __init__(self, op: AsyncCopy, state: State) -> None:
        self._op, self._rank = op, state.rank
        self._has_clusters = state.target.max_cluster > 1
        self._group = cta_group(2) if state[op.pipeline].ctas > 1 else None
        self._source: GlobalTensor = state[op.source]
        self._indices = [state.integer(index) for index in op.indices]
        self._layout = shared_layout(op.buffer)
        self._ctas, self._distance = op.multicast or (1, 1)
        self._rows = self._layout.rows // self._ctas

    def skipped_bytes(self) -> Int:
        """The bytes that a trimmed copy leaves out, over all the CTAs of a multicast."""
        if not self._op.trimmed:
            return Int(0)
        copied = (self._rows_copied(Int(part * self._rows)) for part in range(self._ctas))
        rows = reduce(operator.sub, copied, Int(self._layout.rows))
        return rows * (self._layout.bytes // self._layout.rows)

    def start(self, tile: SharedTile, barrier: Value) -> None:
        if isinstance(self._layout, ScaleLayout):
            self._start_bricks(tile, self._layout, barrier)
            return
        part = self._rank // self._distance % self._ctas
        first_row, mask = part * self._rows, None
        if self._ctas > 1:
            ranks = Int(sum(1 << index * self._distance for index in range(self._ctas)))
            mask = (ranks << (self._rank - part * self._distance)).narrow(16).value
        rows = self._rows_copied(first_row) if self._op.trimmed else None
        tensor_map = self._map("") if rows is None else self._map_of(rows)
        with nullcontext() if rows is None else when(rows > 0):
            for address, coordinates in _boxes(tile, self._indices, first_row):
                self._load_box(address, tensor_map, coordinates, barrier, mask)

    def _start_bricks(self, tile: SharedTile, layout: ScaleLayout, barrier: Value) -> None:
        if not isinstance(self._source, BrickTensor) or layout.rows % BRICK_ROWS:
            raise self._op.error("copies block scales by TMA, which takes only whole 'gemm.bricks'")
        *batch, row, scale = self._indices
        corner = [x.value for x in (Int(0), scale // WORD_BYTES, row // BRICK_ROWS, *batch)]
        place = advance(tile.shared, tile.offset)
        self._load_box(place, self._source.brick_map(layout), corner, barrier, None)

    def _load_box(
        self,
        place: Value,
        map_: Value,
        coordinates: list[Value],
        barrier: Value,
        mask: Value | None,
    ) -> None:
        """Without multicast in the hardware, a copy to the cluster's memory calls a routine."""
        options: dict[str, Any] = {"is_cta_only": True}
        if self._has_clusters:
            # A CTA's own addresses hold in its cluster. A cast would go by a generic one.
            place = llvm.inttoptr(pointer_type(CLUSTER_SPACE), llvm.ptrtoint(i32(), place))
            options = {"multicast_mask": mask, "group": self._group}
        nvvm.cp_async_bulk_tensor_shared_cluster_global(
            place, map_, coordinates, barrier, [], **options
        )

    def _rows_copied(self, first_row: Int) -> Int:
        """The rows of the box. It may still pass the edge, as a group's tiles start anywhere."""
        extent = self._source.size(len(self._indices) - 2)
        left, left_over = extent - self._indices[-2] - first_row, extent % self._rows
        return Int(self._rows).where(left > left_over, left_over.where(left > 0, 0))

    def _map_of(self, rows: Int) -> Value:
        extent, most = self._source.sizes[-2], self._rows
        whole, edge = f"min({extent} // {most}, 1) * {most}", f"{extent} % {most}"
        chosen: Value = llvm.select(rows < most, self._map(edge), self._map(whole))
        return chosen

    def _map(self, rows_used: str) -> Value:
        return self._source.tensor_map(self._layout, self._rows, self._op.tf32, rows_used)


def store(tile: SharedTile, destination: GlobalTensor, indices: Sequence[Int]) -> None:
    tensor_map = destination.tensor_map(tile.layout, tile.layout.rows)
    for address, coordinates in _boxes(tile, indices, Int(0)):
        nvvm.cp_async_bulk_tensor_global_shared_cta(tensor_map, address, coordinates)


def commit_stores() -> None:
    nvvm.cp_async_bulk_commit_group()


def await_stores(pending: int) -> None:
    """Waits until all but this thread's last `pending` stores have read their source."""
    nvvm.cp_async_bulk_wait_group(pending, read=True)


def _boxes(
    tile: SharedTile, indices: Sequence[Int], first_row: Int
) -> Iterator[tuple[Value, list[Value]]]:
    layout = tile.layout
    *batch, row, column = indices
    start = advance(tile.shared, tile.offset + first_row * layout.swizzle)
    for panel in range(layout.panels):
        coordinates = [column + panel * layout.panel_width, row + first_row, *batch]
        yield advance(start, panel * layout.panel_bytes), [index.value for index in coordinates]
