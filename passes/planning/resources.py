"""The units and rules by which a `Candidate` plans its scales, shared memory and registers."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from gemmc.dialect.hardware.atoms import TiledAtom
from gemmc.dialect.hardware.copy_kinds import access_width
from gemmc.dialect.hardware.layouts import LINE_BYTES, WORD_BYTES
from gemmc.dialect.hardware.targets import (
    MAX_THREAD_REGISTERS,
    REGISTERS_PER_SM,
    WARP_SIZE,
    WARPGROUP_WARPS,
)
from gemmc.dialect.plan.kernel_plan import (
    CONSUMER,
    PRODUCER,
    SCRATCH,
    KernelPlan,
    Region,
    RoleBudget,
)
from gemmc.dialect.plan.workload import WHOLE, Access
from gemmc.runtime.dtypes import DTYPES

# A warp stores a result in subtiles of at most this size, each through one epilogue stage.
SUBTILE_ROWS, SUBTILE_COLUMNS = 16, 64
EPILOGUE_STAGE_BYTES = SUBTILE_ROWS * LINE_BYTES
# Warps reduce together one subtile's results at a time: a row of 64 words, at most.
SCRATCH_BYTES_PER_WARP = 256


class ScaleLoad(NamedTuple):
    """A load of one scaling's scales or zero points, which a k-tile `repeats` so many times.

    It has a value for every `granule` rows or columns, and takes `width` bytes at a time.
    """

    side: int
    scaling: int
    is_zeros: bool
    repeats: int
    bytes: int
    granule: int
    width: int
    can_be_staged: bool


def scale_loads(
    tiled: TiledAtom, side: int, access: Access, depth: int, strips: int, is_ragged: bool
) -> Iterator[ScaleLoad]:
    """The loads for an operand's `strips`. A ragged one may start inside a scale block."""
    for index, scaling in enumerate(access.scalings):
        granule, is_uniform = 1, True
        if scaling.outer > 1 and not is_ragged:
            granule = math.gcd(scaling.outer, tiled.accumulator_layout.warp_extent(side))
            is_uniform = granule == 1 or granule % tiled.accumulator_layout.lane_extent(side) == 0
        entries = 1 if scaling.outer == WHOLE else (tiled.rows, tiled.columns)[side] // granule
        varies = scaling.depth != WHOLE
        count = strips * (depth // math.gcd(depth, scaling.depth) if varies else 1)
        # A scale that is constant along K waits for the epilogue, but a zero point cannot.
        for is_zeros, dtype, run in (
            (False, scaling.dtype, scaling.scales_run * varies),
            (True, scaling.zeros_dtype, scaling.zeros_run * scaling.has_zeros),
        ):
            if run:
                size = DTYPES[dtype].bytes
                width = access_width(run * size, entries * size)
                fits = is_uniform and width >= WORD_BYTES
                yield ScaleLoad(side, index, is_zeros, count, entries * size, granule, width, fits)


def padded(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment


def plan_roles(consumer_warps: int, producer_registers: int = 0) -> dict[str, RoleBudget]:
    """Shares out an SM's registers. Where they are short, a producer keeps only so many."""
    warps = consumer_warps + (WARPGROUP_WARPS if producer_registers else 0)
    each = min(REGISTERS_PER_SM // (warps * WARP_SIZE) // 8 * 8, MAX_THREAD_REGISTERS)
    if not producer_registers:
        return {CONSUMER: RoleBudget(warps, each)}
    producer = consumer = each
    if each < MAX_THREAD_REGISTERS:
        producer = producer_registers
        consumer = (each * warps - producer * WARPGROUP_WARPS) // consumer_warps // 8 * 8
    return {
        PRODUCER: RoleBudget(WARPGROUP_WARPS, producer),
        CONSUMER: RoleBudget(consumer_warps, consumer),
    }


def plan_without_mainloop(warps: int) -> KernelPlan:
    """The plan of a launch that only finishes reductions."""
    scratch = Region(0, warps * SCRATCH_BYTES_PER_WARP)
    return KernelPlan([], plan_roles(warps), {SCRATCH: scratch})
