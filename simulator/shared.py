"""A CTA's shared memory, and what is known about each of its bytes."""

from functools import lru_cache

import numpy as np

from .errors import Fault, check_alignment, first_offender
from .lanes import Array
from .ordering import AccessLog, WarpClock

# As on Hopper, the first kilobyte is not the kernel's. A null pointer is then out of bounds.
SHARED_START = 1024
RANK_SHIFT = 24  # From this bit, a shared address holds the rank of its CTA, as on a GPU.
CELL = 16  # wgmma and TMA move aligned pieces of this many bytes.

_UNDEFINED = 1  # Never written, or written with a value that depends on such a byte.
_INCOMING = 2  # An asynchronous copy will write it.
_MBARRIER = 4  # Part of an mbarrier object.

Loaded = tuple[Array, Array | None]
"""Rows of bytes, and their poison (see poison.py) if they have any."""


def swizzled(addresses: Array, width: int) -> Array:
    """Applies the swizzle of `width` bytes (0: none), which TMA and wgmma share."""
    if not width:
        return addresses
    result: Array = addresses ^ (addresses >> 3 & width - CELL)
    return result


@lru_cache(maxsize=4096)
def _rows(address_bytes: bytes, size: int, end: int) -> Array:
    """Checks an access, and numbers its rows. Every CTA and every lap repeats the same."""
    addresses = np.frombuffer(address_bytes, np.int64)
    outside = (addresses < SHARED_START) | (addresses > end - size)
    if outside.any():
        at = first_offender(outside)
        raise Fault(
            f"out of bounds: {size} bytes at offset {addresses[at] - SHARED_START} "
            f"of {end - SHARED_START} bytes of shared memory",
            at,
        )
    check_alignment(addresses, size, "shared")
    return addresses >> size.bit_length() - 1


def _require_fence(
    addresses: Array, verb: str, log: AccessLog, access: str, clock: WarpClock
) -> None:
    if (late := log.unfenced(addresses // CELL, clock)) is not None:
        at = first_offender(late)
        raise Fault(
            f"shared memory at offset {addresses[at] - SHARED_START} is {verb} through the async "
            f"proxy with no fence.proxy.async between a thread's {access} and this instruction",
            at,
        )


class SharedMemory:
    """Every access is an int64 array of addresses with one row of `size` bytes at each."""

    def __init__(self, end: int) -> None:
        self._end = end
        padded = -(-end // 32) * 32
        self._data = np.full(padded, 0xCD, np.uint8)
        self._state = np.full(padded, _UNDEFINED, np.uint8)
        self._poison = np.zeros(padded, np.int32)
        self._readers = np.zeros(padded // CELL, np.int32)  # Asynchronous reads in flight.
        self._async_line = np.zeros(padded // CELL, np.int32)  # The latest one, for messages.
        self._loads = AccessLog(padded // CELL)
        self._stores = AccessLog(padded // CELL)

    def load(self, addresses: Array, size: int, line: int, clock: WarpClock) -> Loaded:
        loaded = self._read(addresses, size, line)
        self._loads.note(addresses // CELL, clock)
        return loaded

    def store(self, addresses: Array, data: Array, poison: Array | None, clock: WarpClock) -> None:
        size = data.shape[1]
        rows = self._writable_rows(addresses, size)
        self.finish_write(addresses, data, clock)
        if poison is not None:
            self._state.reshape(-1, size)[rows] |= (poison != 0) * np.uint8(_UNDEFINED)
            self._poison.reshape(-1, size)[rows] = poison

    def begin_write(self, addresses: Array, size: int, line: int) -> None:
        """Reserves the destination of an asynchronous copy until `finish_write`."""
        self._state.reshape(-1, size)[self._writable_rows(addresses, size)] = _INCOMING
        self._async_line[addresses // CELL] = line

    def require_fence_before_bulk_write(self, addresses: Array, clock: WarpClock) -> None:
        _require_fence(addresses, "overwritten", self._loads, "load", clock)
        _require_fence(addresses, "overwritten", self._stores, "store", clock)

    def forget_stores(self, addresses: Array) -> None:
        self._stores.forget(addresses // CELL)

    def finish_write(self, addresses: Array, data: Array, clock: WarpClock | None) -> None:
        """`clock` is the writing warp's, or None for the async proxy."""
        size = data.shape[1]
        rows = addresses // size
        self._data.reshape(-1, size)[rows] = data
        self._state.reshape(-1, size)[rows] = 0
        if clock:
            self._stores.note(addresses // CELL, clock)

    def begin_read(self, addresses: Array, line: int, clock: WarpClock) -> Loaded:
        """Reads cells through the async proxy. They may not change until `finish_read`."""
        loaded = self._read(addresses, CELL, line)
        _require_fence(addresses, "read", self._stores, "store", clock)
        cells = addresses // CELL
        self._readers[cells] += 1
        self._async_line[cells] = line
        return loaded

    def finish_read(self, addresses: Array) -> None:
        self._readers[addresses // CELL] -= 1

    def reserve_mbarrier(self, address: int) -> None:
        self._state.reshape(-1, 8)[self._writable_rows(np.array([address]), 8)] = _MBARRIER

    def release_mbarrier(self, address: int) -> None:
        self._state[address : address + 8] = _UNDEFINED

    def line_of_unfinished_read(self) -> int | None:
        cells = np.flatnonzero(self._readers)
        return int(self._async_line[cells[0]]) if len(cells) else None

    def _read(self, addresses: Array, size: int, line: int) -> Loaded:
        rows = _rows(addresses.tobytes(), size, self._end)
        data = self._data.reshape(-1, size).take(rows, axis=0)
        state = self._state.reshape(-1, size).take(rows, axis=0)
        if not np.count_nonzero(state):
            return data, None
        self._refuse(addresses, state & (_INCOMING | _MBARRIER), "read")
        earlier = self._poison.reshape(-1, size)[rows]
        poison = np.where(state & _UNDEFINED, np.where(earlier, earlier, line), 0)
        return data, poison.astype(np.int32)

    def _writable_rows(self, addresses: Array, size: int) -> Array:
        rows = _rows(addresses.tobytes(), size, self._end)
        state = self._state.reshape(-1, size).take(rows, axis=0)
        self._refuse(addresses, state & (_INCOMING | _MBARRIER), "overwritten")
        readers = self._readers[addresses // CELL]
        if np.count_nonzero(readers):
            at = first_offender(readers)
            raise Fault(
                f"shared memory at offset {addresses[at] - SHARED_START} is overwritten while "
                f"the instruction at line {self._async_line[addresses[at] // CELL]} "
                "may still read it",
                at,
            )
        return rows

    def _refuse(self, addresses: Array, state: Array, verb: str) -> None:
        if not np.count_nonzero(state):
            return
        at = first_offender(state)
        found = np.bitwise_or.reduce(state[at])
        if found & _INCOMING:
            line = self._async_line[addresses[at] // CELL]
            reason = f"before the wait for the asynchronous copy at line {line}"
        else:
            reason = "but holds an mbarrier"
        offset = addresses[at] - SHARED_START
        raise Fault(f"shared memory at offset {offset} is {verb} {reason}", at)
