from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from mlir import ir

from gemmc.dialect.definition import Value
from gemmc.dialect.integers import Int
from gemmc.dialect.ring_ops import GROUPS, Commit, Fetch, Release, Wait, ring_behind
from gemmc.dialect.structure import find_all, terminator_of
from gemmc.dialect.tile_ops import Mma
from gemmc.passes.base import Pass
from gemmc.passes.rewriting import Cloner, carry_more, erase_unused, k_loop_of, replace


@dataclass(frozen=True)
class PrefetchFragments(Pass):
    """Loads each MMA's registers while the MMA before it runs, also across K steps. Optional.

    Before:  for step: wait p; f0 = fetch p[0]; mma f0; f1 = fetch p[16]; mma f1
    After:   wait first; f0 = fetch first[0]
             for step: f1 = fetch p[16]; mma f0; wait p + 1; f0 = fetch (p + 1)[0]; mma f1

    The last step waits for a stage past the end, so this needs the copies that
    gemm-pipeline-copies starts there.
    """

    name = "gemm-prefetch-fragments"

    def run_on_function(self, function: ir.OpView) -> None:
        k_loop = k_loop_of(function)
        if k_loop is None or not _can_rotate(k_loop):
            return
        mmas = find_all(k_loop, Mma)
        (wait,) = find_all(k_loop, Wait)
        first = _fetches_of(mmas[0])

        def begin(step: Int, loop: Any) -> list[Value]:
            cloner = Cloner({loop.induction_variable: step.value}, loop.body)
            cloner.clone(wait)
            return [cloner.value(fetch.result) for fetch in first]

        with ir.InsertionPoint(k_loop):
            k_loop = carry_more(k_loop, begin(Int(k_loop.lowerBound), k_loop))
        for earlier, later in pairwise(mmas):
            for fetch in _fetches_of(later):
                fetch.move_before(earlier)
        for release in find_all(k_loop, Release):
            release.move_before(mmas[-1])
        with ir.InsertionPoint(mmas[-1]):
            following = begin(Int(k_loop.induction_variable) + 1, k_loop)

        terminator = terminator_of(k_loop.body)
        start = len(terminator.operands) - len(first)
        for index, (fetch, value) in enumerate(zip(first, following, strict=True), start):
            terminator.operands[index] = value
            replace(fetch, [k_loop.inner_iter_args[index]])
        wait.erase()
        erase_unused(function)


def _fetches_of(mma: Mma) -> list[Fetch]:
    return [value.owner for value in (mma.lhs, mma.rhs) if isinstance(value.owner, Fetch)]


def _can_rotate(k_loop: Any) -> bool:
    """The loop must go wait, MMA, commit, MMA: it is pipelined, and not yet rotated."""
    ops = [op for op in k_loop.body if isinstance(op, (Wait, Mma, Commit))]
    kinds = [type(op) for op in ops]
    return (
        kinds[0] is Wait
        and ring_behind(ops[0].operands[0]).sync == GROUPS
        and Commit in kinds
        and kinds[-1] is Mma
    )
