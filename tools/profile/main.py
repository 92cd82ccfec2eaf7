"""Runs a sweep: plans a few jobs ahead, compiles their kernels together, and measures each job."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing

from gemmc.dialect.plan.config import Config
from gemmc.frontend.cache import tuning_store
from gemmc.frontend.compile.isolation import worker_limit
from gemmc.frontend.jit.kernels import CompileJob, Programs, must_persist
from gemmc.runtime.devices.check_verdicts import check_again
from gemmc.runtime.devices.driver import use_device
from gemmc.runtime.errors import Error
from gemmc.runtime.format.description import Program
from gemmc.tools.calibrate.main import calibrate
from gemmc.tools.launch import INTERRUPTED
from gemmc.tools.profile.cli.options import CUBLAS, GEMMC, Options, parse_options
from gemmc.tools.profile.cli.sweep_flags import GROUPED, as_text
from gemmc.tools.profile.cli.values import warn
from gemmc.tools.profile.plan.jobs import Gap, Job, JobPlanner, named_target
from gemmc.tools.profile.plan.kernel_names import layout_letters, problem_name
from gemmc.tools.profile.plan.sweep import Request, Sweep
from gemmc.tools.profile.report.output import Output
from gemmc.tools.profile.report.screen import describe_config, explanation
from gemmc.tools.profile.report.tally import Tally
from gemmc.tools.profile.rows import (
    FAILED,
    NOT_RUN,
    NOT_SUPPORTED,
    Outcome,
    Row,
    bytes_moved,
    bytes_of,
    flops_of,
)
from gemmc.tools.profile.run.measuring import Entry, Task, measure
from gemmc.tools.profile.worker import DeviceInfo, Worker, describe_device

# Planning takes time too, so rows do not wait for more jobs than these.
_LOOKAHEAD = 64


def main() -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        run(sys.argv[1:])
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # The reader has seen enough, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (Error, OSError) as error:
        print(f"gemm-profile: error: {str(error).replace(': error: ', ': ', 1)}", file=sys.stderr)
        return 1
    return 0


def run(words: list[str]) -> None:
    options = parse_options(words)
    sweep = Sweep(options)
    output = Output(options, sweep.count)
    if options.devices is not None:
        use_device(options.devices)
    with closing(Worker()) as worker:
        if options.check_gpu:
            has_passed, verdict = worker.run(check_again, 0)
            if not has_passed:
                raise Error(verdict)
            output.say(verdict)
            return
        device = worker.run(describe_device, named_target(options))
        if device.notice:
            warn(device.notice)
        if options.devices and not device.is_gpu:
            raise Error(f"--devices={options.devices}: there is no such GPU")
        if options.device_info:
            output.say(_describe(device))
            return
        if options.calibrate:
            calibrate(
                device, worker, options.calibration_seconds, options.seed, options.calibration_kinds
            )
            return
        _warn_of_limits(options, device)
        session = Session(options, device, worker, output)
        try:
            session.run(sweep)
        finally:
            output.finish(device.name)
    session.tally.conclude()


def _describe(device: DeviceInfo) -> str:
    if (card := device.card) is None:
        return f"There is no GPU. Kernels are checked on {device.name}, for {device.target}."
    return (
        f"{device.name}: target {device.target}, {card.sms} SMs at {card.hertz / 1e6:.0f} MHz, "
        f"{card.l2_bytes / 2**20:.0f} MiB of L2, {card.dram_bytes_per_second / 1e9:.0f} GB/s"
    )


def _warn_of_limits(options: Options, device: DeviceInfo) -> None:
    if options.runs and not device.is_gpu:
        peer = ", not even cuBLAS" * (CUBLAS in options.providers)
        warn(f"there is no GPU, so kernels run on {device.name} and nothing is timed{peer}")


class Session:
    def __init__(
        self, options: Options, device: DeviceInfo, worker: Worker, output: Output
    ) -> None:
        self._options = options
        self._device = device
        self._worker = worker
        self._output = output
        self._programs = Programs()
        self._failures: dict[CompileJob, Error] = {}
        self._contests = 0
        self._done = 0
        self.tally = Tally(options)

    def run(self, requests: Iterable[Request]) -> None:
        planner = JobPlanner(self._options, self._device)
        steps = ((n, step) for n, each in enumerate(requests) for step in planner.plan(each))
        for wave in self._waves(steps):
            compiles = {each for _, step in wave for each in self._compiles(step)}
            with self._output.working("compiling", self._done):
                programs = self._programs.build(compiles - self._failures.keys()) | self._failures
            self._failures = {job: x for job, x in programs.items() if isinstance(x, Error)}
            for self._done, step in wave:
                if isinstance(step, Gap):
                    self._report_gap(step)
                else:
                    self._run_job(step, [programs[each] for each in self._compiles(step)])

    def _waves(
        self, steps: Iterator[tuple[int, Job | Gap]]
    ) -> Iterator[list[tuple[int, Job | Gap]]]:
        """Each has a kernel to compile for every core. Nothing is timed beside a compile."""
        wave: list[tuple[int, Job | Gap]] = []
        missing: set[CompileJob] = set()
        cores = worker_limit()
        for number, step in steps:
            wave.append((number, step))
            jobs = self._compiles(step)
            missing.update(each.as_compiled for each in jobs if not self._programs.has(each))
            if not 0 < len(missing) < cores or len(wave) == _LOOKAHEAD:
                yield wave
                wave, missing = [], set()
        yield wave

    def _compiles(self, step: Job | Gap) -> list[CompileJob]:
        if isinstance(step, Gap) or not self._options.runs:
            return []
        mlir, table = step.subject.mlir, step.subject.operation == GROUPED
        max_sms = step.selection.tuning_key.max_sms
        return [
            CompileJob(mlir, step.target.name, config, table, must_persist(config, max_sms))
            for config in step.configs
        ]

    def _report_gap(self, gap: Gap) -> None:
        self.tally.count_gap(gap)
        if self._options.report_not_run:
            request, outcome = gap.request, Outcome(NOT_SUPPORTED, str(gap.reason))
            arguments = as_text(request.arguments)
            self._output.add(Row(request.problem, GEMMC, gap.operation, "", arguments, outcome))

    def _run_job(self, job: Job, programs: Sequence[Program | Error]) -> None:
        options = self._options
        if options.verbose and (defaults := self.tally.new_defaults(job)):
            self._output.say(f"Defaults: {defaults}")
        outcomes: dict[Config | None, Outcome] = dict.fromkeys(job.configs, Outcome(NOT_RUN))
        entries: dict[Config | None, Entry] = {}
        for config, program in zip(job.configs, programs, strict=False):
            if isinstance(program, Error):
                outcomes[config] = Outcome(FAILED, f"it did not compile: {program}")
            else:
                entries[config] = Entry(job.name(config), program)
        if CUBLAS in options.providers and self._device.is_gpu and options.runs:
            entries[None] = Entry(_cublas_name(job), None)
        for entry in entries.values() if options.print_kernel_before_running else ():
            self._output.say(f"Profiling {entry.name}")
        with self._output.working("measuring", self._done):
            outcomes |= zip(entries, self._measure(job, list(entries.values())), strict=True)

        self._contests += 1
        for each, outcome in outcomes.items():
            row = self._row(job, each, outcome)
            self._output.add(row)
            self.tally.count_row(job, row)
        seconds = {c: outcome.seconds for c, outcome in outcomes.items() if c and outcome.seconds}
        if options.explain:
            self._output.show(explanation(job, seconds))
        if options.searches and options.runs:
            self._remember(job, seconds)

    def _measure(self, job: Job, entries: Sequence[Entry]) -> list[Outcome]:
        if not entries:
            return []
        max_sms = job.selection.tuning_key.max_sms
        task = Task(job.request.problem, job.subject, entries, max_sms, job.launches_early)
        try:
            return self._worker.run(measure, task, self._device, self._options)
        except Error as error:
            if len(entries) == 1:
                return [Outcome(FAILED, str(error))]
        # One of them took the others with it.
        half = len(entries) // 2
        return self._measure(job, entries[:half]) + self._measure(job, entries[half:])

    def _row(self, job: Job, config: Config | None, outcome: Outcome) -> Row:
        subject, flops, floor = job.subject, flops_of(job.subject), None
        if config:
            moved = bytes_moved(subject)
            floor = self._device.roofline_seconds(job.target, config.atom, flops, moved)
        provider, name = (GEMMC, job.name(config)) if config else (CUBLAS, _cublas_name(job))
        return Row(
            *(job.request.problem, provider, subject.operation, name, job.arguments(config)),
            *(outcome, bytes_of(subject), flops, self._contests),
            describe_config(config) if config else "",
            floor,
        )

    def _remember(self, job: Job, seconds: dict[Config, float]) -> None:
        if not seconds:
            warn("nothing was timed, so the search has no winner to remember")
        elif job.selection.is_narrowed or job.subject.operation == GROUPED:
            warn("a search of a group, or within tile or name filters, is not remembered")
        else:
            winner = min(seconds, key=seconds.__getitem__)
            try:
                tuning_key = job.selection.tuning_key
                tuning_store.record(tuning_key, self._device.name, winner, seconds[winner])
            except Error as error:
                warn(f"the winner is not remembered: {error}")
                return
            if self._options.verbose:
                self._output.say(f"Best: {job.name(winner)}\nRemembered in '{tuning_store.path()}'")


def _cublas_name(job: Job) -> str:
    return f"cublas_{problem_name(job.subject)}_{layout_letters(job.subject)}"


if __name__ == "__main__":
    sys.exit(main())
