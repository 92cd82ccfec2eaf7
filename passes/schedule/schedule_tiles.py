from __future__ import annotations

from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from mlir import ir
from mlir.dialects import arith

from gemmc.dialect.hardware.layouts import COLUMN, ROW
from gemmc.dialect.ir.attributes import read
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import element_of
from gemmc.dialect.ir.function_attrs import PERSISTENT, TABLE, config_of
from gemmc.dialect.ir.index_builder import Int, i32, integer_type
from gemmc.dialect.ir.scf_builder import branch, find_all, loop, users_of, when
from gemmc.dialect.ir.types import global_type, tile_shape, tile_type
from gemmc.dialect.ops.mma import Extract, Mma, Scaled
from gemmc.dialect.ops.split_k import Arrive, PartialSums, PutPartial, SplitKReduce, tile_bytes
from gemmc.dialect.ops.tile import ForEachTile, Grid, LaunchParameter
from gemmc.dialect.plan.config import SCHEDULES, STREAM, Config
from gemmc.passes.planning.resources import Splitting
from gemmc.passes.schedule.tile_orders import Rectangle, RowMajor, Triangle
from gemmc.passes.schedule.tile_schedulers import EvenSplit, KSlice, StreamK, TileScheduler
from gemmc.passes.utils.base import Pass
from gemmc.passes.utils.kernel_queries import (
    is_paired,
    load_behind,
    mainloop_of,
    side_of,
    takes_scales,
)
from gemmc.passes.utils.rewriting import Cloner, erase_unused, move_here, replace_other_uses


@dataclass(frozen=True)
class ScheduleTiles(Pass):
    """Numbers the work tiles, and lets a tile scheduler give them to clusters of CTAs.

    Before:  for_each_tile (batch, row, column): acc = for k: ...; epilogue(acc)
    After:   index, clusters, rank = grid(count)
             for work = index to count step clusters:
               batch, row, column = ...; acc = for k: ...; epilogue(acc)

    A work tile is one tile for each CTA of a cluster, and a load that several of them repeat is
    marked with its `multicast`. Work tiles run down raster groups of up to `raster` rows, so that
    those in flight together read few operand bytes. That height and the number of K slices are
    launch parameters. CTAs that run an MMA as a pair multicast nothing: each loads half of the
    right operand. Under a `triangle`, only its tiles get a number.

    With `split_k`, a work tile may be a K slice, and ends in:
               put_partial acc; if arrive: epilogue(splitk_reduce(acc))
    """

    name = "gemm-schedule-tiles"

    persistent: bool = field(
        default=True,
        metadata={"help": "false launches a cluster per work tile, except under stream-K"},
    )

    def run_on_function(self, function: ir.OpView) -> None:
        for tiles in find_all(function, ForEachTile):
            config = config_of(function)
            persistent = self.persistent and SCHEDULES[config.schedule].persistent
            persistent |= read(function, PERSISTENT, False)
            # A cluster reads one problem's arguments from a table, and keeps to those.
            persistent &= not read(function, TABLE)
            if not is_paired(tiles):
                _mark_shared_loads(tiles, config.cluster)
            with ir.InsertionPoint(tiles):
                _emit_work_loop(tiles, config, persistent or config.split_k == STREAM)
            tiles.erase()
            erase_unused(function)


def _mark_shared_loads(tiles: ForEachTile, cluster: tuple[int, int]) -> None:
    """Marks an operand as the same along the axis that it lacks. Ranks run along M first."""
    multicasts = ((cluster[COLUMN], cluster[ROW]), (cluster[ROW], 1))
    for extract in find_all(tiles, Extract):
        count, distance = multicasts[side_of(extract)]
        if count > 1:
            load_behind(extract).multicast = (count, distance)


def _take_own_half(tiles: ForEachTile, rank: Int) -> None:
    """Narrows the right operand to this CTA's half of its columns. Its block scales stay whole."""
    extracts = [op for op in find_all(tiles, Extract) if side_of(op) == 1 and not takes_scales(op)]
    loads = dict.fromkeys(map(load_behind, extracts))
    scaled = [user for op in extracts for user in users_of(op.result) if isinstance(user, Scaled)]
    for tile in (op.results[0] for op in (*loads, *extracts, *scaled)):
        depth, columns = tile_shape(tile)
        tile.set_type(tile_type((depth, columns // 2), element_of(tile)))
    for load in loads:
        place, half = 1 + load.dims.index(COLUMN), tile_shape(load.result)[COLUMN]
        with ir.InsertionPoint(load):
            load.operands[place] = (Int(load.operands[place]) + rank % 2 * half).value


def _emit_work_loop(tiles: ForEachTile, config: Config, persistent: bool) -> None:
    height, width = tiles.tile
    raster = _launch_parameter("raster")
    ctas_down, ctas_across = config.cluster
    ctas = ctas_down * ctas_across
    rows = Int(tiles.rows).ceildiv(height * ctas_down)
    columns = Int(tiles.columns).ceildiv(width * ctas_across)
    order: Rectangle | Triangle
    if tiles.triangle:
        order = Triangle(rows, columns, (height * ctas_down, width * ctas_across), tiles.triangle)
    else:
        order = (Rectangle if find_all(tiles, Mma) else RowMajor)(rows, columns)
    per_matrix = order.count
    batches = _folded(tiles.batches)
    mainloop: Any = mainloop_of(tiles) if config.split_k != 1 else None
    scheduler = _scheduler(per_matrix * batches, config, mainloop)
    grid = Grid.emit([scheduler.count.value], [i32()] * 3, cluster=ctas, persistent=persistent)
    if isinstance(scheduler, EvenSplit | StreamK):
        partials = _allocate(scheduler.partials * ctas, mainloop)

    def run(work: Int, _: list[Value]) -> None:
        tile, rank = scheduler.tile(work), Int(grid.rank) % ctas
        batch = Int(0) if batches.is_constant(1) else tile // per_matrix
        row, column = order.place(tile - batch * per_matrix, raster)
        row = (row * ctas_down + rank % ctas_down) * height
        column = (column * ctas_across + rank // ctas_down) * width
        for argument, index in zip(tiles.body.arguments, (batch, row, column), strict=True):
            argument.replace_all_uses_with(index.value)
        if is_paired(tiles):
            _take_own_half(tiles, rank)
        move_here(list(tiles.body)[:-1])
        if isinstance(scheduler, EvenSplit | StreamK):
            with ir.InsertionPoint(mainloop):
                k_slice = scheduler.k_slice(work, Int(mainloop.upperBound))
                _take_k_slice(mainloop, k_slice)
            _reduce_k_slices(mainloop, partials, k_slice, rank, ctas)

    loop(Int(grid.index), scheduler.assign(grid), Int(grid.count), [], run)


def _scheduler(tiles: Int, config: Config, mainloop: Any) -> TileScheduler:
    if config.split_k == 1:
        return TileScheduler(tiles)
    splitting = Splitting(config, sum(map(tile_bytes, mainloop.results)))
    if isinstance(config.split_k, int):
        return EvenSplit(tiles, _launch_parameter("split_k"), splitting)
    k_tiles = Cloner({}, mainloop.operation.block).value(mainloop.upperBound)
    return StreamK(tiles, Int(k_tiles), splitting)


def _launch_parameter(field: str) -> Int:
    return Int(LaunchParameter.emit([], [i32()], field=field).result)


def _allocate(count: Int, mainloop: Any) -> Value:
    shape = [ir.ShapedType.get_dynamic_size(), sum(map(tile_bytes, mainloop.results))]
    return PartialSums.emit([count.value], [global_type(shape, integer_type(8))]).result


def _take_k_slice(mainloop: Any, k_slice: KSlice) -> None:
    """Narrows the mainloop. It still counts from 0, as the later passes expect."""
    mainloop.operands[1] = k_slice.k_tiles.value
    with ir.InsertionPoint.at_block_begin(mainloop.body):
        k_tile = (Int(mainloop.induction_variable) + k_slice.first_k_tile).value
    replace_other_uses(mainloop.induction_variable, k_tile)


def _reduce_k_slices(mainloop: Any, partials: Value, k_slice: KSlice, rank: Int, ctas: int) -> None:
    """Runs the epilogue in the last CTA to arrive. One CTA's partials for a tile are neighbours."""
    ops = list(mainloop.operation.block)
    epilogue = ops[ops.index(mainloop) + 1 :]
    sums = list(mainloop.results)
    offsets = list(accumulate(map(tile_bytes, sums[:-1]), initial=0))
    readers = [list(total.uses) for total in sums]
    first = k_slice.first_partial * ctas + rank * k_slice.ways
    flag = integer_type(1)

    def arrive() -> list[Value]:
        for total, offset in zip(sums, offsets, strict=True):
            PutPartial.emit([total, partials, (first + k_slice.number).value], offset=offset)
        counter = k_slice.counter * ctas + rank
        return [Arrive.emit([counter.value, k_slice.ways.value], [flag]).result]

    (is_last,) = branch(k_slice.ways > 1, [flag], arrive, lambda: [arith.constant(flag, 1)])
    with when(is_last):
        indices = [first.value, k_slice.number.value, k_slice.ways.value]
        for total, offset, uses in zip(sums, offsets, readers, strict=True):
            combined = SplitKReduce.emit([total, partials, *indices], [total.type], offset=offset)
            for use in uses:
                use.owner.operands[use.operand_number] = combined.result
        move_here(epilogue)


def _folded(value: Value) -> Int:
    op = value.owner
    return Int(int(op.literal_value)) if isinstance(op, arith.ConstantOp) else Int(value)
