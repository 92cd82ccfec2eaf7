"""The ways in which clusters share out tiles: whole, cut evenly along K, or as one stream.

A scheduler numbers the *work tiles*. Each is one tile for every CTA of a cluster, or a K slice of
those. The host works out their `count`, which bounds the clusters, and that of the `partials`.
"""

from __future__ import annotations

from typing import NamedTuple

from gemmc.dialect.ir.index_builder import Int
from gemmc.dialect.ops.tile import Grid
from gemmc.passes.planning.resources import Splitting


class KSlice(NamedTuple):
    """Slice `number` of a tile whose K is cut so many `ways`. That tile has a `counter`, and the
    partial sums from `first_partial` on."""

    first_k_tile: Int
    k_tiles: Int
    number: Int
    ways: Int
    counter: Int
    first_partial: Int


class TileScheduler:
    """Makes each tile one work tile. The schedulers that cut K also have a `k_slice`."""

    def __init__(self, tiles: Int) -> None:
        self.count = tiles

    def assign(self, grid: Grid) -> Int:
        """Settles this cluster's work tiles, and gives the number at which they end."""
        return self.count

    def tile(self, work: Int) -> Int:
        return work


class EvenSplit(TileScheduler):
    """Cuts each tile into `ways` K slices. If the workspace cannot hold all, the first stay whole.

    Neighbours are the same K slice of neighbouring tiles, so L2 can merge their reads.
    """

    def __init__(self, tiles: Int, ways: Int, splitting: Splitting) -> None:
        cut = tiles.min(Int(splitting.most_partials) // ways).min(splitting.most_counted)
        self._ways, self._whole, self._cut = ways, tiles - cut, cut.max(1)
        self.count, self.partials = tiles + cut * (ways - 1), cut * ways

    def tile(self, work: Int) -> Int:
        return work.min(self._whole) + self._past_whole(work) % self._cut

    def k_slice(self, work: Int, k_tiles: Int) -> KSlice:
        is_whole, past = work < self._whole, self._past_whole(work)
        tile, index = past % self._cut, past // self._cut
        length = k_tiles.where(is_whole, k_tiles.ceildiv(self._ways))
        first = (index * length).min(k_tiles)
        count = Int(1).where(is_whole, self._ways)
        return KSlice(first, length.min(k_tiles - first), index, count, tile, tile * self._ways)

    def _past_whole(self, work: Int) -> Int:
        return (work - self._whole).max(0)


class StreamK(TileScheduler):
    """Gives each cluster whole waves of tiles, and then an equal run of the last wave's k-tiles.
    A run spans at most two tiles."""

    def __init__(self, tiles: Int, k_tiles: Int, splitting: Splitting) -> None:
        limit = splitting.most_tiles(2)
        self._tiles, self._splitting = tiles, splitting
        # A tile without k-tiles still needs its epilogue.
        self._k_tiles = k_tiles.max(1)
        self.count = (tiles.min(limit) * splitting.most_slices).min(limit)
        self.partials = self.count + tiles.min(limit)

    def assign(self, grid: Grid) -> Int:
        clusters, k_tiles, splitting = Int(grid.count), self._k_tiles, self._splitting
        left = self._tiles % clusters
        units = left * k_tiles
        run = ((units + clusters - 1) // clusters).max(k_tiles.ceildiv(splitting.most_slices))
        self._run = run.where(run + splitting.overhead_k_tiles < k_tiles, k_tiles)
        self._cluster, self._clusters, self._whole = Int(grid.index), clusters, self._tiles - left
        self._begin = (self._cluster * self._run).min(units)
        self._end = (self._begin + self._run).min(units)
        self._first_tile = self._begin // k_tiles
        spanned = (self._end + k_tiles - 1) // k_tiles - self._first_tile
        return self._whole + spanned * clusters

    def tile(self, work: Int) -> Int:
        return work.where(work < self._whole, self._whole + self._left_tile(work))

    def k_slice(self, work: Int, k_tiles: Int) -> KSlice:
        is_whole, tile = work < self._whole, self._left_tile(work)
        start = tile * self._k_tiles
        first, last = (self._begin - start).max(0), (self._end - start).min(k_tiles)
        first_cluster = start // self._run
        count = (start + self._k_tiles - 1) // self._run - first_cluster + 1
        return KSlice(
            Int(0).where(is_whole, first),
            k_tiles.where(is_whole, last - first),
            Int(0).where(is_whole, self._cluster - first_cluster),
            Int(1).where(is_whole, count),
            tile,
            first_cluster + tile,
        )

    def _left_tile(self, work: Int) -> Int:
        return self._first_tile + Int(0).where(work < self._whole + self._clusters, 1)
