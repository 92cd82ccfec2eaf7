"""Times trials, in the process that has the GPU. One takes some tens of milliseconds."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Mapping, Sequence
from functools import cache, partial

import numpy as np

from gemmc.dialect.analysis.signature import parameter_shapes
from gemmc.dialect.plan.config import Config
from gemmc.dialect.plan.workload import DEFAULT_ALIGN
from gemmc.frontend.specialize.to_mlir import emit_module
from gemmc.runtime import Kernel
from gemmc.runtime.arrays import ArrayView, view_of
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.format.description import Program
from gemmc.runtime.timing import Stopwatch, stopwatch_for
from gemmc.tools.calibrate.kinds import KINDS
from gemmc.tools.calibrate.sampling import Trial
from gemmc.tools.calibrate.timings import Point

Shape = tuple[int, ...]

# A graph of this length hides most of its launch.
_GRAPH_SECONDS, _MOST_CALLS = 1.2e-4, 12
_ROUNDS = 3
# Under sustained load, it is also long beside the time that the clock takes to follow the power.
_SUSTAINED_SECONDS, _SUSTAINED_CALLS = 6e-4, 32
_L2_MULTIPLE = 4
# Large arrays repeat so many draws. A prime keeps their rows distinct.
_DRAWS = 262_139
_ARRAY_ALIGNMENT = 1024
# How many experts a token goes to.
_CHOICES = 4


def measure(
    kind: str, trials: Sequence[Trial], programs: Mapping[Config, Program], seconds: float
) -> list[Point]:
    """Times as many of the trials as there is time for."""
    deadline = time.monotonic() + seconds
    module, function = emit_module(KINDS[kind].problem)
    with module.context:
        shapes = [[x or () for x in parameter_shapes(function, each.sizes)] for each in trials]
    signature = next(iter(programs.values())).signature
    dtypes = [each.dtype for each in (*signature.arguments, *signature.results)]
    routing = {
        at: _ROUTING[x.name] for at, x in enumerate(signature.arguments) if x.name in _ROUTING
    }
    length, most_calls = _GRAPH_SECONDS, _MOST_CALLS
    if KINDS[kind].is_sustained:
        length, most_calls = _SUSTAINED_SECONDS, _SUSTAINED_CALLS
    split, points = len(signature.arguments), []
    kernel = cache(lambda config: Kernel(programs[config]))
    loaded: set[Config] = set()
    with stopwatch_for([]) as watch:
        arenas = [
            _Arena(watch, *each) for each in zip(dtypes, zip(*shapes, strict=True), strict=True)
        ]
        for trial, own in zip(trials, shapes, strict=True):
            rows, groups = KINDS[kind].rows_of(trial.sizes), trial.sizes.batch
            given = {at: watch.copy([draw(rows, groups)])[0] for at, draw in routing.items()}

            def call(
                config: Config, own: Sequence[Shape] = own, given: Mapping[int, object] = given
            ) -> partial[object]:
                arrays = [
                    given[at] if at in given else arenas[at].take(shape)
                    for at, shape in enumerate(own)
                ]
                return partial(kernel(config).run, arrays[:split], arrays[split:], watch.stream)

            for config in set(trial.configs) - loaded:
                call(config)()
            loaded.update(trial.configs)
            count = min(math.ceil(length / trial.rough_seconds), most_calls)
            graphs = [[call(config) for _ in range(count)] for config in trial.configs]
            each = (total / count for total in watch.median_seconds(graphs, _ROUNDS, warm_up=1))
            points.append(Point(kind, trial.sizes, dict(zip(trial.configs, each, strict=True))))
            if time.monotonic() > deadline:
                break
    return points


class _Arena:
    """Random values, from which each call takes the next array, so that none is found in L2."""

    def __init__(self, watch: Stopwatch, dtype: str, shapes: Sequence[Shape]) -> None:
        self._bytes, self._used = DTYPES[dtype].bytes, 0
        largest = max(self._strides(shape)[0] for shape in shapes)
        self._size = largest + _L2_MULTIPLE * watch.gpu.l2_bytes // self._bytes
        (self._whole,) = watch.copy([view_of(_draws(dtype))._replace(shape=(self._size,))])

    def take(self, shape: Shape) -> ArrayView:
        size, *strides = self._strides(shape)
        start = self._used if self._used + size <= self._size else 0
        self._used = start + size + -size % _ARRAY_ALIGNMENT
        address = self._whole.address + start * self._bytes
        view: ArrayView = self._whole._replace(shape=shape, strides=tuple(strides), address=address)
        return view

    def _strides(self, shape: Shape) -> list[int]:
        """The array's size, and then its strides. Rows are as aligned as the example's were."""
        unit = DEFAULT_ALIGN // self._bytes if shape[-1] > 1 else 1
        padded = (*shape[:-1], shape[-1] + -shape[-1] % unit)
        return list(itertools.accumulate(reversed(padded), int.__mul__, initial=1))[::-1]


def _draws(dtype: str) -> object:
    """As in a model, since a GPU's power depends on its data. Bytes take any value."""
    generator = np.random.default_rng(0)
    if DTYPES[dtype].kind == "float":
        return generator.standard_normal(_DRAWS, np.float32).astype(DTYPES[dtype].numpy)
    # Words are a sparse weight's metadata, where few values are valid but zero is.
    limit = 256 if DTYPES[dtype].bytes == 1 else 1
    return generator.integers(0, limit, _DRAWS).astype(DTYPES[dtype].numpy)


def _ends(rows: int, groups: int) -> object:
    """Each row goes to a random group, some of which are three times as likely as others."""
    generator = np.random.default_rng(rows)
    odds = generator.uniform(0.5, 1.5, groups)
    return generator.multinomial(rows, odds / odds.sum()).cumsum().astype(np.int32)


def _tokens(rows: int, _: int) -> object:
    return np.random.default_rng(rows).permutation(rows).astype(np.int64) // _CHOICES


# The arguments that say where rows go, by their names.
_ROUTING = {"ends": _ends, "token": _tokens}
