"""Finds a problem's kernel: in memory, else on disk, else by compiling it.

The config is part of a kernel's key, and choosing one needs the problem's workload, which comes
from its MLIR. So the workload has a cache entry of its own, as has a layer's plan, and a hit
imports no MLIR and searches nothing.
"""

from __future__ import annotations

import json
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import NamedTuple

from gemmc.dialect.plan.config import SCHEDULES, Config, Preset
from gemmc.dialect.plan.workload import M, N, Workload
from gemmc.dialect.rules.signature import for_caller
from gemmc.frontend.cache import disk
from gemmc.frontend.cache.layer_plans import layer_plan
from gemmc.frontend.cache.tuning_store import TuningKey
from gemmc.frontend.errors import error_at
from gemmc.frontend.specialize.problem import Problem
from gemmc.frontend.specialize.sequence import KernelSequence, kernels_of
from gemmc.frontend.specialize.specialization import Specialization
from gemmc.lowering.core import workspace
from gemmc.lowering.emit import ptxas
from gemmc.lowering.emit.templates import instantiate
from gemmc.passes.planning import is_layer, row_class
from gemmc.passes.planning.sweeps import sweep_config
from gemmc.runtime import Kernel
from gemmc.runtime.card import Card
from gemmc.runtime.errors import Error
from gemmc.runtime.format import kernel_file
from gemmc.runtime.format.description import Program
from gemmc.runtime.support.bounded_cache import BoundedCache
from gemmc.runtime.support.environment import whole_number

_MAX_KERNELS = 1024
_MAX_CHOICES = 4096


@dataclass(frozen=True)
class Options:
    preset: Preset
    batch_invariant: bool = False
    max_sms: int | None = None
    tune: bool = False


class CompileJob(NamedTuple):
    """All that a program is compiled from. With `table`, one launch runs many such problems.

    The problem is a traced one, or MLIR that gemmc has printed.
    """

    problem: Problem | str
    target: str
    config: Config
    table: bool = False
    persistent: bool = False

    @property
    def as_compiled(self) -> CompileJob:
        return self._replace(config=self.config.as_compiled)


def must_persist(config: Config, max_sms: int | None) -> bool:
    """Whether CTAs must loop over the tiles to be few enough, where the schedule's would not."""
    return max_sms is not None and not SCHEDULES[config.schedule].persistent


def compiles_ahead() -> bool:
    return bool(whole_number("GEMMC_COMPILE_AHEAD", 1))


class Programs:
    """Compiled programs, in memory and in the disk cache.

    Those hold templates, so that jobs which differ only in launch parameters compile once.
    """

    def __init__(self) -> None:
        self._known: BoundedCache[Program] = BoundedCache(_MAX_KERNELS)

    def has(self, job: CompileJob) -> bool:
        return self._find(job.as_compiled) is not None

    def get(self, job: CompileJob) -> Program:
        """If need be, this process compiles it."""
        code = job.as_compiled
        template = self._awaited(code) or self._keep(code, _compile(code))
        return instantiate(template, job.config)

    def build(self, jobs: Iterable[CompileJob]) -> dict[CompileJob, Program | Error]:
        """Each job's program, or why there is none. Child processes compile those not found."""
        codes = {job: job.as_compiled for job in jobs}
        found = {code: self._awaited(code) for code in dict.fromkeys(codes.values())}
        built = self._build([code for code, template in found.items() if template is None])
        outcomes = {job: found[code] or built[code] for job, code in codes.items()}
        return {
            job: each if isinstance(each, Error) else instantiate(each, job.config)
            for job, each in outcomes.items()
        }

    def start(self, jobs: Iterable[CompileJob], is_urgent: bool = False) -> None:
        """Has them compiled in the background."""
        from gemmc.frontend.compile.background import BACKGROUND

        def build(code: CompileJob) -> object:
            return self._find(code) or self._build([code])

        codes = (job.as_compiled for job in jobs)
        BACKGROUND.submit({code: partial(build, code) for code in codes}, is_urgent)

    def _awaited(self, code: CompileJob) -> Program | None:
        if template := self._find(code):
            return template
        from gemmc.frontend.compile.background import BACKGROUND

        BACKGROUND.take_over(code)
        return self._find(code)

    def _find(self, code: CompileJob) -> Program | None:
        if template := self._known.get(code):
            return template
        stored = disk.read(_entry_name(code))
        return None if stored is None else self._known.put(code, kernel_file.decode(stored)[0])

    def _build(self, codes: Sequence[CompileJob]) -> dict[CompileJob, Program | Error]:
        from gemmc.frontend.compile.isolation import run_all

        outcomes = run_all([partial(_compile, code) for code in codes], "compiling")
        return {
            code: outcome if isinstance(outcome, Error) else self._keep(code, outcome)
            for code, outcome in zip(codes, outcomes, strict=True)
        }

    def _keep(self, code: CompileJob, template: Program) -> Program:
        disk.write(_entry_name(code), kernel_file.encode(template, None))
        return self._known.put(code, template)


def _entry_name(job: CompileJob) -> str:
    return disk.entry_name("kernel", job, ptxas.identity())


class Kernels:
    """The kernels of one jitted function."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._workloads: BoundedCache[Workload] = BoundedCache(_MAX_KERNELS)
        self._choices: BoundedCache[Config] = BoundedCache(_MAX_CHOICES)
        self._started: BoundedCache[bool] = BoundedCache(_MAX_KERNELS)
        self._programs = Programs()
        self._kernels: BoundedCache[Kernel] = BoundedCache(_MAX_KERNELS)
        # Threads that miss together compile once.
        self._lock = threading.RLock()

    def tuning_key(
        self, specialization: Specialization, target: str, card: Card | None = None
    ) -> TuningKey:
        """What the planner is asked, and what `tuning_store.record` files a winner under."""
        problem, options = specialization.problem, self.options
        with self._lock:
            workload = self._workloads.get(problem)
            workload = workload or self._workloads.put(problem, _workload(problem))
        return TuningKey(
            workload, specialization.sizes, target, options.preset, options.max_sms, card
        )

    def planned(
        self,
        specialization: Specialization,
        target: str,
        card: Card | None = None,
        table: bool = False,
    ) -> Config:
        """The cost model's choice, for a typical card if none is given."""
        sizes = specialization.sizes
        key = specialization.problem, replace(sizes, m=row_class(sizes.m)), target, card, table
        if config := self._choices.get(key):
            return config
        tuning_key = self.tuning_key(specialization, target, card)
        if specialization.problem.is_sweep:
            return self._choices.put(key, sweep_config(tuning_key.workload, sizes, (M, N)))
        # A table's problems have no counters of their own for split sums to meet at.
        preset = ({"split_k": 1} if table else {}) | tuning_key.preset
        is_invariant = self.options.batch_invariant
        try:
            if is_layer(tuning_key.workload, sizes):
                config = layer_plan(tuning_key, preset, is_invariant).at(sizes.m)
            else:
                config = tuning_key.planned(preset, is_invariant)
        except Error as error:
            raise error_at(specialization.problem.sites[0], str(error)) from None
        return self._choices.put(key, config)

    def tuned(
        self, specialization: Specialization, target: str, card: Card | None, gpu: Callable[[], str]
    ) -> Config | None:
        """The remembered winner, unless every M must sum in one order. A sweep has none."""
        if self.options.batch_invariant or specialization.problem.is_sweep:
            return None
        return self.tuning_key(specialization, target, card).tuned(gpu)

    def job(
        self, specialization: Specialization, target: str, config: Config, table: bool = False
    ) -> CompileJob:
        persistent = must_persist(config, self.options.max_sms)
        return CompileJob(specialization.problem, target, config, table, persistent)

    def get(
        self, specialization: Specialization, target: str, config: Config, table: bool = False
    ) -> Kernel:
        """A kernel that takes the caller's arrays. If need be, this process compiles it."""
        job = self.job(specialization, target, config, table)
        signature, guard = specialization.binding.signature, specialization.guard
        with self._lock:
            if kernel := self._kernels.get((job, signature, guard)):
                return kernel
            kernel = Kernel(self.program(job, specialization), max_sms=self.options.max_sms)
            return self._kernels.put((job, signature, guard), kernel)

    def link(self, sequence: KernelSequence, target: str, configs: Sequence[Config]) -> Kernel:
        """The same for a function of several kernels. The missing ones compile in parallel."""
        kernels, linkage = kernels_of(sequence), sequence.linkage
        jobs = [
            self.job(each, target, config) for each, config in zip(kernels, configs, strict=True)
        ]
        guards = (each.guard for each in kernels)
        layouts = *linkage.intermediates.values(), *linkage.aliases.all
        key = *jobs, *guards, *linkage.calls, *layouts, linkage.signature
        with self._lock:
            if kernel := self._kernels.get(key):
                return kernel
            if len(missing := {job for job in jobs if not self._programs.has(job)}) > 1:
                self.compile_all(missing)  # One that fails is compiled again below, for its error.
            programs = list(map(self.program, jobs, kernels))
            mlir = "// -----\n".join(each.mlir for each in programs)
            program = linkage.link(programs[0].name, mlir, programs)
            return self._kernels.put(key, Kernel(program, max_sms=self.options.max_sms))

    def program(self, job: CompileJob, specialization: Specialization) -> Program:
        """A job's program, for the arrays of that call."""
        program = self._programs.get(job)
        if self.options.batch_invariant:
            variants = tuple(map(workspace.in_one_chunk, program.variants))
            program = replace(program, variants=variants)
        return for_caller(program, specialization.binding.signature, specialization.guard)

    def build(
        self, specialization: Specialization, target: str, configs: Sequence[Config]
    ) -> list[Kernel | Error]:
        """One problem's kernel for each config, or why there is none. They compile in parallel."""
        jobs = [self.job(specialization, target, config) for config in configs]
        failures = self.compile_all(jobs)
        return [failures.get(job) or self.get(specialization, target, job.config) for job in jobs]

    def start(
        self,
        specialization: Specialization,
        target: str,
        card: Card | None,
        is_urgent: bool = False,
    ) -> None:
        """Compiles in the background the kernel that a call would need."""
        winner = card and self.tuned(specialization, target, card, lambda: card.name)
        config = winner or self.planned(specialization, target, card)
        self._programs.start([self.job(specialization, target, config)], is_urgent)

    def start_layer(self, specialization: Specialization, target: str, card: Card) -> None:
        """Compiles in the background the kernels for other numbers of rows."""
        layer = specialization.layer, target, card
        if self._started.get(layer) or specialization.problem.is_sweep or not compiles_ahead():
            return
        self._started.put(layer, True)
        tuning_key = self.tuning_key(specialization, target, card)
        if is_layer(tuning_key.workload, tuning_key.sizes):
            plan = layer_plan(tuning_key, tuning_key.preset, self.options.batch_invariant)
            configs = plan.nearest_first(tuning_key.sizes.m)
            self._programs.start(self.job(specialization, target, config) for config in configs)

    def compile_all(self, jobs: Iterable[CompileJob]) -> dict[CompileJob, Error]:
        """Fills the cache from child processes, and returns the failures."""
        outcomes = self._programs.build(jobs)
        return {job: each for job, each in outcomes.items() if isinstance(each, Error)}


def _workload(problem: Problem) -> Workload:
    name = disk.entry_name("workload", problem)
    if (stored := disk.read(name)) is not None:
        return Workload.from_dict(json.loads(stored))

    from gemmc.dialect.analysis.to_workload import describe
    from gemmc.frontend.specialize.to_mlir import emit_module

    module, function = emit_module(problem)
    with module.context:
        workload = describe(function)
    disk.write(name, json.dumps(asdict(workload)).encode())
    return workload


def _compile(job: CompileJob) -> Program:
    from gemmc.dialect.ir import attributes, function_attrs
    from gemmc.frontend.specialize.to_mlir import emit_module, parse_printed
    from gemmc.lowering.emit.program import build_template
    from gemmc.passes.pipeline import compile_module

    problem = job.problem
    module, function = parse_printed(problem) if isinstance(problem, str) else emit_module(problem)
    with module.context:
        attributes.write(function, function_attrs.TARGET, job.target)
        attributes.write(function, function_attrs.CONFIG, job.config.to_dict())
        if job.table:
            attributes.write(function, function_attrs.TABLE, True)
        if job.persistent:
            attributes.write(function, function_attrs.PERSISTENT, True)
    return compile_module(module, build_template)
