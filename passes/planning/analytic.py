"""Works out a kernel's time, in clock cycles, from its waves of tiles, traffic and epilogue.

It works on arrays, for many candidates, splits of K and numbers of rows at once. Stream-K
is a split of 0 ways.
"""

from __future__ import annotations

from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np

from gemmc.dialect.hardware.layouts import LINE_BYTES
from gemmc.dialect.hardware.targets import Rates, Target
from gemmc.dialect.plan.workload import BATCH, WHOLE, Access, K, M, N, Sizes, Workload, operands_on
from gemmc.passes.planning.resources import MAX_STREAM_K_TILES
from gemmc.passes.planning.tile_cost import TileCost
from gemmc.runtime.dtypes import DTYPES

# NumPy's functions give `Any`.
Array = Any

# K is not cut where the last wave matters little, nor into slices shorter than this.
MANY_WAVES, FEWEST_K_TILES = 16, 4
# Groups are planned for a further tile from this chance of it on, as it may cost a whole wave.
_LEAST_CHANCE = 0.2
# The standard deviation of a group's share of the rows, over the mean share.
_IMBALANCE = 0.3
# An estimate of what a warp takes to store a subtile on the diagonal, element by element and twice.
DIAGONAL_CYCLES = 1500
SECTOR_BYTES = 32
# The most workspace that the partial results of reductions should take.
MOST_PARTIAL_BYTES = 48 * 2**20


class Tiling(NamedTuple):
    """Clusters' tiles: along M and N of one matrix or group, and in all. Then the k-tiles of each,
    and the clusters that the GPU has SMs for."""

    along_m: Array
    along_n: Array
    tiles: Array
    k_tiles: Array
    clusters: Array


class Waves(NamedTuple):
    """The busiest SM's work tiles. Then its k-tiles, and the fraction of SMs that are busy, in
    full waves and in the last. That one cuts a tile into `k_slices`, and may be a stream."""

    work_tiles: Array
    full_k_tiles: Array
    full_busy: Array
    last_k_tiles: Array
    last_busy: Array
    k_slices: Array
    may_stream: Array
    streams: Array


def tiling_of(tile: TileCost, workload: Workload, sizes: Sizes, m: Array) -> Tiling:
    axis, groups = workload.tiles.grouped_axis, sizes.batch

    def count(name: str, extent: Any, size: Array) -> Array:
        if name != axis:
            return _ceildiv(extent, size)
        rows = extent / groups
        # A tile that spans groups is visited by each of them.
        further = rows / size if workload.tiles.spans_groups else _further_tiles(rows, size)
        likely = groups * (_occupied(extent, groups) + further)
        return np.maximum(np.ceil(likely - _LEAST_CHANCE), 1) / groups

    along_m, along_n = count(M, m, tile.m), count(N, sizes.n, tile.n)
    k_tiles = _ceildiv(sizes.k / groups + tile.k if axis == K else sizes.k, tile.k)
    tiles = np.round(groups * along_m * along_n)
    if workload.symmetry:
        tiles = np.where(tile.triangle, groups * _in_triangle(tile, along_m, along_n), tiles)
    return Tiling(*np.broadcast_arrays(along_m, along_n, tiles, k_tiles, tile.clusters))


def _in_triangle(tile: TileCost, rows: Array, columns: Array) -> Array:
    """The tiles of the staircase that `schedule.tile_orders.Triangle` numbers."""
    rise, run = np.maximum(np.floor(tile.n / tile.m), 1), _ceildiv(tile.m, tile.n)
    steps = np.minimum(np.floor(rows / rise), np.floor(columns / run))
    return rise * run * steps * (steps + 1) / 2 + (rows - rise * steps) * columns


def _occupied(extent: Any, groups: int) -> Array:
    """The share of the groups that are likely to have a row. An empty one costs nothing."""
    return -np.expm1(-extent / groups)


def _further_tiles(rows: Any, size: Array) -> Array:
    """How many tiles a group takes after its first, if groups have so many `rows` on average."""
    deviation = np.sqrt(rows + np.square(_IMBALANCE * rows))
    # The chance of more rows than some tiles hold: a normal tail, which tanh approximates.
    chances = sum((1 + np.tanh(0.87 * (rows - n * size - 0.5) / deviation)) / 2 for n in (1, 2, 3))
    # A long group ends halfway through a tile, on average.
    return np.where(rows < 1.5 * size, chances, (rows - 0.5) / size - 0.5)


def _waves_of(tile: TileCost, tiling: Tiling, ways: Array, sms: int) -> Waves:
    """Shares the tiles out as the tile schedulers do."""
    _, _, tiles, k_tiles, clusters = tiling
    cuts, room = np.maximum(ways, 1), clusters * tile.ctas
    work_tiles, length = _ceildiv(tiles * cuts, clusters), _ceildiv(k_tiles, cuts)
    waves = np.floor(tiles / room)
    left = tiles - waves * room
    run = np.maximum(_ceildiv(left * k_tiles, room), _ceildiv(k_tiles, tile.most_slices))
    streams = (ways == 0) & (left > 0) & (run + tile.overhead_k_tiles < k_tiles)
    ctas = np.minimum(tile.ctas, _ceildiv(tiles * k_tiles, run * clusters))
    last_k_tiles = np.where(streams, ctas * run, length)
    whole_in_last = tiles * cuts - (work_tiles - 1) * clusters
    in_last = np.where(streams, left * k_tiles / last_k_tiles, whole_in_last)
    return Waves(
        work_tiles=np.where(streams, ctas * (waves + 1), work_tiles),
        full_k_tiles=np.where(streams, ctas * waves * k_tiles, (work_tiles - 1) * length),
        full_busy=clusters * tile.cluster / sms,
        last_k_tiles=last_k_tiles,
        last_busy=in_last * tile.cluster / sms,
        k_slices=np.where(streams, k_tiles / run + 1, cuts),
        may_stream=ways == 0,
        streams=streams,
    )


def worth_trying(tile: TileCost, tiling: Tiling, ways: Array, workload: Workload) -> Array:
    """Whether to try each of the `ways` of cutting K, along a further axis."""
    waves = (tiling.tiles / (tiling.clusters * tile.ctas))[..., None]
    k_tiles = tiling.k_tiles[..., None]
    is_even = (waves * ways <= 1) & (k_tiles >= ways * FEWEST_K_TILES)
    is_even &= ways <= 2 * tile.most_slices[:, None]
    is_stream = (k_tiles >= 2 * FEWEST_K_TILES) & (k_tiles <= MAX_STREAM_K_TILES)
    is_stream &= (waves < MANY_WAVES) & workload.tiles.are_uniform
    if workload.symmetry:
        # A stream cuts mirrored tiles at different places, so they would round differently.
        is_stream &= tile.triangle[:, None] > 0
    return (tile.may_split[:, None] > 0) & np.where(ways == 0, is_stream, is_even)


def least_cycles(tile: TileCost, tiling: Tiling, target: Target) -> Array:
    """A bound that no split beats: all k-tiles spread evenly, and then one epilogue and one sum."""
    k_tile = np.minimum(tile.k_tile, tile.k_tile_among_others)
    ends = target.rates.start + target.rates.splitk_latency + tile.epilogue
    return ends + tiling.tiles * tiling.k_tiles * k_tile / tiling.clusters


def _ceildiv(numerator: Any, denominator: Any) -> Array:
    """The quotient rounded up, and at least 1."""
    return np.maximum(np.ceil(numerator / denominator), 1)


class Traffic(NamedTuple):
    """What one CTA moves in a k-tile. `merged` remains of `l2_bytes` while neighbours are at the
    same K. `epilogue` is a tile's cycles; with `overflows`, reductions need too much workspace."""

    fill_cycles: Array
    l2_bytes: Array
    merged: Array
    dram_bytes: Array
    epilogue: Array
    overflows: Array


def traffic_of(
    tile: TileCost, tiling: Tiling, workload: Workload, sizes: Sizes, m: Array, rates: Rates
) -> Traffic:
    down, across = _neighbours(tile, tiling, rates)
    powers = np.float32(rates.merging_in_clusters), np.float32(rates.merging)
    merging = np.where(tile.cluster > 1, *powers)
    fill, l2_bytes, merged = 0, 0, 0
    for access, extent, size, rows, request_bytes, multicast, readers in (
        (workload.lhs, m, tile.m, tile.m_rows, tile.m_bytes, tile.m_multicast, across),
        (workload.rhs, sizes.n, tile.n, tile.n_rows, tile.n_bytes, tile.n_multicast, down),
    ):
        # Rows past the edge are not copied.
        rows = rows * np.minimum(extent / size * tile.cluster / multicast, 1)
        fill = fill + rows * np.maximum(_request_cycles(access, sizes, rates) / multicast, 1)
        own = request_bytes * extent / (_ceildiv(extent, size) * size) / multicast
        l2_bytes = l2_bytes + own
        merged = merged + np.where(multicast > 1, own, own / readers**merging)

    ctas = tiling.tiles * tile.cluster
    dram_bytes = _tensor_bytes(workload, sizes, m) + 2 * tile.partial_bytes * ctas
    if ragged := workload.tiles.ragged_axis:
        readers = tiling.along_m if ragged == M else tiling.along_n
        dram_bytes = dram_bytes * (1 + rates.rereads * np.maximum(1 - 1 / readers, 0))
    splits_sectors = any(pitch_of(result, sizes) % SECTOR_BYTES for result in workload.results)
    epilogue = tile.epilogue + splits_sectors * tile.split_stores
    if workload.symmetry:
        # With one wave, a tile on the diagonal is the last to end.
        crossing = np.maximum(tiling.along_m, tiling.along_n) * sizes.batch
        share = np.minimum(np.maximum(crossing, tiling.clusters) / tiling.tiles, 1)
        epilogue = epilogue + tile.triangle * share * DIAGONAL_CYCLES * len(workload.results)
    overflows = tile.partial_bytes * ctas > MOST_PARTIAL_BYTES
    per_k_tile = dram_bytes / (ctas * tiling.k_tiles)
    return Traffic(*np.broadcast_arrays(fill, l2_bytes, merged, per_k_tile, epilogue, overflows))


def _neighbours(tile: TileCost, tiling: Tiling, rates: Rates) -> tuple[Array, Array]:
    """How many tiles along M, and along N, have reads that L2 can merge."""
    counts = tiling.along_m, tiling.along_n
    rows, columns = np.where(tile.swapped, counts[::-1], counts)
    room = np.maximum(rates.merged_readers / tile.cluster, 1)
    raster_group = np.clip(np.floor(columns / 2), 1, np.minimum(tile.raster, room))
    across = np.clip(room / np.minimum(rows, raster_group), 1, np.maximum(columns, 1))
    down = np.clip(rows, 1, room / across)
    along_m, along_n = np.where(tile.swapped, (across, down), (down, across))
    return along_m, along_n


def _tensor_bytes(workload: Workload, sizes: Sizes, m: Array) -> Array:
    total = np.zeros_like(m)
    extents: dict[str, Any] = asdict(sizes) | {M: m}
    if ragged := workload.tiles.ragged_axis:
        extents[BATCH] = sizes.batch * _occupied(extents[ragged], sizes.batch)
    operands = (each for side in (0, 1) for each in operands_on(side, workload.contractions))
    for access in (*operands, *workload.inputs, *workload.results):
        # Of each four, a sparse operand has two elements and a nibble.
        bits = DTYPES[access.dtype].bits
        size: Any = (bits / 2 + 1 if access.sparse else bits) / 8
        for axis, block in zip(access.axes, access.blocks, strict=True):
            size = size * (1 if block == WHOLE else extents[axis] / block)
        total += size * access.share / access.parts
    return total


def _request_cycles(access: Access, sizes: Sizes, rates: Rates) -> float:
    pitch = pitch_of(access, sizes)
    if pitch % SECTOR_BYTES:
        return rates.split_sector_cycles
    return rates.split_line_cycles if pitch % LINE_BYTES else 1


def pitch_of(access: Access, sizes: Sizes) -> int:
    """The bytes between rows. It assumes a dense tensor, and the best of an unknown M."""
    axis = access.contiguous_axis
    extent: int = 0 if axis in (M, "") else getattr(sizes, axis)
    return extent * DTYPES[access.dtype].bits // 8


class Limits(NamedTuple):
    """The cycles that a k-tile would take if each were all that held it back."""

    compute: Array
    fill: Array
    pair_dram: Array
    dram: Array
    l2: Array
    power: Array


class Estimate(NamedTuple):
    """The time of the busiest SM, its parts, and all that it follows from."""

    cycles: Array
    mainloops: Array
    epilogues: Array
    splitk: Array
    full_limits: Limits
    last_limits: Limits
    tile: TileCost
    tiling: Tiling
    waves: Waves
    traffic: Traffic


def dram_bytes_per_cycle(target: Target) -> float:
    """One SM's share."""
    card = target.card
    return target.rates.dram_efficiency * card.dram_bytes_per_second / card.hertz / card.sms


def estimate(
    tile: TileCost, tiling: Tiling, traffic: Traffic, ways: Array, target: Target
) -> Estimate:
    rates, waves = target.rates, _waves_of(tile, tiling, ways, target.card.sms)
    alone = np.where(waves.work_tiles > 1, tile.k_tile_among_others, tile.k_tile)

    def limits(busy: Array, l2_bytes: Array) -> Limits:
        """Those when that fraction of the SMs share L2, DRAM and power."""
        return Limits(
            alone,
            traffic.fill_cycles,
            np.where(busy > 0.5, 2 * traffic.dram_bytes, traffic.dram_bytes)
            / rates.pair_dram_bytes_per_cycle,
            busy * traffic.dram_bytes / dram_bytes_per_cycle(target),
            busy * l2_bytes / rates.l2_bytes_per_cycle,
            busy * (tile.power + rates.l2_power * traffic.l2_bytes),
        )

    full = limits(waves.full_busy, traffic.merged)
    last = limits(waves.last_busy, np.where(waves.streams, traffic.l2_bytes, traffic.merged))
    slowdown = np.where(waves.streams, np.float32(rates.stream_slowdown), np.float32(1))
    mainloops = waves.full_k_tiles * slowest(full) + waves.last_k_tiles * slowest(last) * slowdown

    # Tiles that share an SM hide each other's epilogues, all but the last.
    epilogue = traffic.epilogue
    together = np.minimum(waves.work_tiles, tile.ctas * tile.consumer_groups)
    hidden = mainloops / waves.work_tiles * (together - 1)
    between = np.maximum(epilogue - hidden, rates.unhidden_epilogue * epilogue) / together
    between = np.where(
        tile.overlaps, np.maximum(epilogue - mainloops / waves.work_tiles, 0), between
    )
    epilogues = (waves.work_tiles - 1) * between + epilogue
    splitk = rates.splitk_latency + waves.k_slices * tile.sum_bytes / rates.partial_bytes_per_cycle
    splitk *= waves.k_slices > 1

    cycles = rates.start + mainloops + epilogues + splitk
    cycles += rates.cluster_start * (tile.cluster > 1) + rates.stream_start * waves.may_stream
    cycles += rates.pingpong_start * (tile.consumer_groups > 1)
    # A cluster has as many CTAs along one axis as share the other's operand.
    cycles += tiling.along_m * tile.n_multicast * tile.m_totals
    cycles += tiling.along_n * tile.m_multicast * tile.n_totals
    return Estimate(cycles, mainloops, epilogues, splitk, full, last, tile, tiling, waves, traffic)


def slowest(limits: Limits) -> Array:
    """Their 4-norm: limits that are close get in each other's way, and the leaner kernel wins."""
    return np.sqrt(np.sqrt(sum(np.square(np.square(limit)) for limit in limits)))
