"""Where a tile lies, for a value that has one element for each block of the product."""

from __future__ import annotations

from dataclasses import dataclass, replace

from gemmc.dialect.hardware.layouts import Point
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.index_builder import Int
from gemmc.dialect.plan.workload import WHOLE, M, N
from gemmc.passes.tiling import tiles
from gemmc.runtime.errors import Error

# In an origin, a tile's running number along an axis of groups; in the ends, how many there are.
SLOT = "slot"
# The product's rows and columns that one element stands for. Each may be WHOLE.
Cover = tuple[int, int]
FULL: Cover = (1, 1)


@dataclass(frozen=True)
class Sampling:
    """`origin`, `ends`, `extents` and `product_shape` count the product's own elements.

    Along an axis of groups, `ends` has the end of the tile's last group, or of all the groups.
    Where a block spans several tiles, each of them holds its one element.
    """

    origin: tiles.Origin
    ends: tiles.Origin
    extents: tiles.Origin
    product_shape: Point
    cover: Cover = FULL

    def at(self, cover: Cover) -> Sampling:
        shape = self.product_shape
        if any(size % block and block % size for size, block in zip(shape, cover, strict=True)):
            raise Error(
                f"blocks of {list(cover)} must divide a tile of {list(shape)} or be multiples of it"
            )
        return replace(self, cover=cover)

    @property
    def shape(self) -> Point:
        rows, columns = (
            1 if block == WHOLE else max(size // block, 1)
            for size, block in zip(self.product_shape, self.cover, strict=True)
        )
        return rows, columns

    def block(self, axis: str) -> int:
        return self.cover[tiles.RESULT_DIMS[axis]] if axis in (M, N) else 1

    def start(self, axis: str) -> Int:
        block = self.block(axis)
        return Int(0) if block == WHOLE else Int(self.origin[axis]) // block

    def end(self, axis: str) -> Int:
        return self._count(self.ends, axis)

    def extent(self, axis: str) -> Int:
        return self._count(self.extents, axis)

    def ends_early(self, axis: str) -> bool:
        """Whether a group's end, which only the device knows, may come before the extent."""
        return axis in (M, N) and self.ends[axis] != self.extents[axis]

    def is_grouped(self, axis: str) -> bool:
        """Whether tiles along it start where groups do."""
        return SLOT in self.origin and self.ends_early(axis)

    def tile_size(self, axis: str) -> int:
        return self.product_shape[tiles.RESULT_DIMS[axis]] if axis in (M, N) else 1

    def tile_number(self, axis: str) -> tuple[Int, Int]:
        """Which tile along the axis this is, and of how many."""
        if self.is_grouped(axis):
            return Int(self.origin[SLOT]), Int(self.ends[SLOT])
        size = self.tile_size(axis)
        return Int(self.origin[axis]) // size, Int(self.extents[axis]).ceildiv(size)

    def tiles_spanned(self, axis: str) -> int:
        """By one block. A whole axis counts as one."""
        return max(self.block(axis) // self.tile_size(axis), 1)

    def starts_block(self, axis: str) -> Value:
        """Whether this is the first of the tiles that a block spans."""
        return (Int(self.origin[axis]) % self.block(axis)).equals(0)

    def _count(self, sizes: tiles.Origin, axis: str) -> Int:
        block = self.block(axis)
        return Int(1) if block == WHOLE else Int(sizes[axis]).ceildiv(block)


def coarser(cover: Cover, axes: tuple[str, ...], blocks: tuple[int, ...]) -> Cover:
    along = dict(zip(axes, blocks, strict=True))
    rows, columns = (
        WHOLE if WHOLE in (size, along.get(axis)) else size * along.get(axis, 1)
        for size, axis in zip(cover, (M, N), strict=True)
    )
    return rows, columns
