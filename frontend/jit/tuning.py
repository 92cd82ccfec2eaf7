"""Chooses a call's config: the remembered winner, else by measuring, else by the cost model."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gemmc.dialect.plan.config import STREAM, Config
from gemmc.frontend.cache import tuning_store
from gemmc.frontend.jit.kernels import Kernels
from gemmc.frontend.specialize.specialization import Specialization
from gemmc.passes.planning import Ranked, row_class
from gemmc.runtime import Kernel, device_for
from gemmc.runtime.arrays import ArrayView
from gemmc.runtime.card import Card
from gemmc.runtime.devices.gpu import Gpu
from gemmc.runtime.errors import Error
from gemmc.runtime.support.notices import say_once

CANDIDATES = 24
# The cost model is seldom further off than this.
_PLAUSIBLE_RATIO = 1.5
# A config counts as this much slower for each trait that it shares with one on the shortlist.
_SAMENESS = 1.005


class Example(NamedTuple):
    """A call to measure with. `arguments` gives the kernel's own, and its `out=`."""

    views: Sequence[ArrayView]
    stream: int | None
    arguments: Callable[[], tuple[Sequence[Any], Sequence[Any] | None]]

    def gpu_name(self) -> str:
        return device_for(self.views).name


class Tuner:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        # What was measured is not measured again, even if the file could not take it.
        self._measured: dict[tuple[str, str], tuning_store.Winners] = {}
        self._lock = threading.Lock()

    def config(
        self, specialization: Specialization, target: str, card: Card | None, example: Example
    ) -> Config:
        kernels = self._kernels
        if winner := kernels.tuned(specialization, target, card, example.gpu_name):
            return winner
        planned = kernels.planned(specialization, target, card)
        if not kernels.options.tune or specialization.problem.is_sweep:
            return planned
        gpu = device_for(example.views)
        if not isinstance(gpu, Gpu):
            say_once("tune=True needs a GPU to measure on, so the cost model's choice stands")
            return planned
        if _is_capturing(gpu, example):
            say_once(
                "tune=True cannot measure during graph capture, so the cost model's choice "
                "stands; call the function or its precompile before capturing"
            )
            return planned
        tuning_key = kernels.tuning_key(specialization, target, card)
        with self._lock:
            measured = self._measured.setdefault((gpu.name, str(tuning_key)), {})
            if config := tuning_key.serving(measured):
                return config
            configs = shortlist(planned, tuning_key.ranked(tuning_key.preset), CANDIDATES)
            config, seconds = self._fastest(specialization, target, configs, example)
            measured[row_class(specialization.sizes.m)] = config
            try:
                tuning_store.record(tuning_key, gpu.name, config, seconds)
            except Error as error:
                say_once(f"tuned configs last only as long as this process: {error}")
        return config

    def _fastest(
        self,
        specialization: Specialization,
        target: str,
        configs: Sequence[Config],
        example: Example,
    ) -> tuple[Config, float]:
        from gemmc.runtime.timing import time_kernels

        outcomes = zip(configs, self._kernels.build(specialization, target, configs), strict=True)
        built = {config: each for config, each in outcomes if isinstance(each, Kernel)}
        # If none compiles, this raises the error of the model's own choice.
        built = built or {configs[0]: self._kernels.get(specialization, target, configs[0])}
        seconds = time_kernels(list(built.values()), *example.arguments())
        return min(zip(built, seconds, strict=True), key=lambda pair: pair[1])


def _is_capturing(gpu: Gpu, example: Example) -> bool:
    stream, view = example.stream, example.views[0]
    if stream is None:
        stream = 0 if view.device is None else view.library.current_stream(view.device)
    return gpu.is_capturing(stream)


def shortlist(first: Config, entries: Sequence[Ranked], count: int) -> list[Config]:
    """What to measure. The model errs alike on configs that are alike, so those make way."""
    plausible = _PLAUSIBLE_RATIO * min(entry.cycles for entry in entries)
    left = {e.config: e.cycles for n, e in enumerate(entries) if e.cycles <= plausible or n < count}
    left.pop(first, None)
    chosen, seen = [first], Counter(_traits(first))
    while left and len(chosen) < count:
        best = min(left, key=lambda x: left[x] * _SAMENESS ** sum(seen[t] for t in _traits(x)))
        del left[best]
        chosen.append(best)
        seen.update(_traits(best))
    return chosen


def _traits(config: Config) -> list[object]:
    rows, columns, _ = config.tile
    return [
        ("schedule", config.schedule, config.swap_ab),
        ("rows", rows, config.swap_ab),
        ("tile", rows, columns // 32),
        ("cluster", config.cluster),
        ("split", config.split_k if config.split_k in (1, STREAM) else "even"),
    ]
