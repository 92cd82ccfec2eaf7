"""Copies by the tensor memory accelerator: one box for each panel of a shared tile."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from mlir.dialects import llvm, nvvm

from gemmc.dialect.definition import Value
from gemmc.dialect.integers import Int, i32
from gemmc.lowering.memory import CLUSTER_SPACE, GlobalTensor, SharedTile, advance, pointer_type


def load(
    tile: SharedTile,
    source: GlobalTensor,
    indices: Sequence[Int],
    barrier: Value,
    sharers: tuple[int, ...] | None,
    rank: Int,
    tf32: bool,
) -> None:
    """Blocks that share the tile each load a share of its rows, and send that to all."""
    count, distance = sharers or (1, 1)
    share = rank // distance % count
    rows = tile.layout.rows // count
    mask = None
    if count > 1:
        ranks = Int(sum(1 << index * distance for index in range(count)))
        mask = (ranks << (rank - share * distance)).narrow(16).value
    tensor_map = source.tensor_map(tile.layout, rows, tf32)
    for address, coordinates in _boxes(tile, indices, share * rows):
        # A block's own addresses hold in its cluster too. A cast would go by way of a generic one.
        destination = llvm.inttoptr(pointer_type(CLUSTER_SPACE), llvm.ptrtoint(i32(), address))
        nvvm.cp_async_bulk_tensor_shared_cluster_global(
            destination,
            tensor_map,
            coordinates,
            barrier,
            [],
            multicast_mask=mask,
        )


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
