from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import NamedTuple

from mlir import ir

from gemmc.dialect.analysis.axes import (
    ProblemGraph,
    body_of,
    result_uses,
    sweep_of,
    swept_argument,
    uses_in_order,
)
from gemmc.dialect.analysis.signature import alignments, requirements, signature_of
from gemmc.dialect.analysis.to_workload import describe
from gemmc.dialect.hardware.layouts import COLUMN, ROW, Point
from gemmc.dialect.ir.attributes import to_record, write
from gemmc.dialect.ir.function_attrs import GUARD, PLAN, SIGNATURE, config_of
from gemmc.dialect.ir.index_builder import Int
from gemmc.dialect.ir.scf_builder import find_all
from gemmc.dialect.ir.types import spell_layout
from gemmc.dialect.ops.grid_reduce import FOLLOWS
from gemmc.dialect.ops.problem import Reduce, Sweep
from gemmc.dialect.ops.tile import Store
from gemmc.dialect.plan.config import COLUMN_SWEEP, ROW_SWEEP
from gemmc.dialect.plan.workload import BATCH, M, N
from gemmc.passes.planning.resources import plan_without_mainloop
from gemmc.passes.planning.sweeps import check_sweep_config, sweep_layout
from gemmc.passes.tiling.epilogue import Epilogue
from gemmc.passes.tiling.index_maps import IndexMap, IndexMaps, Tensor
from gemmc.passes.tiling.tile import batched_argument, finish_tiling, turn_into_memory
from gemmc.passes.tiling.tiles import RESULT_DIMS
from gemmc.passes.tiling.work_tile import Extents, WorkTile, for_each_tile
from gemmc.passes.utils.base import Pass
from gemmc.runtime.errors import Error

_HELD_AXES = {ROW_SWEEP: N, COLUMN_SWEEP: M}


class TileSweep(Pass):
    """Turns a sweep into a loop over tiles that has an epilogue and no mainloop.

    Before:  y = sweep(x); return y * rsqrt(mean(y * y))
    After:   for_each_tile (batch, row, column):
               y = load x[row, column]; store y * rsqrt(tile_reduce(y * y) / n), result[row, column]

    Its tiles follow a layout that suits memory, so they are stored straight from registers. A tile
    of a row sweep holds whole rows, and one of a column sweep whole columns, so their totals need
    no further launch.

    Several sweeps share the loop. Each turn takes one tile of each, or one past its edge once it
    has no more, so that the epilogue has no branch.
    """

    name = "gemm-tile-sweep"

    def run_on_function(self, function: ir.OpView) -> None:
        if sweep_of(function) is None:
            return
        config, workload = config_of(function), describe(function)
        check_sweep_config(workload, config)
        shape, held = (config.tile[ROW], config.tile[COLUMN]), _HELD_AXES.get(config.atom, "")
        aligns, results = alignments(function), result_uses(function)
        sweeps = _sweeps(function, held)
        if sweeps[1:] and workload.reshapes and not held:
            raise Error("sweeps that share a kernel reduce only rows of a static length")
        write(function, PLAN, plan_without_mainloop(config.tile_warps).to_dict())
        write(function, FOLLOWS, spell_layout(sweep_layout(workload, config)))
        write(function, SIGNATURE, to_record(signature_of(function)))
        if guard := requirements(function):
            write(function, GUARD, to_record(guard))
        *ops, terminator = body_of(function)
        destinations = turn_into_memory(function, [], results)

        with ir.InsertionPoint(terminator):
            extents = [sweep.extents(shape) for sweep in sweeps]
            bounds = list(map(_Sweep.bounds, sweeps, extents))
            with _for_each_tile_of(bounds, shape) as tiles:
                for sweep, own, maps in zip(sweeps, extents, tiles, strict=True):
                    work = WorkTile(maps=maps, extents=own, k_tiles=Int(0), held_axis=sweep.held)
                    stored = [destinations[position] for position in sweep.results]
                    sweep.epilogue.emit_sweep(shape, work, stored)
        finish_tiling(function, [*ops, terminator], aligns)
        for store in find_all(function, Store):
            store.direct = True


class _Sweep(NamedTuple):
    """One `gemm.sweep`, with the positions of its `results`. A tile has all of a `held` axis."""

    swept: Tensor
    batched: list[Tensor]
    results: list[int]
    epilogue: Epilogue
    held: str

    def extents(self, tile: Point) -> Extents:
        split, held = self.epilogue.split, self.held
        part = self.swept.part(split.axis, 0, split.parts)
        return {
            BATCH: self.batched[0].extent(BATCH) if self.batched else Int(1),
            M: part.extent(M, limit=tile[ROW] if held == M else None),
            N: part.extent(N, limit=tile[COLUMN] if held == N else None),
        }

    def bounds(self, extents: Extents) -> Extents:
        """What the loop covers. An axis that is held has its tile even if empty, for the totals."""
        return {axis: Int(1) if axis == self.held else extent for axis, extent in extents.items()}


def _sweeps(function: ir.OpView, held: str) -> list[_Sweep]:
    ops = (op for op in body_of(function) if isinstance(op, Sweep))
    results, sweeps = result_uses(function), []
    for op, positions in zip(ops, ProblemGraph(body_of(function)).results_by_sweep, strict=True):
        own = [results[position] for position in positions]
        swept, batched = Tensor(*swept_argument(op)), batched_argument(function, own)
        reduces = any(isinstance(use.value.owner, Reduce) for use in uses_in_order(own))
        sweeps.append(_Sweep(swept, batched, positions, Epilogue(function, own), held * reduces))
    return sweeps


@contextmanager
def _for_each_tile_of(sweeps: list[Extents], tile: Point) -> Iterator[list[IndexMaps]]:
    """Gives a tile of each sweep. For several, the loop's batch just numbers the tiles."""
    if len(sweeps) == 1:
        with for_each_tile(sweeps[0], tile) as maps:
            yield [maps]
        return
    grids = [(x[BATCH], x[M].ceildiv(tile[ROW]), x[N].ceildiv(tile[COLUMN])) for x in sweeps]
    count = reduce(Int.max, (batches * down * across for batches, down, across in grids))
    with for_each_tile({BATCH: count, M: Int(1), N: Int(1)}, tile) as maps:
        yield [_numbered_tile(Int(maps[BATCH].start), *grid, tile) for grid in grids]


def _numbered_tile(number: Int, batches: Int, down: Int, across: Int, tile: Point) -> IndexMaps:
    """A number past the last gives a tile below the last row, of which nothing is stored."""
    line = number // across.max(1)
    batch = line // down.max(1)
    exists = number < batches * down * across
    starts = {
        BATCH: batch.where(exists, 0),
        M: (line - batch * down).where(exists, down) * tile[ROW],
        N: (number - line * across).where(exists, 0) * tile[COLUMN],
    }
    return {axis: IndexMap(start.value, RESULT_DIMS[axis]) for axis, start in starts.items()}
