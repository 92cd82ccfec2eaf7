"""How many tiles a problem has, and how the SMs share them out. Stream-K is a split of 0 ways."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from gemmc.dialect.plan.workload import K, M, N, Sizes, Workload
from gemmc.passes.planning.splitting import MAX_STREAM_STEPS, stream_objection
from gemmc.passes.planning.tile_cost import TileCost

# NumPy's functions give `Any`.
Array = Any

# K is not cut where the last wave matters little, nor into shares shorter than this.
MANY_WAVES, FEWEST_STEPS = 16, 4
# The share of a tile that `gemm-rest-warps` saves a group, on average.
RESTING_GAIN = 0.15


class Tiling(NamedTuple):
    """Clusters' tiles: along M and N of one matrix or group, and in all. Then the k-tiles of each,
    and the clusters that the GPU has SMs for."""

    along_m: Array
    along_n: Array
    tiles: Array
    steps: Array
    clusters: Array


class Waves(NamedTuple):
    """The busiest SM's items. Then its steps, and the fraction of SMs that are busy, in full waves
    and in the last. That one cuts a tile into `shares`, and may be a stream."""

    items: Array
    full_steps: Array
    full_busy: Array
    last_steps: Array
    last_busy: Array
    shares: Array
    may_stream: Array
    streams: Array


def tiling_of(tile: TileCost, workload: Workload, sizes: Sizes, m: Array, sms: int) -> Tiling:
    axis, groups = workload.tiles.grouped_axis, sizes.batch

    def count(name: str, extent: Any, size: Array) -> Array:
        if name != axis:
            return ceildiv(extent, size)
        # A group ends halfway through a tile, on average, and may start so too.
        spare = 1 if workload.tiles.spans_groups else 0.5 - RESTING_GAIN * tile.may_rest
        return np.maximum(extent / size / groups + spare, 1) * occupied(extent, groups)

    along_m, along_n = count(M, m, tile.m), count(N, sizes.n, tile.n)
    steps = ceildiv(sizes.k / groups + tile.k if axis == K else sizes.k, tile.k)
    tiles, clusters = np.ceil(groups * along_m * along_n), np.maximum(sms // tile.cluster, 1)
    return Tiling(*np.broadcast_arrays(along_m, along_n, tiles, steps, clusters))


def occupied(extent: Any, groups: int) -> Array:
    """The most groups that can have a row, as a share of all. An empty one costs nothing."""
    return np.minimum(extent / groups, 1)


def share_out(tile: TileCost, tiling: Tiling, ways: Array, sms: int) -> Waves:
    """As `passes/schedule/tile_schedulers.py` does."""
    _, _, tiles, steps, clusters = tiling
    cuts, room = np.maximum(ways, 1), clusters * tile.blocks
    items, length = ceildiv(tiles * cuts, clusters), ceildiv(steps, cuts)
    waves = np.floor(tiles / room)
    left = tiles - waves * room
    run = np.maximum(ceildiv(left * steps, room), ceildiv(steps, tile.most_shares))
    streams = (ways == 0) & (left > 0) & (run + tile.overhead_steps < steps)
    blocks = np.minimum(tile.blocks, ceildiv(tiles * steps, run * clusters))
    last_steps = np.where(streams, blocks * run, length)
    in_last = np.where(streams, left * steps / last_steps, tiles * cuts - (items - 1) * clusters)
    return Waves(
        items=np.where(streams, blocks * (waves + 1), items),
        full_steps=np.where(streams, blocks * waves * steps, (items - 1) * length),
        full_busy=clusters * tile.cluster / sms,
        last_steps=last_steps,
        last_busy=in_last * tile.cluster / sms,
        shares=np.where(streams, steps / run + 1, cuts),
        may_stream=ways == 0,
        streams=streams,
    )


def worth_trying(tile: TileCost, tiling: Tiling, ways: Array, workload: Workload) -> Array:
    """It adds an axis for the `ways`. A lone one is a preset."""
    waves = (tiling.tiles / (tiling.clusters * tile.blocks))[..., None]
    if len(ways) == 1:
        return np.ones(waves.shape, bool)
    steps = tiling.steps[..., None]
    is_even = (waves * ways <= 1) & (steps >= ways * FEWEST_STEPS)
    is_even &= ways <= tile.most_shares[:, None]
    is_stream = (waves < MANY_WAVES) & (steps >= 2 * FEWEST_STEPS) & (steps <= MAX_STREAM_STEPS)
    is_stream &= stream_objection(workload) is None
    return (ways == 1) | ((tile.may_split[:, None] > 0) & np.where(ways == 0, is_stream, is_even))


def ceildiv(numerator: Any, denominator: Any) -> Array:
    """At least 1."""
    return np.maximum(np.ceil(numerator / denominator), 1)
