"""Under `batch_invariant`, fixes the fields that decide the order of a row's sum."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from gemmc.dialect.hardware.layouts import CELL_BYTES
from gemmc.dialect.hardware.targets import Target
from gemmc.dialect.plan.config import Preset
from gemmc.dialect.plan.workload import BATCH, DEFAULT_ALIGN, Access, K, M, N, Sizes, Workload
from gemmc.dialect.rules.axes import count_blocks
from gemmc.passes.planning.cost import CostModel
from gemmc.passes.planning.search import cost_model
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.errors import Error

_ORDERING_FIELDS = ("atom", "tile", "warps", "schedule", "swap_ab")
# Where one tile must serve every M, it is chosen for these.
_INVARIANT_ROWS = (16, 256, 4096)
# And for an epilogue of this cost, which keeps the tile's registers for a heavy one.
_ANY_EPILOGUE = 20


def at_any_pitch(workload: Workload) -> Workload:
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


def invariant_preset(workload: Workload, layer: Sizes, target: Target, preset: Preset) -> Preset:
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
