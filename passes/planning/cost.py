"""Estimates a kernel's time, in clock cycles, from its traffic and its waves of tiles."""

from __future__ import annotations

import copy
import math
from dataclasses import replace

from gemmc.dialect.config import STREAM
from gemmc.dialect.layouts import CHUNK_BYTES, COLUMN, LINE_BYTES, ROW
from gemmc.dialect.targets import WARP_SIZE
from gemmc.dialect.transfers import PLAIN
from gemmc.dialect.workload import WHOLE, Access, K, M, N, Sizes
from gemmc.passes.planning import reshaping
from gemmc.passes.planning.candidate import Candidate
from gemmc.passes.planning.recipe import OperandPath
from gemmc.passes.planning.splitting import MAX_STREAM_STEPS
from gemmc.runtime.dtypes import DTYPES

SHARED_BYTES_PER_CYCLE = 128
# What one SM can draw from L2 while the others are idle.
SM_PORT_BYTES_PER_CYCLE = 72
# A large product is limited by power, so traffic costs time even where it is hidden: these many
# cycles for each that it takes to fill shared memory, and to read L2.
FILL_POWER = 0.35
L2_POWER = 0.01
# Of the tensor cores, while a single warpgroup feeds them.
LONE_WARPGROUP_EFFICIENCY = 0.96
SECTOR_BYTES = 32
SPLIT_SECTORS = 1.8
SPLIT_LINES = 1.1
MEMORY_LATENCY = 1500
BARRIER_CYCLES = 100
WARP_SCHEDULERS = 4
CYCLES_PER_INSTRUCTION = 1.1
# Loading one scale in the K loop, in instructions.
LOAD_COST = 2
# Writing a byte of a result, in instructions.
STORE_COST = 3.0
# Of `mma.sync`, when no other warp issues while this one waits for its operands.
LONE_WARP_EFFICIENCY = 0.8
SPILL_PENALTY = 100
# The loads that a copying warpgroup has in flight.
LOADS_IN_FLIGHT = 16 * 128
# Writing a partial sum, counting the arrival and reading the others' are a round trip each.
COMBINE_LATENCY = 2500
PARTIAL_BYTES_PER_CYCLE = 50
SPLIT_REGISTERS = 16
# K is not cut where the last wave matters little, nor into shares shorter than this.
MANY_WAVES, FEWEST_STEPS = 16, 4


class CostModel:
    """One candidate's costs. All that does not depend on the sizes is worked out once."""

    def __init__(self, candidate: Candidate, sms: int) -> None:
        self._unsplit, self._split = candidate, candidate.config.split_k
        self._sms = sms
        self._clusters = max(1, sms // candidate.cluster_size)
        self._tiles_per_sm = candidate.schedule.teams * candidate.resident_blocks()
        self._steps = [_step_cycles(candidate, tiles + 1) for tiles in range(self._tiles_per_sm)]
        self._l2 = [size / candidate.target.l2_bytes_per_cycle for size in _l2_bytes(candidate)]
        self._fill = sum(candidate.stage_bytes) / SM_PORT_BYTES_PER_CYCLE
        self._epilogue = _epilogue_cycles(candidate)
        self._may_split = (
            candidate.available_registers >= _loop_registers(candidate) + SPLIT_REGISTERS
        )

    @property
    def candidate(self) -> Candidate:
        config = self._unsplit.config
        if config.split_k == self._split:
            return self._unsplit
        return replace(self._unsplit, config=replace(config, split_k=self._split))

    def splits(self, sizes: Sizes) -> list[CostModel]:
        """The same candidate with K cut, in the ways that could put idle SMs to work."""
        candidate, (tiles, steps) = self._unsplit, self._work(sizes)
        room = self._clusters * candidate.resident_blocks()
        if not self._may_split or tiles > MANY_WAVES * room or not tiles % room:
            return []
        ways = min(room // tiles, steps // FEWEST_STEPS, candidate.splitting.most_shares)
        splits: list[int | str] = [n for n in sorted({ways, ways // 2}) if n > 1]
        if (
            candidate.workload.grouped_axis is None
            and 2 * FEWEST_STEPS <= steps <= MAX_STREAM_STEPS
        ):
            splits.append(STREAM)
        models = [copy.copy(self) for _ in splits]
        for model, split in zip(models, splits, strict=True):
            model._split = split
        return models

    def waves(self, sizes: Sizes) -> float:
        """The tiles over the number that the GPU works on at once."""
        return self._work(sizes)[0] / (self._clusters * self._tiles_per_sm)

    def cycles(self, sizes: Sizes) -> float:
        candidate = self._unsplit
        tiles, steps = self._work(sizes)
        items, length, shares = self._share_out(tiles, steps)
        busy = min(1, tiles * steps / (self._clusters * length))
        together = min(items, self._tiles_per_sm)

        oriented = sizes.swapped() if candidate.config.swap_ab else sizes
        operands = zip(self._l2, candidate.workload.operands, strict=True)
        l2 = busy * sum(cycles * _misalignment(access, oriented) for cycles, access in operands)
        power = FILL_POWER * self._fill * busy + L2_POWER * l2
        main = length * (max(self._steps[together - 1], l2) + power)
        # Tiles that share an SM hide each other's epilogues, all but the last.
        hidden = main / items * (together - 1)
        ends = self._epilogue + (items - 1) * max(0, self._epilogue - hidden) / together
        if shares > 1:
            ends += (
                COMBINE_LATENCY + shares * candidate.splitting.sum_bytes / PARTIAL_BYTES_PER_CYCLE
            )
        start = MEMORY_LATENCY * (1.5 if candidate.cluster_size > 1 else 1)
        bandwidth = candidate.target.dram_bytes_per_cycle * self._sms
        memory = _dram_bytes(candidate, oriented) / bandwidth
        # A smooth maximum, so that of two kernels that memory bounds the leaner one wins.
        return start + float(((main + ends) ** 4 + memory**4) ** 0.25)

    def _work(self, sizes: Sizes) -> tuple[int, int]:
        """The clusters' tiles, and the K steps of each."""
        candidate, config = self._unsplit, self._unsplit.config
        workload = candidate.workload
        sizes = sizes.swapped() if config.swap_ab else sizes
        extents, k = {M: sizes.m, N: sizes.n}, sizes.k
        tiles = 1.0
        for dim, axis in enumerate(extents):
            size = (
                config.cluster[dim]
                * (config.tile if workload.gate_is_split else candidate.footprint)[dim]
            )
            if axis == workload.grouped_axis:
                # A group ends halfway through a tile, on average.
                tiles *= max(
                    extents[axis] / size + sizes.batch / 2, min(sizes.batch, extents[axis])
                )
                tiles /= max(1, sizes.batch)
            else:
                tiles *= _ceil(extents[axis], size)
        if workload.grouped_axis == K:
            k = k // max(1, sizes.batch) + config.tile[2]
        return max(1, math.ceil(tiles * sizes.batch)), _ceil(k, config.tile[2])

    def _share_out(self, tiles: int, steps: int) -> tuple[int, int, int]:
        """The busiest SM's items and K steps, and the shares into which a tile is cut."""
        clusters, split = self._clusters, self._split
        if isinstance(split, int):
            items = _ceil(tiles * split, clusters)
            return items, items * _ceil(steps, split), split
        splitting, blocks = self._unsplit.splitting, self._unsplit.resident_blocks()
        waves, left = divmod(tiles, clusters * blocks)
        run = max(_ceil(left * steps, clusters * blocks), _ceil(steps, splitting.most_shares))
        if not left or run + splitting.overhead_steps >= steps:
            items = _ceil(tiles, clusters)
            return items, items * steps + 1, 1
        blocks = min(blocks, _ceil(tiles * steps, run * clusters))
        return blocks * (waves + 2), blocks * (waves * steps + run), _ceil(steps, run) + 1


def _step_cycles(candidate: Candidate, together: int) -> float:
    """One K step of one tile, when an SM works on `together` tiles."""
    config, atom, recipe = candidate.config, candidate.atom, candidate.recipe
    rows, columns, depth = config.tile
    specialized = candidate.schedule.specialized
    warps = candidate.team_warps * (1 if specialized else together)
    rate = dict(candidate.target.mma_rates)[atom.name] * min(1, warps / WARP_SCHEDULERS)
    if warps <= WARP_SCHEDULERS:
        rate *= LONE_WARPGROUP_EFFICIENCY if atom.reads_shared else LONE_WARP_EFFICIENCY
    mma = rows * columns * depth * recipe.terms / rate
    busy = max(mma, _shared_cycles(candidate))
    if arithmetic := _arithmetic_cycles(candidate):
        # Only another warp on the same scheduler keeps the tensor cores busy meanwhile.
        hidden = 0.85 if warps > WARP_SCHEDULERS else 0.0
        busy += arithmetic - hidden * min(busy, arithmetic)

    if _loop_registers(candidate) > candidate.available_registers:
        busy *= SPILL_PENALTY
    # With one stage, each copy waits for the MMA before it, and each MMA for its copy.
    latency = MEMORY_LATENCY / (config.stages - 1) if config.stages > 1 else MEMORY_LATENCY + busy
    # Each row of a panel is a request, however narrow.
    lhs, rhs = (
        layout.bytes / min(layout.swizzle, SM_PORT_BYTES_PER_CYCLE)
        for layout in candidate.stage_layouts
    )
    port = lhs * candidate.cuts[ROW] + rhs * candidate.cuts[COLUMN]
    copying = _plain_copy_cycles(candidate)
    if specialized:
        return max(busy, latency, port, copying, BARRIER_CYCLES)
    # All warps meet at a barrier each step, and only another block can fill the gap.
    return max(busy, latency / together, port) + (BARRIER_CYCLES / together + copying) / together


def _shared_cycles(candidate: Candidate) -> float:
    """Registers keep an operand for a warp's whole strip; `wgmma` reads it for each instruction."""
    config, atom = candidate.config, candidate.atom
    lhs, rhs = candidate.operand_bytes
    lhs_reads = config.warps[COLUMN] * (candidate.cuts[COLUMN] if atom.reads_shared else 1)
    rhs_reads = config.tile[ROW] // atom.m if atom.reads_shared else config.warps[ROW]
    return (lhs * lhs_reads + rhs * rhs_reads) / SHARED_BYTES_PER_CYCLE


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
    instructions += LOAD_COST * candidate.scale_registers * depth // recipe.span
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


def _misalignment(access: Access, sizes: Sizes) -> float:
    """Rows that straddle L2's sectors or lines take more requests. It assumes a dense operand."""
    pitch = getattr(sizes, access.contiguous_axis) * DTYPES[access.dtype].bits // 8
    return SPLIT_SECTORS if pitch % SECTOR_BYTES else SPLIT_LINES if pitch % LINE_BYTES else 1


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
        per_element += size * STORE_COST * (1 + (result.contiguous_axis != N))
        per_element += 2 * size / min(result.align, 8)
    per_element += 8 * sum(map(_density, workload.inputs))
    warps = max(1, candidate.team_warps / WARP_SCHEDULERS)
    cycles = candidate.elements_per_thread * warps * per_element * CYCLES_PER_INSTRUCTION
    cycles += reshaping.epilogue_cycles(candidate)
    cycles += MEMORY_LATENCY / 2 if candidate.schedule.persistent else 1.5 * MEMORY_LATENCY
    spare = candidate.available_registers - candidate.accumulator_registers
    return cycles if spare >= _epilogue_registers(candidate) else SPILL_PENALTY * cycles


def _density(access: Access) -> float:
    """Its elements for each of the product's; none to speak of, for a vector."""
    blocks = access.block_along(M), access.block_along(N)
    return 0 if WHOLE in blocks else 1 / math.prod(blocks)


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
        24
        + inputs
        + 16 * max(0, math.ceil(sum(map(_density, workload.results))) - 1)
        + 32 * (workload.epilogue_cost > 16)
    )
    return min(needed, 80)


def _dram_bytes(candidate: Candidate, sizes: Sizes) -> float:
    workload = candidate.workload
    total = 0.0
    for access in (*workload.operands, *workload.inputs, *workload.results):
        size = DTYPES[access.dtype].bits / 8
        for axis, block in zip(access.axes, access.blocks, strict=True):
            size *= 1 if block == WHOLE else getattr(sizes, axis) / block
        if access in workload.operands and workload.gate_axis in access.axes:
            size *= 1 if workload.gate_is_split else workload.gates
        total += size
    return total


def _ceil(numerator: int, denominator: int) -> int:
    return max(1, -(-numerator // denominator))
