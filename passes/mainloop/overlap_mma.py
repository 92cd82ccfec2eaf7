from __future__ import annotations

from typing import Any

from mlir import ir

from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.index_builder import Int
from gemmc.dialect.ir.scf_builder import find_all, terminator_of, users_of, walk, when
from gemmc.dialect.ops.mma import Mma, Sparse
from gemmc.dialect.ops.pipeline import (
    MBARRIERS,
    AsyncCopy,
    LocalLoad,
    MmaWait,
    Release,
    pipeline_behind,
)
from gemmc.dialect.ops.tile import WarpOrigin
from gemmc.passes.utils.base import MainloopPass
from gemmc.passes.utils.kernel_queries import reads_in_place
from gemmc.passes.utils.rewriting import Cloner, ancestor_in, erase_unused


class OverlapMma(MainloopPass):
    """Starts each asynchronous MMA before the one before it has finished. Optional.

    Before:  for k: wait p; acc = mma(...); release p
    After:   for k: wait p; acc = mma(...) {asynchronous}; mma_wait {pending = 1}; release p - 1
             ... mma_wait {pending = 0}; release the last p

    The last wait comes as late as it can, after the epilogue's first loads. A loop that promotes
    its sums or refills registers overlaps only the MMAs that follow one another within a k-tile.
    Sparse MMAs refill only their metadata. If each of several has its own, each waits just for its
    own run in the k-tile before.
    """

    name = "gemm-overlap-mma"

    def run_on_mainloop(self, mainloop: Any, function: ir.OpView) -> None:
        mmas, releases = find_all(mainloop, Mma), find_all(mainloop, Release)
        if not mmas or not releases or find_all(mainloop, MmaWait):
            return
        if not mmas[0].instruction.asynchronous or mmas[0].instruction.uses_tensor_memory:
            return
        for mma in mmas:
            mma.asynchronous = True
        if _can_span_k_tiles(mainloop, mmas, releases[0]):
            _span_k_tiles(mainloop, mmas, releases[0])
            erase_unused(function)
            return
        for mma in mmas:
            if not all(isinstance(user, Mma) for user in users_of(mma.result)):
                with ir.InsertionPoint(_first_to_need(mma)):
                    _await(mma.result, pending=0)


def _first_to_need(mma: Mma) -> Any:
    """The first op that must wait for an MMA. What precedes it, such as loads, runs meanwhile."""
    block = mma.operation.block
    # A warpgroup must come to one wait, so that stays out of a branch that warps take alone.
    ops, users = list(block), [ancestor_in(user, block) for user in users_of(mma.result)]
    later = ops[ops.index(mma) + 1 :]
    return next(op for op in later if op in users or isinstance(op, (LocalLoad, Mma, Release)))


def _can_span_k_tiles(mainloop: Any, mmas: list[Mma], release: Release) -> bool:
    pipeline, ops = pipeline_behind(release.pipeline), walk(mainloop)
    metadata = {mma.lhs.owner.metadata for mma in mmas if isinstance(mma.lhs.owner, Sparse)}
    followers = [[op] for op in (terminator_of(mainloop.body), *(mmas if metadata else ()))]
    return (
        pipeline.sync == MBARRIERS
        and pipeline.stages > 1
        and reads_in_place(mainloop)
        and all(users_of(mma.result) in followers for mma in mmas)
        and (len(metadata) == len(mmas) > 1 or not metadata)
        # A loop that copies ahead refills the stage that a later release would still hold.
        and not any(isinstance(op, AsyncCopy) for op in ops[ops.index(mmas[0]) :])
    )


def _span_k_tiles(mainloop: Any, mmas: list[Mma], release: Release) -> None:
    block, totals = mainloop.operation.block, list(mainloop.results)
    k_tile = Int(mainloop.induction_variable)
    if mmas[0].instruction.sparse:
        for mma in mmas:
            with ir.InsertionPoint.after(mma):
                if mma == mmas[-1]:
                    release_k_tile_before(k_tile, mainloop, release)
                _await(mma.result, pending=len(mmas) - 1)
    else:
        with ir.InsertionPoint(release):
            _await(mmas[-1].result, pending=len(mmas))
            release_k_tile_before(k_tile, mainloop, release)
    users = [user for total in totals for user in users_of(total)]
    readers = [ancestor_in(user, block) for user in users if not isinstance(user, WarpOrigin)]
    *ops, end = block
    with ir.InsertionPoint(next((op for op in ops if op in readers), end)):
        for total in totals:
            _await(total, pending=0)
        release_k_tile_before(Int(mainloop.upperBound), mainloop, release)
    release.erase()


def _await(accumulator: Value, pending: int) -> None:
    wait = MmaWait.emit([accumulator], [accumulator.type], pending=pending)
    for use in list(accumulator.uses):
        if use.owner != wait and not isinstance(use.owner, WarpOrigin):
            use.owner.operands[use.operand_number] = wait.result


def release_k_tile_before(k_tile: Int, mainloop: Any, release: Release) -> None:
    with when(k_tile > Int(mainloop.lowerBound)):
        Cloner.at(mainloop, k_tile - 1).clone(release)
