"""Takes the legal config of least cost, from the few that serve a layer at every M.

Under `batch_invariant` it first fixes the fields that decide the order of a row's sum.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from gemmc.dialect.hardware.layouts import CELL_BYTES
from gemmc.dialect.hardware.targets import Target
from gemmc.dialect.plan.config import Config, Preset
from gemmc.dialect.plan.workload import BATCH, DEFAULT_ALIGN, Access, K, M, N, Sizes, Workload
from gemmc.dialect.rules.axes import count_blocks
from gemmc.passes.planning.analytic import Array
from gemmc.passes.planning.candidate import Candidate
from gemmc.passes.planning.cost import CostModel
from gemmc.passes.planning.search import cost_model
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.errors import Error

MAX_KERNELS = 32
# The last M of each class. Any larger M is in the last. While there are few tiles, one step of
# their width costs several percent, so classes are as fine as widths.
_CLASSES: tuple[int, ...] = (*range(8, 1024, 8), *range(1024, 2048, 16), *range(2048, 4096, 32))
_CLASSES += (*range(4096, 16384, 128), *(2**power for power in range(14, 21)))
# A layer's kernels are chosen for these classes: 20 of each octave, then 6, then 1. They are evenly
# spaced in their logarithm, as round numbers would favour the tiles that divide them.
_POWERS = (*np.arange(12 * 20) / 20, *np.arange(12 * 6, 14 * 6) / 6, *range(14, 21))
_SAMPLE = sorted({_CLASSES[bisect.bisect_left(_CLASSES, round(2**power))] for power in _POWERS})
# Batches tend to be powers of two, so those count for more.
_WEIGHTS = np.array([4 if m.bit_count() == 1 and m <= 2**14 else 1 for m in _SAMPLE], np.float32)
# Losses count to this power, so that no class falls far behind.
_FAIRNESS = 8
# A layer's kernels are chosen among those that come this near to the best for some class.
_FINALISTS = 1.03
# A further kernel must take this much off the losses, which is what 2% is for one class.
_LEAST_GAIN = 1.02**_FAIRNESS - 1
_ORDERING_FIELDS = ("atom", "tile", "warps", "schedule", "swap_ab")
# Where one tile must serve every M, it is chosen for these.
_INVARIANT_ROWS = (16, 256, 4096)
# And for an epilogue of this cost, which keeps the tile's registers for a heavy one.
_ANY_EPILOGUE = 20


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
        return self.configs[self.choices[_class_number(m)]]

    def nearest_first(self, m: int) -> list[Config]:
        distances = np.abs(np.log(np.divide(_CLASSES, row_class(m))))
        numbers = dict.fromkeys(self.choices[at] for at in distances.argsort(kind="stable"))
        return [self.configs[number] for number in numbers]


def _class_number(m: int) -> int:
    return bisect.bisect_left(_CLASSES, m, 0, len(_CLASSES) - 1)


def row_class(m: int) -> int:
    """The largest M that is sure to share a config. A config depends on M only through it."""
    if m > _CLASSES[-1]:
        return 1 << (m - 1).bit_length()
    return _CLASSES[_class_number(m)]


def row_octave(m: int) -> int:
    """The power of two that its class rounds up to."""
    return 1 << (row_class(m) - 1).bit_length()


def best_candidate(
    workload: Workload,
    sizes: Sizes,
    target: Target,
    preset: Preset,
    batch_invariant: bool = False,
) -> Candidate:
    """The best candidate that keeps every field of `preset`. Raises if there is none."""
    model = _model(workload, sizes, target, preset, batch_invariant)
    if len(model.candidates) == len(model.splits) == 1:
        return model.candidates[0]
    if not is_layer(workload, sizes):
        rows = sizes.n if workload.symmetry else row_octave(sizes.m)
        return _candidate(model, model.estimate(sizes, [rows]).cycles.argmin())
    choices = _for_every_class(model, replace(sizes, m=0))
    return _candidate(model, choices[_class_number(sizes.m)])


def plan_layer(
    workload: Workload, sizes: Sizes, target: Target, preset: Preset, batch_invariant: bool = False
) -> LayerPlan:
    """What `best_candidate` gives for each class of M, if the problem `is_layer`."""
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
        config = replace(candidate.config, split_k=model.splits[split])
        needs = candidate.shared_bytes(), candidate.needed_registers
        entries.append(
            Ranked(config, float(cycles[index]), *needs, float(estimates.waves[0, number]))
        )
    return entries


def _model(
    workload: Workload, sizes: Sizes, target: Target, preset: Preset, batch_invariant: bool
) -> CostModel:
    if batch_invariant:
        workload = _at_any_pitch(workload)
        preset = _invariant_preset(workload, replace(sizes, m=0, batch=1), target, preset)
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
    cycles = model.narrowed(numbers).estimate(sizes, _typical_rows(model, _CLASSES)).cycles
    cycles[:, ~model.codes[codes]] = np.inf
    kernels, splits = np.divmod(cycles.reshape(len(cycles), -1).argmin(axis=1), len(model.splits))
    return numbers[kernels] * len(model.splits) + splits


def _layer_kernels(model: CostModel, sizes: Sizes) -> Array:
    """Picks the kernel that helps most until none helps enough, and then picks each anew."""
    cycles = model.estimate(sizes, _typical_rows(model, _SAMPLE)).cycles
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


def _at_any_pitch(workload: Workload) -> Workload:
    """The workload without the alignments that M decides, as they must not decide the config."""

    def loosened(access: Access) -> Access:
        is_pitched = access.contiguous_axis == M
        return replace(access, align=DTYPES[access.dtype].bytes) if is_pitched else access

    inputs, results = (tuple(map(loosened, each)) for each in (workload.inputs, workload.results))
    # Scales take the most resources where they can be staged.
    runs: dict[str, Any] = {"scales_run": CELL_BYTES, "zeros_run": CELL_BYTES}
    scalings = tuple(replace(each, **runs) for each in workload.lhs.scalings)
    lhs = replace(loosened(workload.lhs), scalings=scalings)
    contractions = tuple(replace(each, lhs=lhs) for each in workload.contractions)
    return replace(workload, contractions=contractions, inputs=inputs, results=results)


def _invariant_preset(workload: Workload, layer: Sizes, target: Target, preset: Preset) -> Preset:
    """`preset`, and what else must stay the same whatever the number of rows."""
    # Where K is cut depends on the number of tiles, and so on M.
    if (split := preset.get("split_k", 1)) != 1:
        raise Error(f"batch_invariant sums each row in one order, so split_k is 1; got {split!r}")
    preset = preset | {"split_k": 1}

    def model_of(each: Workload, fields: Preset) -> CostModel:
        return cost_model(each, layer.k, target, fields)

    own = model_of(workload, preset)
    # A preset may be legal only for the layout at hand.
    common = own
    with suppress(Error):
        common = model_of(_as_one_row_shows(workload, layer), preset)
    if (atom := _sole_atom(own)) and atom == _sole_atom(common):
        return preset
    for model in (common, own):
        for number in _ranking(model, layer):
            config = model.candidates[number].config
            fields = preset | {field: getattr(config, field) for field in _ORDERING_FIELDS}
            with suppress(Error):
                model_of(workload, fields)
                return fields
    raise AssertionError("a workload's own candidates are legal")


def _as_one_row_shows(workload: Workload, layer: Sizes) -> Workload:
    """The workload without what one row cannot show, and so may differ between two calls.

    A (1, N) input may be a bias or a residual, and one row lies in either stride order.
    """

    def dense(access: Access) -> Access:
        if M not in access.axes:
            return access
        axes = tuple(axis for axis in (BATCH, M, N, K) if axis in access.axes)
        blocks = tuple(map(access.block_along, axes))
        length = 1 if axes[-1] == M else count_blocks(getattr(layer, axes[-1]), blocks[-1])
        align = math.gcd(DEFAULT_ALIGN, math.ceil(length * DTYPES[access.dtype].bits / 8))
        return replace(access, axes=axes, blocks=blocks, align=align)

    def unbatched(access: Access) -> Access:
        start = int(access.axes[:1] == (BATCH,) and workload.tiles.are_uniform)
        return replace(access, axes=access.axes[start:], blocks=access.blocks[start:])

    return replace(
        workload,
        contractions=tuple(
            replace(each, lhs=dense(unbatched(each.lhs)), rhs=unbatched(each.rhs))
            for each in workload.contractions
        ),
        inputs=(),
        results=tuple(dense(unbatched(result)) for result in workload.results),
        epilogue_cost=_ANY_EPILOGUE,
    )


@lru_cache(maxsize=64)
def _sole_atom(model: CostModel) -> str | None:
    """The instruction, if one adds all of K in order whatever the tile, and nothing else sums."""
    workload = model.candidates[0].workload
    names = {each.atom.name for each in model.candidates}
    sums_otherwise = (
        any(operand.scalings for operand in workload.operands)
        or any(reshape.kind == "reduce" for reshape in workload.reshapes)
        or any(each.recipe.promotes for each in model.candidates)
    )
    return None if sums_otherwise or len(names) > 1 else names.pop()


def _ranking(model: CostModel, layer: Sizes) -> list[int]:
    cycles = model.estimate(layer, _INVARIANT_ROWS).cycles
    return list(np.log(cycles).sum(axis=0).ravel().argsort(kind="stable"))
