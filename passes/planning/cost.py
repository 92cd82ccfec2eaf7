"""Estimates a kernel's time, in clock cycles, from its waves of tiles, traffic and epilogue.

It works on arrays, for many candidates, splits of K and numbers of rows at once.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gemmc.dialect.hardware.targets import Target
from gemmc.dialect.plan.config import STREAM
from gemmc.dialect.plan.workload import Sizes
from gemmc.passes.planning.candidate import Candidate
from gemmc.passes.planning.tile_cost import AVOIDED, TileCost, tile_cost
from gemmc.passes.planning.traffic import Traffic, traffic_of
from gemmc.passes.planning.waves import Array, Tiling, Waves, share_out, tiling_of, worth_trying

# From the end of the kernel before to the first MMA. Clusters and teams add to it.
START, CLUSTER_START, TEAMS_START = 3450, 550, 130
# What a pair of SMs can draw from DRAM. Blocks share a pair once half the SMs are busy.
PAIR_DRAM_BYTES_PER_CYCLE = 60
# The power that a byte from L2 takes, in cycles of the tensor cores.
L2_POWER = 0.0015
# The share of an epilogue that shows even beside another tile's mainloop.
UNHIDDEN_EPILOGUE = 0.6
# Writing a partial sum, counting the arrival and reading the others' are a round trip each.
COMBINE_LATENCY, PARTIAL_BYTES_PER_CYCLE = 1950, 34
# Under stream-K, blocks that share an operand are at different K, so L2 keeps less of it.
STREAM_START, STREAM_SLOWDOWN = 1000, 1.15


def cycles(tile: TileCost, waves: Waves, traffic: Traffic, target: Target) -> Array:
    """The time of the busiest SM."""
    alone = np.where(waves.items > 1, tile.step_among_others, tile.step)

    def step(busy: Array, l2_bytes: Array) -> Array:
        """When that fraction of the SMs share L2, DRAM and the power budget."""
        return _slowest(
            alone,
            traffic.fill_cycles,
            np.where(busy > 0.5, 2, 1) * traffic.dram_bytes / PAIR_DRAM_BYTES_PER_CYCLE,
            busy * traffic.dram_bytes / target.dram_bytes_per_cycle,
            busy * l2_bytes / target.l2_bytes_per_cycle,
            busy * (tile.power + L2_POWER * traffic.l2_bytes),
        )

    last_step = step(waves.last_busy, np.where(waves.streams, traffic.l2_bytes, traffic.merged))
    mainloops = waves.full_steps * step(waves.full_busy, traffic.merged)
    mainloops += waves.last_steps * last_step * np.where(waves.streams, STREAM_SLOWDOWN, 1)

    # Tiles that share an SM hide each other's epilogues, all but the last.
    epilogue, together = traffic.epilogue, np.minimum(waves.items, tile.blocks * tile.teams)
    hidden = mainloops / waves.items * (together - 1)
    between = np.maximum(epilogue - hidden, UNHIDDEN_EPILOGUE * epilogue) / together
    combine = COMBINE_LATENCY + waves.shares * tile.sum_bytes / PARTIAL_BYTES_PER_CYCLE
    ends = (waves.items - 1) * between + epilogue + (waves.shares > 1) * combine

    start = START + CLUSTER_START * (tile.cluster > 1) + TEAMS_START * (tile.teams > 1)
    return start + STREAM_START * waves.may_stream + mainloops + ends


def _slowest(*limits: Array) -> Array:
    """Their 4-norm: limits that are close get in each other's way, and the leaner kernel wins."""
    return np.sqrt(np.sqrt(sum(np.square(np.square(limit)) for limit in limits)))


class Estimates(NamedTuple):
    """Each is indexed by the number of rows and the candidate, and `cycles` by the split too."""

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
        self._ways = np.array([0 if split == STREAM else split for split in splits], np.float32)

    def narrowed(self, numbers: Sequence[int]) -> CostModel:
        """For just those of its candidates."""
        return CostModel([self.candidates[number] for number in numbers], self.splits, self._sms)

    def estimate(self, sizes: Sizes, rows: Sequence[int]) -> Estimates:
        """A split that is not worth trying takes for ever."""
        tiles, workload = self._tiles, self._workload
        m = np.maximum(np.array(rows, np.float32), 1)[:, None]
        sizes = replace(sizes, n=max(sizes.n, 1), batch=max(sizes.batch, 1))
        tiling = tiling_of(tiles, workload, sizes, m, self._sms)
        traffic = traffic_of(tiles, tiling, workload, sizes, m, self._target)

        tried = worth_trying(tiles, tiling, self._ways, workload)
        row, candidate, split = np.nonzero(tried)
        tile = TileCost(*(field[candidate] for field in tiles))
        waves = share_out(
            tile, Tiling(*(field[row, candidate] for field in tiling)), self._ways[split], self._sms
        )
        found = np.full(tried.shape, np.inf, np.float32)
        found[tried] = cycles(
            tile, waves, Traffic(*(field[row, candidate] for field in traffic)), self._target
        )
        found[traffic.overflows] *= AVOIDED
        return Estimates(found, tiling.tiles / (tiling.clusters * tiles.blocks * tiles.teams))
