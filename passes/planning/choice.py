"""Takes the legal config of least cost."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from gemmc.dialect.config import Config, Preset
from gemmc.dialect.targets import Target
from gemmc.dialect.workload import Sizes, Workload
from gemmc.passes.planning.candidate import Candidate
from gemmc.passes.planning.search import legal_models
from gemmc.runtime.errors import Error

_FEWEST_ROWS, _MOST_ROWS = 8, 16384
# With `batch_invariant` one kernel serves every M, and it is chosen for these.
_INVARIANT_ROWS = (16, 256, 4096)
# Only this many are estimated at more than the last M of a class.
_FINALISTS = 48


class Ranked(NamedTuple):
    config: Config
    cycles: float
    shared_bytes: int
    registers: int
    waves: float


def row_class(m: int) -> int:
    """The largest M that shares a config with this one. A sweep over M meets twelve classes."""
    return min(max(_FEWEST_ROWS, 1 << (m - 1).bit_length()), _MOST_ROWS)


def plan(
    workload: Workload,
    sizes: Sizes,
    target: Target,
    preset: Preset,
    max_sms: int | None = None,
    batch_invariant: bool = False,
) -> Config:
    """The best config that keeps every field of `preset`. Raises if there is none."""
    return best_candidate(workload, sizes, target, preset, max_sms, batch_invariant).config


def best_candidate(
    workload: Workload,
    sizes: Sizes,
    target: Target,
    preset: Preset,
    max_sms: int | None = None,
    batch_invariant: bool = False,
) -> Candidate:
    if batch_invariant:
        preset, samples = _unsplit(preset), [(m, 1.0) for m in _INVARIANT_ROWS]
        sizes = replace(sizes, batch=1)
    else:
        # Batches tend to be powers of two, but the rest of the class must not suffer for them.
        last = row_class(sizes.m)
        samples = [(last, 4.0), (last * 7 // 8 - 1, 1.0), (last * 5 // 8 - 1, 1.0)]
    weighted = [(replace(sizes, m=m), weight) for m, weight in samples]
    models = legal_models(workload, weighted[0][0], target, preset, max_sms)
    if not batch_invariant:
        models = sorted(models, key=lambda model: model.cycles(weighted[0][0]))[:_FINALISTS]
    return min(
        models,
        key=lambda model: sum(weight * math.log(model.cycles(at)) for at, weight in weighted),
    ).candidate


def ranked(
    workload: Workload, sizes: Sizes, target: Target, preset: Preset, max_sms: int | None = None
) -> list[Ranked]:
    """Every config that the search finds legal, from the best for exactly these sizes."""
    entries = (
        Ranked(
            model.candidate.config,
            model.cycles(sizes),
            model.candidate.shared().total,
            model.candidate.needed_registers,
            model.waves(sizes),
        )
        for model in legal_models(workload, sizes, target, preset, max_sms)
    )
    return sorted(entries, key=lambda entry: entry.cycles)


def _unsplit(preset: Preset) -> Preset:
    """Where K is cut depends on the number of tiles, and so on M."""
    if (split := preset.get("split_k", 1)) != 1:
        raise Error(f"batch_invariant sums each row in one order, so split_k is 1; got {split!r}")
    return preset | {"split_k": 1}
