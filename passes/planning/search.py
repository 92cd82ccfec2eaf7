"""Enumerates the configs that agree with a preset, and keeps the legal ones."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from gemmc.dialect.hardware.atoms import SHARED, WARP, Atom, B, atoms_of
from gemmc.dialect.hardware.layouts import COLUMN, ROW, TENSOR_COLUMNS
from gemmc.dialect.hardware.targets import PAIR, Target
from gemmc.dialect.plan.config import SCHEDULES, STREAM, Config, Preset
from gemmc.dialect.plan.kernel_plan import EPILOGUE, SCALES
from gemmc.dialect.plan.workload import IN_BITS, IN_VALUE, PROMOTED, Workload
from gemmc.passes.planning.candidate import Candidate
from gemmc.passes.planning.cost import CostModel
from gemmc.passes.planning.legality import MAX_CONSUMER_WARPS, reason_against
from gemmc.passes.planning.recipe import can_compute
from gemmc.passes.planning.resources import EPILOGUE_STAGE_BYTES
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.errors import Error

# The shapes worth trying, by family of atom. A preset may name any other.
_ROWS = {"wgmma": (128, 64, 256, 192), "mma": (128, 256, 64, 32, 16), "tcgen05": (128, 256)}
_COLUMNS = {"wgmma": tuple(range(256, 0, -8)), "mma": (256, 128, 64, 32)}
_COLUMNS["tcgen05"] = (*range(256, 64, -32), 64, 48, 32, 16)
# A larger accumulator leaves an epilogue too few registers, and the pipeline too few stages.
_LARGEST_AREA = {"wgmma": 256 * 160, "mma": 128 * 256, "tcgen05": 128 * 256}
# As rows plus columns.
_SMALL_TILE = 192
_LONGEST_THIN = 128
_WARPS = {"wgmma": [(8, 1), (4, 1), (4, 2)], "mma": [(2, 4), (4, 2), (2, 2), (1, 4)]}
_WARPS["tcgen05"] = _WARPS["wgmma"]
_ALL_WARPS = list(itertools.product((8, 4, 2, 1, 16), (1, 2, 4, 8, 16)))
_SPLITS = (*range(1, 9), 10, 12, 16, STREAM)
# The whole square competes only where its result is exactly symmetric too.
_TRIANGLES = {IN_BITS: (False, True), IN_VALUE: (True,)}
_SHAPING = {"tile", "warps", "schedule"}
# More stages hide no more latency, with a producer warpgroup and without.
_DEEPEST = {True: 12, False: 5}


def cost_model(workload: Workload, k: int, target: Target, preset: Preset) -> CostModel:
    """A model of the configs worth trying that keep `preset`. Raises if there is none."""
    fields = tuple(preset.items())
    model = _cost_model(workload, target, fields)
    limit = model.candidates[0].recipe.deepest_k
    if limit and k > limit and "atom" not in preset and workload.product.dtype == "f32":
        in_floats = replace(
            workload, product=replace(workload.product, acc=workload.product.acc or "f32")
        )
        return _cost_model(in_floats, target, fields)
    return model


def rejected(workload: Workload, target: Target, preset: Preset) -> list[tuple[Config, str]]:
    """The configs that the search tries and finds illegal, each with the reason."""
    found = []
    for candidates in _candidate_groups(workload, target, preset):
        reasons = [(each.config, reason_against(each)) for each in candidates]
        found += [(config, reason[1]) for config, reason in reasons if reason]
        if not all(reason for _, reason in reasons):
            break
    return found


@lru_cache(maxsize=64)
def _cost_model(
    workload: Workload, target: Target, fields: tuple[tuple[str, Any], ...]
) -> CostModel:
    """Searches once for all sizes, so that a new size costs only the estimates."""
    preset = dict(fields)
    nearest = -1, ""
    splits = [preset["split_k"]] if "split_k" in preset else _SPLITS
    last_resort: list[Candidate] = []
    for candidates in _candidate_groups(workload, target, preset):
        legal = []
        for candidate in candidates:
            if (
                not target.card.resident_clusters(candidate.cluster_size)
                and "cluster" not in preset
            ):
                continue
            if reason := reason_against(candidate):
                nearest = max(nearest, reason, key=lambda each: each[0])
            else:
                legal.append(_completed(candidate, preset))
        # A window that spans tiles takes further launches, and may repeat the product.
        if holding := [each for each in legal if not any(map(each.spans_tiles, each.reductions))]:
            return CostModel(holding, splits)
        last_resort = last_resort or legal
    if last_resort:
        return CostModel(last_resort, splits)
    raise Error(f"illegal config: {nearest[1]}")


def _candidate_groups(
    workload: Workload, target: Target, preset: Preset
) -> Iterator[Iterator[Candidate]]:
    """Candidates, the most promising first. Later ones serve a preset that rules those out."""
    usual = [name for name, s in SCHEDULES.items() if s.specialized == target.has_register_trading]
    presets = [preset]
    if any(isinstance(preset.get(field), tuple) for field in ("tile", "warps", "cluster")):
        # Whoever gives a shape means the product as they wrote it, unless that cannot be built.
        presets.insert(0, {"swap_ab": workload.rhs.sparse} | preset)
    # An instruction's forms for one CTA and for a pair compete.
    atoms = _atom_names(workload, target, preset.get("atom"))
    forms = [list(names) for _, names in itertools.groupby(atoms, lambda x: x.removesuffix(PAIR))]
    for names, fields in itertools.product(forms, presets):
        family = names[0].partition(".")[0]
        warps = _WARPS[family]
        if family == "mma" and any(operand.sparse for operand in workload.operands):
            warps = [*warps, (4, 1), (8, 1)]
        if "tile" in preset and "warps" not in preset:
            # The learned factor has seen only these, and may rank others above them by chance.
            yield filter(_is_usual, _candidates(workload, target, fields, names, usual, warps))
        candidates = _candidates(workload, target, fields, names, usual, warps)
        if family != "tcgen05":  # That converts no operand, so these would have no rival.
            candidates = itertools.chain(candidates, _few_rows(workload, target, fields, usual[0]))
        yield candidates
        if preset.keys() & _SHAPING:
            yield _candidates(workload, target, fields, names, [*usual, *SCHEDULES], _ALL_WARPS)


def _few_rows(
    workload: Workload, target: Target, preset: Preset, schedule: str
) -> Iterator[Candidate]:
    """Candidates for a few rows times a converted weight, as `mma.sync`'s left operand."""
    lhs, rhs = (DTYPES[operand.dtype].bits for operand in workload.operands)
    if (
        preset.keys() & {*_SHAPING, "atom"}
        or not preset.get("swap_ab", True)
        or not lhs == 16 > rhs
    ):
        return
    names = [name for name in _atom_names(workload, target, None) if name.startswith("mma")]
    for tile in itertools.product((256, 128), (8, 16, 32), (256, 128)):
        fields = {"swap_ab": True, "tile": tile, "warps": (8, 1), "cluster": (1, 1)} | preset
        yield from _candidates(workload, target, fields, names[:1], [schedule], [])


def _atom_names(workload: Workload, target: Target, wanted: str | None) -> list[str]:
    atoms = {atom.name: atom for atom in atoms_of(target) if can_compute(atom, workload)}
    types = f"{workload.lhs.dtype} x {workload.rhs.dtype} to {workload.product.dtype}"
    if not atoms:
        has_zeros = any(operand.has_zeros for operand in workload.operands)
        hint = "; beside a 4-bit operand, a zero point needs an operand of at most 8 bits"
        hint *= has_zeros
        if any(operand.sparse for operand in workload.operands):
            hint = "; beside a sparse weight, give the other operand its type, or else 8 bits"
        raise Error(f"no instruction of {target.name} can hold {types}{hint}")
    matching = [name for name, atom in atoms.items() if wanted in (None, name, atom.family)]
    if not matching:
        raise Error(
            f"illegal config: {target.name} has no atom '{wanted}' for {types}; "
            f"it has {', '.join(atoms)}, and the part before the first dot names a family"
        )
    return matching


def _candidates(
    workload: Workload,
    target: Target,
    preset: Preset,
    names: Sequence[str],
    schedules: Sequence[str],
    arrangements: Sequence[tuple[int, int]],
) -> Iterator[Candidate]:
    def choices(field: str, usual: Sequence[Any]) -> Sequence[Any]:
        return [preset[field]] if field in preset else list(dict.fromkeys(usual))

    warp_choices = choices("warps", arrangements)
    if isinstance(total := preset.get("warps"), int):
        warp_choices = [w for w in _ALL_WARPS if math.prod(w) == total] or [(total, 1)]
    stages, split_k, raster = (preset.get(field, 1) for field in ("stages", "split_k", "raster"))
    triangles = choices("triangle", _TRIANGLES[workload.symmetry]) if workload.symmetry else [None]
    for name, swap, triangle in itertools.product(
        names, choices("swap_ab", [False, True]), triangles
    ):
        oriented = workload.swapped() if swap else workload
        if oriented.rhs.sparse and "swap_ab" not in preset:
            continue
        atom = next(a for a in atoms_of(target) if a.name == name and can_compute(a, oriented))
        for schedule, tile, warps in itertools.product(
            choices("schedule", schedules), choices("tile", _tiles(atom, oriented)), warp_choices
        ):
            if not (
                preset.keys() & _SHAPING or _is_promising(atom, oriented, schedule, tile, warps)
            ):
                continue
            # Over a triangle, a long and thin tile measured far slower than its estimate.
            is_thin = max(tile[:2]) > max(2 * min(tile[:2]), _LONGEST_THIN)
            if triangle and is_thin and not preset.keys() & _SHAPING:
                continue
            first, *others = choices("cluster", _clusters(target, oriented, atom, tile))
            config = Config(
                name, tile, warps, stages, first, schedule, split_k, swap, raster, triangle
            )
            yield (candidate := Candidate(oriented, target, atom, config))
            yield from (candidate.varied(stages, raster, cluster) for cluster in others)


def _clusters(
    target: Target, workload: Workload, atom: Atom, tile: tuple[int, ...]
) -> list[tuple[int, int]]:
    """The clusters to try: none, and pairs that share a fair part of what they read."""
    if atom.uses_tensor_memory:
        return [(atom.ctas, 1)]
    # Over groups of rows or columns, pairs measured slower.
    if target.max_cluster == 1 or workload.tiles.ragged_axis:
        return [(1, 1)]
    pairs = {(2, 1): tile[COLUMN], (1, 2): tile[ROW]}
    return [(1, 1), *(pair for pair, shared in pairs.items() if 2 * shared >= max(tile[:2]))]


def _tiles(atom: Atom, workload: Workload) -> list[tuple[int, ...]]:
    """The tiles to try. Four instructions' K fills a line; a narrower operand takes more."""
    # Depth costs no registers if the instruction reads shared memory itself.
    in_place = atom.reads(B, SHARED)
    counts = [4, 8] if in_place and not atom.scale_block else [4, 2]
    if atom.sparse:
        counts = [2, 4, 8] if in_place else [2, 4]
    elif (atom.lhs, atom.rhs) != (workload.lhs.dtype, workload.rhs.dtype):
        narrowest = min(DTYPES[operand.dtype].bits for operand in workload.operands)
        counts += [16] if in_place and DTYPES[atom.lhs].bits == 4 * narrowest else [8]
    depths = [count * atom.k for count in dict.fromkeys(counts)]
    largest = _LARGEST_AREA[atom.family]
    if is_scaled_in_registers := bool(atom.scale_block) and not in_place:
        depths, largest = [128, 256], 128 * 128
    extents = [_ROWS[atom.family], _COLUMNS[atom.family]]
    if atom.sparse and not in_place:
        # The weight must be on the left, so a few rows of activations are the tile's columns.
        extents[COLUMN] += (16, 8)
    if 3 in workload.accumulators:
        extents[workload.accumulators.index(3)] = (192, 96, 48)
    tiles = itertools.product(*extents, depths)
    # A deeper k-tile pays only where a shallow one would be over too soon.
    is_plain = in_place and (atom.lhs, atom.rhs) == (workload.lhs.dtype, workload.rhs.dtype)
    # Each promotion waits for the MMAs, and a k-tile ends with one.
    is_plain = (is_plain and workload.product.precision != PROMOTED) or is_scaled_in_registers
    # Four sparse instructions fill a line of their left operand, and two a line of their right.
    usual = depths[atom.sparse]
    return [
        tile
        for tile in tiles
        if tile[ROW] * tile[COLUMN] <= largest
        and not (is_plain and tile[2] > usual and tile[ROW] + tile[COLUMN] > _SMALL_TILE)
    ]


def _is_usual(candidate: Candidate) -> bool:
    config = candidate.config
    return _is_promising(
        candidate.atom, candidate.workload, config.schedule, config.tile, config.warps
    )


def _is_promising(
    atom: Atom, workload: Workload, schedule: str, tile: tuple[int, ...], warps: tuple[int, int]
) -> bool:
    """Whether every warpgroup that the rows allow has work, and scales are few."""
    if atom.issuer == WARP:
        return True
    if atom.uses_tensor_memory:
        return SCHEDULES[schedule].consumer_groups == 1
    rows = tile[ROW] // workload.accumulators[ROW]
    groups = SCHEDULES[schedule].consumer_groups
    fullest = min(MAX_CONSUMER_WARPS // groups, rows // atom.m * atom.warps)
    # A wide tile whose edges fall anywhere in a scale block has a scale for every few columns.
    columns = tile[COLUMN] // workload.accumulators[COLUMN]
    if any(s.outer > 1 and columns > 64 and columns % 16 for s in workload.rhs.scalings):
        return False
    down = math.gcd(fullest, rows // atom.m * atom.warps)
    return (warps[ROW], math.prod(warps)) == (down, fullest)


def _completed(candidate: Candidate, preset: Preset) -> Candidate:
    """Derives the fields that are not searched."""
    clusters = candidate.target.card.resident_clusters(candidate.cluster_size)
    return candidate.varied(
        preset.get("stages") or _stage_count(candidate),
        preset.get("raster") or _raster(candidate.config, clusters),
        candidate.config.cluster,
    )


def _stage_count(candidate: Candidate) -> int:
    """The most that fit, short of costing an SM one of the first two CTAs that it could hold."""
    wanted_ctas = min(2, candidate.resident_ctas(3))
    room = candidate.target.shared_bytes
    most = min(_DEEPEST[candidate.schedule.specialized], room // sum(candidate.operand_bytes))
    for stages in range(most, 1, -1):
        sizes = candidate.shared_sizes(stages)
        # Where nothing hides the epilogue, a second stage of it is worth the operands' fifth.
        is_starved = sizes[EPILOGUE] == candidate.consumer_warps * EPILOGUE_STAGE_BYTES
        is_starved &= stages > 4 and candidate.schedule.name == "cooperative"
        if (
            sum(sizes.values()) <= room
            and (sizes[SCALES] or not candidate.stageable_scales)
            and sum(candidate.tensor_columns(stages).values()) <= TENSOR_COLUMNS
            and not is_starved
            and candidate.resident_ctas(stages) >= wanted_ctas
        ):
            return stages
    return 1


def _raster(config: Config, clusters: int) -> int:
    """The raster group's height at which tiles in flight cover a square, and so read least."""
    height = config.tile[ROW] * config.cluster[ROW]
    width = config.tile[COLUMN] * config.cluster[COLUMN]
    return 1 << max(0, round(math.log2(max(1, clusters) * width / height) / 2))
