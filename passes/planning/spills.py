"""Guesses where ptxas would spill. Such a candidate is legal, but only a last resort."""

from __future__ import annotations

import math

from gemmc.dialect.hardware.atoms import A
from gemmc.dialect.hardware.layouts import (
    CELL_BYTES,
    COLUMN,
    ROW,
    WORD_BYTES,
)
from gemmc.dialect.hardware.targets import WARP_SIZE
from gemmc.dialect.plan.workload import M, N
from gemmc.passes.planning.candidate import Candidate
from gemmc.passes.planning.element_costs import chain_cost, density
from gemmc.runtime.dtypes import DTYPES

# With more scales to gather for a k-tile, one at a time, ptxas spilled.
_MOST_GATHERED = 264
# So it did with more copies of a narrowed operand's scales, for several accumulator slices.
_MOST_SLICED_COPIES = 12


def spare_in_loop(candidate: Candidate) -> float:
    """A guess at the registers that ptxas has left. It needs more than legality asks for."""
    recipe, depth = candidate.recipe, candidate.config.tile[2]
    # ptxas converts a batch of integer sums ahead of adding them.
    extra = 24.0 if recipe.promotes and candidate.atom.accumulator == "i32" else 0.0
    for side, size in enumerate(candidate.operand_bytes):
        path = recipe.paths[side]
        if not candidate.schedule.specialized:
            # Each copy keeps its address.
            copies = size / min(path.access.align, CELL_BYTES) / (candidate.tile_warps * WARP_SIZE)
            extra += 2 * min(copies, 16)
        if chain_cost(path) and not candidate.atom.asynchronous:
            extra += candidate.operand_elements(side, recipe.slice) * (1 + path.access.has_zeros)
    if recipe.paths[A].narrowed and candidate.atom.asynchronous:
        # The next k-tile's first slice comes early, and accumulators side by side share all spans.
        held = recipe.slice + (depth - recipe.span) * (candidate.cuts[COLUMN] > 1)
        extra += candidate.operand_elements(A, held) / WORD_BYTES
    if candidate.schedule.specialized and candidate.scale_loads and not candidate.stageable_scales:
        # The consumers keep the scales' addresses, in the registers that the producer saves.
        extra += 8 + sum(4 * load.repeats for load in candidate.scale_loads if load.is_zeros)
    extra += candidate.scale_registers * (depth // recipe.span - 1)
    return candidate.available_registers - candidate.needed_registers - extra


def scales_fit(candidate: Candidate) -> bool:
    """Whether they pass through the pipeline, and the producer has registers to gather them."""
    gathered = (load for load in candidate.staged_scales if load.width == WORD_BYTES)
    words = sum(load.bytes * load.repeats for load in gathered) // WORD_BYTES
    copies = sum(load.repeats for load in candidate.staged_scales if load.side == A)
    is_sliced = candidate.recipe.paths[A].narrowed and candidate.accumulator_slices[ROW] > 1
    if is_sliced and copies > _MOST_SLICED_COPIES:
        return False
    return candidate.stageable_scales == candidate.staged_scales and words <= _MOST_GATHERED


def splitk_fits(candidate: Candidate, spare: float) -> bool:
    """Whether the reduction has room beside the accumulators, scales and copies' addresses."""
    most = 128 if candidate.schedule.specialized and not candidate.scale_loads else 64
    return (
        spare >= candidate.target.rates.split_registers and candidate.accumulator_registers <= most
    )


def epilogue_fits(candidate: Candidate) -> bool:
    """Whether the first subtile's inputs and temporaries fit beside the whole accumulator."""
    workload = candidate.workload
    inputs = sum(
        16 if M in access.axes and N in access.axes else 4 * DTYPES[access.dtype].bytes
        for access in workload.inputs
    )
    exchanges = [reshape for reshape in workload.reshapes if reshape.kind == "exchange"]
    needed = (
        32
        + inputs
        + 16 * max(0, math.ceil(sum(map(density, workload.results))) - 1)
        + 32 * (workload.epilogue_cost > 16 or bool(candidate.reductions))
        + 32 * bool(exchanges)
    )
    spare = candidate.available_registers - candidate.accumulator_registers
    if candidate.atom.uses_tensor_memory and any(x.dtype == "i64" for x in workload.results):
        # With less room than this, ptxas spilled as it widened and summed rows.
        return spare >= candidate.accumulator_registers
    if any(each.after[ROW] > 1 or candidate.reducing_warps(each) > 1 for each in exchanges):
        # With less room than this, ptxas spilled where heads run down the rows or across warps.
        return spare >= 80 + candidate.accumulator_registers // 2
    return spare >= min(needed, 80)
