"""The groups that a tile visits, where the epilogue combines rows and so fixes the tile's place.

The mainloop runs through all of K for each of them in turn. Every row is multiplied by each group's
matrix, and only the group's own rows keep the sum. Groups of columns go likewise.
"""

from __future__ import annotations

from typing import NamedTuple

from mlir.dialects import arith

from gemmc.dialect.analysis.group_windows import Lead
from gemmc.dialect.hardware.layouts import Point
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.index_builder import Int, i32
from gemmc.dialect.ops.group_table import CountEntries, FindEntry, ReadEntry
from gemmc.passes.tiling import tiles


class Entry(NamedTuple):
    group: Int
    start: Int
    end: Int

    @staticmethod
    def read(entries: Value, index: Int) -> Entry:
        return Entry(*map(Int, ReadEntry.emit([entries, index.value], [i32()] * 3).results))


class GroupList:
    """The groups that are not empty. A split may cut their `axis` into `parts` of `extent` rows."""

    def __init__(self, entries: Value, groups: Int, axis: str, extent: Int, parts: int) -> None:
        self.entries, self.axis, self.parts = entries, axis, parts
        self._extent = extent
        count = Int(CountEntries.emit([entries], [i32()]).result)
        last = Entry.read(entries, (count - 1).max(0))
        self._end = last.end.where(last.group < groups, last.start)

    def first_row(self, part: int) -> Int:
        """Gates that do not cut this axis all have the same rows."""
        return self._extent * part if self.parts > 1 else Int(0)

    def end(self, lead: Lead) -> Int:
        """Where the last group ends, counted from `lead` and within its part."""
        return (self._end - self.first_row(lead.part)).min(self._extent).max(lead.rows) - lead.rows

    def find(self, row: Value) -> Value:
        return FindEntry.emit([self.entries, row], [row.type]).result


class Visits:
    """Those of the `height` rows from `first` on, in each part. K has `steps`."""

    def __init__(self, groups: GroupList, first: Int, height: int, steps: Int) -> None:
        self.groups, self._steps = groups, steps
        self._group_tiles: dict[tuple[Value, int, Point], Value] = {}
        # For each part: its first visit, and by how much its entries' numbers exceed its visits'.
        self._runs: list[tuple[Int, Int]] = []
        self._count = unvisited = Int(0)
        for part in range(groups.parts):
            stop, shift = (first + height).min(groups.end(Lead(part))), groups.first_row(part)
            low, high = (Int(groups.find((row + shift).value)) for row in (first, stop - 1))
            low = low.max(unvisited) if part else low
            count = (high + 1 - low).where(first < stop, 0)
            self._runs.append((self._count, low - self._count))
            self._count, unvisited = self._count + count, low + count
        self.all_steps = self._count * steps

    def at(self, step: Int) -> tuple[Entry, Int]:
        """A step's group, and its number within K. Copies run ahead: they then run past K."""
        visit = (step // self._steps.max(1)).min((self._count - 1).max(0))
        (_, shift), *later = self._runs
        for first, own in later:
            shift = shift.where(visit < first, own)
        return Entry.read(self.groups.entries, visit + shift), step - visit * self._steps

    def rows_in(self, entry: Entry, first: Int, part: int, shape: Point) -> Value:
        """Which elements of a tile, whose rows count from `first`, belong to the group."""
        rows = self._rows(first - entry.start, part, shape)
        height = tiles.splat((entry.end - entry.start).value, shape)
        # Unsigned, so that it tests both ends.
        inside: Value = arith.cmpi(arith.CmpIPredicate.ult, rows, height)
        return inside

    def group_of_each(self, first: Value, part: int, shape: Point) -> Value:
        """For the elements of such a tile. Past the last group it is the number of groups."""
        if (key := (first, part, shape)) not in self._group_tiles:
            entries = self.groups.find(self._rows(Int(first), part, shape))
            self._group_tiles[key] = tiles.gather(self.groups.entries, [entries, Int(0).value])
        return self._group_tiles[key]

    def _rows(self, first: Int, part: int, shape: Point) -> Value:
        start = first + self.groups.first_row(part)
        return tiles.counting(start.value, tiles.RESULT_DIMS[self.groups.axis], shape)
