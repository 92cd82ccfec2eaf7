"""The cost model: the analytic time of each candidate, times a factor that was learned.

It works on arrays, for many candidates, splits of K and numbers of rows at once.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np

from gemmc.dialect.plan.config import STREAM, Config
from gemmc.dialect.plan.workload import Sizes
from gemmc.passes.planning import analytic, features
from gemmc.passes.planning.analytic import Array, Tiling, Traffic
from gemmc.passes.planning.candidate import Candidate
from gemmc.passes.planning.correction import correction_for, mainloop_kind
from gemmc.passes.planning.tile_cost import AVOIDED, TileCost, tile_costs

Record = TypeVar("Record", TileCost, Tiling, Traffic)

# What the analysis finds this many times slower than its best has hardly ever measured fastest.
CONTENDING = 1.3
# The arrays for so many pairs of rows and candidates stay in the CPU's cache.
_AT_ONCE = 16384


class Estimates(NamedTuple):
    """Times and waves, indexed by the number of rows and the candidate; times by the split too."""

    cycles: Array
    waves: Array


class CostModel:
    """Estimates candidates' times, each under the `splits` that could put idle SMs to work."""

    def __init__(self, candidates: Sequence[Candidate], splits: Sequence[int | str]) -> None:
        self.candidates, self.splits = candidates, splits
        first = candidates[0]
        self._workload = first.workload.swapped() if first.config.swap_ab else first.workload
        self._target = first.target
        self._tiles = TileCost(*np.array(list(tile_costs(candidates)), np.float32).T.copy())
        self._ways = ways_of(splits)
        self._mainloops = set(map(mainloop_kind, candidates))
        self._traits: dict[int, features.Traits] = {}

    @cached_property
    def codes(self) -> Array:
        """For each kernel that a candidate gives, which of the splits it runs."""
        config = self.candidates[0].config
        compiled = [replace(config, split_k=split).as_compiled for split in self.splits]
        return np.array([[each == code for each in compiled] for code in dict.fromkeys(compiled)])

    def config(self, number: int, split: int) -> Config:
        """The one at those indices of an estimate."""
        return replace(self.candidates[number].config, split_k=self.splits[split])

    def narrowed(self, numbers: Sequence[int]) -> CostModel:
        """A model of just those of its candidates."""
        return CostModel([self.candidates[number] for number in numbers], self.splits)

    def estimate(self, sizes: Sizes, rows: Sequence[int]) -> Estimates:
        """The estimates at each of `rows`. A split that is not worth trying takes for ever."""
        m = np.maximum(np.array(rows, np.float32), 1)
        chunks = np.array_split(m, min(len(m), len(m) * len(self.candidates) // _AT_ONCE + 1))
        parts = [self._estimate(_nonempty(sizes), chunk) for chunk in chunks]
        return Estimates(*map(np.concatenate, zip(*parts, strict=True)))

    def _estimate(self, sizes: Sizes, m: Array) -> Estimates:
        tiles = self._tiles
        tiling, traffic = self._tiled(tiles, sizes, m[:, None])

        def at(row: Array, number: Array, split: Array) -> analytic.Estimate:
            pair = row * len(self.candidates) + number
            parts = _taken(tiles, number), _taken(tiling, pair), _taken(traffic, pair)
            return analytic.estimate(*parts, self._ways[split], self._target)

        shape = (len(m), len(self.candidates), len(self.splits))
        found = np.full(shape, np.inf, np.float32)
        penalties = np.where(traffic.overflows, np.float32(AVOIDED), np.float32(1))
        # The first split is none, or a preset. The others are tried where they might beat it.
        first = analytic.estimate(tiles, tiling, traffic, self._ways[0], self._target)
        found[..., 0] = first.cycles * penalties
        bound = CONTENDING * found[..., 0].min(axis=1, keepdims=True)
        row, number = np.nonzero(analytic.least_cycles(tiles, tiling, self._target) < bound)
        parts = _taken(tiles, number), _taken(tiling, row * len(self.candidates) + number)
        pair, split = np.nonzero(analytic.worth_trying(*parts, self._ways[1:], self._workload))
        row, number, split = row[pair], number[pair], split + 1
        found[row, number, split] = at(row, number, split).cycles * penalties[row, number]

        correction = correction_for(self._target)
        if correction and correction.covers(self._mainloops):
            bound = CONTENDING * found.min(axis=(1, 2), keepdims=True)
            row, number, _ = contenders = np.unravel_index(np.flatnonzero(found <= bound), shape)
            factors = correction(self._features(at(*contenders), number, sizes, m[row]))
            corrected = found[contenders] * factors
            # The others get their row's largest factor, and so stay behind.
            found *= np.maximum.reduceat(factors, row.searchsorted(range(len(m))))[:, None, None]
            found[contenders] = corrected
        at_once = tiling.clusters * tiles.ctas * tiles.consumer_groups
        return Estimates(found, tiling.tiles / at_once)

    def uncorrected(self, sizes: Sizes, numbers: Array, ways: Array) -> tuple[Array, Array]:
        """The analytic cycles of these candidates under these splits, and their features."""
        tile, sizes = _taken(self._tiles, numbers), _nonempty(sizes)
        m = np.full(len(numbers), sizes.m, np.float32)
        found = analytic.estimate(tile, *self._tiled(tile, sizes, m), ways, self._target)
        return found.cycles, self._features(found, numbers, sizes, m)

    def _tiled(self, tiles: TileCost, sizes: Sizes, m: Array) -> tuple[Tiling, Traffic]:
        workload, rates = self._workload, self._target.rates
        tiling = analytic.tiling_of(tiles, workload, sizes, m)
        return tiling, analytic.traffic_of(tiles, tiling, workload, sizes, m, rates)

    def _features(self, found: analytic.Estimate, numbers: Array, sizes: Sizes, m: Array) -> Array:
        distinct, positions = np.unique(numbers, return_inverse=True)
        for number in set(distinct.tolist()) - self._traits.keys():
            self._traits[number] = features.traits_of(self.candidates[number])
        traits = np.array([self._traits[number] for number in distinct.tolist()], np.float32)
        setting = features.setting_of(found, self._workload, sizes, m, self._target)
        return np.hstack([traits[positions], setting])


def ways_of(splits: Sequence[int | str]) -> Array:
    """Stream-K is a split of 0 ways."""
    return np.array([0 if split == STREAM else split for split in splits], np.float32)


def _nonempty(sizes: Sizes) -> Sizes:
    return replace(sizes, n=max(sizes.n, 1), k=max(sizes.k, 1), batch=max(sizes.batch, 1))


def _taken(record: Record, index: Array) -> Record:
    """The index counts through all of a field's axes, which is faster than one for each."""
    return type(record)(*(field.take(index) for field in record))
