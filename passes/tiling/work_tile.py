"""The loop over work tiles, and where each one lies. `groups.py` has the kinds that groups make."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from mlir import ir
from mlir.dialects import gpu

from gemmc.dialect.analysis.group_windows import Lead
from gemmc.dialect.hardware.layouts import Point
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.index_builder import Int, i32
from gemmc.dialect.ops.tile import LOWER, UPPER, ForEachTile
from gemmc.dialect.plan.workload import BATCH, WHOLE, M, N
from gemmc.passes.planning.candidate import Candidate
from gemmc.passes.tiling import tiles
from gemmc.passes.tiling.index_maps import IndexMap, IndexMaps
from gemmc.runtime.errors import Error

Extents = Mapping[str, Int]
# The product's rows and columns that one element stands for. Each may be WHOLE.
Cover = tuple[int, int]


class KTile(NamedTuple):
    """A k-tile's `number` along K, and the batch that it reads. If it has a `kept` range of the
    ragged axis, it adds only to the sums there."""

    number: Int
    batch: IndexMap
    kept: tuple[Int, Int] | None = None


@dataclass(frozen=True, kw_only=True)
class WorkTile:
    """Where a tile of the product lies in a problem of those `extents`, and what it sums.

    Its mainloop takes `k_tiles`, and if it has a `k_range` only the values there count. Along a
    `ragged_axis` the elements may end before the extent. Of several accumulators it is at `part`.
    Along a `held_axis` it is the only tile. With a `triangle`, only its elements within that count,
    and each stands for its mirror image too.
    """

    maps: IndexMaps
    extents: Extents
    k_tiles: Int
    first_k_tile: Int | int = 0
    k_range: tuple[Int, Int] | None = None
    ragged_axis: str = ""
    part: int = 0
    held_axis: str = ""
    triangle: str | None = None

    def start(self, axis: str) -> Int:
        return Int(self.maps[axis].start)

    def end(self, axis: str, lead: Lead) -> Int:
        """Where padding begins, for a value that counts from `lead`."""
        return self.extents[axis]

    def number(self, axis: str, size: int) -> tuple[Int, Int]:
        """Which of the tiles of that size along an axis this is, and of how many."""
        return self.start(axis) // size, self.extents[axis].ceildiv(size)

    def moved(self, axis: str, count: int, size: int) -> WorkTile:
        """The tile that lies `count` of that size further on."""
        return replace(self, maps={**self.maps, axis: self.maps[axis].shifted(Int(count * size))})

    def batch(self, shape: Point) -> IndexMap:
        """The batch that each of its elements belongs to."""
        return self.maps[BATCH]

    def k_tile(self, iteration: Int) -> KTile:
        return KTile(iteration + self.first_k_tile, self.maps[BATCH])

    def mask(self, k_tile: KTile, shape: Point) -> Value | None:
        """The elements that a k-tile adds to, unless it is all of them."""
        return None

    def zeroed(self, tile: Value, block: int, lead: Lead) -> Value:
        """Clears what lies past the end of the ragged axis. An element covers `block` of that."""
        return tile


@dataclass
class TileLoop:
    """The loop over every tile of every batch. Each sums over all of K, which is `depth`."""

    candidate: Candidate
    depth: Int
    # A list of ranges of K, if each batch sums over one of those.
    k_ranges: Value | None = None

    @contextmanager
    def emit(self, extents: Extents) -> Iterator[WorkTile]:
        """Emits the loop. The context is its body."""
        k_tiles = self._k_tiles()
        with self._for_each_tile(extents) as maps:
            yield WorkTile(maps=maps, extents=extents, k_tiles=k_tiles, triangle=self._triangle)

    @property
    def _triangle(self) -> str | None:
        """It is the caller's lower one, so that a swap does not change which elements count."""
        config = self.candidate.config
        return (UPPER if config.swap_ab else LOWER) if config.triangle else None

    def _k_tiles(self) -> Int:
        return self.depth.ceildiv(self.candidate.config.tile[2])

    def _for_each_tile(self, bounds: Extents) -> AbstractContextManager[dict[str, IndexMap]]:
        return for_each_tile(bounds, self.candidate.footprint, self._triangle)


@contextmanager
def for_each_tile(
    bounds: Extents, tile: Point, triangle: str | None = None
) -> Iterator[dict[str, IndexMap]]:
    dims = tiles.RESULT_DIMS
    op = ForEachTile.emit([bounds[axis].value for axis in dims], tile=tile, triangle=triangle)
    with ir.InsertionPoint(body := op.regions[0].blocks.append(i32(), i32(), i32())):
        yield {a: IndexMap(x, dims[a]) for a, x in zip(dims, body.arguments, strict=True)}
        gpu.YieldOp([])


class Sampling(NamedTuple):
    """A work tile of `product_shape`, counted in elements that each have that `cover`.

    Where a window spans several tiles, each of them holds its one element.
    """

    work: WorkTile
    product_shape: Point
    cover: Cover = (1, 1)
    lead: Lead = Lead()

    def at(self, cover: Cover) -> Sampling:
        shape = self.product_shape
        if any(size % block and block % size for size, block in zip(shape, cover, strict=True)):
            raise Error(
                f"blocks of {list(cover)} must divide a tile of {list(shape)} or be multiples of it"
            )
        return self._replace(cover=cover)

    @property
    def shape(self) -> Point:
        rows, columns = (
            1 if block == WHOLE else max(size // block, 1)
            for size, block in zip(self.product_shape, self.cover, strict=True)
        )
        return rows, columns

    def window(self, axis: str) -> int:
        return self.cover[tiles.RESULT_DIMS[axis]] if axis in (M, N) else 1

    def start(self, axis: str) -> Int:
        window = self.window(axis)
        return Int(0) if window == WHOLE else self.work.start(axis) // window

    def end(self, axis: str) -> Int:
        """Where padding begins. Along a ragged axis only the device knows it."""
        return self._count(self.work.end(axis, self.lead), axis)

    def extent(self, axis: str) -> Int:
        return self._count(self.work.extents[axis], axis)

    def tile_size(self, axis: str) -> int:
        return self.product_shape[tiles.RESULT_DIMS[axis]] if axis in (M, N) else 1

    def tiles_spanned(self, axis: str) -> int:
        """How many tiles one window spans. A whole axis counts as one."""
        return max(self.window(axis) // self.tile_size(axis), 1)

    def starts_window(self, axis: str) -> Value:
        """Whether this is the first of the tiles that a window spans."""
        return (self.work.start(axis) % self.window(axis)).equals(0)

    def _count(self, size: Int, axis: str) -> Int:
        window = self.window(axis)
        return Int(1) if window == WHOLE else size.ceildiv(window)


def coarser(cover: Cover, axes: tuple[str, ...], blocks: tuple[int, ...]) -> Cover:
    along = dict(zip(axes, blocks, strict=True))
    rows, columns = (
        WHOLE if WHOLE in (size, along.get(axis)) else size * along.get(axis, 1)
        for size, axis in zip(cover, (M, N), strict=True)
    )
    return rows, columns
