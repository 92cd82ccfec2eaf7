"""How a kernel moves its data, and what that takes of shared memory and registers.

The legality check calls these functions on a workload, and the rewriting passes on the IR.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from gemmc.dialect.hardware.atoms import SHARED, TiledAtom
from gemmc.dialect.hardware.copy_kinds import CP_ASYNC, PLAIN, TMA, pipeline_bytes
from gemmc.dialect.hardware.layouts import (
    BUFFER_ALIGNMENT,
    CHUNK_BYTES,
    COLUMN,
    LINE_BYTES,
    Point,
    SharedLayout,
)
from gemmc.dialect.hardware.targets import (
    MAX_THREAD_REGISTERS,
    REGISTERS_PER_SM,
    WARP_SIZE,
    WARPGROUP_WARPS,
    Target,
)

# A warp stores a result in subtiles of at most this size, each through one slot of shared memory.
SUBTILE_ROWS, SUBTILE_COLUMNS = 16, 64
SLOT_BYTES = SUBTILE_ROWS * LINE_BYTES
MAX_SLOTS = 4
# What a thread needs beyond its tiles, for addresses and loop counters.
BOOKKEEPING_REGISTERS = 24


def access_width(align: int, origin_bytes: int = 0) -> int:
    """The most bytes that one access may take, if tiles start at multiples of `origin_bytes`."""
    return math.gcd(align, origin_bytes, CHUNK_BYTES)


def load_method(target: Target, width: int) -> str:
    if target.has_tma and width == CHUNK_BYTES:
        return TMA
    return CP_ASYNC if width >= 4 else PLAIN


def store_method(target: Target, width: int) -> str:
    return TMA if target.has_tma and width == CHUNK_BYTES else PLAIN


def stage_layout(
    tiled: TiledAtom, operand: int, shape: Point, element_bytes: int, contiguous: int
) -> SharedLayout:
    """The shared layout of one k-tile of the left (0) or right (1) operand."""
    unit = 0
    if (operand, contiguous) == (1, COLUMN):
        # A strip must start on a panel, unless threads address it and it subdivides one.
        subdivides = not tiled.atom.reads(operand, SHARED) and tiled.strip.bit_count() == 1
        unit = 0 if subdivides else tiled.strip
    return SharedLayout.widest(shape, element_bytes, contiguous, unit)


@dataclass(frozen=True)
class SharedPlan:
    """Byte offsets of the operands' buffers, the results' staging slots, and what follows them."""

    buffers: tuple[int, ...]
    staging: int
    slots: int
    unswizzled: tuple[int, ...]
    barriers: int
    total: int


def plan_shared(
    target: Target,
    stage_bytes: Sequence[int],
    stages: int,
    warps: int,
    teams: int,
    unswizzled: Sequence[int] = (),
) -> SharedPlan:
    """`warps` is those of one team. Stores by TMA get as many slots as fit, and at least one.

    `unswizzled` are the whole sizes of further buffers, which need less alignment.
    """
    buffers = []
    staging = 0
    for size in stage_bytes:
        buffers.append(staging)
        staging += -(-size * stages // BUFFER_ALIGNMENT) * BUFFER_ALIGNMENT
    barrier_bytes = pipeline_bytes(stages) if target.has_tma else 0
    if teams > 1:
        barrier_bytes += pipeline_bytes(teams)
    slot_bytes = warps * teams * SLOT_BYTES
    sizes = [-(-size // CHUNK_BYTES) * CHUNK_BYTES for size in unswizzled]
    room = (target.shared_bytes - staging - sum(sizes) - barrier_bytes) // slot_bytes
    slots = max(1, min(room, MAX_SLOTS if target.has_tma else 1))
    *others, barriers = accumulate(sizes, initial=staging + slots * slot_bytes)
    total = barriers + barrier_bytes
    return SharedPlan(tuple(buffers), staging, slots, tuple(others), barriers, total)


@dataclass(frozen=True)
class RegisterPlan:
    """Registers per thread. `producer` is None where no warpgroup gives any away."""

    consumer: int
    producer: int | None = None


def plan_registers(
    consumer_warps: int, specialized: bool, copies_by_tma: bool, is_busy: bool = False
) -> RegisterPlan:
    """A producer `is_busy` if it also gathers scales, or follows groups or shares of K."""
    warps = consumer_warps + (WARPGROUP_WARPS if specialized else 0)
    even_share = REGISTERS_PER_SM // (warps * WARP_SIZE) // 8 * 8
    if not specialized or even_share >= MAX_THREAD_REGISTERS:
        return RegisterPlan(min(even_share, MAX_THREAD_REGISTERS))
    # A producer whose threads copy keeps a batch of addresses and data.
    producer = (40 if is_busy else 24) if copies_by_tma else 88
    left = even_share * warps - producer * WARPGROUP_WARPS
    return RegisterPlan(left // consumer_warps // 8 * 8, producer)
