"""Chooses which warp of a cluster runs next, and finds deadlocks.

The aim is to break kernels that lack synchronisation. Warps have a strict order of priority, so
that the first runs as far ahead as it can and the last lags as far behind. Asynchronous work
completes only when no warp can do anything else.
"""

from random import Random

from .decoder import DecodedInstruction
from .errors import SimulationError
from .executor import Executor
from .machine import Cluster

_RESHUFFLE_CHANCE = 1 / 64
# A failed mbarrier wait may lead to other work, so it gets this many tries between phases.
_TIMEOUTS_BEFORE_DEADLOCK = 64


def run_cluster(cluster: Cluster, steps: list[DecodedInstruction], random: Random) -> None:
    executors = [Executor(warp, steps) for cta in cluster.ctas for warp in cta.warps]
    _shuffle(executors, random)
    timeouts, phases = 0, 0
    while executors:
        executor = next((executor for executor in executors if executor.can_run()), None)
        if executor:
            turn_ended = not executor.run()
            if turn_ended or not executor.paths:
                executors.remove(executor)
            if turn_ended and executor.paths:
                executors.append(executor)
                _hasten(executors)  # It may be spinning on a warp that waits for a copy.
            elif random.random() < _RESHUFFLE_CHANCE:
                _shuffle(executors, random)
        elif not _hasten(executors):
            now = sum(m.phase for cta in cluster.ctas for m in cta.mbarriers.values())
            timeouts, phases = timeouts + 1 if now == phases else 0, now
            if timeouts > _TIMEOUTS_BEFORE_DEADLOCK or not _time_out(executors):
                raise _deadlock(executors)


def _shuffle(executors: list[Executor], random: Random) -> None:
    """Keeps each CTA's warps together, so that a whole CTA can run ahead of its peers."""
    random.shuffle(executors)
    order = [executor.warp.cta.rank for executor in executors]
    executors.sort(key=lambda executor: order.index(executor.warp.cta.rank))


def _hasten(executors: list[Executor]) -> bool:
    waits = (path.wait for executor in executors for path in executor.paths)
    return any(wait.hasten() for wait in waits if wait and wait.hasten)


def _time_out(executors: list[Executor]) -> bool:
    polling = [
        (executor, path)
        for executor in executors
        for path in executor.paths
        if path.wait and path.wait.may_time_out
    ]
    for executor, path in polling:
        executor.resume(path)
    return bool(polling)


def _deadlock(executors: list[Executor]) -> SimulationError:
    executors.sort(key=lambda executor: (executor.warp.cta.index, executor.warp.index))
    waits = [executor.describe(path) for executor in executors for path in executor.paths]
    return SimulationError("\n  ".join(["deadlock:", *waits]))
