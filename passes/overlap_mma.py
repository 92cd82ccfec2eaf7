from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from mlir import ir

from gemmc.dialect.definition import Value
from gemmc.dialect.integers import Int
from gemmc.dialect.ring_ops import MBARRIERS, Copy, MmaWait, Release, ring_behind
from gemmc.dialect.structure import find_all, users_of, walk, when
from gemmc.dialect.tile_ops import Mma, WarpOrigin
from gemmc.passes.base import Pass
from gemmc.passes.rewriting import Cloner, erase_unused, k_loop_of


@dataclass(frozen=True)
class OverlapMma(Pass):
    """Starts each asynchronous MMA before the one before it has finished. Optional.

    Before:  for step: wait p; acc = mma(...); release p
    After:   for step: wait p; acc = mma(...) {asynchronous}; mma_wait {pending = 1}; release p - 1
             ... mma_wait {pending = 0}; release the last p

    The last wait comes as late as it can, after the epilogue's first loads.
    """

    name = "gemm-overlap-mma"

    def run_on_function(self, function: ir.OpView) -> None:
        k_loop = k_loop_of(function)
        if k_loop is None or find_all(function, MmaWait):
            return
        mmas, releases = find_all(k_loop, Mma), find_all(k_loop, Release)
        if len(mmas) != 1 or not mmas[0].instruction.asynchronous or len(releases) != 1:
            return
        (mma,), (release,) = mmas, releases
        ring = ring_behind(release.ring)
        if ring.sync != MBARRIERS or ring.stages < 2 or _copies_ahead(k_loop, mma):
            return
        mma.asynchronous = True
        with ir.InsertionPoint(release):
            _await(mma.result, pending=1)
            _release_step_before(Int(k_loop.induction_variable), k_loop, release)
        with ir.InsertionPoint(_first_reader(k_loop)):
            _await(k_loop.result, pending=0)
            _release_step_before(Int(k_loop.upperBound), k_loop, release)
        release.erase()
        erase_unused(function)


def _copies_ahead(k_loop: Any, mma: Mma) -> bool:
    """Such a loop refills the stage before this step's, which a later release would still hold."""
    ops = list(walk(k_loop))
    return any(isinstance(op, Copy) for op in ops[ops.index(mma) :])


def _await(accumulator: Value, pending: int) -> None:
    wait = MmaWait.emit([accumulator], [accumulator.type], pending=pending)
    for use in list(accumulator.uses):
        if use.owner != wait and not isinstance(use.owner, WarpOrigin):
            use.owner.operands[use.operand_number] = wait.result


def _release_step_before(step: Int, k_loop: Any, release: Release) -> None:
    with when(step > Int(k_loop.lowerBound)):
        Cloner({k_loop.induction_variable: (step - 1).value}, k_loop.body).clone(release)


def _first_reader(k_loop: Any) -> Any:
    readers = [user for user in users_of(k_loop.result) if not isinstance(user, WarpOrigin)]
    return next(op for op in k_loop.operation.block if op in readers)
