"""A CTA's tensor memory: its words, its allocations, and who has touched which part.

An access takes effect as it is issued. That is as good as later, because every access that
conflicts with it must be ordered after its completion, and the vector clocks tell whether it is.
"""

from enum import Enum
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..errors import Check, Fault
from ..lanes import Array
from ..ordering import Progress, WarpClock

LANES, COLUMNS = 128, 512
QUARTER = 32  # The lanes that one warp reaches.
IN_TENSOR_MEMORY = 1 << 30  # Added to the line in a poison that comes from here.

_BAND = 16  # No instruction touches fewer neighbouring lanes.
_UNWRITTEN = -1


class Use(Enum):
    """A way to touch tensor memory."""

    LOAD = "tcgen05.ld", False, Progress.LOADED, "its tcgen05.wait::ld"
    STORE = "tcgen05.st", True, Progress.STORED, "its tcgen05.wait::st"
    COPY = "tcgen05.cp", True, Progress.COMPLETED, "the wait for its tcgen05.commit"
    FACTOR = "tcgen05.mma", False, Progress.COMPLETED, "the wait for its tcgen05.commit"
    SUM = "tcgen05.mma", True, Progress.COMPLETED, "the wait for its tcgen05.commit"

    def __init__(self, opcode: str, writes: bool, done: Progress, wait: str) -> None:
        self.opcode, self.writes, self.done, self.wait = opcode, writes, done, wait


class Region(NamedTuple):
    """Some columns of some lanes."""

    lanes: slice | Array
    columns: slice
    lane_bits: int  # One for each band.
    column_bits: int


@lru_cache(maxsize=4096)
def region(lanes: range | tuple[int, ...], column: int, columns: int) -> Region:
    if column + columns > COLUMNS or max(lanes) >= LANES:
        raise Fault(
            f"out of bounds: lane {max(lanes)}, column {column + columns - 1} "
            f"of tensor memory, which has {LANES} by {COLUMNS}"
        )
    return Region(
        slice(lanes.start, lanes.stop) if isinstance(lanes, range) else np.array(lanes),
        slice(column, column + columns),
        sum({1 << lane // _BAND for lane in lanes}),
        _bits(column, columns),
    )


def split_address(address: int) -> tuple[int, int]:
    """The lane and the column."""
    return address >> 16, address & 0xFFFF


def _bits(first: int, count: int) -> int:
    return (1 << count) - 1 << first


class Access(NamedTuple):
    use: Use
    clock: WarpClock
    number: int  # Counts the warp's operations that complete in the same way.
    line: int


class TensorMemory:
    def __init__(self, waived: Check) -> None:
        self._waived = waived
        self._words = np.full((LANES, COLUMNS), 0xCDCDCDCD, np.uint32)
        self._poison = np.full((LANES, COLUMNS), _UNWRITTEN, np.int32)
        self._latest: dict[tuple[int, int, Use, WarpClock], Access] = {}
        self._allocated = 0  # One bit a column.
        self._most = COLUMNS
        self.allocations: dict[tuple[int, int], int] = {}  # The line, by first column and size.
        self.relinquished = False

    def free_place(self, columns: int) -> int | None:
        """The highest, to break a kernel that takes its address to be 0."""
        if not QUARTER <= columns <= COLUMNS or columns & columns - 1:
            raise Fault(f"an allocation is a power of two from 32 to 512 columns, found {columns}")
        if columns > self._most:
            raise Fault(f"an allocation of {columns} columns follows one of {self._most}")
        if self.relinquished:
            raise Fault("an allocation follows tcgen05.relinquish_alloc_permit")
        places = range(COLUMNS - columns, -1, -columns)
        return next((at for at in places if not self._allocated & _bits(at, columns)), None)

    def allocate(self, first: int, columns: int, line: int) -> None:
        self._most = columns
        self._allocated |= _bits(first, columns)
        self.allocations[first, columns] = line
        self._poison[:, first : first + columns] = _UNWRITTEN

    def free(self, first: int, columns: int) -> None:
        if self.allocations.pop((first, columns), None) is None:
            raise Fault(f"no allocation of {columns} columns lies at {first:#x} in tensor memory")
        self._allocated &= ~_bits(first, columns)

    def require_idle(self, first: int, columns: int, clock: WarpClock) -> None:
        """Freeing is not asynchronous, so it needs the waits but no fences."""
        for (_, column_bits, *_), earlier in self._latest.items():
            if column_bits & _bits(first, columns) and not clock.follows(
                earlier.use.done, earlier.clock, earlier.number
            ):
                raise _unfinished("freed", earlier)

    def read(self, where: Region, access: Access) -> tuple[Array, Array | None]:
        """Gives the words, which the caller must not keep, and their poison if they have any."""
        self._note(where, access)
        return self.peek(where, access.line)

    def peek(self, where: Region, line: int) -> tuple[Array, Array | None]:
        """Reads what the caller is about to write, and so leaves the checks to `write`."""
        words, poison = self._words[where[:2]], self._poison[where[:2]]
        if not np.count_nonzero(poison):
            return words, None
        return words, np.where(poison == _UNWRITTEN, line + IN_TENSOR_MEMORY, poison)

    def write(self, where: Region, words: Array, poison: Array | None, access: Access) -> None:
        self._note(where, access)
        self._words[where[:2]] = words
        self._poison[where[:2]] = 0 if poison is None else poison

    def _note(self, where: Region, access: Access) -> None:
        if outside := where.column_bits & ~self._allocated:
            column = outside.bit_length() - 1
            raise Fault(f"out of bounds: column {column} of tensor memory is not allocated")
        for (lane_bits, column_bits, *_), earlier in self._latest.items():
            overlaps = column_bits & where.column_bits and lane_bits & where.lane_bits
            if overlaps and earlier is not access and (access.use.writes or earlier.use.writes):
                self._require_order(earlier, access, (lane_bits, column_bits) == where[2:])
        self._latest[where.lane_bits, where.column_bits, access.use, access.clock] = access

    def _require_order(self, earlier: Access, later: Access, is_same_region: bool) -> None:
        uses = earlier.use, later.use
        is_pipelined = (
            (uses == (Use.SUM, Use.SUM) and is_same_region)
            or uses == (Use.COPY, Use.FACTOR)
            or (
                later.use is Use.COPY
                and earlier.use in (Use.COPY, Use.FACTOR)
                and Check.COPY_AFTER_MMA in self._waived
            )
        )
        event = Progress.ISSUED if is_pipelined else earlier.use.done, earlier.clock, earlier.number
        verb = "overwritten" if later.use.writes else "read"
        if not later.clock.follows(*event):
            raise _unfinished(verb, earlier)
        fence = None if Check.TCGEN05_FENCE in self._waived else later.clock.missing_fence(*event)
        if fence:
            raise Fault(
                f"tensor memory is {verb} with no tcgen05.fence::{fence}_thread_sync between "
                f"the {earlier.use.opcode} at line {earlier.line} and this instruction"
            )


def _unfinished(verb: str, earlier: Access) -> Fault:
    return Fault(
        f"tensor memory is {verb} while the {earlier.use.opcode} at line {earlier.line} may still "
        f"use it: no chain of barriers leads here from {earlier.use.wait}"
    )
