"""Estimates kernels' times, in clock cycles, from their waves of tiles, traffic and power.

It works on arrays, for many candidates, splits of K and numbers of rows at once. The constants that
are floats were fitted to `bench.planner_quality`'s timings on an H200.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gemmc.dialect.config import STREAM
from gemmc.dialect.layouts import LINE_BYTES
from gemmc.dialect.workload import WHOLE, Access, K, M, N, Sizes
from gemmc.passes.planning.candidate import Candidate
from gemmc.passes.planning.splitting import MAX_STREAM_STEPS, stream_objection
from gemmc.passes.planning.tile_cost import SPILL_PENALTY, TileCost, tile_cost
from gemmc.runtime.dtypes import DTYPES

# NumPy's functions give `Any`.
Array = Any

# From the end of the kernel before to the first MMA; clusters, teams and a full GPU add to it.
START_CYCLES = 3080.0
CLUSTER_START_CYCLES = 745.0
TEAMS_START_CYCLES = 198.0
CROWDED_START_CYCLES = 355.0
# A large product is limited by power. These are cycles of the whole budget for each cycle of the
# tensor cores, and for a byte read from L2 and from DRAM.
TENSOR_POWER = 0.931
L2_POWER = 0.0004
DRAM_POWER = 0.0206
# TMA is slow to fill what lies past a tensor's edge.
PADDING_BYTES_PER_CYCLE = 15.2
# What a pair of SMs can draw from DRAM. Blocks share a pair once half the SMs are busy.
PAIR_DRAM_BYTES_PER_CYCLE = 50.3
# How many times the requests it takes to read rows that straddle L2's sectors, or its lines.
SECTOR_BYTES = 32
SPLIT_SECTORS = 2.59
SPLIT_LINES = 1.06
# Writing a partial sum, counting the arrival and reading the others' are a round trip each.
COMBINE_LATENCY = 2240.0
PARTIAL_BYTES_PER_CYCLE = 43.3
# Under stream-K, blocks that share an operand are at different K, so L2 loses some of it.
STREAM_MISSES = 0.487
STREAM_CACHE_BYTES = 9.2e6
STREAM_CYCLES = 617.0
# The share of a weight that L2 loses, if its group has many tiles.
REREADS = 0.5
# The bytes of a result that an SM writes in a cycle, when all of them do.
STORE_BYTES_PER_CYCLE = 96.8
# The norm by which limits combine.
SHARPNESS = 6
# K is not cut where the last wave matters little, nor into shares shorter than this.
MANY_WAVES, FEWEST_STEPS = 16, 4
# The most workspace that the partial results of reductions should take.
MOST_PARTIAL_BYTES = 48 * 2**20


class Estimates(NamedTuple):
    """Each is indexed by the number of rows, the candidate and the split."""

    cycles: Array
    waves: Array


class _Work(NamedTuple):
    """The busiest SM's items, and its steps in full waves and in the last. That one keeps a
    fraction of the SMs busy, cuts a tile into `shares`, and may be a stream."""

    items: Array
    full_steps: Array
    last_steps: Array
    last_busy: Array
    shares: Array
    streams: Array


class CostModel:
    """`splits` are tried with every candidate, where they could put idle SMs to work."""

    def __init__(
        self, candidates: Sequence[Candidate], splits: Sequence[int | str], sms: int
    ) -> None:
        self.candidates, self.splits, self._sms = candidates, splits, sms
        first = candidates[0]
        self._workload = first.workload.swapped() if first.config.swap_ab else first.workload
        self._target = first.target
        self._tiles = TileCost(*np.array(list(map(tile_cost, candidates)), np.float32).T)

    def estimate(self, sizes: Sizes, rows: Sequence[int]) -> Estimates:
        """A split that is not worth trying takes for ever."""
        m = np.maximum(np.array(rows, np.float32), 1)[:, None]
        sizes = replace(sizes, n=max(sizes.n, 1), batch=max(sizes.batch, 1))
        tiles, steps = self._work(self._tiles, sizes, m)
        room = self._clusters(self._tiles) * self._tiles.blocks
        # Stream-K is 0 ways.
        ways = np.array([0 if split == STREAM else split for split in self.splits], np.float32)
        tried = self._worth_trying(tiles / room, steps, ways)
        at_rows, at_candidate, at_split = np.nonzero(tried)
        cost = TileCost(*(field[at_candidate] for field in self._tiles))
        cycles = np.full(tried.shape, np.inf, np.float32)
        cycles[tried] = self._cycles(cost, sizes, m[at_rows, 0], ways[at_split])
        return Estimates(cycles, tiles / room / self._tiles.teams)

    def _cycles(self, tile: TileCost, sizes: Sizes, m: Array, ways: Array) -> Array:
        target, clusters = self._target, self._clusters(tile)
        tiles, steps = self._work(tile, sizes, m)
        work = self._share_out(tile, tiles, steps, ways)

        # What one block's step draws on the resources that all SMs share, in cycles.
        filled_m, filled_n = (x / (_ceil(x, t) * t) for x, t in ((m, tile.m), (sizes.n, tile.n)))
        lhs, rhs = (_misalignment(access, sizes) for access in self._workload.operands)
        l2_bytes = tile.m_bytes * filled_m * lhs + tile.n_bytes * filled_n * rhs
        partials = tile.partial_bytes * tiles * tile.cluster
        all_bytes = self._dram_bytes(sizes, m) + 2 * partials
        if (axis := self._workload.grouped_axis) in (M, N):
            across = _ceil(sizes.n, tile.n) if axis == M else _ceil(m, tile.m)
            all_bytes = all_bytes * (1 + REREADS * np.maximum(1 - sizes.batch * across / tiles, 0))
        dram_bytes = all_bytes / (tiles * tile.cluster * steps)
        power = tile.tensor * TENSOR_POWER + tile.power + L2_POWER * l2_bytes
        alone = np.where(work.items > 1, tile.step_among_others, tile.step)
        padding = tile.m_bytes * (1 - filled_m) + tile.n_bytes * (1 - filled_n)
        alone = _slowest(alone, padding / PADDING_BYTES_PER_CYCLE)

        def pace(busy: Any, dram_bytes: Array) -> Array:
            shared = l2_bytes / target.l2_bytes_per_cycle, dram_bytes / target.dram_bytes_per_cycle
            pair = np.where(busy > 0.5, 2, 1) * dram_bytes / PAIR_DRAM_BYTES_PER_CYCLE
            return _slowest(
                alone, pair, *(busy * x for x in (*shared, power + DRAM_POWER * dram_bytes))
            )

        wave_bytes = dram_bytes * work.last_steps * work.last_busy * self._sms
        missed = (
            work.streams * l2_bytes * np.minimum(wave_bytes / STREAM_CACHE_BYTES, STREAM_MISSES)
        )
        main = work.full_steps * pace(clusters * tile.cluster / self._sms, dram_bytes)
        main += work.last_steps * pace(work.last_busy, np.maximum(dram_bytes, missed))

        # Tiles that share an SM hide each other's epilogues, all but the last.
        together = np.minimum(work.items, tile.blocks * tile.teams)
        hidden = main / work.items * (together - 1)
        between = (work.items - 1) * np.maximum(tile.epilogue - hidden, 0) / together
        written = tile.result_bytes * filled_m * filled_n * work.last_busy / work.shares
        last = _slowest(tile.epilogue, written / STORE_BYTES_PER_CYCLE)
        combine = COMBINE_LATENCY + work.shares * tile.sum_bytes / PARTIAL_BYTES_PER_CYCLE
        last += (work.shares > 1) * combine + (ways == 0) * STREAM_CYCLES

        start = START_CYCLES + CLUSTER_START_CYCLES * (tile.cluster > 1)
        start += TEAMS_START_CYCLES * (tile.teams > 1)
        start += CROWDED_START_CYCLES * np.minimum(work.items - 1 + work.last_busy, 1)
        total = start + main + between + last
        return np.where(partials > MOST_PARTIAL_BYTES, SPILL_PENALTY * total, total)

    def _work(self, tile: TileCost, sizes: Sizes, m: Array) -> tuple[Array, Array]:
        """The clusters' tiles, and the K steps of each."""
        axis, groups, k = self._workload.grouped_axis, sizes.batch, sizes.k
        tiles = groups * np.ones_like(m)
        for name, extent, size in ((M, m, tile.m), (N, sizes.n, tile.n)):
            # A group ends halfway through a tile, on average.
            ragged = np.maximum(extent / size / groups + 0.5, np.minimum(extent / groups, 1))
            tiles = tiles * (ragged if name == axis else _ceil(extent, size))
        return np.ceil(tiles), _ceil(k / groups + tile.k if axis == K else k, tile.k)

    def _clusters(self, tile: TileCost) -> Array:
        return np.maximum(self._sms // tile.cluster, 1)

    def _share_out(self, tile: TileCost, tiles: Array, steps: Array, ways: Array) -> _Work:
        clusters, cuts = self._clusters(tile), np.maximum(ways, 1)
        items, length = _ceil(tiles * cuts, clusters), _ceil(steps, cuts)
        room = clusters * tile.blocks
        waves, left = np.divmod(tiles, room)
        run = np.maximum(_ceil(left * steps, room), _ceil(steps, tile.most_shares))
        streams = (ways == 0) & (left > 0) & (run + tile.overhead_steps < steps)
        blocks = np.minimum(tile.blocks, _ceil(tiles * steps, run * clusters))
        last_steps = np.where(streams, blocks * run, length)
        in_last = np.where(
            streams, left * steps / last_steps, tiles * cuts - (items - 1) * clusters
        )
        return _Work(
            np.where(streams, blocks * (waves + 1), items),
            np.where(streams, blocks * waves * steps, (items - 1) * length),
            last_steps,
            in_last * tile.cluster / self._sms,
            np.where(streams, steps / run + 1, cuts),
            streams,
        )

    def _worth_trying(self, waves: Array, steps: Array, ways: Array) -> Array:
        if len(ways) == 1:
            return np.ones((*waves.shape, 1), bool)
        tile, waves, steps = self._tiles, waves[..., None], steps[..., None]
        is_even = (waves * ways <= 1) & (steps >= ways * FEWEST_STEPS)
        is_even &= ways <= tile.most_shares[:, None]
        is_stream = (waves < MANY_WAVES) & (steps >= 2 * FEWEST_STEPS) & (steps <= MAX_STREAM_STEPS)
        is_stream &= stream_objection(self._workload) is None
        fits: Array = tile.may_split[:, None] > 0
        return (ways == 1) | (fits & np.where(ways == 0, is_stream, is_even))

    def _dram_bytes(self, sizes: Sizes, m: Array) -> Array:
        workload, total = self._workload, np.zeros_like(m)
        for access in (*workload.operands, *workload.inputs, *workload.results):
            size: Any = DTYPES[access.dtype].bits / 8
            for axis, block in zip(access.axes, access.blocks, strict=True):
                extent = m if axis == M else getattr(sizes, axis)
                size = size * (1 if block == WHOLE else extent / block)
            is_gated = access in workload.operands and workload.gate_axis in access.axes
            total += size * (workload.gates if is_gated and not workload.gate_is_split else 1)
        return total


def _misalignment(access: Access, sizes: Sizes) -> float:
    """It assumes a dense operand, and the best of an M that it is not told."""
    extent = 0 if access.contiguous_axis == M else getattr(sizes, access.contiguous_axis)
    pitch = extent * DTYPES[access.dtype].bits // 8
    return SPLIT_SECTORS if pitch % SECTOR_BYTES else SPLIT_LINES if pitch % LINE_BYTES else 1


def _slowest(*limits: Array) -> Array:
    """Limits that are close get in each other's way, and of two kernels the leaner one wins."""
    largest = np.maximum(np.maximum.reduce(limits), 1)
    total: Array = largest * sum((limit / largest) ** SHARPNESS for limit in limits) ** (
        1 / SHARPNESS
    )
    return total


def _ceil(numerator: Any, denominator: Any) -> Array:
    return np.maximum(np.ceil(numerator / denominator), 1)
