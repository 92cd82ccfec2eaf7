"""Finds a problem's kernel: in memory, else on disk, else by compiling it.

The config is part of a kernel's key, and choosing one needs the problem's workload, which comes
from its MLIR. So the workload has a cache entry of its own, and a hit imports no MLIR.
"""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import NamedTuple

from gemmc.dialect.config import Config, Preset
from gemmc.dialect.targets import find_target
from gemmc.dialect.workload import Workload
from gemmc.frontend import cache
from gemmc.frontend.errors import error_at
from gemmc.frontend.problem import Problem
from gemmc.frontend.specialization import Specialization
from gemmc.lowering import ptxas
from gemmc.passes.planning import plan
from gemmc.runtime import Kernel, kernel_file
from gemmc.runtime.bounded_cache import BoundedCache
from gemmc.runtime.description import Program
from gemmc.runtime.errors import Error

_MAX_KERNELS = 256


@dataclass(frozen=True)
class Options:
    preset: Preset
    batch_invariant: bool
    max_sms: int | None


class _Job(NamedTuple):
    problem: Problem
    target: str
    config: Config


class Kernels:
    """The kernels of one jitted function."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._workloads: BoundedCache[Workload] = BoundedCache(_MAX_KERNELS)
        self._programs: BoundedCache[Program] = BoundedCache(_MAX_KERNELS)
        self._kernels: BoundedCache[Kernel] = BoundedCache(_MAX_KERNELS)
        # Threads that miss together compile once.
        self._lock = threading.Lock()

    def get(self, specialization: Specialization, target: str) -> Kernel:
        """A kernel that takes the caller's arrays."""
        signature = specialization.binding.signature
        with self._lock:
            job = self._job(specialization, target)
            if kernel := self._kernels.get((job, signature)):
                return kernel
            program = self._find(job) or self._keep(job, _compile(job))
            callers = replace(signature, in_place=program.signature.in_place)
            kernel = Kernel(replace(program, signature=callers), max_sms=self._options.max_sms)
            return self._kernels.put((job, signature), kernel)

    def compile_all(self, specializations: Iterable[Specialization], target: str) -> None:
        """Compiles in child processes, as MLIR holds the GIL. Each starts once, with a share."""
        from concurrent.futures import ThreadPoolExecutor

        from gemmc.frontend.isolation import run_isolated

        def compile_share(share: list[_Job]) -> None:
            programs = run_isolated(partial(_compile_each, share), "compiling")
            for job, program in zip(share, programs, strict=True):
                self._keep(job, program)

        jobs = dict.fromkeys(self._job(each, target) for each in specializations)
        missing = [job for job in jobs if self._find(job) is None]
        if workers := min(len(missing), _processors()):
            with ThreadPoolExecutor(workers) as pool:
                list(pool.map(compile_share, (missing[i::workers] for i in range(workers))))

    def _job(self, specialization: Specialization, target: str) -> _Job:
        problem, options = specialization.problem, self._options
        workload = self._workloads.get(problem) or self._workloads.put(problem, _workload(problem))
        try:
            config = plan(
                workload, specialization.sizes, find_target(target), options.preset, options.max_sms
            )
        except Error as error:
            raise error_at(problem.sites[0], str(error)) from None
        return _Job(problem, target, config)

    def _find(self, job: _Job) -> Program | None:
        if program := self._programs.get(job):
            return program
        stored = cache.read(self._entry_name(job))
        return None if stored is None else self._programs.put(job, kernel_file.decode(stored)[0])

    def _keep(self, job: _Job, program: Program) -> Program:
        cache.write(self._entry_name(job), kernel_file.encode(program, None))
        return self._programs.put(job, program)

    def _entry_name(self, job: _Job) -> str:
        return cache.entry_name("kernel", job, self._options.batch_invariant, ptxas.identity())


def _processors() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def _workload(problem: Problem) -> Workload:
    name = cache.entry_name("workload", problem)
    if (stored := cache.read(name)) is not None:
        return Workload.from_dict(json.loads(stored))

    from gemmc.dialect.summary import describe
    from gemmc.frontend.emission import emit_module

    module, function = emit_module(problem)
    with module.context:
        workload = describe(function)
    cache.write(name, json.dumps(asdict(workload)).encode())
    return workload


def _compile(job: _Job) -> Program:
    from gemmc.dialect import attributes
    from gemmc.frontend.emission import emit_module
    from gemmc.passes.pipeline import compile_module

    module, function = emit_module(job.problem)
    with module.context:
        attributes.write(function, "gemm.target", job.target)
        attributes.write(function, "gemm.config", job.config.to_dict())
    return compile_module(module)


def _compile_each(jobs: list[_Job]) -> list[Program]:
    return [_compile(job) for job in jobs]
