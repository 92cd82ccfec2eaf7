"""Times contenders side by side, as the timing flags say."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from functools import partial

from gemmc.runtime.devices.driver import call
from gemmc.runtime.devices.streams import seconds_between
from gemmc.runtime.timing import Call, Stopwatch
from gemmc.tools.profile.cli.options import Options
from gemmc.tools.profile.run.data import Data
from gemmc.tools.profile.run.providers import Contender, on_device

_L2_MULTIPLE = 3
# Copies cost time to make, so the smallest problems stay in L2.
_MAX_COPIES = 512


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
