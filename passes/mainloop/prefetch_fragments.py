from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from mlir import ir

from gemmc.dialect.ir.scf_builder import find_all
from gemmc.dialect.ops.pipeline import (
    GROUPS,
    Commit,
    LocalLoadScales,
    MaskStage,
    Release,
    Wait,
    pipeline_behind,
)
from gemmc.passes.utils.base import MainloopPass
from gemmc.passes.utils.kernel_queries import loads_by_slice
from gemmc.passes.utils.rewriting import erase_unused, move_here, rotate


@dataclass(frozen=True)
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
    """The loop must go wait, first slice, commit, last slice. A rotated one does not."""
    landmarks = (slices[0][0], slices[-1][0])
    ops = [op for op in mainloop.body if isinstance(op, (Wait, Commit)) or op in landmarks]
    kinds = [type(op) for op in ops]
    return kinds[::2] == [Wait, Commit] and pipeline_behind(ops[0].operands[0]).sync == GROUPS
