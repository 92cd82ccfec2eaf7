"""The units and limits of a kernel's resources: scales, shared memory, registers and K slices.

A `Candidate` plans by them, and the passes that emit those resources share them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gemmc.dialect.hardware.atoms import TiledAtom
from gemmc.dialect.hardware.copy_kinds import access_width
from gemmc.dialect.hardware.layouts import COLUMN, LINE_BYTES, ROW, WORD_BYTES
from gemmc.dialect.hardware.targets import (
    KB,
    MAX_THREAD_REGISTERS,
    REGISTERS_PER_SM,
    WARP_SIZE,
    WARPGROUP_WARPS,
)
from gemmc.dialect.plan.config import Config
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
MAX_SPLITS = 64
# Stream-K numbers the k-tiles of a wave of tiles in 32 bits.
MAX_STREAM_K_TILES = 2**20
# The launch ABI gives a kernel this many counters. A CTA's tile takes one while it is cut.
COUNTERS = 1024
# It leaves room, within a call's 64 MB, for the workspace's other users.
_WORKSPACE_BYTES = 40 * KB * KB
# The CTA that arrives last reads all of a tile's partial sums, alone.
_GATHERED_BYTES = 512 * KB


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


def plan_roles(
    consumer_warps: int, producer_registers: int = 0, producer_warps: int = WARPGROUP_WARPS
) -> dict[str, RoleBudget]:
    """Shares out an SM's registers. Where they are short, a producer keeps only so many."""
    warps = consumer_warps + (producer_warps if producer_registers else 0)
    each = min(REGISTERS_PER_SM // (warps * WARP_SIZE) // 8 * 8, MAX_THREAD_REGISTERS)
    if not producer_registers:
        return {CONSUMER: RoleBudget(warps, each)}
    producer = consumer = each
    if each < MAX_THREAD_REGISTERS:
        producer = producer_registers
        spare = (each * warps - producer * producer_warps) // consumer_warps
        consumer = min(spare, MAX_THREAD_REGISTERS) // 8 * 8
    return {
        PRODUCER: RoleBudget(producer_warps, producer),
        CONSUMER: RoleBudget(consumer_warps, consumer),
    }


def plan_without_mainloop(warps: int) -> KernelPlan:
    """The plan of a launch that only finishes reductions."""
    scratch = Region(0, warps * SCRATCH_BYTES_PER_WARP)
    return KernelPlan([], plan_roles(warps), {SCRATCH: scratch})


@dataclass(frozen=True)
class Splitting:
    """The limits of cutting a tile's K. `sum_bytes` is the size of one CTA's accumulators."""

    config: Config
    sum_bytes: int

    def most_tiles(self, partials: int) -> int:
        """How many clusters' tiles can be cut, if each leaves that many partial sums."""
        return min(self.most_counted, self.most_partials // partials)

    @property
    def most_counted(self) -> int:
        """The clusters' tiles that there are counters for."""
        return COUNTERS // math.prod(self.config.cluster)

    @property
    def most_partials(self) -> int:
        """The clusters' partial sums that the workspace holds."""
        return _WORKSPACE_BYTES // (self.sum_bytes * math.prod(self.config.cluster))

    @property
    def most_slices(self) -> int:
        """The most K slices that stream-K makes of a tile's length."""
        return min(max(_GATHERED_BYTES // self.sum_bytes, 4), 16)

    @property
    def overhead_k_tiles(self) -> int:
        """What the reduction costs, in k-tiles. Stream-K cuts no tile to save less."""
        stage_bytes = (self.config.tile[ROW] + self.config.tile[COLUMN]) * LINE_BYTES
        return 4 + 3 * self.sum_bytes // stage_bytes
