"""What one tile of a candidate costs, whatever the problem's sizes. Times are in clock cycles."""

from __future__ import annotations

from typing import Any, NamedTuple

from gemmc.dialect.hardware.layouts import COLUMN, LINE_BYTES, ROW
from gemmc.dialect.plan.workload import M
from gemmc.passes.planning import reshaping, spills
from gemmc.passes.planning.candidate import Candidate
from gemmc.passes.planning.epilogue_cost import epilogue_cycles, split_store_cycles
from gemmc.passes.planning.step_cost import step_cycles, step_power

# The factor on the cost of what is only a last resort, such as a kernel that spills.
AVOIDED = 100


class TileCost(NamedTuple):
    """Numbers, or an array of each for many candidates. M and N are the caller's, unswapped."""

    # A cluster's extents, its blocks, an SM's blocks, and a block's teams.
    m: Any
    n: Any
    k: Any
    cluster: Any
    blocks: Any
    teams: Any
    swapped: Any
    raster: Any
    # Whether warps skip the rows past a group's end.
    may_rest: Any
    # One k-tile: its time alone on an SM and among other tiles, and the power that it takes there.
    step: Any
    step_among_others: Any
    power: Any
    # Of each operand: that step's rows, what they count for in L2, and the blocks that share them.
    m_rows: Any
    n_rows: Any
    m_bytes: Any
    n_bytes: Any
    m_sharers: Any
    n_sharers: Any
    # The epilogue, what rows that start inside sectors add to it, and its reductions' bytes.
    epilogue: Any
    split_stores: Any
    partial_bytes: Any
    # See `Splitting`.
    may_split: Any
    sum_bytes: Any
    most_shares: Any
    overhead_steps: Any


def tile_cost(candidate: Candidate) -> TileCost:
    config, splitting = candidate.config, candidate.splitting
    order = slice(None, None, -1 if config.swap_ab else 1)
    covered = [
        candidate.footprint[dim] * x.parts for dim, x in enumerate(candidate.workload.operands)
    ]
    m, n = [covered[dim] * config.cluster[dim] for dim in (ROW, COLUMN)][order]
    operands = list(zip(candidate.operand_bytes, candidate.stage_layouts, strict=True))[order]
    # Each row of a panel is a request, and a narrow one wastes part of its slot.
    m_rows, n_rows = (size / layout.swizzle for size, layout in operands)
    m_bytes, n_bytes = (size * (LINE_BYTES / layout.swizzle) ** 0.5 for size, layout in operands)
    n_sharers, m_sharers = list(config.cluster)[order]
    blocks, spare = candidate.resident_blocks(), spills.spare_in_loop(candidate)
    penalty = AVOIDED if spare < 0 or candidate.stageable_scales != candidate.staged_scales else 1
    step = step_cycles(candidate, 1)
    return TileCost(
        *(m, n, config.tile[2], candidate.cluster_size, blocks, candidate.schedule.teams),
        *(config.swap_ab, config.raster),
        may_rest=candidate.schedule.specialized
        and candidate.workload.tiles.unaligned_axis == M
        and config.warps[ROW] > candidate.atom.warps,
        step=step * penalty,
        step_among_others=(step_cycles(candidate, blocks) if blocks > 1 else step) * penalty,
        power=step_power(candidate),
        m_rows=m_rows,
        n_rows=n_rows,
        m_bytes=m_bytes,
        n_bytes=n_bytes,
        m_sharers=m_sharers,
        n_sharers=n_sharers,
        epilogue=epilogue_cycles(candidate) * (1 if spills.epilogue_fits(candidate) else AVOIDED),
        split_stores=split_store_cycles(candidate),
        partial_bytes=reshaping.partial_bytes(candidate),
        may_split=spills.combining_fits(candidate, spare),
        sum_bytes=splitting.sum_bytes,
        most_shares=splitting.most_shares,
        overhead_steps=splitting.overhead_steps,
    )
