"""What the worker does with one subject: it checks each contender, then times the sound ones."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

from gemmc.dialect.plan.workload import Sizes
from gemmc.runtime.errors import Error
from gemmc.runtime.format.description import Program
from gemmc.runtime.timing import Stopwatch, stopwatch_for
from gemmc.tools.profile.cli.options import CUBLAS, GEMMC, Options
from gemmc.tools.profile.cli.sweep_flags import GROUPED
from gemmc.tools.profile.cli.values import NoKernel
from gemmc.tools.profile.plan.problems import Subject, function_of
from gemmc.tools.profile.rows import (
    INCORRECT,
    NOT_RUN,
    NOT_SUPPORTED,
    NOT_VERIFIED,
    PASSED,
    REDUCED,
    Outcome,
    bytes_moved,
)
from gemmc.tools.profile.run.checking import Checker, is_separable, shrunk, work_of
from gemmc.tools.profile.run.data import Data, make_data, save_workspace
from gemmc.tools.profile.run.providers import (
    Contender,
    Cublas,
    Ours,
    OursGrouped,
    copy_count,
    seconds_of,
)
from gemmc.tools.profile.worker import DeviceInfo

# Multiply-adds that take a few seconds: on the simulator, and in a reference that cannot sample.
_SIMULATOR_WORK, _REFERENCE_WORK = 2**28, 2**36
_REFERENCE_ELEMENTS = 2**25
_SIMULATED_GROUPS = 8


class Entry(NamedTuple):
    """A row to be. cuBLAS has no program."""

    name: str
    program: Program | None

    @property
    def provider(self) -> str:
        return GEMMC if self.program else CUBLAS


class Task(NamedTuple):
    problem: int
    subject: Subject
    entries: Sequence[Entry]
    max_sms: int | None
    launches_early: bool


def measure(task: Task, device: DeviceInfo, options: Options) -> list[Outcome]:
    subject = task.subject
    if not (options.verifies or device.is_gpu):
        return [Outcome(NOT_RUN, "there is no GPU, and verification is off")] * len(task.entries)
    checked = _affordable(subject, device)
    is_whole = checked == list(subject.shapes)
    problems = _problems(subject, subject.shapes, options) if device.is_gpu or is_whole else []
    judge = None
    if options.verifies:
        small = [] if is_whole else [x.padded() for x in _problems(subject, checked, options)]
        judge = _Judge(task, small or problems, options, is_whole)

    outcomes: list[Outcome] = []
    sound: dict[int, Contender] = {}
    with ExitStack() as cleanup:
        watch = cleanup.enter_context(stopwatch_for([])) if device.is_gpu else None
        for index, entry in enumerate(task.entries):
            try:
                contender = _contender(task, entry, watch, cleanup)
            except NoKernel as refusal:
                outcomes.append(Outcome(NOT_SUPPORTED, str(refusal)))
                continue
            if judge is None and not options.times:
                contender.compute(problems)
            outcomes.append(judge(entry, contender) if judge else Outcome(NOT_VERIFIED))
            if outcomes[index].disposition != INCORRECT:
                sound[index] = contender
        if options.times and watch and sound:
            copies = copy_count(bytes_moved(subject), watch.gpu.l2_bytes, options)
            timings = seconds_of(list(sound.values()), problems, copies, watch, options)
            for index, seconds in zip(sound, timings, strict=True):
                outcomes[index] = outcomes[index]._replace(seconds=seconds)
    return list(map(_with_launches, outcomes, task.entries))


def _with_launches(outcome: Outcome, entry: Entry) -> Outcome:
    """A row names one config and counts one product, which would hide the further launches."""
    count = len(entry.program.variants[0].launches) if entry.program else 1
    if count == 1:
        return outcome
    notes = outcome.note, f"a call runs {count} kernels, which are timed together"
    return outcome._replace(note="; ".join(filter(None, notes)))


def _contender(task: Task, entry: Entry, watch: Stopwatch | None, cleanup: ExitStack) -> Contender:
    if entry.program is None:
        assert watch is not None, "cuBLAS is entered only on a GPU"
        return Cublas(task.subject, watch, cleanup)
    kind = OursGrouped if task.subject.operation == GROUPED else Ours
    return kind(entry.program, task.max_sms, task.launches_early)


def _problems(subject: Subject, shapes: Sequence[Sizes], options: Options) -> list[Data]:
    needed = bytes_moved(subject) if shapes == subject.shapes else 0
    present = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > present // 2:
        raise Error(
            f"its tensors take {needed / 2**30:,.0f} GiB, which is over half of this machine's "
            f"{present / 2**30:,.0f} GiB of memory"
        )
    return [make_data(subject, sizes, options, index) for index, sizes in enumerate(shapes)]


def _affordable(subject: Subject, device: DeviceInfo) -> list[Sizes]:
    """The sizes to check at. A kernel does not depend on them, so it is the same at any."""
    function, shapes = function_of(subject.mlir), list(subject.shapes)
    if device.is_gpu and is_separable(function):
        return shapes
    if device.is_gpu:
        (sizes,) = shapes
        return [shrunk(function, sizes, min(_REFERENCE_WORK, _REFERENCE_ELEMENTS * sizes.k))]
    limit = os.environ.get("GEMMC_SIMULATOR_LIMIT", "").strip()
    work = int(limit) if limit.isdecimal() else _SIMULATOR_WORK
    if sum(map(work_of, shapes)) <= work:
        return shapes
    shapes = shapes[:_SIMULATED_GROUPS]
    return [shrunk(function, sizes, work // 2 // len(shapes)) for sizes in shapes]


class _Judge:
    def __init__(
        self, task: Task, problems: Sequence[Data], options: Options, is_whole: bool
    ) -> None:
        self._subject = subject = task.subject
        # Problems may share a kernel, and none may overwrite another's tensors.
        self._problem = f"_problem{task.problem}" * (task.problem > 1)
        self._problems = problems
        self._saves = options.save_workspace
        self._checkers = [Checker(subject, data, options) for data in problems]
        shapes = "".join(f"[{s.m}x{s.n}x{s.k}]" for s, _, _ in problems)
        self._caveat = "" if is_whole else f"{REDUCED} {shapes}; "

    def __call__(self, entry: Entry, contender: Contender) -> Outcome:
        for data in self._problems:
            data.poison()
        contender.compute(self._problems)
        verdicts = [checker.check() for checker in self._checkers]
        for index, verdict in enumerate(verdicts):
            if self._saves in ("always", verdict.disposition):
                prefix = f"{entry.name}_{entry.provider}"
                suffix = self._problem + f"_{index}" * (len(verdicts) > 1)
                reference = self._checkers[index].reference()
                save_workspace(prefix, self._subject, self._problems[index], reference, suffix)
        worst = next((each for each in verdicts if each.disposition != PASSED), verdicts[0])
        group = f"group {verdicts.index(worst)}: " * (len(verdicts) > 1)
        return worst._replace(note=self._caveat + group + worst.note)
