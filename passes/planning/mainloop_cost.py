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

WARP_SCHEDULERS, WIDEST_MMA = 4, 256


def k_tile_cycles(candidate: Candidate, ctas: int) -> float:
    """The time of one CTA's k-tile, when an SM holds that many."""
    rates = candidate.target.rates
    stages, is_lone = candidate.config.stages, candidate.tile_warps * ctas <= WARP_SCHEDULERS
    reading = _shared_bytes(candidate) / rates.shared_bytes_per_cycle
    busy = max(_mma_cycles(candidate, ctas), reading)
    if arithmetic := _arithmetic_cycles(candidate):
        # Only another warp on the same scheduler keeps the tensor cores busy meanwhile.
        hidden = rates.hidden_arithmetic * min(busy, arithmetic)
        busy += arithmetic / rates.lone_warp_efficiency if is_lone else arithmetic - hidden

    # A stage is refilled once it has been read, and `wgmma` reads it until the next k-tile.
    is_held = stages > 1 and candidate.atom.asynchronous
    latency = (rates.memory_latency + busy * (not is_held)) / (stages - is_held)
    copying = _plain_copy_cycles(candidate)
    if candidate.schedule.specialized:
        scale_bytes = sum(load.bytes * load.repeats for load in candidate.scale_loads)
        scales = 0 if candidate.recipe.paths[0].converted else scale_bytes / 4
        busy += rates.first_load_cycles * any(path.in_registers for path in candidate.recipe.paths)
        return max(busy, latency, copying) + rates.gather_cycles * scales
    # All warps meet at a barrier each k-tile, and only another CTA can fill the gap.
    return max(busy, latency / ctas) + (rates.barrier_cycles / ctas + copying) / ctas


def k_tile_power(candidate: Candidate) -> float:
    """The power that a k-tile takes, in cycles of the tensor cores."""
    reading = candidate.target.rates.shared_power * _shared_bytes(candidate)
    return _tensor_cycles(candidate) + reading


def issue_cycles(candidate: Candidate, instructions: float) -> float:
    """The time for each warp of a tile to run that many."""
    each = candidate.target.rates.cycles_per_instruction
    return instructions * max(1, candidate.tile_warps / WARP_SCHEDULERS) * each


def chain_cost(path: OperandPath) -> float:
    """The instructions that prepare one element of an operand."""
    if path.access.interleaved:
        return 1.4 + sum(0.5 if s.dtype == path.dtype else 2.5 for s in path.scaled_in_place)
    is_gathered = path.access.contiguous_axis in (M, N) and DTYPES[path.access.dtype].bits != 16
    is_scaled = path.access.has_zeros or bool(path.scaled_in_place)
    count = 2 * path.converted + 2 * is_scaled + 5 * path.split + path.rounded + 2 * is_gathered
    return count / DTYPES[path.dtype].per_byte


def _tensor_cycles(candidate: Candidate) -> float:
    rate = dict(candidate.target.mma_rates)[candidate.atom.name]
    return math.prod(candidate.config.tile) * candidate.recipe.terms / rate


def _mma_cycles(candidate: Candidate, ctas: int) -> float:
    tile, atom, warps = candidate.config.tile, candidate.atom, candidate.tile_warps * ctas
    rates = candidate.target.rates
    cycles = _tensor_cycles(candidate) / min(1, warps / WARP_SCHEDULERS)
    if not atom.asynchronous:
        return cycles / rates.lone_warp_efficiency if warps <= WARP_SCHEDULERS else cycles
    strips = candidate.cuts[COLUMN] * candidate.config.warps[COLUMN]
    count = tile[ROW] // atom.m * strips * tile[2] // atom.k
    turn = rates.mma_turn_cycles * (1 - candidate.tiled.strip / WIDEST_MMA)
    return max(cycles, count * rates.mma_cycles) + count * turn * (warps > WARP_SCHEDULERS)


def _shared_bytes(candidate: Candidate) -> float:
    """The bytes read. Registers keep an operand for a strip; `wgmma` reads it each time."""
    config, atom = candidate.config, candidate.atom
    lhs, rhs = candidate.operand_bytes
    lhs_reads = config.warps[COLUMN] * (candidate.cuts[COLUMN] if atom.reads(A, SHARED) else 1)
    rhs_reads = config.tile[ROW] // atom.m if atom.reads(B, SHARED) else config.warps[ROW]
    return lhs * lhs_reads + rhs * rhs_reads


def _arithmetic_cycles(candidate: Candidate) -> float:
    """The time to convert operands, and to promote partial sums."""
    recipe, depth, rates = candidate.recipe, candidate.config.tile[2], candidate.target.rates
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
            instructions += rates.promotion_cycles * candidate.parts * depth / recipe.span
    instructions += candidate.scale_registers * depth // recipe.span
    return issue_cycles(candidate, instructions)


def _plain_copy_cycles(candidate: Candidate) -> float:
    loads, rates = 0.0, candidate.target.rates
    for size, path, copy in zip(
        candidate.operand_bytes, candidate.recipe.paths, candidate.copies, strict=True
    ):
        if copy.via == PLAIN:
            source_bytes = size / 2 if path.unpacked_by_copy else size
            loads += source_bytes / copy.width
    return max(loads / rates.loads_in_flight, 1) * rates.memory_latency + loads / 4 if loads else 0
