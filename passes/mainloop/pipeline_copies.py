from __future__ import annotations

from typing import Any

from mlir import ir

from gemmc.dialect.ir.function_attrs import config_of
from gemmc.dialect.ir.index_builder import Int
from gemmc.dialect.ir.scf_builder import loop, terminator_of, when
from gemmc.dialect.ops.pipeline import (
    GROUPS,
    Acquire,
    AsyncCopy,
    Wait,
    pipeline_behind,
)
from gemmc.dialect.ops.stage_access import PRODUCER_OPS
from gemmc.dialect.plan.config import SCHEDULES
from gemmc.passes.utils.base import MainloopPass
from gemmc.passes.utils.kernel_queries import loads_by_slice
from gemmc.passes.utils.rewriting import Cloner, erase_unused


class PipelineCopies(MainloopPass):
    """Software pipelining: starts each copy `stages - 1` k-tiles before its MMA. Optional.

    Before:  for k: copy k; wait k; mma k
    After:   for k in 0 .. stages - 1: copy k
             for k: wait k; mma k; copy k + stages - 1

    A schedule with a producer warpgroup is left alone, as the producer runs ahead by itself.
    """

    name = "gemm-pipeline-copies"

    def run_on_mainloop(self, mainloop: Any, function: ir.OpView) -> None:
        if SCHEDULES[config_of(function).schedule].specialized:
            return
        body = list(mainloop.body)
        wait = next((op for op in body if isinstance(op, Wait)), None)
        if wait is None:
            return
        producer = [op for op in body[: body.index(wait)] if isinstance(op, PRODUCER_OPS)]
        pipeline = pipeline_behind(wait.pipeline)
        if not producer or pipeline.stages < 2:
            return
        if pipeline.sync == GROUPS:
            _pipeline_groups(mainloop, producer, wait, pipeline.stages - 1)
        else:
            _pipeline_mbarriers(mainloop, producer, pipeline.stages - 1)
        for op in producer:
            op.erase()
        erase_unused(function)


def _produce(ops: list[Any], k_tile: Int, mainloop: Any) -> None:
    cloner = Cloner.at(mainloop, k_tile)
    for op in ops:
        cloner.clone(op)


def _pipeline_mbarriers(mainloop: Any, producer: list[Any], distance: int) -> None:
    """Copies ahead, but not past the end: every stage that is filled must also be consumed."""
    k_tiles = Int(mainloop.upperBound)
    with ir.InsertionPoint(mainloop):
        early = k_tiles.min(distance)
        loop(Int(0), early, Int(1), [], lambda k, _: _produce(producer, k, mainloop))
    with ir.InsertionPoint(terminator_of(mainloop.body)):
        ahead = Int(mainloop.induction_variable) + distance
        with when(ahead < k_tiles):
            _produce(producer, ahead, mainloop)


def _pipeline_groups(mainloop: Any, producer: list[Any], wait: Wait, distance: int) -> None:
    """Copies ahead with no branch, since a copy past the end of K reads nothing.

    The barrier in each wait shows that all warps have left the k-tile before, whose stage the next
    copies take: nothing needs acquiring. The wait after the loop does the same for the next tile.
    """
    producer = [op for op in producer if not isinstance(op, Acquire)]
    with ir.InsertionPoint(mainloop):
        loop(Int(0), Int(distance), Int(1), [], lambda k, _: _produce(producer, k, mainloop))
    with ir.InsertionPoint.after(mainloop):
        Cloner.at(mainloop, Int(mainloop.upperBound)).clone(wait)
    wait.pending = distance - 1

    # One copy follows each slice, to spread their cost. None follows the last, which a wait may.
    ends = [loads[0] for loads in loads_by_slice(mainloop)[1:]] or [terminator_of(mainloop.body)]
    places = [ir.InsertionPoint(op) for op in ends]
    with places[0]:
        cloner = Cloner.at(mainloop, Int(mainloop.induction_variable) + distance)
    copies = 0
    for op in producer:
        copies += isinstance(op, AsyncCopy)
        with places[min(copies, len(places)) - 1]:
            cloner.clone(op)
