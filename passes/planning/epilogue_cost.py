"""The cycles of one tile's epilogue, and the workspace that its reductions take."""

from __future__ import annotations

import math

from gemmc.dialect.hardware.layouts import COLUMN, ROW, RegisterLayout
from gemmc.dialect.plan.workload import WHOLE, Access, M, N, Reshape
from gemmc.passes.planning.candidate import Candidate
from gemmc.passes.planning.mainloop_cost import issue_cycles
from gemmc.passes.planning.resources import SUBTILE_COLUMNS
from gemmc.runtime.dtypes import DTYPES


def epilogue_cycles(candidate: Candidate) -> float:
    workload, elements = candidate.workload, candidate.elements_per_thread
    rates, moving = candidate.target.rates, (x for x in workload.reshapes if x.kind != "spread")
    per_element = workload.epilogue_cost + rates.load_cost * sum(map(density, workload.inputs))
    for result in workload.results:
        per_byte = rates.store_cost + rates.short_run_cost * (result.contiguous_axis != N)
        per_element += _bytes(result, candidate) * (per_byte + 2 / min(result.align, 8))
    # A strip that is no multiple of a subtile's width ends in narrow ones.
    strip = candidate.tiled.strip
    per_strip = strip // SUBTILE_COLUMNS + (strip % SUBTILE_COLUMNS).bit_count()
    return (
        issue_cycles(candidate, elements * per_element)
        + candidate.parts * sum(_reshape_cycles(candidate, each) for each in moving)
        + rates.subtile_cycles * per_strip * elements / (strip / 2)
        + (0 if candidate.schedule.persistent else rates.memory_latency)
    )


def split_store_cycles(candidate: Candidate) -> float:
    results = (result for result in candidate.workload.results if result.contiguous_axis != N)
    size = candidate.elements_per_thread * sum(_bytes(result, candidate) for result in results)
    return issue_cycles(candidate, size * candidate.target.rates.split_run_cost)


def partial_bytes(candidate: Candidate) -> int:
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


def density(access: Access) -> float:
    """How many elements it has for each of the product's; none to speak of, for a vector."""
    cover = access.block_along(M), access.block_along(N)
    return 0 if WHOLE in cover else 1 / math.prod(cover)


def _bytes(result: Access, candidate: Candidate) -> float:
    """What is stored of a result for each element of an accumulator."""
    return DTYPES[result.dtype].bytes * density(result) / math.prod(candidate.workload.accumulators)


def _reshape_cycles(candidate: Candidate, reshape: Reshape) -> float:
    """What its shuffles and barriers add to one accumulator's epilogue."""
    layout, rates = candidate.tiled.accumulator_layout, candidate.target.rates
    before, after = candidate.window(reshape.before), candidate.window(reshape.after)
    levels = (layout.lanes_within(after) & ~layout.lanes_within(before)).bit_count()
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
