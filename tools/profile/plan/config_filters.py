"""Turns tile, cluster and stage filters into the legal configs that satisfy them, best first."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from typing import Any

from gemmc.dialect.hardware.atoms import ATOMS, atoms_of
from gemmc.dialect.hardware.targets import TARGETS, Target
from gemmc.dialect.plan.config import Config, Preset
from gemmc.dialect.plan.workload import Sizes
from gemmc.frontend.cache import tuning_store
from gemmc.frontend.cache.tuning_store import TuningKey
from gemmc.frontend.jit.problem_lists import typical_sizes
from gemmc.passes.planning import Ranked
from gemmc.passes.planning.legality import MAX_RASTER
from gemmc.passes.planning.recipe import can_compute
from gemmc.runtime.errors import Error
from gemmc.tools.profile.cli.options import Options
from gemmc.tools.profile.cli.sweep_flags import GROUPED, Point
from gemmc.tools.profile.cli.values import NoKernel, warn
from gemmc.tools.profile.plan.kernel_names import (
    atom_of,
    capability,
    joint_tile,
    kernel_name,
    matches,
    oriented,
)
from gemmc.tools.profile.plan.problems import Subject
from gemmc.tools.profile.plan.sweep import merged
from gemmc.tools.profile.worker import DeviceInfo

# Each config field that is a shape, and the arguments that give its extents.
_SHAPES = {
    "tile": ("cta_m", "cta_n", "cta_k"),
    "cluster": ("cluster_m", "cluster_n"),
    "warps": ("warps_m", "warps_n"),
}
# How many of the best usual shapes lend their other extents to a shape that is given in part.
_COMPLETIONS = 12


@dataclass(frozen=True)
class FilteredConfigs:
    """The configs that pass the filters, best first.

    It `is_narrowed` if they left out configs that a call from Python might choose.
    """

    tuning_key: TuningKey
    entries: list[Ranked]
    presets: list[Preset]
    is_narrowed: bool
    reason: str


def choose_target(point: Point, stated: str, local: str) -> Target:
    """The device's own target, unless a flag, the function or a kernel's name has another."""
    wanted = stated or (_target_named(point, local) if "cc" in point else "")
    newest = capability(TARGETS[wanted or local])
    low, high = point.get("min_cc", 0), point.get("max_cc", newest)
    portable = [name for name in reversed(TARGETS) if not name.endswith("a")]
    for target in map(TARGETS.__getitem__, [wanted] if wanted else [local, *portable]):
        if low <= capability(target) <= min(high, newest):
            return target
    raise NoKernel(f"the target is {wanted or f'at most {local}'}, outside min_cc and max_cc")


def _target_named(point: Point, local: str) -> str:
    """A whole name for sm_100 serves sm_103 too, as CUTLASS's kernel does; so for sm_120."""
    named, own = point["cc"], capability(TARGETS[local])
    is_kin = local.endswith("a") and named == own - own % 10 and "pattern" not in point
    return local if is_kin else target_numbered(named)


def target_numbered(number: int) -> str:
    for target in TARGETS.values():
        if capability(target) == number:
            return target.name
    raise NoKernel(f"there is no target sm_{number}; the targets are {', '.join(TARGETS)}")


def kernel_arguments(config: Config) -> dict[str, int]:
    """A config as the report's columns. All but the instruction lie as the caller's M and N do."""
    atom = atom_of(config)
    # An instruction that sums in tensor memory spans the tile, whichever warps finish it.
    columns = config.tile[1] // (1 if atom.uses_tensor_memory else config.warps[1])
    found = {"cluster_k": 1, "warps_k": 1, "stages": config.stages, "ctas": atom.ctas}
    for field, names in _SHAPES.items():
        shape = joint_tile(config) if field == "tile" else getattr(config, field)
        found |= zip(names, oriented(shape, config.swap_ab), strict=True)
    shape = atom.m * atom.ctas, min(columns, atom.widths[-1]), atom.k
    return found | dict(zip(("inst_m", "inst_n", "inst_k"), shape, strict=True))


def select(
    subject: Subject, target: Target, point: Point, options: Options, device: DeviceInfo
) -> FilteredConfigs:
    own = subject.source.preset | (options.config or {})
    max_sms = options.sm_count or subject.source.max_sms
    if subject.operation == GROUPED:
        own = merged(own, {"split_k": 1})  # Its problems have no counters for split sums.
    sizes, card = _typical(subject.shapes), device.card_for(target)
    tuning_key = TuningKey(subject.workload, sizes, target.name, own, max_sms, card)
    search = _Search(tuning_key, point)
    bases = _with_atoms(merged(own, _scalar_fields(point)), point, subject, target)
    presets = [preset for base in bases for preset in _presets(point, base, target)]
    entries = [entry for preset in presets for entry in search.satisfying(preset)]
    if not entries:
        raise NoKernel(search.why_not())
    entries = _named(sorted(entries, key=lambda e: e.cycles), subject, target, point, options)
    is_narrowed = presets != [own] or len(entries) < search.seen
    if is_narrowed:
        return FilteredConfigs(
            tuning_key, entries, presets, True, "the least cost within the filters"
        )
    first, reason = _as_python_would(tuning_key, device.name, subject.source.batch_invariant)
    entries = [e for e in entries if e.config == first] or search.ranked(first.to_dict())
    entries += [entry for entry in search.ranked(own) if entry.config != first]
    return FilteredConfigs(tuning_key, entries, presets, False, reason)


def _typical(shapes: Sequence[Sizes]) -> Sizes:
    works = [math.prod(astuple(each)) for each in shapes]
    deepest = max(range(len(shapes)), key=lambda index: shapes[index].k)
    return typical_sizes(works, deepest, shapes.__getitem__)


def _as_python_would(tuning_key: TuningKey, gpu: str, batch_invariant: bool) -> tuple[Config, str]:
    if not batch_invariant and (winner := tuning_key.tuned(lambda: gpu)):
        return winner, f"it won a search, says {tuning_store.path()}"
    planned = tuning_key.planned(tuning_key.preset, batch_invariant)
    if batch_invariant:
        return planned, "the least cost that batch_invariant allows"
    return planned, "the least cost over all M that share a kernel with this one"


class _Search:
    def __init__(self, tuning_key: TuningKey, point: Point) -> None:
        self._tuning_key = tuning_key
        self._point = point
        self._reasons: list[str] = []
        self._nearest: Config | None = None
        self.seen = 0

    def ranked(self, preset: Preset) -> list[Ranked]:
        try:
            return self._tuning_key.ranked(preset)
        except Error as error:
            self._reasons.append(str(error))
            return []

    def satisfying(self, preset: Preset) -> list[Ranked]:
        usual = self.ranked(preset)
        self.seen += len(usual)
        self._nearest = self._nearest or next((entry.config for entry in usual), None)
        if found := self._accepted(usual):
            return found
        completions = [tuple(self._completed(entry.config).items()) for entry in usual]
        return [
            entry
            for fields in list(dict.fromkeys(filter(None, completions)))[:_COMPLETIONS]
            for entry in self._accepted(self.ranked(preset | dict(fields)))
        ]

    def why_not(self) -> str:
        if self._nearest is None or self._reasons:
            return self._reasons[0]
        unmet = self._unmet(self._nearest)
        best = " ".join(f"{name}={value}" for name, value in unmet.items())
        wanted = " ".join(f"{name}={self._point[name]}" for name in unmet)
        return f"no legal config has {wanted}; the best one has {best}"

    def _accepted(self, entries: list[Ranked]) -> list[Ranked]:
        return [entry for entry in entries if not self._unmet(entry.config)]

    def _unmet(self, config: Config) -> dict[str, int]:
        has = kernel_arguments(config)
        return {name: value for name, value in has.items() if self._point.get(name, value) != value}

    def _completed(self, config: Config) -> dict[str, Any]:
        """The shapes that are given in part, with the rest of their extents from `config`."""
        has = kernel_arguments(config) | self._point
        return {
            field: _shape(field, has, config.swap_ab, atom_of(config).ctas)
            for field, names in _SHAPES.items()
            if 0 < len(self._point.keys() & names) < len(names)
        }


def _shape(field: str, point: Point, swapped: bool, ctas: int) -> tuple[int, ...]:
    """A config's field. Its tile is one CTA's part of that which `ctas` multiply together."""
    rows, *others = oriented([point[name] for name in _SHAPES[field]], swapped)
    return (max(rows // ctas, 1) if field == "tile" else rows, *others)


def _scalar_fields(point: Point) -> Preset:
    fields = ("atom", "stages", "schedule", "split_k", "swap_ab", "raster")
    preset = {field: point[field] for field in fields if field in point}
    families = {atom.m * atom.ctas: atom.family for atom in ATOMS}
    if family := families.get(point.get("inst_m", 0)):
        preset.setdefault("atom", family)
    order, group = point.get("raster_order", "heuristic"), point.get("swizzle_size")
    if order != "heuristic":
        preset = merged(preset, {"swap_ab": False})
    if order == "along_m":
        if group not in (None, 1):
            warn("tiles that run along M take whole columns, so --swizzle_size is not used")
        return merged(preset, {"raster": MAX_RASTER})
    if order == "along_n" or (group and "raster" not in preset):
        return merged(preset, {"raster": group or preset.get("raster", 1)})
    return preset


def _with_atoms(base: Preset, point: Point, subject: Subject, target: Target) -> list[Preset]:
    """`1sm` and `2sm` narrow a family, so that a refusal speaks of the instruction meant."""
    names = dict.fromkeys(
        atom.name
        for atom in atoms_of(target)
        if (atom.family, atom.ctas) == (base.get("atom"), point.get("ctas"))
        and can_compute(atom, subject.workload)
    )
    return [base | {"atom": name} for name in names] or [base]


def _presets(point: Point, base: Preset, target: Target) -> Iterator[Preset]:
    """A filter is about the caller's M and N, which either orientation of a kernel may serve."""
    if not any(point.keys() & names for names in _SHAPES.values()):
        yield base
        return
    has_tile = point.keys() >= set(_SHAPES["tile"])
    counts = sorted({atom.ctas for atom in atoms_of(target)})
    for ctas, swapped in itertools.product(
        [point["ctas"]] if "ctas" in point else counts if has_tile else [1],
        [base["swap_ab"]] if "swap_ab" in base else [False, True],
    ):
        shapes = {
            field: _shape(field, point, swapped, ctas)
            for field, names in _SHAPES.items()
            if point.keys() >= set(names)
        }
        yield shapes | base | {"swap_ab": swapped}


def _named(
    entries: list[Ranked], subject: Subject, target: Target, point: Point, options: Options
) -> list[Ranked]:
    if "pattern" not in point and not options.ignore_kernels:
        return entries
    names = {entry: kernel_name(subject, target, entry.config) for entry in entries}
    matching = [entry for entry in names if matches(point.get("pattern", ""), names[entry])]
    if not matching:
        raise NoKernel(f"no name matches; the best kernel is {names[entries[0]]}")
    ignored = options.ignore_kernels
    kept = [entry for entry in matching if not any(matches(p, names[entry]) for p in ignored)]
    if not kept:
        raise Ignored(f"--ignore-kernels leaves out every kernel, such as {names[matching[0]]}")
    return kept


class Ignored(NoKernel):
    """The user asked for this gap in the sweep."""
