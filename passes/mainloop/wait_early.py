from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from mlir import ir

from gemmc.dialect.hardware.layouts import SharedLayout
from gemmc.dialect.ir.index_builder import Int
from gemmc.dialect.ir.scf_builder import find_all, when
from gemmc.dialect.ir.types import layout_of
from gemmc.dialect.ops.mma import Mma
from gemmc.dialect.ops.pipeline import AsyncCopy, LocalLoadScales, MmaWait, Wait, pipeline_behind
from gemmc.passes.utils.base import MainloopPass
from gemmc.passes.utils.rewriting import Cloner, erase_unused, recreate, replace, rotate

# Scales that are loaded a k-tile early are held twice, beside the accumulators.
MAX_REGISTERS = 8


@dataclass(frozen=True)
class WaitEarly(MainloopPass):
    """In a consumer's loop that promotes, waits for a k-tile during the one before. Optional.

    Before:  for k: wait p; s = local_load_scales p; mma; mma_wait; acc += sum * s
    After:   wait first; s = local_load_scales first
             for k: mma; wait p + 1; next = local_load_scales p + 1; mma_wait; acc += sum * s

    Between two of a warp's MMAs there is then little but the promotion itself. A loop that makes
    its own copies is left alone, as it would wait for one that it has yet to start.
    """

    name = "gemm-wait-early"

    def run_on_mainloop(self, mainloop: Any, function: ir.OpView) -> None:
        wait = next((op for op in mainloop.body if isinstance(op, Wait)), None)
        if wait is None or not _gains(mainloop, wait):
            return
        with ir.InsertionPoint(wait):
            exists = Int(mainloop.induction_variable) < Int(mainloop.upperBound)
            with when(exists) as guarded:
                Cloner({}).clone(wait)
        wait.erase()
        early: list[Any] = [guarded]
        loads = find_all(mainloop, LocalLoadScales)
        for load in loads if sum(op.registers() for op in loads) <= MAX_REGISTERS else ():
            with ir.InsertionPoint(load):
                (value,) = recreate(load, [*load.operands, exists], [load.result.type])
            replace(load, [value])
            early.append(value.owner)
        rotate(mainloop, early, before=find_all(mainloop, MmaWait)[-1])
        erase_unused(function)


def _gains(mainloop: Any, wait: Wait) -> bool:
    """It holds a stage a little longer, which two stages cannot spare."""
    mma_waits = find_all(mainloop, MmaWait)
    return (
        bool(mma_waits)
        and not any(op.pending for op in mma_waits)
        and not find_all(mainloop, AsyncCopy)
        and pipeline_behind(wait.pipeline).stages > 2
        and all(isinstance(layout_of(mma.lhs), SharedLayout) for mma in find_all(mainloop, Mma))
    )
