"""How the simulator reports a failed check."""

from enum import Flag, auto

import numpy as np

from .lanes import Array


class SimulationError(Exception):
    """A failed check or an unknown instruction. Names the PTX line and the thread."""


class Check(Flag):
    """Rules of the ISA that other compilers' kernels break, and that a launch may waive."""

    NONE = 0
    TCGEN05_FENCE = auto()  # A pair of fences surrounds each handover of tensor memory.
    WAIT_AFTER_LOAD = auto()  # A tcgen05.ld lasts until its wait, though its result is used.
    COPY_AFTER_MMA = auto()  # A tcgen05.cp waits for the products that read its destination.
    FENCE_BEFORE_LOAD = auto()  # A proxy fence parts a thread's access from a TMA load over it.
    STORE_AT_EXIT = auto()  # A CTA waits for its TMA stores to read their source.


class Fault(Exception):
    """A failure whose place is not known yet. The scheduler adds the line and the thread.

    `position` counts among the lanes that execute the instruction.
    """

    def __init__(self, message: str, position: int = 0) -> None:
        super().__init__(message)
        self.position = position


def first_offender(bad: Array) -> int:
    """The first row of `bad` that holds a nonzero."""
    return int(np.nonzero(bad)[0][0])


def check_alignment(addresses: Array, size: int, space: str) -> None:
    misaligned = addresses & (size - 1)
    if np.count_nonzero(misaligned):
        at = first_offender(misaligned)
        raise Fault(
            f"misaligned access: {space} address {addresses[at]:#x} is not a multiple of {size}", at
        )
