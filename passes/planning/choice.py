"""Takes the legal config of least cost, from the few that serve a layer at every M."""

from __future__ import annotations

import bisect
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from gemmc.dialect.hardware.targets import Target
from gemmc.dialect.plan.config import Config, Preset
from gemmc.dialect.plan.workload import Sizes, Workload
from gemmc.passes.planning.analytic import Array
from gemmc.passes.planning.candidate import Candidate
from gemmc.passes.planning.cost import CostModel
from gemmc.passes.planning.invariance import at_any_pitch, invariant_preset
from gemmc.passes.planning.search import cost_model
from gemmc.passes.planning.size_classes import (
    CLASSES,
    class_number,
    row_class,
    row_octave,
    with_depth_class,
)

MAX_KERNELS = 32
# A layer's kernels are chosen for these classes: 20 of each octave, then 6, then 1. They are evenly
# spaced in their logarithm, as round numbers would favour the tiles that divide them.
_POWERS = (*np.arange(12 * 20) / 20, *np.arange(12 * 6, 14 * 6) / 6, *range(14, 21))
_SAMPLE = sorted({CLASSES[bisect.bisect_left(CLASSES, round(2**power))] for power in _POWERS})
# Batches tend to be powers of two, so those count for more.
_WEIGHTS = np.array([4 if m.bit_count() == 1 and m <= 2**14 else 1 for m in _SAMPLE], np.float32)
# Losses count to this power, so that no class falls far behind.
_FAIRNESS = 8
# A layer's kernels are chosen among those that come this near to the best for some class.
_FINALISTS = 1.03
# A further kernel must take this much off the losses, which is what 2% is for one class.
_LEAST_GAIN = 1.02**_FAIRNESS - 1


class Ranked(NamedTuple):
    config: Config
    cycles: float
    shared_bytes: int
    registers: int
    waves: float


class LayerPlan(NamedTuple):
    """A layer's configs, and the number of the one that each class of M takes."""

    configs: list[Config]
    choices: list[int]

    def at(self, m: int) -> Config:
        return self.configs[self.choices[class_number(m)]]

    def nearest_first(self, m: int) -> list[Config]:
        distances = np.abs(np.log(np.divide(CLASSES, row_class(m))))
        numbers = dict.fromkeys(self.choices[at] for at in distances.argsort(kind="stable"))
        return [self.configs[number] for number in numbers]


def best_candidate(
    workload: Workload,
    sizes: Sizes,
    target: Target,
    preset: Preset,
    batch_invariant: bool = False,
) -> Candidate:
    """The best candidate that keeps every field of `preset`. Raises if there is none."""
    sizes = with_depth_class(workload, sizes)
    model = _model(workload, sizes, target, preset, batch_invariant)
    if len(model.candidates) == len(model.splits) == 1:
        return model.candidates[0]
    if not is_layer(workload, sizes):
        rows = sizes.n if workload.symmetry else row_octave(sizes.m)
        return _candidate(model, model.estimate(sizes, [rows]).cycles.argmin())
    choices = _for_every_class(model, replace(sizes, m=0))
    return _candidate(model, choices[class_number(sizes.m)])


def plan_layer(
    workload: Workload, sizes: Sizes, target: Target, preset: Preset, batch_invariant: bool = False
) -> LayerPlan:
    """What `best_candidate` gives for each class of M, if the problem `is_layer`."""
    sizes = with_depth_class(workload, sizes)
    model = _model(workload, sizes, target, preset, batch_invariant)
    indices, choices = np.unique(_for_every_class(model, replace(sizes, m=0)), return_inverse=True)
    return LayerPlan([_candidate(model, index).config for index in indices], choices.tolist())


def ranked(workload: Workload, sizes: Sizes, target: Target, preset: Preset) -> list[Ranked]:
    """Every config that the search finds legal, from the best for exactly these sizes."""
    model = cost_model(workload, sizes.k, target, preset)
    estimates = model.estimate(sizes, [sizes.m])
    cycles, entries = estimates.cycles.ravel(), []
    for index in cycles.argsort(kind="stable")[: np.isfinite(cycles).sum()]:
        number, split = divmod(index, len(model.splits))
        candidate = model.candidates[number]
        config = model.config(number, split)
        needs = candidate.shared_bytes(), candidate.needed_registers
        entries.append(
            Ranked(config, float(cycles[index]), *needs, float(estimates.waves[0, number]))
        )
    return entries


def _model(
    workload: Workload, sizes: Sizes, target: Target, preset: Preset, batch_invariant: bool
) -> CostModel:
    if batch_invariant:
        workload = at_any_pitch(workload)
        preset = invariant_preset(workload, replace(sizes, m=0, batch=1), target, preset)
    return cost_model(workload, sizes.k, target, preset)


def is_layer(workload: Workload, sizes: Sizes) -> bool:
    """A batch's other sizes tend to change with M, so choosing for every M would be wasted.

    A square's N always does.
    """
    return not workload.symmetry and (sizes.batch <= 1 or not workload.tiles.are_uniform)


@lru_cache(maxsize=1024)
def _for_every_class(model: CostModel, sizes: Sizes) -> Array:
    """For each class, the best that the layer's kernels can do under any of their splits."""
    numbers, codes = np.divmod(_layer_kernels(model, sizes), len(model.codes))
    cycles = model.narrowed(numbers).estimate(sizes, CLASSES).cycles
    cycles[:, ~model.codes[codes]] = np.inf
    kernels, splits = np.divmod(cycles.reshape(len(cycles), -1).argmin(axis=1), len(model.splits))
    return numbers[kernels] * len(model.splits) + splits


def _layer_kernels(model: CostModel, sizes: Sizes) -> Array:
    """Picks the kernel that helps most until none helps enough, and then picks each anew."""
    cycles = model.estimate(sizes, _SAMPLE).cycles
    by_code = np.stack([cycles[..., splits].min(axis=-1) for splits in model.codes], axis=-1)
    ratios = by_code.reshape(len(_SAMPLE), -1) / by_code.min(axis=(1, 2))[:, None]
    finalists = np.flatnonzero(ratios.min(axis=0) <= _FINALISTS)
    losses = np.minimum(ratios[:, finalists], 100) ** _FAIRNESS

    def beside(others: list[int]) -> Array:
        """The sum of the losses with each finalist added to those."""
        return _WEIGHTS @ np.minimum(
            losses, losses[:, others].min(axis=1, keepdims=True, initial=np.inf)
        )

    chosen = [beside([]).argmin()]
    while len(chosen) < MAX_KERNELS:
        totals = beside(chosen)
        if totals[chosen[0]] - totals.min() < _LEAST_GAIN:
            break
        chosen.append(totals.argmin())
    for _ in range(2 * len(chosen)):
        chosen = [*chosen[1:], beside(chosen[1:]).argmin()]
    return finalists[chosen]


def _candidate(model: CostModel, index: np.integer[Any]) -> Candidate:
    number, split = divmod(int(index), len(model.splits))
    candidate = model.candidates[number]
    if candidate.config.split_k == model.splits[split]:
        return candidate
    return replace(candidate, config=model.config(number, split))
