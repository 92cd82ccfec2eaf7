"""The passes that rotate or skew a mainloop, to run a k-tile's first ops in the one before."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

from mlir import ir
from mlir.dialects import scf

from gemmc.dialect.ir.index_builder import Int
from gemmc.dialect.ir.scf_builder import SHORT, find_all, terminator_of, users_of, when
from gemmc.dialect.ops.mma import Mma, Narrow
from gemmc.dialect.ops.pipeline import (
    GROUPS,
    AsyncCopy,
    Commit,
    LocalLoad,
    LocalLoadScales,
    MaskStage,
    MmaWait,
    Pipeline,
    Release,
    Wait,
    pipeline_behind,
)
from gemmc.dialect.ops.tile import Gather, Load, WarpAny
from gemmc.passes.mainloop.overlap_mma import release_k_tile_before
from gemmc.passes.utils.base import MainloopPass
from gemmc.passes.utils.kernel_queries import loads_by_slice, reads_in_place
from gemmc.passes.utils.rewriting import (
    Cloner,
    defining_ops,
    erase_unused,
    move_here,
    recreate,
    replace,
    rotate,
    skew,
)

# Limits in registers: what is carried into the next k-tile is held twice, beside the accumulators.
_MOST_PREFETCHED, _MOST_LOADED_EARLY = 12, 8
# What these give takes too long to be computed again between two MMAs.
_SLOW = (Mma, Load, Gather, LocalLoadScales, WarpAny)
_LOCAL_LOADS = (LocalLoad, LocalLoadScales)


class PrefetchFragments(MainloopPass):
    """Loads each slice's registers while the slice before is multiplied, across k-tiles. Optional.

    Before:  for k: wait p; f0 = local_load p[0]; mma f0; f1 = local_load p[16]; mma f1
    After:   wait first; f0 = local_load first[0]
             for k: f1 = local_load p[16]; mma f0; wait p + 1; f0 = local_load (p + 1)[0]; mma f1

    The last k-tile waits for a stage past the end, so this needs the copies that
    gemm-pipeline-copies starts there.
    """

    name = "gemm-prefetch-fragments"

    def run_on_mainloop(self, mainloop: Any, function: ir.OpView) -> None:
        slices = loads_by_slice(mainloop)
        if len(slices) < 2 or find_all(mainloop, MaskStage) or not _is_pipelined(mainloop, slices):
            return
        (wait,) = find_all(mainloop, Wait)
        body = list(mainloop.body)
        # Where each slice's arithmetic starts.
        work = [op for op in body if not isinstance(op, LocalLoadScales)]
        starts = [next(op for op in work[work.index(s[0]) :] if op not in s) for s in slices]
        for (start, _), (_, following) in pairwise(zip(starts, slices, strict=True)):
            with ir.InsertionPoint(start):
                move_here(following)
        with ir.InsertionPoint(starts[-1]):
            late = [
                op for op in body[body.index(starts[-1]) + 1 :] if isinstance(op, LocalLoadScales)
            ]
            move_here([*late, *find_all(mainloop, Release)])
        rotate(mainloop, [wait, *slices[0]], before=starts[-1])
        erase_unused(function)


def _is_pipelined(mainloop: Any, slices: list[list[Any]]) -> bool:
    """Whether the loop goes wait, first slice, commit, last slice. A rotated one does not."""
    landmarks = (slices[0][0], slices[-1][0])
    ops = [op for op in mainloop.body if isinstance(op, (Wait, Commit)) or op in landmarks]
    kinds = [type(op) for op in ops]
    return kinds[::2] == [Wait, Commit] and pipeline_behind(ops[0].operands[0]).sync == GROUPS


class PrefetchScales(MainloopPass):
    """Loads a k-tile's scales and zero points during the one before. Optional.

    Before:  for k: s = load scales[k]; acc += mma(...) * s
    After:   s = load scales[0]
             for k: next = load scales[k + 1]; acc += mma(...) * s; s = next

    They come straight from global memory, whose latency is about that of a whole k-tile. A load
    past the last scale block reads nothing.
    """

    name = "gemm-prefetch-scales"

    def run_on_mainloop(self, mainloop: Any, function: ir.OpView) -> None:
        if not find_all(function, Pipeline):
            return
        loads = find_all(mainloop, Load)
        is_rotated = any(terminator_of(mainloop.body) in users_of(load.result) for load in loads)
        if loads and not is_rotated and sum(load.registers() for load in loads) <= _MOST_PREFETCHED:
            # Ahead of the wait for the operands, past which ptxas does not delay them.
            rotate(mainloop, loads, before=next(op for op in mainloop.body if op not in loads))
            erase_unused(function)


class WaitEarly(MainloopPass):
    """In a consumer's loop that promotes, goes round and waits while an MMA runs. Optional.

    Before:  for k: wait p; mma; s = local_load_scales p; mma_wait; release p; acc += sum * s
    After:   wait first; mma; s = local_load_scales first
             for k from 1: wait p; next = local_load_scales p
                           mma_wait; release p - 1; acc += sum * s; mma; s = next
             mma_wait; release the last p; acc += sum * s

    Between two of a warp's MMAs there is then only the promotion itself. A loop that makes its own
    copies is left alone, as it would wait for one that it has yet to start.
    """

    name = "gemm-wait-early"

    def run_on_mainloop(self, mainloop: Any, function: ir.OpView) -> None:
        if SHORT in mainloop.attributes or not _can_wait_early(mainloop):
            return
        if not reads_in_place(mainloop):
            return
        mainloop = skew(mainloop, find_all(mainloop, MmaWait)[0], _SLOW)
        last, (wait,) = find_all(mainloop, MmaWait)[-1], find_all(mainloop, Wait)
        ops = list(mainloop.body)
        loads = [op for op in ops[ops.index(wait) :] if isinstance(op, LocalLoadScales)]
        fit = sum(op.registers() for op in loads) <= _MOST_LOADED_EARLY
        early = [wait, *loads] if fit else [wait]
        cloner = Cloner.at(mainloop, Int(mainloop.induction_variable))
        for op in early:
            with ir.InsertionPoint(last):
                replace(op, cloner.clone(op).results)
        _reuse_registers(last)
        erase_unused(function)


def _reuse_registers(wait: MmaWait) -> None:
    """Keeps the next MMA behind the promotion, as `gemm-tile` does within a k-tile."""
    ops = list(wait.operation.block)
    later = ops[ops.index(wait) :]
    mma = next(op for op in later if isinstance(op, (Mma, scf.IfOp)))
    if isinstance(mma, Mma) and mma.accumulator is None:
        mma.overwrites = True
        with ir.InsertionPoint(mma):
            replace(mma, recreate(mma, [*mma.operands, wait.result], [mma.result.type]))


class LoadEarly(MainloopPass):
    """In a consumer's loop that narrows an operand, loads it beside the warp's own MMAs. Optional.

    Before:  for k: wait p; mma (narrow local_load p[0]); mma (narrow local_load p[16]); mma_wait
                    release p
    After:   wait first; a = local_load first[0]
             for k: mma (narrow a); mma (narrow local_load p[16]); release p - 1
                    wait p + 1; a = local_load (p + 1)[0]; mma_wait
             release the last p

    The release moves too, for the sake of its fence. Registers would not hold more of the next
    k-tile than one slice, and ptxas serialises the MMAs if that is narrowed early.
    """

    name = "gemm-load-early"

    def run_on_mainloop(self, mainloop: Any, function: ir.OpView) -> None:
        if not _can_wait_early(mainloop) or find_all(mainloop, MaskStage):
            return
        first = find_all(mainloop, Mma)[0].lhs
        if not isinstance(first.owner, Narrow):
            return
        chain = defining_ops([first], mainloop.body)
        loads = [op for op in mainloop.body if op in chain and isinstance(op, _LOCAL_LOADS)]
        _load_together(mainloop)
        (wait,), (release,) = find_all(mainloop, Wait), find_all(mainloop, Release)
        with ir.InsertionPoint(find_all(mainloop, MmaWait)[0]):
            release_k_tile_before(Int(mainloop.induction_variable), mainloop, release)
        with ir.InsertionPoint.after(mainloop):
            release_k_tile_before(Int(mainloop.upperBound), mainloop, release)
        release.erase()
        rotate(mainloop, _guarded(mainloop, wait, loads), before=find_all(mainloop, MmaWait)[-1])
        erase_unused(function)


def _load_together(mainloop: Any) -> None:
    """Puts the later loads of a run of MMAs behind its first.

    Were they ahead of it, ptxas would convert them all before it starts that one.
    """
    last: Any = None
    for op in list(mainloop.body):
        if isinstance(op, MmaWait):
            last = None
        elif isinstance(op, Mma) and last is None:
            last = op
        elif isinstance(op, LocalLoad) and last is not None:
            op.operation.move_after(last)
            last = op


def _guarded(mainloop: Any, wait: Wait, loads: list[Any]) -> list[Any]:
    """Replaces the wait and the loads by ones that do nothing past the last k-tile."""
    with ir.InsertionPoint(wait):
        exists = Int(mainloop.induction_variable) < Int(mainloop.upperBound)
        with when(exists) as guarded:
            Cloner({}).clone(wait)
    wait.erase()
    ops = [guarded]
    for load in loads:
        with ir.InsertionPoint(load):
            (value,) = recreate(load, [*load.operands, exists], [load.result.type])
        replace(load, [value])
        ops.append(value.owner)
    return ops


def _can_wait_early(mainloop: Any) -> bool:
    """Waiting early holds a stage longer, which two stages cannot spare."""
    wait = next((op for op in mainloop.body if isinstance(op, Wait)), None)
    mma_waits = find_all(mainloop, MmaWait)
    return (
        wait is not None
        and bool(mma_waits)
        and all(isinstance(op.accumulator.owner, Mma) and not op.pending for op in mma_waits)
        and not find_all(mainloop, AsyncCopy)
        and pipeline_behind(wait.pipeline).stages > 2
    )
