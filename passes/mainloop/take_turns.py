from __future__ import annotations

from typing import Any

from mlir import ir

from gemmc.dialect.ir.scf_builder import find_all, terminator_of
from gemmc.dialect.ops.mma import Mma
from gemmc.dialect.ops.pipeline import MaskStage, MmaWait
from gemmc.dialect.ops.warp_specialize import TURN_WARPS, AwaitTurn, PassTurn, Role
from gemmc.passes.utils.base import Pass
from gemmc.passes.utils.kernel_queries import mainloops_of, reads_in_place


class TakeTurns(Pass):
    """Has two warpgroups start their MMAs in turn, so each promotes beside the other's. Optional.

    Before:  role: for tile: for k: wait p; mma; mma_wait; acc += sum * s
    After:   role: pass_turn {only = 1}
                   for tile: for k: wait p; await_turn; mma; pass_turn; mma_wait; acc += sum * s
                   await_turn {only = 0}

    The tensor cores alternate between two warps that both have MMAs under way. So both would
    finish together, and promote while those are idle. A loop that promotes several times in a
    k-tile measured faster without turns.
    """

    name = "gemm-take-turns"

    def run_on_function(self, function: ir.OpView) -> None:
        if find_all(function, AwaitTurn):
            return
        for role in find_all(function, Role):
            loops = mainloops_of(role) if (role.warps, role.copies) == (TURN_WARPS, 1) else []
            if len(loops) == 1 and _gains_by_turns(loops[0]):
                _take_turns(role, find_all(loops[0], Mma))
                return


def _gains_by_turns(mainloop: Any) -> bool:
    """One that masks a stage has both warpgroups meet in each k-tile."""
    mmas, waits = find_all(mainloop, Mma), find_all(mainloop, MmaWait)
    return (
        [wait.pending for wait in waits] == [0]
        and waits[0].accumulator.owner == mmas[-1]
        and mmas[0].accumulator is None
        and reads_in_place(mainloop)
        and not find_all(mainloop, MaskStage)
    )


def _take_turns(role: Role, mmas: list[Mma]) -> None:
    with ir.InsertionPoint.at_block_begin(role.body):
        PassTurn.emit([], only=1)
    with ir.InsertionPoint(mmas[0]):
        AwaitTurn.emit([])
    with ir.InsertionPoint.after(mmas[-1]):
        PassTurn.emit([])
    with ir.InsertionPoint(terminator_of(role.body)):
        AwaitTurn.emit([], only=0)
