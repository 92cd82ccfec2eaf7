"""Where a tile's elements live: in a thread's registers, in shared memory or in tensor memory."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from gemmc.runtime.errors import Error

ROW, COLUMN = 0, 1
Point = tuple[int, int]

# A *cell* is 16 aligned bytes: a thread's widest access, and what TMA and `wgmma` move whole.
# Swizzling permutes the cells within a 128-byte line, by the line's number.
CELL_BYTES = 16
LINE_BYTES = 128
SWIZZLE_ROWS = 8
# The pattern repeats after that many lines, and follows the address.
BUFFER_ALIGNMENT = SWIZZLE_ROWS * LINE_BYTES
WORD_BYTES = 4
# Tensor memory is a matrix of words.
TENSOR_LANES, TENSOR_COLUMNS = 128, 512
# Tensor cores take block scales in *bricks*: a word from each of 128 rows or columns.
BRICK_ROWS, BRICK_BYTES = 128, 512


class Digit(NamedTuple):
    """One digit of a mixed-radix number. Each step moves `stride` along `dim`; 0 replicates."""

    extent: int
    dim: int
    stride: int

    def __str__(self) -> str:
        return f"{self.extent}{'rc'[self.dim]}{self.stride}"


Digits = tuple[Digit, ...]


def parse_digits(text: str) -> Digits:
    """Reads `"2c1 2r8"`: two neighbouring columns, then two rows that lie 8 apart."""
    digits = []
    for word in text.split():
        match = re.fullmatch(r"([1-9]\d{0,2})([rc])(\d{1,4})", word)
        if not match:
            raise Error(f"'{word}' is no layout digit; write extent, r or c, stride, as in 2r8")
        digits.append(Digit(int(match[1]), "rc".index(match[2]), int(match[3])))
    return _significant(digits)


def _significant(digits: Iterable[Digit]) -> Digits:
    return tuple(digit for digit in digits if digit.extent > 1)


def count_of(digits: Digits) -> int:
    return math.prod(digit.extent for digit in digits)


def offset_of(digits: Digits, number: int) -> Point:
    offset = [0, 0]
    for digit in digits:
        number, value = divmod(number, digit.extent)
        offset[digit.dim] += value * digit.stride
    return offset[ROW], offset[COLUMN]


def bits_of(digits: Digits) -> Digits:
    """One digit for each bit of a lane's number, or a warp's. Their extents are powers of two."""
    return tuple(
        Digit(2, dim, stride << bit)
        for extent, dim, stride in digits
        for bit in range(extent.bit_length() - 1)
    )


def copies_in(digits: Digits) -> int:
    """The bits of a lane's number, or a warp's, that tell apart the holders of one element."""
    return sum(1 << place for place, bit in enumerate(bits_of(digits)) if not bit.stride)


def _bits_within(digits: Digits, window: Point) -> int:
    bits = enumerate(bits_of(digits))
    return sum(1 << place for place, bit in bits if 0 < bit.stride < window[bit.dim])


def _in_windows(digits: Digits, window: Point) -> Digits:
    """Steps inside a window get stride 0, and those between windows count windows."""
    coarse: list[Digit] = []
    for extent, dim, stride in digits:
        inside = min(extent, -(-window[dim] // stride)) if stride else extent
        coarse += (
            Digit(inside, dim, 0),
            Digit(extent // inside, dim, stride * inside // window[dim]),
        )
    return _joined(coarse)


def _joined(digits: Iterable[Digit]) -> Digits:
    """Neighbours that count on from each other become one, which gives a layout one spelling."""
    joined: list[Digit] = []
    for digit in _significant(digits):
        if joined and (joined[-1].dim, joined[-1].extent * joined[-1].stride) == digit[1:]:
            joined[-1] = joined[-1]._replace(extent=joined[-1].extent * digit.extent)
        else:
            joined.append(digit)
    return tuple(joined)


@dataclass(frozen=True)
class RegisterLayout:
    """An element's position is the sum of its register's, its lane's and its warp's offsets.

    Digits run from the least significant. A layout without warp digits is one warp's own tile.
    """

    register: Digits
    lane: Digits
    warp: Digits = ()

    @staticmethod
    def parse(register: str, lane: str, warp: str = "") -> RegisterLayout:
        return RegisterLayout(parse_digits(register), parse_digits(lane), parse_digits(warp))

    @cached_property
    def offsets(self) -> tuple[Point, ...]:
        """The offset of each of a thread's registers."""
        return tuple(offset_of(self.register, index) for index in range(count_of(self.register)))

    @cached_property
    def register_at(self) -> dict[Point, int]:
        return {offset: index for index, offset in enumerate(self.offsets)}

    @property
    def shape(self) -> Point:
        last = [0, 0]
        for digit in (*self.register, *self.lane, *self.warp):
            last[digit.dim] += (digit.extent - 1) * digit.stride
        return last[ROW] + 1, last[COLUMN] + 1

    def repeat(self, extent: int, dim: int) -> RegisterLayout:
        """Lays `extent` copies side by side, each in further registers of the same threads."""
        digit = self._next_digit(extent, dim, self.shape[dim])
        return RegisterLayout(self.register + digit, self.lane, self.warp)

    def spread(self, extent: int, dim: int) -> RegisterLayout:
        """Lays `extent` copies side by side, each in further warps."""
        digit = self._next_digit(extent, dim, self.shape[dim])
        return RegisterLayout(self.register, self.lane, self.warp + digit)

    def replicate(self, extent: int) -> RegisterLayout:
        """Gives the same elements to `extent` times as many warps."""
        return RegisterLayout(
            self.register, self.lane, self.warp + self._next_digit(extent, ROW, 0)
        )

    def warp_extent(self, dim: int) -> int:
        """How many neighbouring rows or columns one warp holds."""
        extent = 1
        for digit in sorted((*self.register, *self.lane), key=lambda digit: digit.stride):
            if digit.dim == dim and digit.stride == extent:
                extent *= digit.extent
        return extent

    def subtile(self, shape: Point) -> RegisterLayout:
        """The layout of the first `shape` elements that a warp holds."""
        digits = (
            digit._replace(extent=min(digit.extent, shape[digit.dim] // digit.stride))
            for digit in self.register
        )
        return RegisterLayout(_significant(digits), self.lane)

    def packed(self, dim: int, count: int) -> RegisterLayout:
        """The layout of the bytes that each hold `count` of a thread's neighbours along `dim`."""

        def in_bytes(digit: Digit) -> Digit:
            if digit.dim != dim:
                return digit
            if digit.stride == 1:
                return digit._replace(extent=digit.extent // count)
            return digit._replace(stride=digit.stride // count)

        register, lane = (_significant(map(in_bytes, part)) for part in (self.register, self.lane))
        return RegisterLayout(register, lane, self.warp)

    def has_windows(self, window: Point) -> bool:
        """Whether the digits cut the tile into such windows: none lies across a window's edge."""

        def fits(extent: int, dim: int, stride: int) -> bool:
            size, span = window[dim], extent * stride
            return stride % size == 0 or (size % stride == 0 and 0 in (size % span, span % size))

        digits = (*self.register, *self.lane, *self.warp)
        divides = all(extent % size == 0 for extent, size in zip(self.shape, window, strict=True))
        return divides and all(fits(*digit) for digit in digits)

    def coarsened(self, window: Point) -> RegisterLayout:
        """The layout of one element for each window, held by every thread that holds some of it."""
        if window == (1, 1):
            return self
        register = _joined(digit for digit in _in_windows(self.register, window) if digit.stride)
        return RegisterLayout(
            register, _in_windows(self.lane, window), _in_windows(self.warp, window)
        )

    def dealt(self) -> RegisterLayout:
        """Lanes that hold copies take different registers' elements, as far as those go round.

        They take the nearest columns past the lanes' own, which lengthens a warp's runs.
        """
        register, lane = list(self.register), list(bits_of(self.lane))
        reach = self.lane_extent(COLUMN)
        for place in (place for place, bit in enumerate(lane) if not bit.stride):
            if even := [digit for digit in register if digit.extent % 2 == 0]:
                taken = min(even, key=lambda d: (d.dim == ROW, d.stride < reach, d.stride))
                lane[place] = taken._replace(extent=2)
                rest = Digit(taken.extent // 2, taken.dim, 2 * taken.stride)
                register[register.index(taken)] = rest
        return RegisterLayout(_significant(register), _joined(lane), self.warp)

    def lanes_within(self, window: Point) -> int:
        """The bits of a lane's number that tell apart the holders of one window's elements."""
        return _bits_within(self.lane, window)

    def warps_within(self, window: Point) -> int:
        return _bits_within(self.warp, window)

    def bits_across(self, dim: int, distance: int) -> tuple[int, int]:
        """The bit of a lane's number that moves so far, and that of a warp's. Either may be 0."""
        step = Digit(2, dim, distance)
        lane, warp = (
            sum(1 << place for place, bit in enumerate(bits_of(digits)) if bit == step)
            for digits in (self.lane, self.warp)
        )
        return lane, warp

    def interleaved(self, dim: int) -> RegisterLayout:
        """The layout of the bytes that hold an operand's interleaved values.

        Of each 16, a thread takes a word for every two neighbours that it holds. Where that is two
        words, two lanes share them.
        """
        words = self.run_length(dim) // 2
        along = _significant((Digit(4 // words, dim, words * WORD_BYTES), Digit(words, dim, 0)))
        lane = tuple(digit for d in self.lane for digit in (along if d.dim == dim else [d]))
        across = tuple(digit for digit in self.register if digit.dim != dim)
        runs = self._next_digit(-(-self.shape[dim] // (2 * CELL_BYTES)), dim, CELL_BYTES)
        register = (Digit(words * WORD_BYTES, dim, 1), *across[:1], *runs, *across[1:])
        return RegisterLayout(register, lane, self.warp)

    def lane_extent(self, dim: int) -> int:
        """The rows or columns that a warp covers with each lane's first run of registers."""
        spans = [digit.extent * digit.stride for digit in self.lane if digit.dim == dim]
        return max([1, *spans])

    def run_length(self, dim: int) -> int:
        """How many consecutive registers hold neighbours along `dim`."""
        first = self.register[:1]
        return count_of(first) if first and (first[0].dim, first[0].stride) == (dim, 1) else 1

    @staticmethod
    def _next_digit(extent: int, dim: int, stride: int) -> Digits:
        return (Digit(extent, dim, stride),) if extent > 1 else ()


@dataclass(frozen=True)
class SharedLayout:
    """A tile cut into panels, each `swizzle` bytes wide along the `contiguous` dimension.

    A panel's rows follow one another, and so do the panels. Its 16-byte cells are permuted as TMA
    and `wgmma` expect, so that any eight neighbouring rows fall into different banks.
    """

    shape: Point
    element_bytes: int
    contiguous: int
    swizzle: int

    @staticmethod
    def widest(shape: Point, element_bytes: int, contiguous: int, unit: int = 0) -> SharedLayout:
        """The layout with the widest panels. None straddles a multiple of `unit` elements."""
        swizzle = math.gcd(shape[contiguous] * element_bytes, unit * element_bytes, LINE_BYTES)
        return SharedLayout(shape, element_bytes, contiguous, swizzle)

    @property
    def rows(self) -> int:
        return self.shape[1 - self.contiguous]

    @property
    def panel_width(self) -> int:
        return self.swizzle // self.element_bytes

    @property
    def panels(self) -> int:
        return self.shape[self.contiguous] // self.panel_width

    @property
    def panel_bytes(self) -> int:
        return self.rows * self.swizzle

    @property
    def bytes(self) -> int:
        return self.panels * self.panel_bytes

    @property
    def mode(self) -> int:
        """What a type and a plan give as its swizzle."""
        return self.swizzle

    @property
    def cell_mask(self) -> int:
        """The bits of a byte offset that swizzling changes."""
        return max(self.swizzle - CELL_BYTES, 0)

    @property
    def row_unit(self) -> int:
        """What the rows of a buffer, and of one copy by TMA, must be a multiple of."""
        return SWIZZLE_ROWS

    def unswizzled_offset(self, point: Point) -> int:
        panel, column = divmod(point[self.contiguous], self.panel_width)
        row = point[1 - self.contiguous]
        return panel * self.panel_bytes + row * self.swizzle + column * self.element_bytes

    def offset(self, point: Point) -> int:
        offset = self.unswizzled_offset(point)
        return offset ^ (offset // (LINE_BYTES // CELL_BYTES) & self.cell_mask)


def brick_offset(row: Any, scale: Any, bricks_along_k: Any) -> Any:
    """The byte of one of a row's block scales. It takes numbers, or the IR's integers.

    Bricks run along K first. A brick's cell has a word from each of four rows that lie 32 apart.
    """
    brick = row // BRICK_ROWS * bricks_along_k + scale // WORD_BYTES
    cell, word = row % 32, row // 32 % 4
    return brick * BRICK_BYTES + cell * CELL_BYTES + word * WORD_BYTES + scale % WORD_BYTES


@dataclass(frozen=True)
class ScaleLayout(SharedLayout):
    """Block scales in whole bricks. K is `contiguous`, and `swizzle` is the width of a word."""

    @property
    def panel_bytes(self) -> int:
        return -(-self.rows // BRICK_ROWS) * BRICK_BYTES

    def unswizzled_offset(self, point: Point) -> int:
        return int(brick_offset(point[1 - self.contiguous], point[self.contiguous], self.panels))


@dataclass(frozen=True)
class LineLayout(SharedLayout):
    """Panels one line wide, whose cells stay in place. It suits what a warp reads by the line."""

    swizzle: int = LINE_BYTES

    @property
    def mode(self) -> int:
        return 0

    @property
    def cell_mask(self) -> int:
        return 0

    @property
    def row_unit(self) -> int:
        return 1


def layout_in_shared(shape: Point, size: int, contiguous: int, mode: int) -> SharedLayout:
    """The layout of elements of that `size`. Only block scales have panels as narrow as a word."""
    if not mode:
        return LineLayout(shape, size, contiguous)
    return (ScaleLayout if mode == WORD_BYTES else SharedLayout)(shape, size, contiguous, mode)


@dataclass(frozen=True)
class TensorLayout:
    """A tile in tensor memory. Its dimension `lanes` runs down the lanes, and wraps around.

    A sum takes one word. A brick of block scales takes four columns, where it lies four times.
    """

    shape: Point
    lanes: int

    @property
    def wraps(self) -> int:
        return -(-self.shape[self.lanes] // TENSOR_LANES)

    @property
    def columns(self) -> int:
        return self.wraps * self.shape[1 - self.lanes]
