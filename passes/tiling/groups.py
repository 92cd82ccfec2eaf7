"""Where a tile lies in its problem, whose rows, columns or K may come in groups."""

from __future__ import annotations

from typing import NamedTuple

from mlir import ir
from mlir.dialects import arith

from gemmc.dialect.analysis.axes import Use
from gemmc.dialect.analysis.group_windows import Lead
from gemmc.dialect.analysis.operand_chains import OperandChain
from gemmc.dialect.hardware.layouts import Point
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import dtype_of_value
from gemmc.dialect.ir.index_builder import Int, i32
from gemmc.dialect.ir.types import global_type, tile_shape
from gemmc.dialect.ops.group_table import (
    ENTRY_WORDS,
    Clip,
    CountEntries,
    ListGroups,
    Part,
    UsedRows,
)
from gemmc.dialect.ops.tile import Extent
from gemmc.dialect.plan.workload import BATCH, WHOLE, K, M, N
from gemmc.passes.planning.candidate import Candidate
from gemmc.passes.tiling import tiles
from gemmc.passes.tiling.operand import Operand
from gemmc.passes.tiling.sampling import SLOT
from gemmc.passes.tiling.visits import Entry, GroupList, Visits
from gemmc.runtime.dtypes import DTYPES


class Depth(NamedTuple):
    """The k-tiles of a tile. Of their values only those in `window` count, if it has one."""

    first_step: Int
    steps: Int
    window: tuple[Int, Int] | None = None


class Place(NamedTuple):
    """Along each axis, what lies from `ends` on is padding. Results are written up to `clip`,
    which is an axis and its end; as zeros, unless the tile `is_in_group`.

    A tile that spans groups has `visits` in place of those two. It lies in the gate `part`.
    """

    origin: tiles.Origin
    ends: tiles.Origin
    depth: Depth
    clip: tuple[str, Value] | None = None
    is_in_group: Value | None = None
    visits: Visits | None = None
    part: int = 0

    @property
    def spanned_axis(self) -> str:
        """Along which the tile spans groups; empty if it does not."""
        return self.visits.groups.axis if self.visits else ""

    def batch_of(self, shape: Point) -> Value:
        """For a tile that spans groups, a tile of that shape with each element's group."""
        if self.visits is None:
            return self.origin[BATCH]
        return self.visits.group_of_each(self.origin[self.spanned_axis], self.part, shape)

    def rows_in(self, entry: Entry, shape: Point) -> Value:
        """Which elements of a tile that spans groups belong to this one."""
        assert self.visits
        return self.visits.rows_in(entry, Int(self.origin[self.spanned_axis]), self.part, shape)

    def ends_from(self, lead: Lead) -> tiles.Origin:
        """The `ends` for a value whose rows count from there."""
        if self.visits is None:
            return self.ends
        groups = self.visits.groups
        return {**self.ends, groups.axis: groups.end(Lead(lead.part + self.part, lead.rows)).value}

    def moved(self, axis: str, count: int, extent: int) -> Place:
        """`count` accumulators further on, each of that extent."""
        origin = {**self.origin, axis: (Int(self.origin[axis]) + count * extent).value}
        if self.clip and self.clip[0] == axis:
            origin[SLOT] = (Int(origin[SLOT]) + count).value
        return self._replace(origin=origin)

    def stored(self, tile: Value, axes: tuple[str, ...], destination: Value) -> tuple[Value, Value]:
        """What to write for a result that has one element for each index of `axes`, and where."""
        if self.clip is None or self.clip[0] not in axes:
            return tile, destination
        axis, end = self.clip
        zeros = tiles.filled(0, dtype_of_value(tile).name, tile_shape(tile))
        clipped = Clip.emit([destination, end], [destination.type], dim=axes.index(axis))
        return arith.select(self.is_in_group, tile, zeros), clipped.result


class Groups:
    """`extents` are the problem's. `bounds` are those of the loop over tiles.

    Where K is grouped, `along_k` is its `list_along_k`, which the operands may need before this.
    """

    def __init__(
        self,
        plan: Candidate,
        extents: tiles.Origin,
        operands: list[Operand],
        ends: Value | None,
        along_k: Value | None,
    ) -> None:
        self._plan, self._extents, self._axis = plan, extents, plan.workload.tiles.grouped_axis
        self._steps = operands[0].depth.ceildiv(plan.config.tile[2])
        self._depth = operands[0].depth
        self.bounds = dict(extents)
        if ends is None:
            return
        if along_k is not None:
            self._list = along_k
            return
        assert self._axis is not None
        self._dim = dim = tiles.RESULT_DIMS[self._axis]
        # A cluster's blocks share a weight, so they take their groups together.
        self._height = plan.footprint[dim] * plan.config.cluster[dim]
        if (workload := plan.workload).tiles.spans_groups:
            entries = _list(ends, operands[dim].chain.argument, self._axis, compact=True)
            groups, extent = Int(extents[BATCH]), Int(extents[self._axis])
            parts = workload.operands[dim].parts
            self._visited = GroupList(entries, groups, self._axis, extent, parts)
            self.bounds[BATCH] = Int(1).value
            return
        self._list = _list(ends, operands[dim].chain.argument, self._axis, height=self._height)
        bound = Int(Extent.emit([self._list], [i32()], dim=0).result)
        self._slots = bound * (self._height // plan.accumulator_shape[dim])
        # A reduction along the groups reads a partial result from every slot.
        is_reduced = any(reshape.after[dim] == WHOLE for reshape in plan.workload.reshapes)
        count = bound if is_reduced else Int(CountEntries.emit([self._list], [i32()]).result)
        self.bounds |= {BATCH: Int(1).value, self._axis: (count * self._height).value}

    def place(self, batch: Value, row: Value, column: Value) -> Place:
        origin = {BATCH: batch, M: row, N: column}
        if self._axis is None:
            return Place(origin, self._extents, Depth(Int(0), self._steps))
        if self._axis == K:
            return Place(origin, self._extents, self._depth_of(Int(batch)))
        axis, position = self._axis, Int(origin[self._axis])
        if self._plan.workload.tiles.spans_groups:
            first = position - position % self._height
            visits = Visits(self._visited, first, self._height, self._steps)
            return Place(origin, self._extents, Depth(Int(0), visits.all_steps), visits=visits)
        group, start, end = Entry.read(self._list, position // self._height)
        is_in_group = group < Int(self._extents[BATCH])
        origin |= {
            BATCH: group.value,
            axis: (start + position % self._height).value,
            SLOT: (position // self._plan.accumulator_shape[self._dim]).value,
        }
        ends = {**self._extents, axis: end.where(is_in_group, 0).value, SLOT: self._slots.value}
        depth = Depth(Int(0), self._steps.where(is_in_group, 0))
        if axis == M:
            UsedRows.emit([(end - Int(origin[M])).value])
        return Place(origin, ends, depth, (axis, end.value), is_in_group)

    def _depth_of(self, group: Int) -> Depth:
        """Steps keep their places, so that copies stay aligned and scale blocks whole."""
        start, end = (index.min(self._depth) for index in Entry.read(self._list, group)[1:])
        depth = self._plan.config.tile[2]
        first = start // depth
        return Depth(first, (end.ceildiv(depth) - first).where(start < end, 0), (start, end))


def list_along_k(ends: Value, chains: list[OperandChain]) -> Value:
    chain = min(chains, key=lambda chain: DTYPES[chain.dtype].per_byte)
    count = DTYPES[chain.dtype].per_byte
    return _list(ends, chain.argument, K, per_element=count if count > 1 else None)


def _list(ends: Value, source: Use, axis: str, **attributes: int | None) -> Value:
    type_ = global_type([ir.ShapedType.get_dynamic_size(), ENTRY_WORDS], i32())
    dim, memory = source.axes.index(axis), source.value
    # The ends count along the whole of a tensor that is split.
    whole = memory.owner.source if isinstance(memory.owner, Part) else memory
    return ListGroups.emit([ends, whole], [type_], dim=dim, **attributes).result
