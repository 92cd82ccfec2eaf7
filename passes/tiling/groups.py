"""The work tiles of a grouped product. No other part of gemm-tile knows about groups.

A launch of its own lists the groups, and the loop over tiles reads that list in one of three ways.
What is said here of rows holds likewise for groups of columns.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from mlir import ir
from mlir.dialects import arith

from gemmc.dialect.analysis.axes import sized_by
from gemmc.dialect.analysis.group_windows import Lead
from gemmc.dialect.analysis.operand_chains import OperandChain
from gemmc.dialect.hardware.layouts import Point
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.index_builder import Int, i32
from gemmc.dialect.ir.types import global_type, tile_shape
from gemmc.dialect.ops.group_table import (
    ENTRY_WORDS,
    CountEntries,
    FindEntry,
    ListGroups,
    ReadEntry,
    UsedRows,
)
from gemmc.dialect.ops.problem import GroupedMatmul, Matmul
from gemmc.dialect.plan.workload import BATCH, WHOLE, K, M
from gemmc.passes.planning.candidate import Candidate
from gemmc.passes.tiling import tiles
from gemmc.passes.tiling.index_maps import IndexMap, Tensor
from gemmc.passes.tiling.operand import least_packed
from gemmc.passes.tiling.work_tile import Extents, KTile, TileLoop, WorkTile

_ENTRY, _WORD = "entry", "word"


def tile_loop(
    candidate: Candidate, product: Matmul, chains: list[OperandChain], depth: Int
) -> TileLoop:
    """The loop that suits the product's groups. `chains` are its operands, and `depth` its K."""
    axis = candidate.workload.tiles.grouped_axis
    if axis is None or not isinstance(product, GroupedMatmul):
        return TileLoop(candidate, depth)
    if axis == K:
        source, per_element = least_packed(chains)
        return _GroupsOfK(candidate, depth, _list(product.ends, source, K, per_element=per_element))
    source = next(Tensor(*chain.argument) for chain in chains if axis in chain.argument.axes)
    kind = _AcrossGroups if candidate.workload.tiles.spans_groups else _WithinGroups
    return kind(candidate, depth, ends=product.ends, source=source, axis=axis)


def _list(ends: Value, source: Tensor, axis: str, **attributes: int | None) -> Value:
    type_ = global_type([ir.ShapedType.get_dynamic_size(), ENTRY_WORDS], i32())
    argument, dim = sized_by(source.memory, source.axes.index(axis))
    return ListGroups.emit([ends, argument], [type_], dim=dim, **attributes).result


class _Entry(NamedTuple):
    group: Int
    start: Int
    end: Int


def _read(entries: Value, index: Int) -> _Entry:
    return _Entry(*map(Int, ReadEntry.emit([entries, index.value], [i32()] * 3).results))


def _count(entries: Value) -> Int:
    return Int(CountEntries.emit([entries], [i32()]).result)


class _GroupsOfK(TileLoop):
    """A loop whose batches are groups. K-tiles stay put, so copies and scale blocks are aligned."""

    @contextmanager
    def emit(self, extents: Extents) -> Iterator[WorkTile]:
        assert self.k_ranges is not None
        with super().emit(extents) as work:
            entry, size = _read(self.k_ranges, work.start(BATCH)), self.candidate.config.tile[2]
            start, end = entry.start.min(self.depth), entry.end.min(self.depth)
            first = start // size
            count = (end.ceildiv(size) - first).where(start < end, 0)
            yield replace(work, k_tiles=count, first_k_tile=first, k_range=(start, end))


@dataclass(kw_only=True)
class _GroupsOfRows(TileLoop):
    """A loop over groups whose `ends` count along `axis` of the `source`, whole even if split."""

    ends: Value
    source: Tensor
    axis: str

    def __post_init__(self) -> None:
        self._dim = dim = tiles.RESULT_DIMS[self.axis]
        # A cluster's CTAs share a weight, so they take their groups together.
        self._height = self.candidate.footprint[dim] * self.candidate.config.cluster[dim]


class _WithinGroups(_GroupsOfRows):
    """A loop whose tiles start where their group does, with an entry for each cluster's rows."""

    @contextmanager
    def emit(self, extents: Extents) -> Iterator[WorkTile]:
        axis, height, size = self.axis, self._height, self.candidate.accumulator_shape[self._dim]
        k_tiles, entries = self._k_tiles(), _list(self.ends, self.source, axis, height=height)
        bound = Tensor(entries, (_ENTRY, _WORD)).extent(_ENTRY)
        most_tiles = bound * (height // size)
        # A reduction along the groups reads a partial result from every tile that there could be.
        is_reduced = any(x.after[self._dim] == WHOLE for x in self.candidate.workload.reshapes)
        rows = (bound if is_reduced else _count(entries)) * height
        with self._for_each_tile({**extents, BATCH: Int(1), axis: rows}) as maps:
            listed_row = Int(maps[axis].start)
            group, start, end = _read(entries, listed_row // height)
            is_in_group, first = group < extents[BATCH], start + listed_row % height
            maps[BATCH] = IndexMap(group.value)
            maps[axis] = IndexMap(first.value, self._dim, end=end.value, is_aligned=False)
            work = _TileInGroup(
                maps=maps,
                extents=extents,
                ragged_axis=axis,
                is_in_group=is_in_group,
                place=(listed_row // size, most_tiles),
                group_end=end.where(is_in_group, 0),
                k_tiles=k_tiles.where(is_in_group, 0),
            )
            if axis == M:
                UsedRows.emit([(end - first).value])
            yield work


@dataclass(frozen=True, kw_only=True)
class _TileInGroup(WorkTile):
    """A tile of one group. Unless it `is_in_group` it follows the last, and stores zeros.

    Its `place` is its running number along the groups, and a bound on those.
    """

    is_in_group: Value
    group_end: Int
    place: tuple[Int, Int]

    def end(self, axis: str, lead: Lead) -> Int:
        return self.group_end if axis == self.ragged_axis else super().end(axis, lead)

    def number(self, axis: str, size: int) -> tuple[Int, Int]:
        return self.place if axis == self.ragged_axis else super().number(axis, size)

    def moved(self, axis: str, count: int, size: int) -> WorkTile:
        number, bound = self.place
        work = replace(self, place=(number + count, bound)) if axis == self.ragged_axis else self
        return WorkTile.moved(work, axis, count, size)

    def zeroed(self, tile: Value, block: int, lead: Lead) -> Value:
        return tiles.zero_unless(self.is_in_group, tile)


class _AcrossGroups(_GroupsOfRows):
    """A loop whose tiles keep their places, because the epilogue combines rows. The mainloop runs
    through all of K for each of the groups in a tile, and only a group's own rows keep its sum."""

    @contextmanager
    def emit(self, extents: Extents) -> Iterator[WorkTile]:
        axis, parts = self.axis, self.candidate.workload.operands[self._dim].parts
        k_tiles, entries = self._k_tiles(), _list(self.ends, self.source, axis, compact=True)
        listed = _GroupList(entries, extents[BATCH], extents[axis], parts)
        with self._for_each_tile({**extents, BATCH: Int(1)}) as maps:
            row = Int(maps[axis].start)
            own = _GroupsInTile(listed, row - row % self._height, self._height, k_tiles)
            in_all = own.count * k_tiles
            yield _TileOfGroups(
                maps=maps, extents=extents, k_tiles=in_all, ragged_axis=axis, listed=listed, own=own
            )


class _GroupList:
    """The groups that are not empty. A split may cut their axis into `parts` of `extent` rows."""

    def __init__(self, entries: Value, groups: Int, extent: Int, parts: int) -> None:
        self.entries, self.parts, self._extent = entries, parts, extent
        last = _read(entries, (_count(entries) - 1).max(0))
        self._end = last.end.where(last.group < groups, last.start)

    def first_row(self, part: int) -> Int:
        """Where a part starts. Accumulators that do not cut this axis all have the same rows."""
        return self._extent * part if self.parts > 1 else Int(0)

    def end(self, lead: Lead) -> Int:
        """Where the last group ends, counted from `lead` and within its part."""
        return (self._end - self.first_row(lead.part)).min(self._extent).max(lead.rows) - lead.rows

    def find(self, row: Value) -> Value:
        return FindEntry.emit([self.entries, row], [row.type]).result


class _GroupsInTile:
    """The groups among the `height` rows from `first` on, in each part. Each takes `k_tiles`."""

    def __init__(self, listed: _GroupList, first: Int, height: int, k_tiles: Int) -> None:
        self._entries, self._k_tiles = listed.entries, k_tiles
        # The group of each element, for the tiles that have asked.
        self.batches: dict[tuple[Value, int, Point], IndexMap] = {}
        # For each part: its first turn, and by how much its entries' numbers exceed its turns'.
        self._runs: list[tuple[Int, Int]] = []
        self.count = unseen = Int(0)
        for part in range(listed.parts):
            stop, shift = (first + height).min(listed.end(Lead(part))), listed.first_row(part)
            low, high = (Int(listed.find((row + shift).value)) for row in (first, stop - 1))
            low = low.max(unseen) if part else low
            count = (high + 1 - low).where(first < stop, 0)
            self._runs.append((self.count, low - self.count))
            self.count, unseen = self.count + count, low + count

    def k_tile(self, iteration: Int) -> KTile:
        """That iteration's k-tile. Copies run ahead of the last, and then run past K."""
        turn = (iteration // self._k_tiles.max(1)).min((self.count - 1).max(0))
        (_, shift), *later = self._runs
        for first, own in later:
            shift = shift.where(turn < first, own)
        group, start, end = _read(self._entries, turn + shift)
        return KTile(iteration - turn * self._k_tiles, IndexMap(group.value), (start, end))


@dataclass(frozen=True, kw_only=True)
class _TileOfGroups(WorkTile):
    """A tile whose rows lie in several groups: its `own`, of those `listed`."""

    listed: _GroupList
    own: _GroupsInTile

    def end(self, axis: str, lead: Lead) -> Int:
        if axis != self.ragged_axis:
            return super().end(axis, lead)
        return self.listed.end(Lead(lead.part + self.part, lead.rows))

    def batch(self, shape: Point) -> IndexMap:
        """Each element's group. Past the last it is the number of groups."""
        rows, known = self.maps[self.ragged_axis], self.own.batches
        if (key := (rows.start, self.part, shape)) not in known:
            entries = self.listed.find(self._in_whole(rows).indices(shape))
            maps = {_ENTRY: IndexMap(entries), _WORD: IndexMap(Int(0).value)}
            known[key] = IndexMap(Tensor(self.listed.entries, tuple(maps)).load(maps, shape))
        return known[key]

    def k_tile(self, iteration: Int) -> KTile:
        return self.own.k_tile(iteration)

    def mask(self, k_tile: KTile, shape: Point) -> Value | None:
        assert k_tile.kept
        (start, end), rows = k_tile.kept, self.maps[self.ragged_axis]
        rows = self._in_whole(rows._replace(start=(Int(rows.start) - start).value))
        return tiles.is_below(rows.indices(shape), end - start)

    def zeroed(self, tile: Value, block: int, lead: Lead) -> Value:
        axis, shape = self.ragged_axis, tile_shape(tile)
        rows = tiles.counting((self.start(axis) // block).value, self.maps[axis].dim, shape)
        end = tiles.splat(self.end(axis, lead).ceildiv(block).value, shape)
        return tiles.zero_unless(arith.cmpi(arith.CmpIPredicate.slt, rows, end), tile)

    def _in_whole(self, rows: IndexMap) -> IndexMap:
        """Counts them from the start of the first part."""
        return rows.shifted(self.listed.first_row(self.part))
