from __future__ import annotations

from mlir import ir

from gemmc.dialect.analysis.axes import body_of, sweep_of, swept_argument
from gemmc.dialect.analysis.signature import alignments, requirements, signature_of
from gemmc.dialect.analysis.to_workload import describe
from gemmc.dialect.hardware.layouts import COLUMN, ROW
from gemmc.dialect.ir.attributes import to_record, write
from gemmc.dialect.ir.function_attrs import GUARD, PLAN, SIGNATURE, config_of
from gemmc.dialect.ir.index_builder import Int
from gemmc.dialect.ir.scf_builder import find_all
from gemmc.dialect.ir.types import spell_layout
from gemmc.dialect.ops.grid_reduce import FOLLOWS
from gemmc.dialect.ops.tile import Store
from gemmc.dialect.plan.config import COLUMN_SWEEP, ROW_SWEEP
from gemmc.dialect.plan.workload import BATCH, M, N
from gemmc.passes.planning.resources import plan_without_mainloop
from gemmc.passes.planning.sweeps import check_sweep_config, sweep_layout
from gemmc.passes.tiling.epilogue import Epilogue
from gemmc.passes.tiling.index_maps import Tensor
from gemmc.passes.tiling.tile import batched_argument, finish_tiling, turn_into_memory
from gemmc.passes.tiling.work_tile import WorkTile, for_each_tile
from gemmc.passes.utils.base import Pass

_HELD_AXES = {ROW_SWEEP: N, COLUMN_SWEEP: M}


class TileSweep(Pass):
    """Turns a sweep into a loop over tiles that has an epilogue and no mainloop.

    Before:  y = sweep(x); return y * rsqrt(mean(y * y))
    After:   for_each_tile (batch, row, column):
               y = load x[row, column]; store y * rsqrt(tile_reduce(y * y) / n), result[row, column]

    Its tiles follow a layout that suits memory, so they are stored straight from registers. A tile
    of a row sweep holds whole rows, and one of a column sweep whole columns, so their totals need
    no further launch.
    """

    name = "gemm-tile-sweep"

    def run_on_function(self, function: ir.OpView) -> None:
        if (sweep := sweep_of(function)) is None:
            return
        config, workload = config_of(function), describe(function)
        check_sweep_config(workload, config)
        aligns, batched = alignments(function), batched_argument(function)
        write(function, PLAN, plan_without_mainloop(config.tile_warps).to_dict())
        write(function, FOLLOWS, spell_layout(sweep_layout(workload, config)))
        write(function, SIGNATURE, to_record(signature_of(function)))
        if guard := requirements(function):
            write(function, GUARD, to_record(guard))
        epilogue, swept = Epilogue(function), Tensor(*swept_argument(sweep))
        *ops, terminator = body_of(function)
        destinations = turn_into_memory(function, [], epilogue.results)

        shape, held = (config.tile[ROW], config.tile[COLUMN]), _HELD_AXES.get(config.atom, "")
        with ir.InsertionPoint(terminator):
            part = swept.part(epilogue.split.axis, 0, epilogue.split.parts)
            extents = {
                BATCH: batched[0].extent(BATCH) if batched else Int(1),
                M: part.extent(M, limit=shape[ROW] if held == M else None),
                N: part.extent(N, limit=shape[COLUMN] if held == N else None),
            }
            with for_each_tile(extents, shape) as maps:
                work = WorkTile(maps=maps, extents=extents, k_tiles=Int(0), held_axis=held)
                epilogue.emit_sweep(shape, work, destinations)
        finish_tiling(function, [*ops, terminator], aligns)
        for store in find_all(function, Store):
            store.direct = True
