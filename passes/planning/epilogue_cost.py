"""The cycles of one tile's epilogue."""

from __future__ import annotations

import math

from gemmc.dialect.plan.workload import WHOLE, Access, M, N
from gemmc.passes.planning import reshaping
from gemmc.passes.planning.candidate import Candidate
from gemmc.passes.planning.resources import SUBTILE_COLUMNS
from gemmc.passes.planning.step_cost import MEMORY_LATENCY, issue_cycles
from gemmc.runtime.dtypes import DTYPES

# Writing a byte of a result, in instructions. A warp holds few neighbouring rows, so it writes a
# column-major result in short runs. That takes more, and far more if they straddle sectors.
STORE_COST, SHORT_RUN_COST, SPLIT_RUN_COST = 3.7, 0.5, 3
LOAD_COST = 8
# What a warp waits for each subtile's store.
SUBTILE_CYCLES = 120


def epilogue_cycles(candidate: Candidate) -> float:
    workload, elements = candidate.workload, candidate.elements_per_thread
    per_element = workload.epilogue_cost + LOAD_COST * sum(map(density, workload.inputs))
    for result in workload.results:
        per_byte = STORE_COST + SHORT_RUN_COST * (result.contiguous_axis != N)
        per_element += _bytes(result, candidate) * (per_byte + 2 / min(result.align, 8))
    # A strip that is no multiple of a subtile's width ends in narrow ones.
    strip = candidate.tiled.strip
    per_strip = strip // SUBTILE_COLUMNS + (strip % SUBTILE_COLUMNS).bit_count()
    return (
        issue_cycles(candidate, elements * per_element)
        + reshaping.epilogue_cycles(candidate)
        + SUBTILE_CYCLES * per_strip * elements / (strip / 2)
        + (0 if candidate.schedule.persistent else MEMORY_LATENCY)
    )


def split_store_cycles(candidate: Candidate) -> float:
    results = (result for result in candidate.workload.results if result.contiguous_axis != N)
    size = candidate.elements_per_thread * sum(_bytes(result, candidate) for result in results)
    return issue_cycles(candidate, size * SPLIT_RUN_COST)


def density(access: Access) -> float:
    """Its elements for each of the product's; none to speak of, for a vector."""
    blocks = access.block_along(M), access.block_along(N)
    return 0 if WHOLE in blocks else 1 / math.prod(blocks)


def _bytes(result: Access, candidate: Candidate) -> float:
    """For each element of an accumulator."""
    return DTYPES[result.dtype].bytes * density(result) / math.prod(candidate.workload.accumulators)
