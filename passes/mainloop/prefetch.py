"""The passes that rotate a mainloop, so that a k-tile's first ops run during the one before."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

from mlir import ir

from gemmc.dialect.hardware.layouts import SharedLayout
from gemmc.dialect.ir.index_builder import Int
from gemmc.dialect.ir.scf_builder import find_all, terminator_of, users_of, when
from gemmc.dialect.ir.types import layout_of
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
from gemmc.dialect.ops.tile import Load
from gemmc.passes.mainloop.overlap_mma import release_k_tile_before
from gemmc.passes.utils.base import MainloopPass
from gemmc.passes.utils.kernel_queries import loads_by_slice
from gemmc.passes.utils.rewriting import (
    Cloner,
    defining_ops,
    erase_unused,
    move_here,
    recreate,
    replace,
    rotate,
)

# Limits in registers: what is carried into the next k-tile is held twice, beside the accumulators.
_MOST_PREFETCHED, _MOST_LOADED_EARLY = 12, 8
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
        if wait is None or not _can_wait_early(mainloop, wait):
            return
        if not all(isinstance(layout_of(mma.lhs), SharedLayout) for mma in find_all(mainloop, Mma)):
            return
        loads = find_all(mainloop, LocalLoadScales)
        fit = sum(op.registers() for op in loads) <= _MOST_LOADED_EARLY
        early = _guarded(mainloop, wait, loads if fit else [])
        rotate(mainloop, early, before=find_all(mainloop, MmaWait)[-1])
        erase_unused(function)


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
        wait = next((op for op in mainloop.body if isinstance(op, Wait)), None)
        if wait is None or not _can_wait_early(mainloop, wait) or find_all(mainloop, MaskStage):
            return
        first = find_all(mainloop, Mma)[0].lhs
        if not isinstance(first.owner, Narrow):
            return
        chain = defining_ops([first], mainloop.body)
        loads = [op for op in mainloop.body if op in chain and isinstance(op, _LOCAL_LOADS)]
        _load_together(mainloop)
        (release,) = find_all(mainloop, Release)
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


def _can_wait_early(mainloop: Any, wait: Wait) -> bool:
    """Waiting early holds a stage longer, which two stages cannot spare."""
    mma_waits = find_all(mainloop, MmaWait)
    return (
        bool(mma_waits)
        and not any(op.pending for op in mma_waits)
        and not find_all(mainloop, AsyncCopy)
        and pipeline_behind(wait.pipeline).stages > 2
    )
