"""The ways in which a tile moves between global and shared memory."""

import math

from gemmc.dialect.hardware.layouts import CELL_BYTES

# The tensor memory accelerator copies a whole box, started by one thread.
TMA = "tma"
# Each thread starts copies of 4, 8 or 16 bytes.
CP_ASYNC = "cp_async"
# Each thread loads into registers and stores.
PLAIN = "plain"

MAX_BOX_EXTENT = 256
MBARRIER_BYTES = 8


def access_width(align: int, origin_bytes: int = 0) -> int:
    """The most bytes that one access may take, if tiles start at multiples of `origin_bytes`."""
    return math.gcd(align, origin_bytes, CELL_BYTES)


def pipeline_bytes(stages: int) -> int:
    """Each stage has a barrier that says it is full, and one that says it is empty."""
    return 2 * stages * MBARRIER_BYTES
