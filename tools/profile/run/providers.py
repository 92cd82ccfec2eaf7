"""What is measured, a kernel of ours or cuBLAS, behind one interface, and timed side by side."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Protocol

import numpy as np

from gemmc.dialect.analysis.signature import signature_of
from gemmc.runtime import Kernel
from gemmc.runtime.devices.driver import call
from gemmc.runtime.devices.streams import seconds_between
from gemmc.runtime.format.description import Program
from gemmc.runtime.timing import Call, Stopwatch
from gemmc.tools.profile.cli.options import Options
from gemmc.tools.profile.cli.values import NoKernel
from gemmc.tools.profile.plan.problems import Subject, function_of
from gemmc.tools.profile.run import cublas
from gemmc.tools.profile.run.data import Data

_L2_MULTIPLE = 3
# Copies cost time to make, so the smallest problems stay in L2.
_MAX_COPIES = 512


class Contender(Protocol):
    """`problems` has one entry, unless they are a group."""

    def compute(self, problems: Sequence[Data]) -> None:
        """On host arrays, whose results it fills."""

    def launch(self, problems: Sequence[Data], stream: int) -> None:
        """On a stopwatch's copies."""


class Ours:
    def __init__(self, program: Program, max_sms: int | None, launches_early: bool) -> None:
        self._kernel = Kernel(program if launches_early else _in_turn(program), max_sms=max_sms)

    def compute(self, problems: Sequence[Data]) -> None:
        self.launch(problems, None)

    def launch(self, problems: Sequence[Data], stream: int | None) -> None:
        (data,) = problems
        self._kernel.run(data.arguments, data.results, stream)


class OursGrouped(Ours):
    """A grouped launch allocates its own results."""

    def compute(self, problems: Sequence[Data]) -> None:
        results = self._kernel.grouped([data.arguments for data in problems])
        for data, result in zip(problems, results, strict=True):
            data.results[0][...] = result

    def launch(self, problems: Sequence[Data], stream: int | None) -> None:
        # Each copy holds on to its results, so that they rotate as its arguments do.
        for data in problems:
            data.results.clear()
        results = self._kernel.grouped([data.arguments for data in problems], stream=stream)
        for data, result in zip(problems, results, strict=True):
            data.results.append(result)


def _in_turn(program: Program) -> Program:
    """Without programmatic dependent launch."""
    variants = tuple(
        replace(variant, launches=tuple(replace(each, early=False) for each in variant.launches))
        for variant in program.variants
    )
    return replace(program, variants=variants)


class Cublas:
    """A group is one launch for each of its problems."""

    def __init__(self, subject: Subject, watch: Stopwatch, cleanup: ExitStack) -> None:
        if subject.is_users:
            raise NoKernel("it cannot run a function of the user's")
        numbers = subject.source.numbers
        self._plans = {}
        for sizes in dict.fromkeys(subject.shapes):
            plan = cublas.Matmul(
                subject.product, sizes, numbers.get("alpha", 1), numbers.get("beta", 0)
            )
            cleanup.callback(plan.close)
            self._plans[sizes] = plan
        names = [each.name for each in signature_of(function_of(subject.mlir)).arguments]
        self._addend = names.index("c") if "c" in names else None
        self._watch = watch
        (self._workspace,) = watch.copy([np.zeros(cublas.WORKSPACE_BYTES, np.uint8)])

    def compute(self, problems: Sequence[Data]) -> None:
        watch = self._watch
        for data in problems:
            copy = on_device(watch, data)
            self.launch([copy], watch.stream)
            call("cuStreamSynchronize", watch.stream)
            (result,) = data.results
            call("cuMemcpyDtoH", result.ctypes.data, copy.results[0].address, result.nbytes)

    def launch(self, problems: Sequence[Data], stream: int) -> None:
        for sizes, arguments, (d,) in problems:
            c = d if self._addend is None else arguments[self._addend]
            addresses = [view.address for view in (*arguments[:2], c, d)]
            self._plans[sizes].launch(addresses, self._workspace.address, stream)


def on_device(watch: Stopwatch, data: Data) -> Data:
    return Data(data.sizes, watch.copy(data.arguments), watch.copy(data.results))


def copy_count(moved: int, l2_bytes: int, options: Options) -> int:
    """CUTLASS's rule: together the copies exceed three times L2."""
    cache = options.llc_capacity * 1024 or l2_bytes
    return options.workspace_count or min(1 + _L2_MULTIPLE * cache // moved, _MAX_COPIES)


def seconds_of(
    contenders: Sequence[Contender],
    problems: Sequence[Data],
    copies: int,
    watch: Stopwatch,
    options: Options,
) -> list[float]:
    sets = [[on_device(watch, data) for data in problems]]
    sets += [[on_device(watch, data) for data in sets[0]] for _ in range(copies - 1)]
    candidates = [[partial(each.launch, x, watch.stream) for x in sets] for each in contenders]
    call("cuStreamSynchronize", watch.stream)
    time.sleep(options.sleep_duration / 1e3)
    for calls in candidates:
        _launch(calls, options.warmup_iterations)

    def measure(launches: int) -> list[float]:
        if options.use_cuda_graphs:
            return watch.seconds(candidates, math.ceil(launches / copies))
        return [_loop_seconds(calls, launches, watch.stream) for calls in candidates]

    if options.profiling_iterations:
        return measure(options.profiling_iterations)
    enough = math.ceil(options.profiling_duration / 1e3 / min(measure(options.min_iterations)))
    return measure(max(enough, options.min_iterations))


def _launch(calls: Sequence[Call], count: int) -> None:
    for index in range(count):
        calls[index % len(calls)]()


def _loop_seconds(calls: Sequence[Call], count: int, stream: int) -> float:
    """The mean of a plain loop, which the host bounds if the kernel is short."""
    _launch(calls, len(calls))  # The first call on each copy prepares its launch.
    start, end = call("cuEventCreate", 0), call("cuEventCreate", 0)
    call("cuEventRecord", start, stream)
    _launch(calls, count)
    call("cuEventRecord", end, stream)
    call("cuStreamSynchronize", stream)
    seconds = seconds_between(start, end)
    for event in (start, end):
        call("cuEventDestroy", event)
    return seconds / count
