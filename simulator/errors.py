"""How the simulator reports a failed check."""

import numpy as np

from .lanes import Array


class SimulationError(Exception):
    """A failed check or an unknown instruction. Names the PTX line and the thread."""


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
