"""What one tile of a candidate costs, whatever the problem's sizes. Times are in clock cycles.

A k-tile's time is that on an SM whose operands arrive as fast as it asks for them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import Any, NamedTuple

from gemmc.dialect.hardware.atoms import SHARED, A, B
from gemmc.dialect.hardware.copy_kinds import PLAIN, coverage
from gemmc.dialect.hardware.layouts import (
    COLUMN,
    LINE_BYTES,
    ROW,
    RegisterLayout,
)
from gemmc.dialect.hardware.targets import WARP_SIZE, WARPGROUP_WARPS
from gemmc.dialect.plan.workload import WHOLE, Access, N, Reshape
from gemmc.passes.planning.candidate import Candidate
from gemmc.passes.planning.element_costs import chain_cost, density
from gemmc.passes.planning.resources import SUBTILE_COLUMNS
from gemmc.passes.planning.spills import epilogue_fits, scales_fit, spare_in_loop, splitk_fits
from gemmc.runtime.dtypes import DTYPES

# The factor on the cost of what is only a last resort, such as a kernel that spills.
AVOIDED = 100
WARP_SCHEDULERS, WIDEST_MMA = 4, 256
_OF_A_CTA = attrgetter(
    "atom", "tile", "warps", "stages", "schedule", "split_k", "swap_ab", "triangle"
)


class TileCost(NamedTuple):
    """A candidate's numbers, or an array of each for many. M and N are the caller's."""

    # A cluster's extents, its CTAs, an SM's CTAs, and a CTA's consumer groups.
    m: Any
    n: Any
    k: Any
    cluster: Any
    ctas: Any
    consumer_groups: Any
    # The clusters that the card has SMs for.
    clusters: Any
    swapped: Any
    raster: Any
    triangle: Any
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
    # Whether the MMAs go on during an epilogue, on the same consumer group's next tile.
    overlaps: Any
    # The epilogue, what rows that start inside sectors add to it, and its reductions' bytes.
    epilogue: Any
    split_stores: Any
    partial_bytes: Any
    # What a later launch takes for each tile's partial results, to total them along M and along N.
    m_totals: Any
    n_totals: Any
    # See `Splitting`.
    may_split: Any
    sum_bytes: Any
    most_slices: Any
    overhead_k_tiles: Any


def tile_costs(candidates: Iterable[Candidate]) -> Iterator[TileCost]:
    """Neighbours often differ only in their clusters, and then share most of the work."""
    for _, (first, *others) in itertools.groupby(candidates, lambda each: _OF_A_CTA(each.config)):
        own = _cta_cost(first)
        yield from (TileCost(**own, **_cluster_cost(each)) for each in (first, *others))


def _cluster_cost(candidate: Candidate) -> dict[str, Any]:
    config, size = candidate.config, candidate.cluster_size
    order = slice(None, None, -1 if config.swap_ab else 1)
    covered = [candidate.footprint[dim] * candidate.workload.operands[dim].parts for dim in (0, 1)]
    m, n = [covered[dim] * config.cluster[dim] for dim in (ROW, COLUMN)][order]
    n_multicast, m_multicast = list(config.cluster)[order]
    return {
        "m": m,
        "n": n,
        "cluster": size,
        "clusters": max(candidate.target.card.resident_clusters(size), 1),
        "raster": config.raster,
        "m_multicast": m_multicast,
        "n_multicast": n_multicast,
    }


def _cta_cost(candidate: Candidate) -> dict[str, Any]:
    config, splitting = candidate.config, candidate.splitting
    order = slice(None, None, -1 if config.swap_ab else 1)
    # To L2, the halves that a pair loads of its right operand are one multicast of the whole.
    sizes = candidate.operand_bytes[A], candidate.operand_bytes[B] * candidate.atom.ctas
    operands = list(zip(sizes, candidate.stage_layouts, strict=True))[order]
    # Each row of a panel is a request, and a narrow one wastes part of it.
    m_rows, n_rows = (size / layout.swizzle for size, layout in operands)
    m_bytes, n_bytes = (size * (LINE_BYTES / layout.swizzle) ** 0.5 for size, layout in operands)
    ctas, spare = candidate.resident_ctas(), spare_in_loop(candidate)
    penalty = AVOIDED if spare < 0 or not scales_fit(candidate) else 1
    k_tile = _k_tile_cycles(candidate, 1)
    m_totals, n_totals = [_total_cycles(candidate, dim) for dim in (ROW, COLUMN)][order]
    return {
        "k": config.tile[2],
        "ctas": ctas,
        "consumer_groups": candidate.schedule.consumer_groups,
        "swapped": config.swap_ab,
        "triangle": bool(config.triangle),
        "k_tile": k_tile * penalty,
        "k_tile_among_others": (_k_tile_cycles(candidate, ctas) if ctas > 1 else k_tile) * penalty,
        "power": _k_tile_power(candidate),
        "m_rows": m_rows,
        "n_rows": n_rows,
        "m_bytes": m_bytes,
        "n_bytes": n_bytes,
        "overlaps": candidate.atom.uses_tensor_memory and not candidate.recipe.promotes,
        "epilogue": _epilogue_cycles(candidate) * (1 if epilogue_fits(candidate) else AVOIDED),
        "split_stores": _split_store_cycles(candidate),
        "partial_bytes": _partial_bytes(candidate),
        "m_totals": m_totals,
        "n_totals": n_totals,
        "may_split": splitk_fits(candidate, spare),
        "sum_bytes": splitting.sum_bytes,
        "most_slices": splitting.most_slices,
        "overhead_k_tiles": splitting.overhead_k_tiles,
    }


def _k_tile_cycles(candidate: Candidate, ctas: int) -> float:
    """The time of one CTA's k-tile, when an SM holds that many."""
    rates = candidate.target.rates
    stages, is_lone = candidate.config.stages, candidate.tile_warps * ctas <= WARP_SCHEDULERS
    reading = _shared_bytes(candidate) / rates.shared_bytes_per_cycle
    busy = max(_mma_cycles(candidate, ctas), reading)
    converting = _conversion_cycles(candidate)
    # Where each slice is narrowed in turn, the MMAs measured as waiting for all of that.
    narrows = candidate.atom.asynchronous and candidate.recipe.paths[A].narrowed
    if arithmetic := converting + _promotion_cycles(candidate):
        # Only another warp on the same scheduler keeps the tensor cores busy meanwhile.
        hidden = rates.hidden_arithmetic * min(busy, arithmetic - converting * narrows)
        busy += arithmetic / rates.lone_warp_efficiency if is_lone else arithmetic - hidden
    if candidate.atom.sparse and candidate.atom.asynchronous:
        # While a slice's metadata is replaced, only other slices and warpgroups can multiply.
        recipe, warpgroups = candidate.recipe, candidate.tile_warps * ctas // candidate.atom.warps
        slices = 1 if recipe.paths[A].in_registers else recipe.span // recipe.slice
        busy = max(busy, busy / (warpgroups * slices) + rates.metadata_cycles)

    # A stage is refilled once it has been read, and `wgmma` reads it until the next k-tile.
    is_held = stages > 1 and candidate.atom.asynchronous
    latency = (rates.memory_latency + busy * (not is_held)) / (stages - is_held)
    copying = _plain_copy_cycles(candidate) + _look_up_cycles(candidate)
    if candidate.schedule.specialized:
        scale_bytes = sum(load.bytes * load.repeats for load in candidate.scale_loads)
        scales = 0 if candidate.recipe.paths[0].converted else scale_bytes / 4
        loads = any(path.in_registers for path in candidate.recipe.paths)
        spans = candidate.config.tile[2] // candidate.recipe.span if narrows else 1
        busy += rates.first_load_cycles * loads * spans
        return max(busy, latency, copying) + rates.gather_cycles * scales
    # All warps meet at a barrier each k-tile, and only another CTA can fill the gap.
    return max(busy, latency / ctas) + (rates.barrier_cycles / ctas + copying) / ctas


def _k_tile_power(candidate: Candidate) -> float:
    """The power that a k-tile takes, in cycles of the tensor cores."""
    reading = candidate.target.rates.shared_power * _shared_bytes(candidate)
    return _tensor_cycles(candidate) + reading


def _issue_cycles(candidate: Candidate, instructions: float) -> float:
    """The time for each warp of a tile to run that many."""
    each = candidate.target.rates.cycles_per_instruction
    return instructions * max(1, candidate.tile_warps / WARP_SCHEDULERS) * each


def _tensor_cycles(candidate: Candidate) -> float:
    rate = dict(candidate.target.mma_rates)[candidate.atom.name]
    return math.prod(candidate.config.tile) * candidate.recipe.terms / rate


def _mma_cycles(candidate: Candidate, ctas: int) -> float:
    tile, atom, warps = candidate.config.tile, candidate.atom, candidate.tile_warps * ctas
    rates = candidate.target.rates
    cycles = _tensor_cycles(candidate) / min(1, warps / WARP_SCHEDULERS)
    if not atom.asynchronous:
        return cycles / rates.lone_warp_efficiency if warps <= WARP_SCHEDULERS else cycles
    strips = tile[COLUMN] // candidate.tiled.width
    count = tile[ROW] // atom.m * strips * tile[2] // atom.k
    if atom.uses_tensor_memory:
        return max(cycles, count * rates.mma_cycles)
    turn = rates.mma_turn_cycles * (1 - candidate.tiled.strip / WIDEST_MMA)
    return max(cycles, count * rates.mma_cycles) + count * turn * (warps > WARP_SCHEDULERS)


def _shared_bytes(candidate: Candidate) -> float:
    """The bytes read. Registers keep an operand for a strip; `wgmma` reads it each time."""
    config, atom = candidate.config, candidate.atom
    lhs, rhs = candidate.operand_bytes
    strips = candidate.tiled.columns // candidate.tiled.width
    lhs_reads = strips * (candidate.cuts[COLUMN] if atom.reads(A, SHARED) else 1)
    rhs_reads = config.tile[ROW] // atom.m if atom.reads(B, SHARED) else config.warps[ROW]
    return lhs * lhs_reads + rhs * rhs_reads


def _conversion_cycles(candidate: Candidate) -> float:
    depth = candidate.config.tile[2]
    instructions = sum(
        candidate.operand_elements(side, depth) * candidate.cuts[side] * chain_cost(path)
        for side, path in enumerate(candidate.recipe.paths)
    )
    return _issue_cycles(candidate, instructions)


def _promotion_cycles(candidate: Candidate) -> float:
    """The time to load scales, and to promote partial sums."""
    recipe, depth, rates = candidate.recipe, candidate.config.tile[2], candidate.target.rates
    instructions = 0.0
    if recipe.promotes:
        per_element = 1 + (candidate.atom.accumulator != "f32")
        per_element += any(scaling.outer == 1 for scaling in recipe.paths[1].scaled_by_promotion)
        # Where groups lie along the columns, a thread has too many to keep their predicates.
        per_element += candidate.workload.tiles.masked_axis == N
        instructions += candidate.elements_per_thread * per_element * depth // recipe.span
        if candidate.atom.asynchronous:
            instructions += rates.promotion_cycles * candidate.parts * depth / recipe.span
    instructions += candidate.scale_registers * depth // recipe.span
    return _issue_cycles(candidate, instructions)


def _plain_copy_cycles(candidate: Candidate) -> float:
    loads, rates = 0.0, candidate.target.rates
    for size, path, copy in zip(
        candidate.operand_bytes, candidate.recipe.paths, candidate.copies, strict=True
    ):
        if copy.via == PLAIN:
            source_bytes = size / 2 if path.unpacked_by_copy else size
            loads += source_bytes / copy.width
    for layout, copy in zip(candidate.scale_layouts, candidate.scale_copies, strict=True):
        loads += (copy.via == PLAIN) * math.prod(layout.shape) / copy.width
    return max(loads / rates.loads_in_flight, 1) * rates.memory_latency + loads / 4 if loads else 0


def _look_up_cycles(candidate: Candidate) -> float:
    """Threads keep one batch's gathered rows. If there are more, each waits for its indices."""
    warps = WARPGROUP_WARPS if candidate.schedule.specialized else candidate.tile_warps
    cycles = 0.0
    for access, layout, copy in zip(
        candidate.workload.operands, candidate.stage_layouts, candidate.copies, strict=True
    ):
        if access.gathered:
            per_row = layout.shape[layout.contiguous] * layout.element_bytes // copy.width
            batches = layout.rows // coverage(layout.rows, per_row, warps * WARP_SIZE).rows
            cycles += (batches > 1) * batches * candidate.target.rates.look_up_cycles
    return cycles


def _epilogue_cycles(candidate: Candidate) -> float:
    workload, elements = candidate.workload, candidate.elements_per_thread
    rates = candidate.target.rates
    moving = (x for x in workload.reshapes if x.kind in ("exchange", "reduce", "slice"))
    per_element = workload.epilogue_cost + rates.load_cost * sum(map(density, workload.inputs))
    mirrors = [result.swapped() for result in workload.results if candidate.config.triangle]
    for result in (*workload.results, *mirrors):
        per_byte = rates.store_cost + rates.short_run_cost * (result.contiguous_axis != N)
        per_element += _bytes(result, candidate) * (per_byte + 2 / min(result.align, 8))
    # A strip that is no multiple of a subtile's width ends in narrow ones.
    strip = candidate.tiled.strip
    per_strip = strip // SUBTILE_COLUMNS + (strip % SUBTILE_COLUMNS).bit_count()
    # Each further subtile waits anew for an index along the columns, and then for what it picks.
    picks_columns = any(each.gathered and each.axes == (N,) for each in workload.inputs)
    return (
        _issue_cycles(candidate, elements * per_element)
        + picks_columns * (per_strip - 1) * 2 * rates.memory_latency
        + candidate.parts * sum(_reshape_cycles(candidate, each) for each in moving)
        + rates.subtile_cycles * per_strip * elements / (strip / 2)
        + (0 if candidate.schedule.persistent else rates.memory_latency)
    )


def _split_store_cycles(candidate: Candidate) -> float:
    results = (result for result in candidate.workload.results if result.contiguous_axis != N)
    size = candidate.elements_per_thread * sum(_bytes(result, candidate) for result in results)
    return _issue_cycles(candidate, size * candidate.target.rates.split_run_cost)


def _partial_bytes(candidate: Candidate) -> int:
    """What a tile's reductions across tiles leave in the workspace.

    Those that follow one another, as in a softmax, share their buffer.
    """
    covers = {
        each.after
        for each in candidate.reductions
        if WHOLE in each.after or each.across_batch or candidate.spans_tiles(each)
    }
    area, size = math.prod(candidate.footprint), DTYPES[candidate.workload.product.dtype].bytes
    return sum(area // math.prod(candidate.window(cover)) for cover in covers) * size


def _total_cycles(candidate: Candidate, dim: int) -> float:
    """A thread loads each of its elements of a partial, in turns with the lanes that share them."""
    loads = 0.0
    for reshape in (each for each in candidate.reductions if each.after[dim] == WHOLE):
        layout, window = candidate.tiled.accumulator_layout, candidate.window(reshape.after)
        readers = 1 << layout.lanes_within(window).bit_count()
        loads += len(layout.offsets) / _registers_within(layout, window) / readers
    return loads * candidate.accumulator_slices[dim] * candidate.target.rates.total_load_cycles


def _bytes(result: Access, candidate: Candidate) -> float:
    """What is stored of a result for each element of an accumulator."""
    return DTYPES[result.dtype].bytes * density(result) / math.prod(candidate.workload.accumulators)


def _reshape_cycles(candidate: Candidate, reshape: Reshape) -> float:
    """What its shuffles and barriers add to one accumulator's epilogue."""
    layout, rates = candidate.tiled.accumulator_layout, candidate.target.rates
    before, after = candidate.windows(reshape)
    levels = (layout.lanes_within(after) & ~layout.lanes_within(before)).bit_count()
    if reshape.kind == "exchange":
        # Between warps, each register is stored and loaded, and two take a turn of the scratch.
        is_far, count = candidate.reducing_warps(reshape) > 1, len(layout.offsets)
        shuffles = rates.shuffle_cycles * candidate.tile_warps * count * (levels + 2 * is_far)
        return shuffles + is_far * count / 2 * rates.cta_reduce_cycles
    # Each subtile shuffles its own results, and warps then reduce the finished ones together.
    subtile = (layout.warp_extent(ROW), SUBTILE_COLUMNS)
    values = len(layout.offsets) / _registers_within(layout, tuple(map(min, after, subtile)))
    moves, barriers = values * (levels if reshape.kind == "reduce" else min(levels, 1)), 0
    if (peers := candidate.reducing_warps(reshape)) > 1:
        moves += len(layout.offsets) / _registers_within(layout, after) * (peers + 1)
        barriers = math.ceil(layout.warp_extent(COLUMN) / max(after[COLUMN], SUBTILE_COLUMNS))
    return rates.shuffle_cycles * candidate.tile_warps * moves + barriers * rates.cta_reduce_cycles


def _registers_within(layout: RegisterLayout, window: tuple[int, ...]) -> int:
    return math.prod(min(size, -(-window[dim] // stride)) for size, dim, stride in layout.register)
