"""What one block moves in a k-tile, at a problem's sizes."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np

from gemmc.dialect.hardware.layouts import LINE_BYTES
from gemmc.dialect.hardware.targets import Target
from gemmc.dialect.plan.workload import BATCH, WHOLE, Access, M, Sizes, Workload, operands_on
from gemmc.passes.planning.tile_cost import TileCost
from gemmc.passes.planning.waves import Array, Tiling, ceildiv, occupied
from gemmc.runtime.dtypes import DTYPES

SECTOR_BYTES = 32
# An SM takes in a row a cycle. Asking for one that straddles L2's lines or sectors takes longer.
SPLIT_LINE_CYCLES, SPLIT_SECTOR_CYCLES = 1.7, 3.3
# Of n neighbours' reads of one line, L2 makes about n to these powers into one.
MERGING, MERGING_IN_CLUSTERS = 0.5, 0.25
# The share of a weight that L2 loses, if its group has many tiles.
REREADS = 0.5
# The most workspace that the partial results of reductions should take.
MOST_PARTIAL_BYTES = 48 * 2**20


class Traffic(NamedTuple):
    """`merged` is what remains of `l2_bytes` while neighbours are at the same K. `epilogue` is a
    tile's cycles, and `overflows` says that reductions need too much workspace."""

    fill_cycles: Array
    l2_bytes: Array
    merged: Array
    dram_bytes: Array
    epilogue: Array
    overflows: Array


def traffic_of(
    tile: TileCost, tiling: Tiling, workload: Workload, sizes: Sizes, m: Array, target: Target
) -> Traffic:
    down, across = _neighbours(tile, tiling, target)
    merging = np.where(tile.cluster > 1, np.float32(MERGING_IN_CLUSTERS), np.float32(MERGING))
    fill, l2_bytes, merged = 0, 0, 0
    for access, extent, size, rows, request_bytes, sharers, readers in (
        (workload.lhs, m, tile.m, tile.m_rows, tile.m_bytes, tile.m_sharers, across),
        (workload.rhs, sizes.n, tile.n, tile.n_rows, tile.n_bytes, tile.n_sharers, down),
    ):
        # Rows past the edge are not copied.
        rows = rows * np.minimum(extent / size * tile.cluster / sharers, 1)
        fill = fill + rows * np.maximum(_request_cycles(access, sizes) / sharers, 1)
        own = request_bytes * extent / (ceildiv(extent, size) * size) / sharers
        l2_bytes = l2_bytes + own
        merged = merged + np.where(sharers > 1, own, own / readers**merging)

    blocks = tiling.tiles * tile.cluster
    dram_bytes = _tensor_bytes(workload, sizes, m) + 2 * tile.partial_bytes * blocks
    if ragged := workload.tiles.ragged_axis:
        readers = tiling.along_m if ragged == M else tiling.along_n
        dram_bytes = dram_bytes * (1 + REREADS * np.maximum(1 - 1 / readers, 0))
    splits_sectors = any(_pitch(result, sizes) % SECTOR_BYTES for result in workload.results)
    epilogue = tile.epilogue + splits_sectors * tile.split_stores
    overflows = tile.partial_bytes * blocks > MOST_PARTIAL_BYTES
    per_step = dram_bytes / (blocks * tiling.steps)
    return Traffic(*np.broadcast_arrays(fill, l2_bytes, merged, per_step, epilogue, overflows))


def _neighbours(tile: TileCost, tiling: Tiling, target: Target) -> tuple[Array, Array]:
    """How many tiles along M, and along N, have reads that L2 can merge."""
    counts = tiling.along_m, tiling.along_n
    rows, columns = np.where(tile.swapped, counts[::-1], counts)
    room = np.maximum(target.merged_readers / tile.cluster, 1)
    band = np.clip(np.floor(columns / 2), 1, np.minimum(tile.raster, room))
    across = np.clip(room / np.minimum(rows, band), 1, np.maximum(columns, 1))
    down = np.clip(rows, 1, room / across)
    along_m, along_n = np.where(tile.swapped, (across, down), (down, across))
    return along_m, along_n


def _tensor_bytes(workload: Workload, sizes: Sizes, m: Array) -> Array:
    total = np.zeros_like(m)
    extents: dict[str, Any] = asdict(sizes) | {M: m}
    if ragged := workload.tiles.ragged_axis:
        extents[BATCH] = sizes.batch * occupied(extents[ragged], sizes.batch)
    operands = (each for side in (0, 1) for each in operands_on(side, workload.contractions))
    for access in (*operands, *workload.inputs, *workload.results):
        size: Any = DTYPES[access.dtype].bits / 8
        for axis, block in zip(access.axes, access.blocks, strict=True):
            size = size * (1 if block == WHOLE else extents[axis] / block)
        total += size / access.parts
    return total


def _request_cycles(access: Access, sizes: Sizes) -> float:
    pitch = _pitch(access, sizes)
    if pitch % SECTOR_BYTES:
        return SPLIT_SECTOR_CYCLES
    return SPLIT_LINE_CYCLES if pitch % LINE_BYTES else 1


def _pitch(access: Access, sizes: Sizes) -> int:
    """It assumes a dense tensor, and the best of an M that it is not told."""
    axis = access.contiguous_axis
    extent: int = 0 if axis in (M, None) else getattr(sizes, axis)
    return extent * DTYPES[access.dtype].bits // 8
