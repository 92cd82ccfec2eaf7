"""What one tile of a candidate costs, whatever the problem's sizes. Times are in clock cycles."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from gemmc.dialect.hardware.layouts import CELL_BYTES, COLUMN, LINE_BYTES, ROW
from gemmc.dialect.hardware.targets import WARP_SIZE
from gemmc.dialect.plan.workload import M, N
from gemmc.passes.planning.candidate import Candidate
from gemmc.passes.planning.epilogue_cost import (
    density,
    epilogue_cycles,
    partial_bytes,
    split_store_cycles,
)
from gemmc.passes.planning.mainloop_cost import chain_cost, k_tile_cycles, k_tile_power
from gemmc.runtime.dtypes import DTYPES

# The factor on the cost of what is only a last resort, such as a kernel that spills.
AVOIDED = 100
_SPLIT_REGISTERS = 8


class TileCost(NamedTuple):
    """A candidate's numbers, or an array of each for many. M and N are the caller's."""

    # A cluster's extents, its CTAs, an SM's CTAs, and a CTA's consumer groups.
    m: Any
    n: Any
    k: Any
    cluster: Any
    ctas: Any
    consumer_groups: Any
    swapped: Any
    raster: Any
    # Whether warps skip the rows past a group's end.
    may_rest: Any
    # One k-tile: its time alone on an SM and among other tiles, and the power that it takes there.
    k_tile: Any
    k_tile_among_others: Any
    power: Any
    # Of each operand: a k-tile's rows, what they count for in L2, and the CTAs that share them.
    m_rows: Any
    n_rows: Any
    m_bytes: Any
    n_bytes: Any
    m_multicast: Any
    n_multicast: Any
    # The epilogue, what rows that start inside sectors add to it, and its reductions' bytes.
    epilogue: Any
    split_stores: Any
    partial_bytes: Any
    # See `Splitting`.
    may_split: Any
    sum_bytes: Any
    most_slices: Any
    overhead_k_tiles: Any


def tile_cost(candidate: Candidate) -> TileCost:
    config, splitting = candidate.config, candidate.splitting
    order = slice(None, None, -1 if config.swap_ab else 1)
    covered = [candidate.footprint[dim] * candidate.workload.operands[dim].parts for dim in (0, 1)]
    m, n = [covered[dim] * config.cluster[dim] for dim in (ROW, COLUMN)][order]
    operands = list(zip(candidate.operand_bytes, candidate.stage_layouts, strict=True))[order]
    # Each row of a panel is a request, and a narrow one wastes part of it.
    m_rows, n_rows = (size / layout.swizzle for size, layout in operands)
    m_bytes, n_bytes = (size * (LINE_BYTES / layout.swizzle) ** 0.5 for size, layout in operands)
    n_multicast, m_multicast = list(config.cluster)[order]
    ctas, spare = candidate.resident_ctas(), _spare_in_loop(candidate)
    penalty = AVOIDED if spare < 0 or candidate.stageable_scales != candidate.staged_scales else 1
    k_tile = k_tile_cycles(candidate, 1)
    return TileCost(
        *(m, n, config.tile[2], candidate.cluster_size, ctas, candidate.schedule.consumer_groups),
        *(config.swap_ab, config.raster),
        may_rest=candidate.schedule.specialized
        and candidate.workload.tiles.unaligned_axis == M
        and config.warps[ROW] > candidate.atom.warps,
        k_tile=k_tile * penalty,
        k_tile_among_others=(k_tile_cycles(candidate, ctas) if ctas > 1 else k_tile) * penalty,
        power=k_tile_power(candidate),
        m_rows=m_rows,
        n_rows=n_rows,
        m_bytes=m_bytes,
        n_bytes=n_bytes,
        m_multicast=m_multicast,
        n_multicast=n_multicast,
        epilogue=epilogue_cycles(candidate) * (1 if _epilogue_fits(candidate) else AVOIDED),
        split_stores=split_store_cycles(candidate),
        partial_bytes=partial_bytes(candidate),
        may_split=_splitk_fits(candidate, spare),
        sum_bytes=splitting.sum_bytes,
        most_slices=splitting.most_slices,
        overhead_k_tiles=splitting.overhead_k_tiles,
    )


def _spare_in_loop(candidate: Candidate) -> float:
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
    if candidate.schedule.specialized and candidate.scale_loads and not candidate.stageable_scales:
        # The consumers keep the scales' addresses, in the registers that the producer saves.
        extra += 8
    extra += candidate.scale_registers * (depth // recipe.span - 1)
    return candidate.available_registers - candidate.needed_registers - extra


def _splitk_fits(candidate: Candidate, spare: float) -> bool:
    """Whether the reduction has room beside the accumulators, scales and copies' addresses."""
    most = 128 if candidate.schedule.specialized and not candidate.scale_loads else 64
    return spare >= _SPLIT_REGISTERS and candidate.accumulator_registers <= most


def _epilogue_fits(candidate: Candidate) -> bool:
    """Whether the first subtile's inputs and temporaries fit beside the whole accumulator."""
    workload = candidate.workload
    inputs = sum(
        16 if M in access.axes and N in access.axes else 4 * DTYPES[access.dtype].bytes
        for access in workload.inputs
    )
    needed = (
        32
        + inputs
        + 16 * max(0, math.ceil(sum(map(density, workload.results))) - 1)
        + 32 * (workload.epilogue_cost > 16 or bool(candidate.reductions))
    )
    return candidate.available_registers - candidate.accumulator_registers >= min(needed, 80)
