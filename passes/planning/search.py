"""Enumerates the configs that agree with a preset, and takes the legal one of least cost."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from gemmc.dialect.atoms import Atom, atoms_for
from gemmc.dialect.config import SCHEDULES, Config, Preset
from gemmc.dialect.layouts import COLUMN, ROW
from gemmc.dialect.targets import Target
from gemmc.dialect.workload import Sizes, Workload
from gemmc.passes.planning.candidate import Candidate
from gemmc.passes.planning.cost import estimate
from gemmc.passes.planning.legality import Objection, objection_to
from gemmc.runtime.errors import Error

# The shapes worth trying, by family of atom. A preset may name any other.
_TILES = {
    "wgmma": list(itertools.product((128, 64, 256), (256, 192, 128, 64, 32, 16), (64,))),
    "mma": list(itertools.product((128, 256, 64, 32, 16), (256, 128, 64, 32), (64, 32))),
}
_WARPS = {"wgmma": [(8, 1), (4, 1)], "mma": [(2, 4), (4, 2), (2, 2), (1, 4)]}
_ALL_WARPS = list(itertools.product((8, 4, 2, 1, 16), (1, 2, 4, 8, 16)))
_CLUSTERS = [(1, 1), (2, 1), (1, 2)]
# More stages than this hide no more latency.
_DEEPEST = {True: 12, False: 5}


def plan(
    workload: Workload, sizes: Sizes, target: Target, preset: Preset, max_sms: int | None = None
) -> Config:
    """The best config that keeps every field of `preset`. Raises if there is none."""
    sms = min(target.sms, max_sms or target.sms)
    legal = _legal_candidates(workload, target, tuple(preset.items()), sms)
    return min(legal, key=lambda c: estimate(c, _oriented(sizes, c), sms)).config


@lru_cache(maxsize=64)
def _legal_candidates(
    workload: Workload, target: Target, fields: tuple[tuple[str, Any], ...], sms: int
) -> list[Candidate]:
    """They do not depend on the sizes, so a new size costs only the estimates."""
    preset = dict(fields)
    nearest = None
    for candidates in _candidate_groups(workload, target, preset):
        legal = []
        for candidate in candidates:
            outcome = _completed(candidate, preset, sms)
            if isinstance(outcome, Candidate):
                legal.append(outcome)
            elif nearest is None or outcome.rules_passed > nearest.rules_passed:
                nearest = outcome
        if legal:
            return legal
    assert nearest is not None
    raise Error(f"illegal config: {nearest.reason}")


def _oriented(sizes: Sizes, candidate: Candidate) -> Sizes:
    return sizes.swapped() if candidate.config.swap_ab else sizes


def _candidate_groups(
    workload: Workload, target: Target, preset: Preset
) -> Iterator[Iterator[Candidate]]:
    """From the most promising group. A later one serves a preset that rules out those before."""
    usual = [name for name, s in SCHEDULES.items() if s.specialized == target.has_register_trading]
    for atom in _atoms(workload, target, preset.get("atom")):
        yield _candidates(workload, target, preset, atom, usual, _WARPS[atom.family])
        yield _candidates(workload, target, preset, atom, [*usual, *SCHEDULES], _ALL_WARPS)


def _atoms(workload: Workload, target: Target, wanted: str | None) -> list[Atom]:
    lhs, rhs = workload.lhs.dtype, workload.rhs.dtype
    atoms = atoms_for(target, lhs, rhs)
    matching = [atom for atom in atoms if wanted in (None, atom.name, atom.family)]
    if not matching:
        raise Error(
            f"illegal config: {target.name} has no atom '{wanted}' for {lhs} x {rhs}; "
            f"it has {', '.join(atom.name for atom in atoms)}"
        )
    return matching


def _candidates(
    workload: Workload,
    target: Target,
    preset: Preset,
    atom: Atom,
    schedules: Sequence[str],
    arrangements: Sequence[tuple[int, int]],
) -> Iterator[Candidate]:
    def choices(field: str, usual: Sequence[Any]) -> Sequence[Any]:
        return [preset[field]] if field in preset else list(dict.fromkeys(usual))

    warp_choices = choices("warps", arrangements)
    if isinstance(total := preset.get("warps"), int):
        warp_choices = [w for w in _ALL_WARPS if math.prod(w) == total] or [(total, 1)]
    # Whoever gives a shape means the product as they wrote it.
    has_shape = any(isinstance(preset.get(field), tuple) for field in ("tile", "warps", "cluster"))
    for swap in choices("swap_ab", [False] if has_shape else [False, True]):
        oriented = workload.swapped() if swap else workload
        for schedule, tile, warps, cluster in itertools.product(
            choices("schedule", schedules),
            choices("tile", _TILES[atom.family]),
            warp_choices,
            choices("cluster", _CLUSTERS if target.max_cluster > 1 else _CLUSTERS[:1]),
        ):
            stages, split_k, raster = (preset.get(f, 1) for f in ("stages", "split_k", "raster"))
            config = Config(
                atom.name, tile, warps, stages, cluster, schedule, split_k, swap, raster
            )
            yield Candidate(oriented, target, atom, config)


def _completed(candidate: Candidate, preset: Preset, sms: int) -> Candidate | Objection:
    """Derives the fields that are not searched."""
    if objection := objection_to(candidate):
        return objection
    config = replace(
        candidate.config,
        stages=preset.get("stages") or _stage_count(candidate),
        raster=preset.get("raster") or _raster(candidate.config, sms // candidate.cluster_size),
    )
    return replace(candidate, config=config)


def _stage_count(candidate: Candidate) -> int:
    """As many as fit, short of costing an SM one of the first two blocks that it could hold."""
    wanted_blocks = min(2, candidate.resident_blocks(3))
    stage_bytes = sum(layout.bytes for layout in candidate.stage_layouts)
    most = min(
        _DEEPEST[candidate.schedule.specialized], candidate.target.shared_bytes // stage_bytes
    )
    for stages in range(most, 1, -1):
        fits = candidate.shared(stages).total <= candidate.target.shared_bytes
        if fits and candidate.resident_blocks(stages) >= wanted_blocks:
            return stages
    return 1


def _raster(config: Config, clusters: int) -> int:
    """Tiles that run together should cover a square, which reads the fewest operand bytes."""
    height = config.tile[ROW] * config.cluster[ROW]
    width = config.tile[COLUMN] * config.cluster[COLUMN]
    return 1 << max(0, round(math.log2(max(1, clusters) * width / height) / 2))
