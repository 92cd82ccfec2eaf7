"""The ways in which a tile moves between global and shared memory."""

import math
from typing import NamedTuple

from gemmc.dialect.hardware.layouts import CELL_BYTES, WORD_BYTES

# The tensor memory accelerator copies a whole box, started by one thread.
TMA = "tma"
# Each thread starts copies of 4, 8 or 16 bytes.
CP_ASYNC = "cp_async"
# Each thread loads into registers and stores.
PLAIN = "plain"

MAX_BOX_EXTENT = 256
MBARRIER_BYTES = 8
# A thread makes up to this many accesses in a row; more become a loop.
COPY_BATCH = 16


class Coverage(NamedTuple):
    """Threads cover `down` rows at a time, with so many `across` each. One batch takes `rows`."""

    down: int
    across: int
    rows: int


def coverage(rows: int, per_row: int, threads: int, batch: int = COPY_BATCH) -> Coverage:
    """How threads copy a tile whose `rows` each take `per_row` accesses."""
    across = math.gcd(per_row, threads)
    down = math.gcd(threads // across, rows)
    most = down * max(1, batch // (per_row // across))
    if most < rows:
        most = max(down, math.gcd(1 << most.bit_length() - 1, rows))
    return Coverage(down, across, min(most, rows))


def access_width(align: int, origin_bytes: int = 0) -> int:
    """The most bytes that one access may take, if tiles start at multiples of `origin_bytes`."""
    return math.gcd(align, origin_bytes, CELL_BYTES)


def pipeline_bytes(stages: int) -> int:
    """Each stage has a barrier that says it is full, and one that says it is empty."""
    return 2 * stages * MBARRIER_BYTES


# The slots of a tile queue, each with its barriers and a word. Where K is short, the producer runs
# several work tiles ahead of the epilogue.
QUEUE_SLOTS = 4
QUEUE_BYTES = pipeline_bytes(QUEUE_SLOTS) + QUEUE_SLOTS * WORD_BYTES
