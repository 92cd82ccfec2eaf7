from __future__ import annotations

from typing import cast

from mlir import ir

from gemmc.dialect.hardware.layouts import COLUMN, ROW, RegisterLayout
from gemmc.dialect.ir.definition import Op, Value
from gemmc.dialect.ir.function_attrs import target_of
from gemmc.dialect.ir.scf_builder import find_all, terminator_of
from gemmc.dialect.ir.types import layout_of, tile_shape
from gemmc.dialect.ops.prefetch import Prefetch
from gemmc.dialect.ops.problem import Take
from gemmc.dialect.ops.tile import Load, Store, WarpOrigin
from gemmc.passes.utils.base import Pass
from gemmc.passes.utils.kernel_queries import mainloop_of

# A thread has this many elements in two subtiles, whose loads can be in flight together.
_LOADED_AT_ONCE = 64


class PrefetchInputs(Pass):
    """Asks L2 for each matrix that an epilogue reads, as that starts. Optional.

    Before:  store f(acc, load residual[row, column]), result[row, column]
    After:   the same, and prefetch residual[row, column]

    gemm-split-epilogue puts the subtiles after the prefetch. Beside a large accumulator it has no
    registers to load one ahead, so each would wait for DRAM in its turn.
    """

    name = "gemm-prefetch-inputs"

    def run_on_function(self, function: ir.OpView) -> None:
        stores, mainloop = find_all(function, Store), mainloop_of(function)
        is_done = any(find_all(function, kind) for kind in (Prefetch, WarpOrigin))
        if is_done or not stores or not mainloop or not target_of(function).has_tma:
            return
        of_operands = find_all(mainloop, Load)
        for load in find_all(function, Load):
            if load not in of_operands and _is_large_matrix(load) and not _is_gathered(load.source):
                with ir.InsertionPoint(terminator_of(stores[0].operation.block)), load.location:
                    tile = tile_shape(load.result)
                    Prefetch.emit(list(load.operands), dims=load.dims, tile=tile)


def _is_large_matrix(load: Load) -> bool:
    layout = layout_of(load.result)
    return (
        isinstance(layout, RegisterLayout)
        and len(layout.offsets) > _LOADED_AT_ONCE
        and {*load.dims[-2:]} == {ROW, COLUMN}
        and load.block == 1
    )


def _is_gathered(memory: Value) -> bool:
    view = memory.owner
    if isinstance(view, Take):
        return True
    return getattr(view, "is_view", False) and _is_gathered(cast(Op, view).operands[0])
