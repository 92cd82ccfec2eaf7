"""Collects timings: while the GPU times one kind of work, the cores compile the next ones."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from gemmc.dialect.hardware.targets import Target
from gemmc.dialect.plan.config import Config
from gemmc.frontend.compile.isolation import worker_limit
from gemmc.frontend.jit.kernels import CompileJob, Programs
from gemmc.passes.planning.search import cost_model
from gemmc.runtime.errors import Error
from gemmc.runtime.format.description import Program
from gemmc.tools.calibrate.kinds import Kind
from gemmc.tools.calibrate.measuring import measure
from gemmc.tools.calibrate.sampling import Trial, plan_trials
from gemmc.tools.calibrate.timings import Point
from gemmc.tools.profile.cli.values import warn
from gemmc.tools.profile.worker import Worker

# About what a core compiles in a second, and the most trials that the GPU times in one.
_KERNELS_PER_SECOND, _TRIALS_PER_SECOND = 0.7, 22


def collect(
    target: Target, worker: Worker, kinds: Sequence[Kind], seconds: float, seed: int
) -> Iterator[list[Point]]:
    """Gives the points of each kind of work in turn, in about so many seconds in all."""
    whole = sum(kind.share for kind in kinds)
    allowed = {kind: seconds * kind.share / whole for kind in kinds}
    # These come from MLIR, which is best kept to one thread.
    workloads = {kind: kind.workload for kind in allowed}
    cores, programs = worker_limit(), Programs()

    def prepare(kind: Kind) -> tuple[list[Trial], dict[Config, Program]]:
        count = math.ceil(allowed[kind] * _TRIALS_PER_SECOND)
        kernels = max(round(allowed[kind] * cores * _KERNELS_PER_SECOND), 2)
        model = cost_model(workloads[kind], 0, target, {})
        trials = plan_trials(kind, model, count, kernels, seed)
        jobs = (CompileJob(kind.problem, target.name, x) for each in trials for x in each.configs)
        built = {}
        for job, outcome in programs.build(jobs).items():
            if isinstance(outcome, Error):
                warn(f"{kind.name} did not compile under {job.config}: {outcome}")
            else:
                built[job.config] = outcome
        left = (t._replace(configs=[x for x in t.configs if x in built]) for t in trials)
        return [trial for trial in left if len(trial.configs) > 1], built

    # One thread plans while the other waits for its compiles.
    threads = ThreadPoolExecutor(2)
    try:
        for kind, (trials, built) in zip(allowed, threads.map(prepare, allowed), strict=True):
            try:
                if not trials:
                    raise Error("it has no two kernels to compare")
                yield worker.run(measure, kind.name, trials, built, allowed[kind])
            except Error as error:
                warn(f"{kind.name} was not timed: {error}")
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
