"""What one tile of a candidate costs, whatever the problem's sizes. Times are in clock cycles.

The constants that are floats were fitted to `bench.planner_quality`'s timings on an H200.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from gemmc.dialect.layouts import CHUNK_BYTES, COLUMN, LINE_BYTES, ROW
from gemmc.dialect.targets import WARP_SIZE
from gemmc.dialect.transfers import PLAIN
from gemmc.dialect.workload import WHOLE, Access, M, N
from gemmc.passes.planning import reshaping
from gemmc.passes.planning.candidate import Candidate
from gemmc.passes.planning.recipe import OperandPath
from gemmc.passes.planning.resources import SUBTILE_COLUMNS
from gemmc.runtime.dtypes import DTYPES

SHARED_BYTES_PER_CYCLE = 128
# What TMA or `cp.async` brings into one SM.
FILL_BYTES_PER_CYCLE = 72.6
# The power that a byte takes on its way into shared memory, and out. See `cost.TENSOR_POWER`.
FILL_POWER = 0.00319
SHARED_POWER = 0.000219
MEMORY_LATENCY = 2070.0
# The least that a K step takes, and what it adds to its MMAs where no other warp fills the gap.
STEP_CYCLES = 161.0
LONE_STEP_CYCLES = 30.5
# The least that a `wgmma` takes, and what a narrow one loses when two warpgroups take turns.
WGMMA_CYCLES = 10.3
WGMMA_TURN_CYCLES = 16.8
WIDEST_WGMMA = 256
BARRIER_CYCLES = 100
WARP_SCHEDULERS = 4
CYCLES_PER_INSTRUCTION = 1.39
# The share of a warp's arithmetic that another warp's MMAs hide.
HIDDEN_ARITHMETIC = 0.695
# What a promotion waits for its `wgmma`, and what gathering one scale takes.
PROMOTION_CYCLES = 26.5
GATHER_CYCLES = 0.919
# Writing a byte of a result, in instructions, and the more that it takes across its rows.
STORE_COST = 1.2
TRANSPOSED_STORE_COST = 1.5
# What a warp waits for each subtile's store, and for an epilogue as a whole.
SUBTILE_CYCLES = 139.0
EPILOGUE_LATENCY = 399.0
# Of `mma.sync` and of arithmetic, when no other warp issues while this one waits for its operands.
LONE_WARP_EFFICIENCY = 0.8
SPILL_PENALTY = 100
SPLIT_REGISTERS = 8
# The loads that a copying warpgroup has in flight.
LOADS_IN_FLIGHT = 16 * 128


class TileCost(NamedTuple):
    """Numbers, or an array of each for many candidates. M and N are the caller's, unswapped."""

    # A cluster's extents, its blocks, an SM's blocks, and a block's teams.
    m: Any
    n: Any
    k: Any
    cluster: Any
    blocks: Any
    teams: Any
    # One K step: its time alone on an SM and among other tiles, and its time on the tensor cores.
    step: Any
    step_among_others: Any
    tensor: Any
    # What that step spends on shared memory, and reads from L2 of each operand.
    power: Any
    m_bytes: Any
    n_bytes: Any
    epilogue: Any
    result_bytes: Any
    partial_bytes: Any
    # See `Splitting`.
    may_split: Any
    sum_bytes: Any
    most_shares: Any
    overhead_steps: Any


def tile_cost(candidate: Candidate) -> TileCost:
    config, workload, splitting = candidate.config, candidate.workload, candidate.splitting
    order = slice(None, None, -1 if config.swap_ab else 1)
    covered = config.tile if workload.gate_is_split else candidate.footprint
    m, n = [covered[dim] * config.cluster[dim] for dim in (ROW, COLUMN)][order]
    m_bytes, n_bytes = _l2_bytes(candidate)[order]
    blocks, teams = candidate.resident_blocks(), candidate.schedule.teams
    shared, spare = (
        _shared_bytes(candidate),
        candidate.available_registers - _loop_registers(candidate),
    )
    step = _step_cycles(candidate, 1)
    # Combining needs room beside the accumulators, as do scales and the addresses of copies.
    most = 128 if candidate.schedule.specialized and not candidate.vector_bytes else 64
    elements = config.tile[ROW] * config.tile[COLUMN] / workload.gates
    return TileCost(
        *(m, n, config.tile[2], candidate.cluster_size, blocks, teams),
        step=step * (1 if spare >= 0 else SPILL_PENALTY),
        step_among_others=(_step_cycles(candidate, blocks) if blocks > 1 else step)
        * (1 if spare >= 0 else SPILL_PENALTY),
        tensor=_tensor_cycles(candidate),
        power=FILL_POWER * sum(candidate.operand_bytes) + SHARED_POWER * shared,
        m_bytes=m_bytes,
        n_bytes=n_bytes,
        epilogue=_epilogue_cycles(candidate),
        result_bytes=elements * sum(DTYPES[r.dtype].bytes * _density(r) for r in workload.results),
        partial_bytes=reshaping.partial_bytes(candidate),
        may_split=spare >= SPLIT_REGISTERS and candidate.accumulator_registers <= most,
        sum_bytes=splitting.sum_bytes,
        most_shares=splitting.most_shares,
        overhead_steps=splitting.overhead_steps,
    )


def _tensor_cycles(candidate: Candidate) -> float:
    rate = dict(candidate.target.mma_rates)[candidate.atom.name]
    return math.prod(candidate.config.tile) * candidate.recipe.terms / rate


def _step_cycles(candidate: Candidate, blocks: int) -> float:
    """One K step of one tile, when an SM holds that many blocks."""
    config, atom = candidate.config, candidate.atom
    warps = candidate.team_warps * blocks
    is_lone = warps <= WARP_SCHEDULERS
    mma = _tensor_cycles(candidate) / min(1, warps / WARP_SCHEDULERS)
    if atom.reads_shared:
        count = config.tile[ROW] // atom.m * candidate.cuts[COLUMN] * config.tile[2] // atom.k
        mma = max(mma, count * WGMMA_CYCLES)
        turn = WGMMA_TURN_CYCLES * (1 - candidate.tiled.strip / WIDEST_WGMMA)
        mma += LONE_STEP_CYCLES if is_lone else count * turn
    elif is_lone:
        mma /= LONE_WARP_EFFICIENCY
    busy = max(mma, _shared_bytes(candidate) / SHARED_BYTES_PER_CYCLE)
    if arithmetic := _arithmetic_cycles(candidate):
        # Only another warp on the same scheduler keeps the tensor cores busy meanwhile.
        hidden = HIDDEN_ARITHMETIC * min(busy, arithmetic)
        busy += arithmetic / LONE_WARP_EFFICIENCY if is_lone else arithmetic - hidden

    # With one stage, each copy waits for the MMA before it, and each MMA for its copy.
    latency = MEMORY_LATENCY / (config.stages - 1) if config.stages > 1 else MEMORY_LATENCY + busy
    # Each row of a panel is a request, however narrow.
    port = sum(
        size / min(layout.swizzle, FILL_BYTES_PER_CYCLE)
        for size, layout in zip(candidate.operand_bytes, candidate.stage_layouts, strict=True)
    )
    copying = _plain_copy_cycles(candidate)
    if candidate.schedule.specialized:
        gathering = (
            GATHER_CYCLES * sum(candidate.vector_bytes) / 4
            if candidate.recipe.paths[0].access.dtype == candidate.atom.lhs
            else 0
        )
        return max(busy, latency, port, copying, STEP_CYCLES) + gathering
    # All warps meet at a barrier each step, and only another block can fill the gap.
    return max(busy, latency / blocks, port) + (BARRIER_CYCLES / blocks + copying) / blocks


def _shared_bytes(candidate: Candidate) -> float:
    """Registers keep an operand for a warp's whole strip; `wgmma` reads it for each instruction."""
    config, atom = candidate.config, candidate.atom
    lhs, rhs = candidate.operand_bytes
    lhs_reads = config.warps[COLUMN] * (candidate.cuts[COLUMN] if atom.reads_shared else 1)
    rhs_reads = config.tile[ROW] // atom.m if atom.reads_shared else config.warps[ROW]
    return lhs * lhs_reads + rhs * rhs_reads


def _arithmetic_cycles(candidate: Candidate) -> float:
    """Converting operands, and promoting partial sums."""
    recipe, depth = candidate.recipe, candidate.config.tile[2]
    instructions = sum(
        candidate.operand_elements(side, depth) * candidate.cuts[side] * _chain_cost(path)
        for side, path in enumerate(recipe.paths)
    )
    if recipe.promotes:
        per_element = 1 + (candidate.atom.accumulator != "f32")
        per_element += any(scaling.outer == 1 for scaling in recipe.paths[1].scaled_by_promotion)
        instructions += candidate.elements_per_thread * per_element * depth // recipe.span
        if candidate.atom.reads_shared:
            instructions += PROMOTION_CYCLES * candidate.parts * depth / recipe.span
    instructions += candidate.scale_registers * depth // recipe.span
    warps = max(1, candidate.team_warps / WARP_SCHEDULERS)
    return instructions * warps * CYCLES_PER_INSTRUCTION


def _chain_cost(path: OperandPath) -> float:
    """Instructions per element."""
    if path.access.interleaved:
        return 1.4 + sum(0.5 if s.dtype == path.dtype else 2.5 for s in path.scaled_in_place)
    is_gathered = path.access.contiguous_axis in (M, N) and DTYPES[path.access.dtype].bits != 16
    is_scaled = path.access.has_zeros or bool(path.scaled_in_place)
    steps = 2 * path.converted + 2 * is_scaled + 5 * path.split + path.rounded + 2 * is_gathered
    return steps / DTYPES[path.dtype].per_byte


def _plain_copy_cycles(candidate: Candidate) -> float:
    loads = 0.0
    for size, path, method in zip(
        candidate.operand_bytes, candidate.recipe.paths, candidate.load_methods, strict=True
    ):
        if method == PLAIN:
            source_bytes = size / 2 if path.unpacked_by_copy else size
            loads += source_bytes / min(path.access.align, CHUNK_BYTES)
    return max(loads / LOADS_IN_FLIGHT, 1) * MEMORY_LATENCY + loads / 4 if loads else 0


def _l2_bytes(candidate: Candidate) -> list[float]:
    """Narrow panels make narrow requests, each of which takes a slot of its own."""
    (lhs, rhs), (down, across) = candidate.stage_layouts, candidate.config.cluster
    return [
        layout.bytes * share * float((LINE_BYTES / layout.swizzle) ** 0.5)
        for layout, share in (
            (lhs, candidate.cuts[ROW] / across),
            (rhs, candidate.cuts[COLUMN] / down),
        )
    ]


def _epilogue_cycles(candidate: Candidate) -> float:
    workload = candidate.workload
    per_element = float(workload.epilogue_cost)
    for result in workload.results:
        # A warp holds few neighbouring rows, so it writes a column-major result in short runs.
        size = DTYPES[result.dtype].bytes * _density(result) / workload.gates
        per_element += size * (STORE_COST + TRANSPOSED_STORE_COST * (result.contiguous_axis != N))
        per_element += 2 * size / min(result.align, 8)
    per_element += 8 * sum(map(_density, workload.inputs))
    warps = max(1, candidate.team_warps / WARP_SCHEDULERS)
    cycles = candidate.elements_per_thread * warps * per_element * CYCLES_PER_INSTRUCTION
    cycles += reshaping.epilogue_cycles(candidate)
    # A strip that is no multiple of a subtile's width ends in narrow ones.
    strip = candidate.tiled.strip
    subtiles = (
        candidate.elements_per_thread
        / (strip / 2)
        * (strip // SUBTILE_COLUMNS + (strip % SUBTILE_COLUMNS).bit_count())
    )
    cycles += SUBTILE_CYCLES * subtiles
    cycles += EPILOGUE_LATENCY + (0 if candidate.schedule.persistent else MEMORY_LATENCY)
    spare = candidate.available_registers - candidate.accumulator_registers
    return cycles if spare >= _epilogue_registers(candidate) else SPILL_PENALTY * cycles


def _loop_registers(candidate: Candidate) -> float:
    """What keeps the K loop from spilling, which is more than the least that it needs."""
    recipe, depth = candidate.recipe, candidate.config.tile[2]
    # ptxas converts a batch of integer sums ahead of adding them.
    extra = 24.0 if recipe.promotes and candidate.atom.accumulator == "i32" else 0.0
    for side, size in enumerate(candidate.operand_bytes):
        path = recipe.paths[side]
        if not candidate.schedule.specialized:
            # Each copy keeps its address.
            copies = size / min(path.access.align, CHUNK_BYTES) / (candidate.team_warps * WARP_SIZE)
            extra += 2 * min(copies, 16)
        if _chain_cost(path) and not candidate.atom.reads_shared:
            extra += candidate.operand_elements(side, recipe.slice) * (1 + path.access.has_zeros)
    return (
        candidate.needed_registers + extra + candidate.scale_registers * (depth // recipe.span - 1)
    )


def _epilogue_registers(candidate: Candidate) -> int:
    """The first subtile's inputs and temporaries must fit beside the whole accumulator."""
    workload = candidate.workload
    inputs = sum(
        16 if M in access.axes and N in access.axes else 4 * DTYPES[access.dtype].bytes
        for access in workload.inputs
    )
    needed = (
        32
        + inputs
        + 16 * max(0, math.ceil(sum(map(_density, workload.results))) - 1)
        + 32 * (workload.epilogue_cost > 16 or any(r.kind == "reduce" for r in workload.reshapes))
    )
    return min(needed, 80)


def _density(access: Access) -> float:
    """Its elements for each of the product's; none to speak of, for a vector."""
    blocks = access.block_along(M), access.block_along(N)
    return 0 if WHOLE in blocks else 1 / math.prod(blocks)
