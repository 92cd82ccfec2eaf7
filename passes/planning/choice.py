"""Takes the legal config of least cost, from the few that serve a layer at every M."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from gemmc.dialect.hardware.targets import Target
from gemmc.dialect.plan.config import Config, Preset
from gemmc.dialect.plan.workload import Sizes, Workload
from gemmc.passes.planning.candidate import Candidate
from gemmc.passes.planning.cost import Array, CostModel
from gemmc.passes.planning.invariance import at_any_pitch, invariant_preset
from gemmc.passes.planning.search import cost_model

MAX_KERNELS = 12
# The last M of each class. Tiles' heights divide them. Beyond these come the powers of two.
_CLASSES = (8, *range(16, 128, 16), *range(128, 512, 32), *range(512, 4096, 64))
_CLASSES += (*range(4096, 16384, 128), 16384)
# A layer's kernels are chosen for up to eight classes of each octave. Batches tend to be powers of
# two, and those count for more.
_SAMPLE = [m for m in _CLASSES if m % (1 << m.bit_length() - 4) == 0]
_WEIGHTS = np.array([4 if m.bit_count() == 1 else 1 for m in _SAMPLE], np.float32)
# Losses count to this power, so that no class falls far behind.
_FAIRNESS = 8
# The kernels for a layer are chosen among this many of the best for each class.
_FINALISTS = 12


class Ranked(NamedTuple):
    config: Config
    cycles: float
    shared_bytes: int
    registers: int
    waves: float


def row_class(m: int) -> int:
    """The largest M that is sure to share a config. A config depends on M only through it."""
    if m > _CLASSES[-1]:
        return 1 << (m - 1).bit_length()
    return _CLASSES[bisect.bisect_left(_CLASSES, m)]


def row_octave(m: int) -> int:
    """The power of two that its class rounds up to."""
    return 1 << (row_class(m) - 1).bit_length()


def best_candidate(
    workload: Workload,
    sizes: Sizes,
    target: Target,
    preset: Preset,
    max_sms: int | None = None,
    batch_invariant: bool = False,
) -> Candidate:
    """The best that keeps every field of `preset`. Raises if there is none."""
    if batch_invariant:
        workload = at_any_pitch(workload)
        preset = invariant_preset(workload, replace(sizes, m=0, batch=1), target, preset, max_sms)
    model = cost_model(workload, sizes.k, target, preset, max_sms)
    # A batch's other sizes tend to change with M, so choosing for every M would be wasted.
    if sizes.m > _CLASSES[-1] or (sizes.batch > 1 and workload.tiles.are_uniform):
        return _candidate(model, model.estimate(sizes, [row_octave(sizes.m)]).cycles.argmin())
    choices = _for_every_class(model, replace(sizes, m=0))
    return _candidate(model, choices[_CLASSES.index(row_class(sizes.m))])


def ranked(
    workload: Workload, sizes: Sizes, target: Target, preset: Preset, max_sms: int | None = None
) -> list[Ranked]:
    """Every config that the search finds legal, from the best for exactly these sizes."""
    model = cost_model(workload, sizes.k, target, preset, max_sms)
    estimates = model.estimate(sizes, [sizes.m])
    cycles, entries = estimates.cycles.ravel(), []
    for index in cycles.argsort(kind="stable")[: np.isfinite(cycles).sum()]:
        number, split = divmod(index, len(model.splits))
        candidate = model.candidates[number]
        config = replace(candidate.config, split_k=model.splits[split])
        needs = candidate.shared_bytes(), candidate.needed_registers
        entries.append(
            Ranked(config, float(cycles[index]), *needs, float(estimates.waves[0, number]))
        )
    return entries


@lru_cache(maxsize=1024)
def _for_every_class(model: CostModel, sizes: Sizes) -> Array:
    kernels = _layer_kernels(model, sizes)
    numbers, splits = np.divmod(kernels, len(model.splits))
    cycles = model.narrowed(numbers).estimate(sizes, _typical_rows(model, _CLASSES)).cycles
    return kernels[cycles[:, np.arange(len(kernels)), splits].argmin(axis=1)]


def _layer_kernels(model: CostModel, sizes: Sizes) -> Array:
    """Picks the kernel that helps most until there are enough, and then picks each anew."""
    cycles = model.estimate(sizes, _typical_rows(model, _SAMPLE)).cycles.reshape(len(_SAMPLE), -1)
    count = min(_FINALISTS, cycles.shape[1])
    finalists = np.unique(cycles.argpartition(count - 1, axis=1)[:, :count])
    losses = np.minimum(cycles[:, finalists] / cycles.min(axis=1, keepdims=True), 100) ** _FAIRNESS
    chosen: list[int] = []
    for _ in range(3 * MAX_KERNELS):
        chosen = chosen[1 - MAX_KERNELS :]
        best = losses[:, chosen].min(axis=1, keepdims=True, initial=np.inf)
        chosen.append((_WEIGHTS @ np.minimum(losses, best)).argmin())
    return finalists[chosen]


def _typical_rows(model: CostModel, classes: Sequence[int]) -> list[int]:
    """The M to judge each class by. Grouped rows bring a weight each, so the first is halved."""
    is_ragged = model.candidates[0].workload.tiles.ragged_axis
    return [classes[0] // 2 if is_ragged else classes[0], *classes[1:]]


def _candidate(model: CostModel, index: np.integer[Any]) -> Candidate:
    number, split = divmod(int(index), len(model.splits))
    candidate = model.candidates[number]
    if candidate.config.split_k == model.splits[split]:
        return candidate
    return replace(candidate, config=replace(candidate.config, split_k=model.splits[split]))
