from __future__ import annotations

from dataclasses import dataclass, field

from mlir import ir
from mlir.dialects import arith

from gemmc.dialect.config import SCHEDULES, Config
from gemmc.dialect.definition import Value
from gemmc.dialect.integers import Int, i32
from gemmc.dialect.layouts import COLUMN, ROW
from gemmc.dialect.product_ops import Extract
from gemmc.dialect.settings import config_of
from gemmc.dialect.structure import find_all, loop
from gemmc.dialect.tile_ops import ForEachTile, Grid
from gemmc.passes.base import Pass
from gemmc.passes.kernel_parts import load_behind
from gemmc.passes.rewriting import erase_unused, move_here


@dataclass(frozen=True)
class ScheduleTiles(Pass):
    """Numbers the tiles as work items, and deals those out to clusters of blocks.

    Before:  for_each_tile (batch, row, column): ...
    After:   index, count, rank = grid(items)
             for item = index to items step count:
               batch, row, column = ...; ...

    An item is one tile for each block of a cluster, and a load that several of them repeat is
    marked with its `sharers`. Items run down bands of `raster` rows, so that those in flight
    together read few operand bytes.
    """

    name = "gemm-schedule-tiles"

    persistent: bool = field(
        default=True, metadata={"help": "false launches a cluster per item under any schedule"}
    )

    def run_on_function(self, function: ir.OpView) -> None:
        for tiles in find_all(function, ForEachTile):
            config = config_of(function)
            _mark_shared_loads(tiles, config.cluster)
            with ir.InsertionPoint(tiles):
                _emit_item_loop(
                    tiles, config, self.persistent and SCHEDULES[config.schedule].persistent
                )
            tiles.erase()
            erase_unused(function)


def _mark_shared_loads(tiles: ForEachTile, cluster: tuple[int, int]) -> None:
    """Ranks run along M first. An operand that ignores one axis is the same all along it."""
    column = tiles.body.arguments[2]
    for load in map(load_behind, find_all(tiles, Extract)):
        is_rhs = column in load.indices
        if is_rhs and cluster[ROW] > 1:
            load.sharers = (cluster[ROW], 1)
        elif not is_rhs and cluster[COLUMN] > 1:
            load.sharers = (cluster[COLUMN], cluster[ROW])


def _emit_item_loop(tiles: ForEachTile, config: Config, persistent: bool) -> None:
    height, width = tiles.tile
    blocks_down, blocks_across = config.cluster
    rows = Int(tiles.rows).ceildiv(height * blocks_down)
    columns = Int(tiles.columns).ceildiv(width * blocks_across)
    per_matrix = rows * columns
    batches = _folded(tiles.batches)
    items = per_matrix * batches
    grid = Grid.emit(
        [items.value], [i32()] * 3, cluster=blocks_down * blocks_across, persistent=persistent
    )

    def run_item(item: Int, _: list[Value]) -> None:
        batch = Int(0) if batches.is_constant(1) else item // per_matrix
        row, column = _position(item - batch * per_matrix, rows, columns, config.raster)
        rank = Int(grid.rank)
        row = (row * blocks_down + rank % blocks_down) * height
        column = (column * blocks_across + rank // blocks_down % blocks_across) * width
        for argument, index in zip(tiles.body.arguments, (batch, row, column), strict=True):
            argument.replace_all_uses_with(index.value)
        move_here(list(tiles.body)[:-1])

    loop(Int(grid.index), items, Int(grid.count), [], run_item)


def _position(item: Int, rows: Int, columns: Int, raster: int) -> tuple[Int, Int]:
    """Bands alternate in direction, so each starts on the columns that are still in L2."""
    per_band = columns * rows.min(raster)
    band = item // per_band
    first_row, within = band * raster, item - band * per_band
    height = (rows - first_row).min(raster)
    column = within // height
    row = first_row + (within - column * height)
    return row, column.where((band & 1).equals(0), columns - 1 - column)


def _folded(value: Value) -> Int:
    op = value.owner
    return Int(int(op.literal_value)) if isinstance(op, arith.ConstantOp) else Int(value)
