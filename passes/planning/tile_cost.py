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
    CELL_BYTES,
    COLUMN,
    LINE_BYTES,
    ROW,
    WORD_BYTES,
    RegisterLayout,
)
from gemmc.dialect.hardware.targets import WARP_SIZE, WARPGROUP_WARPS
from gemmc.dialect.plan.workload import WHOLE, Access, Blocking, M, N, Reshape
from gemmc.passes.planning.candidate import Candidate
from gemmc.passes.planning.recipe import OperandPath
from gemmc.passes.planning.resources import SUBTILE_COLUMNS
from gemmc.runtime.dtypes import DTYPES

# The factor on the cost of what is only a last resort, such as a kernel that spills.
AVOIDED = 100
WARP_SCHEDULERS, WIDEST_MMA = 4, 256
# With more scales to gather for a k-tile, one at a time, ptxas spilled.
_MOST_GATHERED = 264
# So it did with more copies of a narrowed operand's scales, for several accumulator slices.
_MOST_SLICED_COPIES = 12
# For each element: a quarter of a `prmt`, and an eighth of a shift that differs between lanes.
_NARROWING_COST = 0.375
# The instructions that widen an element. nf4's count for more, as nearly all share one pipe.
_INTERLEAVED_COSTS, _PLAIN_COSTS = {"u4": 1.4, "e2m1": 1.7, "nf4": 3}, {"e2m1": 3, "nf4": 7}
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
    ctas, spare = candidate.resident_ctas(), _spare_in_loop(candidate)
    penalty = AVOIDED if spare < 0 or not _scales_fit(candidate) else 1
    k_tile = _k_tile_cycles(candidate, 1)
    m_totals, n_totals = [_total_cycles(candidate, dim) for dim in (ROW, COLUMN)][order]
    return {
        "k": config.tile[2],
        "ctas": ctas,
        "consumer_groups": candidate.schedule.consumer_groups,
        "swapped": config.swap_ab,
        "triangle": bool(config.triangle),
        "may_rest": candidate.schedule.specialized
        and candidate.workload.tiles.unaligned_axis == M
        and config.warps[ROW] > candidate.atom.warps
        and not candidate.atom.uses_tensor_memory,
        "k_tile": k_tile * penalty,
        "k_tile_among_others": (_k_tile_cycles(candidate, ctas) if ctas > 1 else k_tile) * penalty,
        "power": _k_tile_power(candidate),
        "m_rows": m_rows,
        "n_rows": n_rows,
        "m_bytes": m_bytes,
        "n_bytes": n_bytes,
        "overlaps": candidate.atom.uses_tensor_memory and not candidate.recipe.promotes,
        "epilogue": _epilogue_cycles(candidate) * (1 if _epilogue_fits(candidate) else AVOIDED),
        "split_stores": _split_store_cycles(candidate),
        "partial_bytes": _partial_bytes(candidate),
        "m_totals": m_totals,
        "n_totals": n_totals,
        "may_split": _splitk_fits(candidate, spare),
        "sum_bytes": splitting.sum_bytes,
        "most_slices": splitting.most_slices,
        "overhead_k_tiles": splitting.overhead_k_tiles,
    }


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
        if _chain_cost(path) and not candidate.atom.asynchronous:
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


def _scales_fit(candidate: Candidate) -> bool:
    """Whether they pass through the pipeline, and the producer has registers to gather them."""
    gathered = (load for load in candidate.staged_scales if load.width == WORD_BYTES)
    words = sum(load.bytes * load.repeats for load in gathered) // WORD_BYTES
    copies = sum(load.repeats for load in candidate.staged_scales if load.side == A)
    is_sliced = candidate.recipe.paths[A].narrowed and candidate.accumulator_slices[ROW] > 1
    if is_sliced and copies > _MOST_SLICED_COPIES:
        return False
    return candidate.stageable_scales == candidate.staged_scales and words <= _MOST_GATHERED


def _splitk_fits(candidate: Candidate, spare: float) -> bool:
    """Whether the reduction has room beside the accumulators, scales and copies' addresses."""
    most = 128 if candidate.schedule.specialized and not candidate.scale_loads else 64
    return (
        spare >= candidate.target.rates.split_registers and candidate.accumulator_registers <= most
    )


def _epilogue_fits(candidate: Candidate) -> bool:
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
        + 16 * max(0, math.ceil(sum(map(_density, workload.results))) - 1)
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


def _chain_cost(path: OperandPath) -> float:
    """The instructions that prepare one element of an operand."""
    access, source = path.access, DTYPES[path.access.dtype]
    scaling = sum(_scaling_cost(path, each) for each in path.scaled_in_place)
    scaling += _NARROWING_COST * path.narrowed
    if access.interleaved:
        return _INTERLEAVED_COSTS[source.name] + scaling
    is_gathered = access.contiguous_axis in (M, N) and source.bits != 16
    # A byte is subtracted from integers two at a time, and anything else in f32.
    zeros = (DTYPES[each.zeros_dtype] for each in access.scalings if each.has_zeros)
    scaling += sum(0.5 if x.bits == 8 and source.kind != "float" else 2 for x in zeros)
    widening = _PLAIN_COSTS.get(source.name, 2) * path.converted
    count = widening + scaling + 5 * path.split + path.rounded + 2 * is_gathered
    return count / DTYPES[path.dtype].per_byte


def _scaling_cost(path: OperandPath, scaling: Blocking) -> float:
    """A thread has a quarter of a scale block's elements, and decodes an 8-bit scale in four."""
    decoding = 16 / scaling.depth * (DTYPES[scaling.dtype].bits == 8)
    return decoding + (0.5 if path.holds(scaling.dtype) else 2.5)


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
        candidate.operand_elements(side, depth) * candidate.cuts[side] * _chain_cost(path)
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
    per_element = workload.epilogue_cost + rates.load_cost * sum(map(_density, workload.inputs))
    mirrors = [result.swapped() for result in workload.results if candidate.config.triangle]
    for result in (*workload.results, *mirrors):
        per_byte = rates.store_cost + rates.short_run_cost * (result.contiguous_axis != N)
        per_element += _bytes(result, candidate) * (per_byte + 2 / min(result.align, 8))
    # A strip that is no multiple of a subtile's width ends in narrow ones.
    strip = candidate.tiled.strip
    per_strip = strip // SUBTILE_COLUMNS + (strip % SUBTILE_COLUMNS).bit_count()
    return (
        _issue_cycles(candidate, elements * per_element)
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


def _density(access: Access) -> float:
    """How many elements it has for each of the product's; none to speak of, for a vector."""
    cover = access.block_along(M), access.block_along(N)
    return 0 if WHOLE in cover else access.share / math.prod(cover)


def _bytes(result: Access, candidate: Candidate) -> float:
    """What is stored of a result for each element of an accumulator."""
    return (
        DTYPES[result.dtype].bytes * _density(result) / math.prod(candidate.workload.accumulators)
    )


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
