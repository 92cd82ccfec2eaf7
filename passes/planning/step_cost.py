"""The cycles of one k-tile on an SM whose operands arrive as fast as it asks for them."""

from __future__ import annotations

import math

from gemmc.dialect.hardware.atoms import SHARED, A, B
from gemmc.dialect.hardware.copy_kinds import PLAIN
from gemmc.dialect.hardware.layouts import COLUMN, ROW
from gemmc.dialect.plan.workload import M, N
from gemmc.passes.planning.candidate import Candidate
from gemmc.passes.planning.recipe import OperandPath
from gemmc.runtime.dtypes import DTYPES

SHARED_BYTES_PER_CYCLE, SHARED_POWER = 128, 0.001
MEMORY_LATENCY = 1870
# The least that a `wgmma` takes, and what a narrow one loses when two warpgroups take turns.
WGMMA_CYCLES, WGMMA_TURN_CYCLES, WIDEST_WGMMA = 29, 6, 256
# What a step's start takes, where warps meet at a barrier or load an operand into registers.
BARRIER_CYCLES, FIRST_LOAD_CYCLES = 100, 100
WARP_SCHEDULERS = 4
CYCLES_PER_INSTRUCTION = 1.4
# The share of a warp's arithmetic that another warp's MMAs hide.
HIDDEN_ARITHMETIC = 0.7
# What a promotion waits for its `wgmma`, and what gathering one scale takes.
PROMOTION_CYCLES, GATHER_CYCLES = 26, 0.9
# Of `mma.sync` and of arithmetic, when no other warp issues while this one waits for its operands.
LONE_WARP_EFFICIENCY = 0.8
# The loads that a copying warpgroup has in flight.
LOADS_IN_FLIGHT = 16 * 128


def step_cycles(candidate: Candidate, blocks: int) -> float:
    """Of one tile, when an SM holds that many blocks."""
    stages, is_lone = candidate.config.stages, candidate.tile_warps * blocks <= WARP_SCHEDULERS
    busy = max(_mma_cycles(candidate, blocks), _shared_bytes(candidate) / SHARED_BYTES_PER_CYCLE)
    if arithmetic := _arithmetic_cycles(candidate):
        # Only another warp on the same scheduler keeps the tensor cores busy meanwhile.
        hidden = HIDDEN_ARITHMETIC * min(busy, arithmetic)
        busy += arithmetic / LONE_WARP_EFFICIENCY if is_lone else arithmetic - hidden

    # A stage is refilled once it has been read, and `wgmma` reads it until the next step.
    is_held = stages > 1 and candidate.atom.asynchronous
    latency = MEMORY_LATENCY / (stages - 1) if is_held else (MEMORY_LATENCY + busy) / stages
    copying = _plain_copy_cycles(candidate)
    if candidate.schedule.specialized:
        scale_bytes = sum(load.bytes * load.repeats for load in candidate.scale_loads)
        scales = 0 if candidate.recipe.paths[0].converted else scale_bytes / 4
        busy += FIRST_LOAD_CYCLES * any(path.in_registers for path in candidate.recipe.paths)
        return max(busy, latency, copying) + GATHER_CYCLES * scales
    # All warps meet at a barrier each step, and only another block can fill the gap.
    return max(busy, latency / blocks) + (BARRIER_CYCLES / blocks + copying) / blocks


def step_power(candidate: Candidate) -> float:
    """In cycles of the tensor cores."""
    return _tensor_cycles(candidate) + SHARED_POWER * _shared_bytes(candidate)


def issue_cycles(candidate: Candidate, instructions: float) -> float:
    """For each warp of a tile to run that many."""
    return instructions * max(1, candidate.tile_warps / WARP_SCHEDULERS) * CYCLES_PER_INSTRUCTION


def chain_cost(path: OperandPath) -> float:
    """Instructions per element."""
    if path.access.interleaved:
        return 1.4 + sum(0.5 if s.dtype == path.dtype else 2.5 for s in path.scaled_in_place)
    is_gathered = path.access.contiguous_axis in (M, N) and DTYPES[path.access.dtype].bits != 16
    is_scaled = path.access.has_zeros or bool(path.scaled_in_place)
    steps = 2 * path.converted + 2 * is_scaled + 5 * path.split + path.rounded + 2 * is_gathered
    return steps / DTYPES[path.dtype].per_byte


def _tensor_cycles(candidate: Candidate) -> float:
    rate = dict(candidate.target.mma_rates)[candidate.atom.name]
    return math.prod(candidate.config.tile) * candidate.recipe.terms / rate


def _mma_cycles(candidate: Candidate, blocks: int) -> float:
    tile, atom, warps = candidate.config.tile, candidate.atom, candidate.tile_warps * blocks
    cycles = _tensor_cycles(candidate) / min(1, warps / WARP_SCHEDULERS)
    if not atom.asynchronous:
        return cycles / LONE_WARP_EFFICIENCY if warps <= WARP_SCHEDULERS else cycles
    strips = candidate.cuts[COLUMN] * candidate.config.warps[COLUMN]
    count = tile[ROW] // atom.m * strips * tile[2] // atom.k
    turn = WGMMA_TURN_CYCLES * (1 - candidate.tiled.strip / WIDEST_WGMMA)
    return max(cycles, count * WGMMA_CYCLES) + count * turn * (warps > WARP_SCHEDULERS)


def _shared_bytes(candidate: Candidate) -> float:
    """Registers keep an operand for a warp's whole strip; `wgmma` reads it for each instruction."""
    config, atom = candidate.config, candidate.atom
    lhs, rhs = candidate.operand_bytes
    lhs_reads = config.warps[COLUMN] * (candidate.cuts[COLUMN] if atom.reads(A, SHARED) else 1)
    rhs_reads = config.tile[ROW] // atom.m if atom.reads(B, SHARED) else config.warps[ROW]
    return lhs * lhs_reads + rhs * rhs_reads


def _arithmetic_cycles(candidate: Candidate) -> float:
    """Converting operands, and promoting partial sums."""
    recipe, depth = candidate.recipe, candidate.config.tile[2]
    instructions = sum(
        candidate.operand_elements(side, depth) * candidate.cuts[side] * chain_cost(path)
        for side, path in enumerate(recipe.paths)
    )
    if recipe.promotes:
        per_element = 1 + (candidate.atom.accumulator != "f32")
        per_element += any(scaling.outer == 1 for scaling in recipe.paths[1].scaled_by_promotion)
        # Where groups lie along the columns, a thread has too many to keep their predicates.
        per_element += candidate.workload.tiles.masked_axis == N
        instructions += candidate.elements_per_thread * per_element * depth // recipe.span
        if candidate.atom.asynchronous:
            instructions += PROMOTION_CYCLES * candidate.parts * depth / recipe.span
    instructions += candidate.scale_registers * depth // recipe.span
    return issue_cycles(candidate, instructions)


def _plain_copy_cycles(candidate: Candidate) -> float:
    loads = 0.0
    for size, path, copy in zip(
        candidate.operand_bytes, candidate.recipe.paths, candidate.copies, strict=True
    ):
        if copy.via == PLAIN:
            source_bytes = size / 2 if path.unpacked_by_copy else size
            loads += source_bytes / copy.width
    return max(loads / LOADS_IN_FLIGHT, 1) * MEMORY_LATENCY + loads / 4 if loads else 0
