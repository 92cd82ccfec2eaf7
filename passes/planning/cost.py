"""Estimates a kernel's time, in clock cycles, from its traffic and its waves of tiles."""

from __future__ import annotations

from gemmc.dialect.layouts import COLUMN, LINE_BYTES, ROW
from gemmc.dialect.targets import WARP_SIZE
from gemmc.dialect.transfers import PLAIN
from gemmc.dialect.workload import M, N, Sizes
from gemmc.passes.planning.candidate import Candidate
from gemmc.runtime.dtypes import DTYPES

SHARED_BYTES_PER_CYCLE = 128
# What one SM can draw from L2 while the others are idle.
SM_PORT_BYTES_PER_CYCLE = 56
MEMORY_LATENCY = 1000
STEP_OVERHEAD = 100
WARP_SCHEDULERS = 4
# A large product is limited by power, so traffic costs time even where it is hidden.
SHARED_POWER, L2_POWER = 0.15, 0.10


def estimate(candidate: Candidate, sizes: Sizes, sms: int) -> float:
    """`sizes` are those of the product that the kernel computes: after any swap."""
    config, schedule = candidate.config, candidate.schedule
    rows, columns, depth = config.tile
    cluster_rows, cluster_columns = rows * config.cluster[ROW], columns * config.cluster[COLUMN]
    items = sizes.batch * _ceil(sizes.m, cluster_rows) * _ceil(sizes.n, cluster_columns)
    clusters = max(1, sms // candidate.cluster_size)
    waves = _ceil(items, clusters)
    busy = min(items, clusters) * candidate.cluster_size / sms

    overlapping = min(waves, schedule.teams * candidate.resident_blocks())
    main = _ceil(sizes.k, depth) * _step_cycles(candidate, busy, overlapping)
    epilogue = _epilogue_cycles(candidate)
    if not schedule.persistent:
        epilogue += MEMORY_LATENCY
    # Tiles that share an SM hide each other's epilogues, all but the last.
    tiles = (waves - 1) * max(main, (main + epilogue) / overlapping) + main + epilogue
    start = MEMORY_LATENCY * (1.5 if candidate.cluster_size > 1 else 1)
    memory = _dram_bytes(candidate, sizes) / (candidate.target.dram_bytes_per_cycle * sms)
    # A smooth maximum, so that of two kernels that memory bounds the leaner one wins.
    return start + float((tiles**4 + memory**4) ** 0.25)


def _step_cycles(candidate: Candidate, busy: float, overlapping: int) -> float:
    """One K step of one tile, when `busy` is the share of the SMs that have work."""
    config, target = candidate.config, candidate.target
    rows, columns, depth = config.tile
    lhs, rhs = candidate.stage_layouts
    rate = dict(target.mma_rates)[candidate.atom.family]
    resident_warps = candidate.team_warps * (1 if candidate.schedule.specialized else overlapping)
    mma = rows * columns * depth / (rate * min(1, resident_warps / WARP_SCHEDULERS))

    # Registers keep an operand for a warp's whole strip; shared operands are read per instruction.
    rhs_reads = config.warps[ROW] if candidate.atom.rhs_layout else rows // candidate.atom.m
    shared_bytes = lhs.bytes * (config.warps[COLUMN] + 1) + rhs.bytes * (rhs_reads + 1)
    shared = shared_bytes / SHARED_BYTES_PER_CYCLE

    # Narrow panels make narrow requests, each of which takes a slot of its own.
    l2_bytes = sum(
        layout.bytes / sharers * (LINE_BYTES / layout.swizzle) ** 0.5
        for layout, sharers in ((lhs, config.cluster[COLUMN]), (rhs, config.cluster[ROW]))
    )
    l2 = max(
        l2_bytes * busy / target.l2_bytes_per_cycle,
        (lhs.bytes + rhs.bytes) / SM_PORT_BYTES_PER_CYCLE,
    )
    latency = MEMORY_LATENCY / max(config.stages - 1, 0.5)
    stall = 0.0
    if not candidate.schedule.specialized:
        # All warps meet at a barrier each step, and only another block can fill the gap.
        latency, stall = latency / overlapping, STEP_OVERHEAD / overlapping**2
    for layout, method in zip((lhs, rhs), candidate.load_methods, strict=True):
        if method == PLAIN:
            stall += layout.bytes / 8
    bound = max(mma, shared, l2, latency, STEP_OVERHEAD)
    return bound + stall + busy * (SHARED_POWER * shared + L2_POWER * l2_bytes / 32)


def _epilogue_cycles(candidate: Candidate) -> float:
    workload = candidate.workload
    per_element = float(workload.epilogue_cost)
    for result in workload.results:
        # A warp holds few neighbouring rows, so it writes a column-major result in short runs.
        per_element += 2 if result.contiguous_axis == N else 5
        per_element += 8 * DTYPES[result.dtype].bytes / min(result.align, 8) / 4
    matrices = sum(M in access.axes and N in access.axes for access in workload.inputs)
    per_element += 8 * matrices
    warps = max(1, candidate.team_warps / WARP_SCHEDULERS)
    cycles = MEMORY_LATENCY / 2 + candidate.accumulator_registers * warps * per_element * 1.5
    return cycles * (10 if _would_spill(candidate) else 1)


def _would_spill(candidate: Candidate) -> bool:
    """The first subtile's inputs and temporaries must fit beside the whole accumulator."""
    workload = candidate.workload
    spare = candidate.available_registers - candidate.accumulator_registers
    is_plain = not workload.inputs and workload.epilogue_cost <= 2 and len(workload.results) == 1
    return spare < (WARP_SIZE if is_plain else 2 * WARP_SIZE)


def _dram_bytes(candidate: Candidate, sizes: Sizes) -> int:
    workload = candidate.workload
    total = 0
    for access in (workload.lhs, workload.rhs, *workload.inputs, *workload.results):
        size = DTYPES[access.dtype].bytes
        for axis in access.axes:
            size *= getattr(sizes, axis)
        total += size
    return total


def _ceil(numerator: int, denominator: int) -> int:
    return max(1, -(-numerator // denominator))
