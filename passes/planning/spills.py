"""Guesses whether ptxas will spill. That takes more registers than a config needs to be legal."""

from __future__ import annotations

import math

from gemmc.dialect.hardware.layouts import CHUNK_BYTES
from gemmc.dialect.hardware.targets import WARP_SIZE
from gemmc.dialect.plan.workload import M, N
from gemmc.passes.planning.candidate import Candidate
from gemmc.passes.planning.epilogue_cost import density
from gemmc.passes.planning.step_cost import chain_cost
from gemmc.runtime.dtypes import DTYPES

SPLIT_REGISTERS = 8


def spare_in_loop(candidate: Candidate) -> float:
    recipe, depth = candidate.recipe, candidate.config.tile[2]
    # ptxas converts a batch of integer sums ahead of adding them.
    extra = 24.0 if recipe.promotes and candidate.atom.accumulator == "i32" else 0.0
    for side, size in enumerate(candidate.operand_bytes):
        path = recipe.paths[side]
        if not candidate.schedule.specialized:
            # Each copy keeps its address.
            copies = size / min(path.access.align, CHUNK_BYTES) / (candidate.tile_warps * WARP_SIZE)
            extra += 2 * min(copies, 16)
        if chain_cost(path) and not candidate.atom.asynchronous:
            extra += candidate.operand_elements(side, recipe.slice) * (1 + path.access.has_zeros)
    extra += candidate.scale_registers * (depth // recipe.span - 1)
    return candidate.available_registers - candidate.needed_registers - extra


def combining_fits(candidate: Candidate, spare: float) -> bool:
    """It needs room beside the accumulators, as do scales and the addresses of copies."""
    most = 128 if candidate.schedule.specialized and not candidate.scale_loads else 64
    return spare >= SPLIT_REGISTERS and candidate.accumulator_registers <= most


def epilogue_fits(candidate: Candidate) -> bool:
    """The first subtile's inputs and temporaries must fit beside the whole accumulator."""
    workload = candidate.workload
    inputs = sum(
        16 if M in access.axes and N in access.axes else 4 * DTYPES[access.dtype].bytes
        for access in workload.inputs
    )
    needed = (
        32
        + inputs
        + 16 * max(0, math.ceil(sum(map(density, workload.results))) - 1)
        + 32 * (workload.epilogue_cost > 16 or any(r.kind == "reduce" for r in workload.reshapes))
    )
    return candidate.available_registers - candidate.accumulator_registers >= min(needed, 80)
