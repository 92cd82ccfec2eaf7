"""What the learned correction sees of a kernel at some sizes.

No feature is a size of the problem. They are ratios and counts that the analytic model works out,
so that what is learned on some layers and cards holds for others. Rows and columns are the
kernel's own, after any swap.
"""

from __future__ import annotations

import math
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from gemmc.dialect.hardware.layouts import COLUMN, LINE_BYTES, ROW
from gemmc.dialect.hardware.targets import Target
from gemmc.dialect.plan.kernel_plan import EPILOGUE
from gemmc.dialect.plan.workload import K, N, Sizes, Workload
from gemmc.passes.planning import analytic
from gemmc.passes.planning.analytic import Array, Estimate, Limits
from gemmc.passes.planning.candidate import Candidate
from gemmc.passes.planning.resources import EPILOGUE_STAGE_BYTES, SUBTILE_COLUMNS
from gemmc.runtime.dtypes import DTYPES

# Rows whose pitch is a multiple of a larger power of two fall on the same banks no more often.
_ALIASING_PITCH = 2**14


class Traits(NamedTuple):
    """The features of a candidate, whatever the sizes. Counts are given by their logarithms."""

    tile_rows: float
    tile_columns: float
    stage_bytes: float
    stages: float
    cluster_rows: float
    cluster_columns: float
    warps_down: float
    warps_across: float
    consumer_groups: float
    accumulator_slices: float
    is_asynchronous: float
    promotes: float
    converts_lhs: float
    is_sparse: float
    gathered_share: float
    lhs_is_k_major: float
    rhs_is_k_major: float
    rhs_swizzle: float
    scale_registers: float
    staged_scale_bytes: float
    spare_registers: float
    result_is_row_major: float
    narrow_subtiles: float
    narrowest_subtile: float
    epilogue_stages: float
    epilogue_cost: float
    epilogue_inputs: float


def traits_of(candidate: Candidate) -> Traits:
    config, workload, strip = candidate.config, candidate.workload, candidate.tiled.strip
    one_stage = candidate.consumer_warps * EPILOGUE_STAGE_BYTES
    gathered = compress(candidate.operand_bytes, (each.gathered for each in workload.operands))
    log = math.log2
    return Traits(
        tile_rows=log(config.tile[ROW]),
        tile_columns=log(config.tile[COLUMN]),
        stage_bytes=log(sum(candidate.operand_bytes)),
        stages=log(config.stages),
        cluster_rows=log(config.cluster[ROW]),
        cluster_columns=log(config.cluster[COLUMN]),
        warps_down=log(config.warps[ROW]),
        warps_across=log(config.warps[COLUMN]),
        consumer_groups=log(candidate.schedule.consumer_groups),
        accumulator_slices=log(candidate.parts),
        is_asynchronous=candidate.atom.asynchronous,
        promotes=candidate.recipe.promotes,
        converts_lhs=candidate.recipe.paths[0].in_registers,
        is_sparse=candidate.atom.sparse,
        gathered_share=sum(gathered) / sum(candidate.operand_bytes),
        lhs_is_k_major=workload.lhs.contiguous_axis == K,
        rhs_is_k_major=workload.rhs.contiguous_axis == K,
        rhs_swizzle=log(candidate.stage_layouts[1].swizzle),
        scale_registers=log(1 + candidate.scale_registers),
        staged_scale_bytes=log(1 + sum(x.bytes * x.repeats for x in candidate.staged_scales)),
        spare_registers=log(1 + candidate.available_registers - candidate.needed_registers),
        result_is_row_major=workload.results[0].contiguous_axis == N,
        narrow_subtiles=(strip % SUBTILE_COLUMNS).bit_count(),
        narrowest_subtile=log(math.gcd(strip, SUBTILE_COLUMNS)),
        epilogue_stages=log(candidate.shared_sizes()[EPILOGUE] / one_stage),
        epilogue_cost=log(1 + workload.epilogue_cost),
        epilogue_inputs=len(workload.inputs),
    )


class Setting(NamedTuple):
    """The features that follow from the sizes and the card too: an array of each."""

    cycles: Any
    # Shares of those cycles.
    in_mainloops: Any
    in_epilogues: Any
    in_splitk: Any
    # The share of the k-tiles that lie in the last wave, and of the SMs that work in it.
    in_last_wave: Any
    last_busy: Any
    work_tiles: Any
    k_tiles: Any
    k_slices: Any
    may_stream: Any
    streams: Any
    clusters_down: Any
    clusters_across: Any
    # The share of the tiles' rows and columns that lie inside the result.
    rows_used: Any
    columns_used: Any
    # Each operand's size over L2's, and its reads from L2 over those from DRAM.
    lhs_over_l2: Any
    rhs_over_l2: Any
    l2_over_dram: Any
    merged_share: Any
    epilogue_over_k_tile: Any
    pitch_alignment: Any
    is_ragged: Any
    dram_bytes_per_cycle: Any
    # Each of `Limits` as a share of a k-tile's time, in the waves that have most k-tiles.
    compute_limit: Any
    fill_limit: Any
    pair_dram_limit: Any
    dram_limit: Any
    l2_limit: Any
    power_limit: Any


NAMES = (*Traits._fields, *Setting._fields)


def setting_of(
    found: Estimate, workload: Workload, sizes: Sizes, m: Array, target: Target
) -> Array:
    """A row of features for each estimate."""
    tile, tiling, waves, traffic = found.tile, found.tiling, found.waves, found.traffic
    log = np.log2

    def oriented(along_m: Any, along_n: Any) -> Array:
        pair = np.array(np.broadcast_arrays(along_m, along_n))
        return np.where(tile.swapped, pair[::-1], pair)

    in_last_wave = waves.last_k_tiles / (waves.last_k_tiles + waves.full_k_tiles)
    limits = Limits(*np.where(in_last_wave >= 0.5, found.last_limits, found.full_limits))
    k_tile = analytic.slowest(limits)
    m_each = m / sizes.batch if workload.tiles.ragged_axis else m
    down, across = oriented(tiling.along_m, tiling.along_n)
    used = oriented(m_each / (tiling.along_m * tile.m), sizes.n / (tiling.along_n * tile.n))
    row_bytes = [sizes.k * DTYPES[each.dtype].bits / 8 for each in workload.operands]
    over_l2 = oriented(m_each * row_bytes[0], sizes.n * row_bytes[1]) / target.card.l2_bytes
    pitch = analytic.pitch_of(workload.rhs, sizes)
    setting = Setting(
        cycles=log(found.cycles),
        in_mainloops=found.mainloops / found.cycles,
        in_epilogues=found.epilogues / found.cycles,
        in_splitk=found.splitk / found.cycles,
        in_last_wave=in_last_wave,
        last_busy=waves.last_busy,
        work_tiles=log(waves.work_tiles),
        k_tiles=log(tiling.k_tiles),
        k_slices=log(waves.k_slices),
        may_stream=waves.may_stream,
        streams=waves.streams,
        clusters_down=log(down),
        clusters_across=log(across),
        rows_used=used[ROW],
        columns_used=used[COLUMN],
        lhs_over_l2=log(over_l2[0]),
        rhs_over_l2=log(over_l2[1]),
        l2_over_dram=log(traffic.l2_bytes / traffic.dram_bytes),
        merged_share=traffic.merged / traffic.l2_bytes,
        epilogue_over_k_tile=log(traffic.epilogue / k_tile),
        pitch_alignment=math.log2(math.gcd(pitch, _ALIASING_PITCH) / LINE_BYTES),
        is_ragged=bool(workload.tiles.ragged_axis),
        dram_bytes_per_cycle=math.log2(analytic.dram_bytes_per_cycle(target)),
        **{f"{name}_limit": limit / k_tile for name, limit in limits._asdict().items()},
    )
    return np.stack(np.broadcast_arrays(*setting), axis=1, dtype=np.float32)
