"""Compares the cost model's choice with the best of many configs, on random bf16 shapes.

    python -m bench.planner_quality --json planner.json

A kernel does not depend on the sizes, so one pool of kernels serves every shape. It needs a GPU,
but not PyTorch.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import json
import math
import random
import re
import signal
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ml_dtypes import bfloat16

import gemmc
from gemmc.dialect.hardware.targets import find_target
from gemmc.dialect.plan.config import Config, cross
from gemmc.dialect.plan.workload import Sizes
from gemmc.frontend.jit.kernels import CompileJob, Kernels, Options
from gemmc.frontend.specialize.specialization import Specialization
from gemmc.passes.planning import best_candidate, ranked
from gemmc.runtime.arrays import ArrayView, view_of
from gemmc.runtime.devices.driver import call
from gemmc.runtime.support import files
from gemmc.runtime.timing import Stopwatch, stopwatch_for
from gemmc.tools.profile.worker import Worker, describe_device

VERSION = 1
MAX_WORK = 2**37
# A shape's most promising configs, which the pool must have.
_FAVOURITES = 2
# Large arrays repeat these many draws. A prime keeps their rows distinct.
_DRAWS = 1_048_573
# Of the weights, which bounds the work of the check on the host.
_CHECKED_ELEMENTS = 2**20
# What the shapes' candidates must span.
_TRAITS: tuple[Callable[[Config], object], ...] = (
    lambda config: (config.schedule, config.swap_ab, config.cluster != (1, 1)),
    lambda config: config.split_k,
    lambda config: (config.tile[0], config.tile[1].bit_length()),
)


class Shape(NamedTuple):
    """`cycles` has every legal config's predicted cost, from the least."""

    sizes: Sizes
    untuned: Config
    cycles: dict[Config, float]


class OutOfTime(BaseException):
    pass


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.planner_quality", description=__doc__)
    parser.add_argument("--shapes", type=int, default=50)
    parser.add_argument("--configs", type=int, default=44, help="timed for each shape")
    parser.add_argument("--kernels", type=int, default=240, help="compiled in all, if enough")
    parser.add_argument("--rounds", type=int, default=3, help="timed replays, of about 1 ms each")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=0, help="stop after this long")
    parser.add_argument("--json", type=Path, help="rewritten after each shape")
    options = parser.parse_args()

    signal.signal(signal.SIGALRM, _run_out)
    signal.setitimer(signal.ITIMER_REAL, options.seconds)
    losses: list[float] = []
    with suppress(OutOfTime), closing(Worker()) as worker:
        _run(options, random_sizes(options.shapes, options.seed), worker, losses)
        signal.setitimer(signal.ITIMER_REAL, 0)
    if not losses:
        raise SystemExit("error: no shape was measured")
    print(
        f"untuned over best, on {len(losses)} of {options.shapes} shapes: "
        f"geometric mean {statistics.geometric_mean(losses):.3f}, worst {max(losses):.3f}"
    )


def _run_out(*_: object) -> None:
    raise OutOfTime


def random_sizes(count: int, seed: int) -> list[Sizes]:
    """Log-uniform. A model's N and K tend to be multiples of 128, but a third are only of 8."""
    generator = random.Random(seed)

    def draw(low: int, high: int, multiple: int) -> int:
        return (
            round(math.exp(generator.uniform(math.log(low), math.log(high))) / multiple) * multiple
        )

    found: list[Sizes] = []
    while len(found) < count:
        m, multiple = draw(1, 16384, 1), generator.choice([8, 128, 128])
        n = k = 32768
        while m * n * k > MAX_WORK or n * k > 2**28:
            n, k = draw(256, 32768, multiple), draw(256, 32768, multiple)
        found.append(Sizes(m, n, k))
    return found


def _run(options: Any, all_sizes: Sequence[Sizes], worker: Worker, losses: list[float]) -> None:
    device, start = worker.run(describe_device), time.monotonic()
    if not device.is_gpu:
        raise SystemExit("error: this needs a GPU")
    shapes = [_planned(sizes, device.target) for sizes in all_sizes]
    pool = choose_pool(shapes, options.kernels, options.configs)
    kernels, linear = _compiler()
    failures = kernels.compile_all(CompileJob(linear.problem, device.target, each) for each in pool)
    for job, error in failures.items():
        print(f"did not compile: {job.config}: {error}")
        pool.remove(job.config)
    print(f"{device.name}: {len(pool)} kernels in {time.monotonic() - start:.0f} s", flush=True)

    rows: list[dict[str, Any]] = []
    for shape in shapes:
        seconds = _measure_sound(shape, pool, options, device.target, worker)
        rows += [_row(shape, config, each) for config, each in seconds.items()]
        if options.json:
            contents = {"version": VERSION, "gpu": device.name, "rows": rows}
            files.write_atomically(options.json, json.dumps(contents).encode())
        if shape.untuned in seconds:
            best, sizes = min(seconds, key=seconds.__getitem__), shape.sizes
            losses.append(seconds[shape.untuned] / seconds[best])
            print(
                f"{sizes.m:5} x {sizes.n:5} x {sizes.k:5} {seconds[best] * 1e6:7.1f} us "
                f"{losses[-1]:.3f} of {len(seconds)}  {_brief(shape.untuned)} -> {_brief(best)}",
                flush=True,
            )


@functools.cache
def _compiler() -> tuple[Kernels, Specialization]:
    x, w = np.empty((128, 64), bfloat16), np.empty((256, 64), bfloat16)
    return Kernels(Options({})), gemmc.jit(_linear).specialize(x, w)


def _linear(x: Any, w: Any) -> Any:
    return (x @ w.T).astype("bf16")


def _planned(sizes: Sizes, target: str) -> Shape:
    kernels, linear = _compiler()
    tuning_key = kernels.tuning_key(linear, target).workload, sizes, find_target(target)
    untuned = best_candidate(*tuning_key, {}).config
    entries = ranked(*tuning_key, {})
    if all(entry.config != untuned for entry in entries):
        # It is chosen for a whole class of M, so its split may be one that this M is not offered.
        entries = sorted(entries + ranked(*tuning_key, untuned.to_dict()), key=lambda e: e.cycles)
    return Shape(sizes, untuned, {entry.config: entry.cycles for entry in entries})


def choose_pool(shapes: Sequence[Shape], size: int, each: int) -> set[Config]:
    """Every untuned choice and favourite; then the next best of each shape, in turns."""
    pool = {shape.untuned for shape in shapes}
    orders = [_spanning(list(shape.cycles), each) for shape in shapes]
    pool.update(config for shape in shapes for config in list(shape.cycles)[:_FAVOURITES])
    for config in itertools.chain(*itertools.zip_longest(*orders)):
        if config and len(pool) < size:
            pool.add(config)
    for shape, order in zip(shapes, orders, strict=True):
        missing = each - len(pool & shape.cycles.keys())
        pool.update([config for config in order if config not in pool][: max(missing, 0)])
    return pool


def _spanning(configs: Sequence[Config], count: int) -> list[Config]:
    """From the best, alternating with the best of each kind."""
    leaders = {
        next(config for config in configs if trait(config) == kind)
        for trait in _TRAITS
        for kind in set(map(trait, configs))
    }
    pairs = itertools.zip_longest(configs, (config for config in configs if config in leaders))
    return list(dict.fromkeys(filter(None, itertools.chain(*pairs))))[:count]


def _measure_sound(
    shape: Shape, pool: set[Config], options: Any, target: str, worker: Worker
) -> dict[Config, float]:
    """A kernel that faults or is wrong leaves the pool."""
    while True:
        legal = _spanning([config for config in shape.cycles if config in pool], options.configs)
        configs = list(dict.fromkeys([shape.untuned] * (shape.untuned in pool) + legal))
        try:
            seconds = worker.run(_measure, shape.sizes, configs, target, options.rounds)
            return dict(zip(configs, seconds, strict=True))
        except gemmc.Error as error:
            culprit = re.match(r"kernel (\d+)", str(error))
            print(f"{shape.sizes} failed: {error}", configs[int(culprit[1])] if culprit else "")
            if not culprit:
                return {}
            pool.remove(configs[int(culprit[1])])


def _measure(sizes: Sizes, configs: Sequence[Config], target: str, rounds: int) -> list[float]:
    kernels, linear = _compiler()
    runs = [kernels.get(linear, target, config).run for config in configs]
    shapes = (sizes.m, sizes.k), (sizes.n, sizes.k), (sizes.m, sizes.n)
    draws = view_of(_draws())
    with stopwatch_for([]) as watch:
        views = [draws._replace(shape=shape, strides=(shape[1], 1)) for shape in shapes]
        sets = watch.rotating_copies(views)
        calls = [[partial(run, s[:2], s[2:], watch.stream) for s in sets] for run in runs]
        _check((each[0] for each in calls), sizes, sets[0][2], watch)
        return watch.seconds(calls, rounds)


@functools.cache
def _draws() -> Any:
    return np.random.default_rng(0).standard_normal(_DRAWS, np.float32).astype(bfloat16)


def _check(
    calls: Iterable[Callable[[], object]], sizes: Sizes, result: ArrayView, watch: Stopwatch
) -> None:
    """The end of the result's last row, where the edges of every axis meet."""
    count, k = min(sizes.n, _CHECKED_ELEMENTS // sizes.k), sizes.k
    x, w = (
        _draws().take(np.arange((end - rows) * k, end * k) % _DRAWS).reshape(rows, k)
        for end, rows in ((sizes.m, 1), (sizes.n, count))
    )
    expected, found = (
        (w.astype(np.float32) * x.astype(np.float32)).sum(1),
        np.empty(count, bfloat16),
    )
    address = result.address + 2 * sizes.m * sizes.n - found.nbytes
    for index, launch in enumerate(calls):
        try:
            call("cuMemsetD8Async", address, 0xFF, found.nbytes, watch.stream)
            launch()
            call("cuStreamSynchronize", watch.stream)
            call("cuMemcpyDtoH", found.ctypes.data, address, found.nbytes)
        except gemmc.Error as error:
            raise gemmc.Error(f"kernel {index}: {error}") from None
        if not np.allclose(found.astype(np.float32), expected, 2**-7, 2**-7 * math.sqrt(k)):
            raise gemmc.Error(f"kernel {index} is wrong")


def _row(shape: Shape, config: Config, seconds: float) -> dict[str, Any]:
    return {
        **{axis: getattr(shape.sizes, axis) for axis in "mnk"},
        "config": config.to_dict(),
        "untuned": config == shape.untuned,
        "cycles": round(shape.cycles[config]),
        "microseconds": round(seconds * 1e6, 3),
    }


def _brief(config: Config) -> str:
    tile, cluster = cross(config.tile), cross(config.cluster)
    return f"{tile} {cluster} {config.schedule[:4]} /{config.split_k}{' swap' * config.swap_ab}"


if __name__ == "__main__":
    main()
