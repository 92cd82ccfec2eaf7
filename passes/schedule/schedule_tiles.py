from __future__ import annotations

from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from mlir import ir
from mlir.dialects import arith

from gemmc.dialect.hardware.layouts import COLUMN, ROW
from gemmc.dialect.ir.attributes import read
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.function_attrs import PERSISTENT, TABLE, config_of
from gemmc.dialect.ir.index_builder import Int, i32, integer_type
from gemmc.dialect.ir.scf_builder import branch, find_all, loop, when
from gemmc.dialect.ir.types import global_type
from gemmc.dialect.ops.mma import Extract
from gemmc.dialect.ops.split_k import Arrive, PartialSums, PutPartial, SplitKReduce, tile_bytes
from gemmc.dialect.ops.tile import ForEachTile, Grid
from gemmc.dialect.plan.config import SCHEDULES, STREAM, Config
from gemmc.passes.planning.splitting import Splitting
from gemmc.passes.schedule.tile_schedulers import EvenSplit, Items, Share, Stream, WholeTiles
from gemmc.passes.utils.base import Pass
from gemmc.passes.utils.kernel_queries import load_behind, mainloop_of, side_of
from gemmc.passes.utils.rewriting import Cloner, erase_unused, move_here, replace_other_uses


@dataclass(frozen=True)
class ScheduleTiles(Pass):
    """Numbers the tiles as work items, and deals those out to clusters of blocks.

    Before:  for_each_tile (batch, row, column): acc = for step: ...; epilogue(acc)
    After:   index, count, rank = grid(items)
             for item = index to items step count:
               batch, row, column = ...; acc = for step: ...; epilogue(acc)

    An item is one tile for each block of a cluster, and a load that several of them repeat is
    marked with its `multicast`. Items run down bands of up to `raster` rows, so that those in
    flight together read few operand bytes.

    With `split_k`, an item may be a share of a tile's steps, and ends in:
               put_partial acc; if arrive: epilogue(combine(acc))
    """

    name = "gemm-schedule-tiles"

    persistent: bool = field(
        default=True,
        metadata={"help": "false launches a cluster per item under any schedule but stream-K"},
    )

    def run_on_function(self, function: ir.OpView) -> None:
        for tiles in find_all(function, ForEachTile):
            config = config_of(function)
            persistent = self.persistent and SCHEDULES[config.schedule].persistent
            persistent |= read(function, PERSISTENT, False)
            # A cluster reads one problem's arguments from a table, and keeps to those.
            persistent &= not read(function, TABLE)
            _mark_shared_loads(tiles, config.cluster)
            with ir.InsertionPoint(tiles):
                _emit_item_loop(tiles, config, persistent or config.split_k == STREAM)
            tiles.erase()
            erase_unused(function)


def _mark_shared_loads(tiles: ForEachTile, cluster: tuple[int, int]) -> None:
    """Ranks run along M first. An operand that ignores one axis is the same all along it."""
    sharers = ((cluster[COLUMN], cluster[ROW]), (cluster[ROW], 1))
    for extract in find_all(tiles, Extract):
        count, distance = sharers[side_of(extract)]
        if count > 1:
            load_behind(extract).multicast = (count, distance)


def _emit_item_loop(tiles: ForEachTile, config: Config, persistent: bool) -> None:
    height, width = tiles.tile
    blocks_down, blocks_across = config.cluster
    blocks = blocks_down * blocks_across
    rows = Int(tiles.rows).ceildiv(height * blocks_down)
    columns = Int(tiles.columns).ceildiv(width * blocks_across)
    per_matrix = rows * columns
    batches = _folded(tiles.batches)
    mainloop = mainloop_of(tiles) if config.split_k != 1 else None
    items = _items(per_matrix * batches, config, mainloop)
    grid = Grid.emit([items.total.value], [i32()] * 3, cluster=blocks, persistent=persistent)
    slots = _allocate(items.slots * blocks, mainloop) if mainloop else None

    def run_item(item: Int, _: list[Value]) -> None:
        tile, rank = items.tile(item), Int(grid.rank) % blocks
        batch = Int(0) if batches.is_constant(1) else tile // per_matrix
        row, column = _position(tile - batch * per_matrix, rows, columns, config.raster)
        row = (row * blocks_down + rank % blocks_down) * height
        column = (column * blocks_across + rank // blocks_down) * width
        for argument, index in zip(tiles.body.arguments, (batch, row, column), strict=True):
            argument.replace_all_uses_with(index.value)
        move_here(list(tiles.body)[:-1])
        if mainloop and slots is not None:
            with ir.InsertionPoint(mainloop):
                share = items.share(item, Int(mainloop.upperBound))
                _take_steps(mainloop, share)
            _combine(mainloop, slots, share, rank, blocks)

    loop(Int(grid.index), items.deal(grid), Int(grid.count), [], run_item)


def _items(tiles: Int, config: Config, mainloop: Any) -> Items:
    if config.split_k == 1:
        return WholeTiles(tiles)
    splitting = Splitting(config, sum(map(tile_bytes, mainloop.results)))
    if isinstance(config.split_k, int):
        return EvenSplit(tiles, config.split_k, splitting)
    steps = Cloner({}, mainloop.operation.block).value(mainloop.upperBound)
    return Stream(tiles, Int(steps), splitting)


def _allocate(slots: Int, mainloop: Any) -> Value:
    shape = [ir.ShapedType.get_dynamic_size(), sum(map(tile_bytes, mainloop.results))]
    return PartialSums.emit([slots.value], [global_type(shape, integer_type(8))]).result


def _take_steps(mainloop: Any, share: Share) -> None:
    """The loop still counts from 0, as the later passes expect."""
    mainloop.operands[1] = share.steps.value
    with ir.InsertionPoint.at_block_begin(mainloop.body):
        step = (Int(mainloop.induction_variable) + share.first_step).value
    replace_other_uses(mainloop.induction_variable, step)


def _combine(mainloop: Any, slots: Value, share: Share, rank: Int, blocks: int) -> None:
    """A block's slots for one tile are neighbours, and the cluster's blocks take turns."""
    ops = list(mainloop.operation.block)
    epilogue = ops[ops.index(mainloop) + 1 :]
    sums = list(mainloop.results)
    offsets = list(accumulate(map(tile_bytes, sums[:-1]), initial=0))
    readers = [list(total.uses) for total in sums]
    first = share.first_slot * blocks + rank * share.ways
    flag = integer_type(1)

    def arrive() -> list[Value]:
        for total, offset in zip(sums, offsets, strict=True):
            PutPartial.emit([total, slots, (first + share.number).value], offset=offset)
        counter = share.counter * blocks + rank
        return [Arrive.emit([counter.value, share.ways.value], [flag]).result]

    (is_last,) = branch(share.ways > 1, [flag], arrive, lambda: [arith.constant(flag, 1)])
    with when(is_last):
        indices = [first.value, share.number.value, share.ways.value]
        for total, offset, uses in zip(sums, offsets, readers, strict=True):
            combined = SplitKReduce.emit([total, slots, *indices], [total.type], offset=offset)
            for use in uses:
                use.owner.operands[use.operand_number] = combined.result
        move_here(epilogue)


def _position(item: Int, rows: Int, columns: Int, raster: int) -> tuple[Int, Int]:
    """Bands alternate in direction, so each starts on the columns that are still in L2.

    Few columns get lower bands, so that neighbouring items still share both operands.
    """
    full_height = (columns // 2).max(1).min(raster)
    per_band = columns * rows.min(full_height)
    band = item // per_band
    first_row, within = full_height * band, item - band * per_band
    height = (rows - first_row).min(full_height)
    column = within // height
    row = first_row + (within - column * height)
    return row, column.where((band & 1).equals(0), columns - 1 - column)


def _folded(value: Value) -> Int:
    op = value.owner
    return Int(int(op.literal_value)) if isinstance(op, arith.ConstantOp) else Int(value)
