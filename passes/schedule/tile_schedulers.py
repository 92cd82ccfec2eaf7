"""The ways in which clusters share out tiles: whole, cut evenly along K, or as one stream."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from gemmc.dialect.ir.index_builder import Int
from gemmc.dialect.ops.tile import Grid
from gemmc.passes.planning.splitting import Splitting


class Share(NamedTuple):
    """Share `number` of a tile whose K is cut so many `ways`. Its tile has a `counter`, and its
    tile's partial sums the slots from `first_slot` on."""

    first_step: Int
    steps: Int
    number: Int
    ways: Int
    counter: Int
    first_slot: Int


class Items(Protocol):
    """The host works out `total`, which bounds the clusters, and the `slots` for partial sums."""

    total: Int
    slots: Int

    def deal(self, grid: Grid) -> Int:
        """Settles this cluster's items, for `tile` and `share`, and gives where they end."""

    def tile(self, item: Int) -> Int: ...

    def share(self, item: Int, steps: Int) -> Share: ...


class WholeTiles:
    def __init__(self, tiles: Int) -> None:
        self.total, self.slots = tiles, Int(0)

    def deal(self, grid: Grid) -> Int:
        return self.total

    def tile(self, item: Int) -> Int:
        return item

    def share(self, item: Int, steps: Int) -> Share:
        return Share(Int(0), steps, Int(0), Int(1), Int(0), Int(0))


class EvenSplit:
    """Each tile is `ways` items. If the workspace cannot hold them all, the first stay whole.

    Neighbouring items are the same share of neighbouring tiles, so L2 can merge their reads.
    """

    def __init__(self, tiles: Int, ways: int, splitting: Splitting) -> None:
        cut = tiles.min(splitting.most_tiles(ways))
        self._ways, self._whole, self._cut = ways, tiles - cut, cut.max(1)
        self.total, self.slots = tiles + cut * (ways - 1), cut * ways

    def deal(self, grid: Grid) -> Int:
        return self.total

    def tile(self, item: Int) -> Int:
        return item.min(self._whole) + self._past_whole(item) % self._cut

    def share(self, item: Int, steps: Int) -> Share:
        is_whole, past = item < self._whole, self._past_whole(item)
        tile, index = past % self._cut, past // self._cut
        length = steps.where(is_whole, steps.ceildiv(self._ways))
        first = (index * length).min(steps)
        count = Int(1).where(is_whole, self._ways)
        return Share(first, length.min(steps - first), index, count, tile, tile * self._ways)

    def _past_whole(self, item: Int) -> Int:
        return (item - self._whole).max(0)


class Stream:
    """Stream-K: whole waves of tiles, and then an equal run of the last wave's steps for each
    cluster. A run spans at most two tiles."""

    def __init__(self, tiles: Int, steps: Int, splitting: Splitting) -> None:
        limit = splitting.most_tiles(2)
        self._tiles, self._splitting = tiles, splitting
        # A tile without steps still needs its epilogue.
        self._steps = steps.max(1)
        self.total = (tiles.min(limit) * splitting.most_slices).min(limit)
        self.slots = self.total + tiles.min(limit)

    def deal(self, grid: Grid) -> Int:
        clusters, steps, splitting = Int(grid.count), self._steps, self._splitting
        left = self._tiles % clusters
        units = left * steps
        run = ((units + clusters - 1) // clusters).max(steps.ceildiv(splitting.most_slices))
        self._run = run.where(run + splitting.overhead_k_tiles < steps, steps)
        self._cluster, self._clusters, self._whole = Int(grid.index), clusters, self._tiles - left
        self._begin = (self._cluster * self._run).min(units)
        self._end = (self._begin + self._run).min(units)
        self._first_tile = self._begin // steps
        spanned = (self._end + steps - 1) // steps - self._first_tile
        return self._whole + spanned * clusters

    def tile(self, item: Int) -> Int:
        return item.where(item < self._whole, self._whole + self._left_tile(item))

    def share(self, item: Int, steps: Int) -> Share:
        is_whole, tile = item < self._whole, self._left_tile(item)
        start = tile * self._steps
        first, last = (self._begin - start).max(0), (self._end - start).min(steps)
        first_cluster = start // self._run
        count = (start + self._steps - 1) // self._run - first_cluster + 1
        return Share(
            Int(0).where(is_whole, first),
            steps.where(is_whole, last - first),
            Int(0).where(is_whole, self._cluster - first_cluster),
            Int(1).where(is_whole, count),
            tile,
            first_cluster + tile,
        )

    def _left_tile(self, item: Int) -> Int:
        return self._first_tile + Int(0).where(item < self._whole + self._clusters, 1)
