"""Estimates kernels' times, in clock cycles, from their waves of tiles, traffic and power.

It works on arrays, for many candidates, splits of K and numbers of rows at once.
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
from gemmc.passes.planning.splitting import MAX_STREAM_STEPS
from gemmc.passes.planning.tile_cost import SPILL_PENALTY, TileCost, tile_cost
from gemmc.runtime.dtypes import DTYPES

Array = np.ndarray[Any, Any]

# From the end of the kernel before to the first MMA; a cluster and a full GPU start later.
START_CYCLES = 1980.0
CLUSTER_START_CYCLES = 208.0
CROWDED_START_CYCLES = 1090.0
# A large product is limited by power. These are cycles of the whole budget for each cycle of the
# tensor cores, on real data and on padding, and for a byte read from L2 and from DRAM.
TENSOR_POWER = 1.0
PADDING_POWER = 0.6
L2_POWER = 0.004
DRAM_POWER = 0.017
# How many times the requests it takes to read rows that straddle L2's sectors, or its lines.
SECTOR_BYTES = 32
SPLIT_SECTORS = 2.0
SPLIT_LINES = 1.1
# Writing a partial sum, counting the arrival and reading the others' are a round trip each.
COMBINE_LATENCY = 1170.0
PARTIAL_BYTES_PER_CYCLE = 50.7
# Under stream-K, blocks that share an operand are at different K, so L2 loses some of it.
STREAM_MISSES = 0.8
STREAM_CACHE_BYTES = 30e6
STREAM_CYCLES = 208.0
# The bytes of a result that an SM writes in a cycle, when all of them do.
STORE_BYTES_PER_CYCLE = 20.9
# K is not cut where the last wave matters little, nor into shares shorter than this.
MANY_WAVES, FEWEST_STEPS = 16, 4
# The most workspace that the partial results of reductions should take.
MOST_PARTIAL_BYTES = 48 * 2**20


class Estimates(NamedTuple):
    """Each is indexed by the number of rows, the candidate and the split."""

    cycles: Array
    waves: Array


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
        workload, sms = self._workload, self._sms
        tiles, steps = self._work(tile, sizes, m)
        items, length, shares, streamed = self._share_out(tile, tiles, steps, ways)
        all_steps = tiles * steps * tile.cluster / sms
        busy = np.minimum(all_steps / length, 1)

        # Padding costs neither traffic nor much power.
        filled_m, filled_n = (x / (_ceil(x, t) * t) for x, t in ((m, tile.m), (sizes.n, tile.n)))
        lhs, rhs = (_misalignment(access, sizes) for access in workload.operands)
        l2_bytes = tile.m_bytes * filled_m * lhs + tile.n_bytes * filled_n * rhs
        step = np.where(items > 1, tile.step_among_others, tile.step)
        main = length * _softmax(step, l2_bytes * busy / self._target.l2_bytes_per_cycle)

        # Tiles that share an SM hide each other's epilogues, all but the last.
        together = np.minimum(items, tile.blocks * tile.teams)
        hidden = main / items * (together - 1)
        between = (items - 1) * np.maximum(tile.epilogue - hidden, 0) / together
        written = tile.result_bytes * filled_m * filled_n * busy / shares
        last = _softmax(tile.epilogue, written / STORE_BYTES_PER_CYCLE)
        combine = COMBINE_LATENCY + shares * tile.sum_bytes / PARTIAL_BYTES_PER_CYCLE
        last += (shares > 1) * combine + (ways == 0) * STREAM_CYCLES

        all_bytes = self._dram_bytes(sizes, m)
        # The stream comes after the whole waves, and takes at least as long as its misses.
        misses = (
            np.minimum(all_bytes * streamed / all_steps / STREAM_CACHE_BYTES, 1) * STREAM_MISSES
        )
        missed = streamed * l2_bytes * misses / self._target.dram_bytes_per_cycle
        last += np.maximum(missed - streamed * step, 0)
        dram_bytes = all_bytes / sms
        partials = tile.partial_bytes * tiles * tile.cluster
        dram = (dram_bytes + 2 * partials / sms) / self._target.dram_bytes_per_cycle
        tensor = PADDING_POWER + (TENSOR_POWER - PADDING_POWER) * filled_m * filled_n
        power = all_steps * (tile.tensor * tensor + tile.power + L2_POWER * l2_bytes)
        start = START_CYCLES + CLUSTER_START_CYCLES * (tile.cluster > 1)
        start += CROWDED_START_CYCLES * (busy > 0.5)
        total = start + _softmax(main + between, dram, power + DRAM_POWER * dram_bytes) + last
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

    def _share_out(
        self, tile: TileCost, tiles: Array, steps: Array, ways: Array
    ) -> tuple[Array, Array, Array, Array]:
        """The busiest SM's items and K steps, the shares of a tile, and the steps in a stream."""
        clusters, cuts = self._clusters(tile), np.maximum(ways, 1)
        items = _ceil(tiles * cuts, clusters)
        room = clusters * tile.blocks
        waves, left = np.divmod(tiles, room)
        run = np.maximum(_ceil(left * steps, room), _ceil(steps, tile.most_shares))
        streams = (ways == 0) & (left > 0) & (run + tile.overhead_steps < steps)
        blocks = np.minimum(tile.blocks, _ceil(tiles * steps, run * clusters))
        return (
            np.where(streams, blocks * (waves + 1), items),
            np.where(streams, blocks * (waves * steps + run), items * _ceil(steps, cuts)),
            np.where(streams, steps / run + 1, cuts),
            streams * left * steps / clusters,
        )

    def _worth_trying(self, waves: Array, steps: Array, ways: Array) -> Array:
        if len(ways) == 1:
            return np.ones((*waves.shape, 1), bool)
        tile, waves, steps = self._tiles, waves[..., None], steps[..., None]
        is_even = (waves * ways <= 1) & (steps >= ways * FEWEST_STEPS)
        is_even &= ways <= tile.most_shares[:, None]
        is_stream = (waves < MANY_WAVES) & (steps >= 2 * FEWEST_STEPS) & (steps <= MAX_STREAM_STEPS)
        is_stream &= self._workload.grouped_axis is None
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


def _softmax(*limits: Array) -> Array:
    """Limits that are close get in each other's way, and of two kernels the leaner one wins."""
    largest = np.maximum(np.maximum.reduce(limits), 1)
    total: Array = largest * sum((limit / largest) ** 8 for limit in limits) ** 0.125
    return total


def _ceil(numerator: Any, denominator: Any) -> Array:
    return np.maximum(np.ceil(numerator / denominator), 1)
