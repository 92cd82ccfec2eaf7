"""What the driver knows of a stream, and the counters that each stream has."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from ctypes import byref, c_float, c_int, c_uint64, c_void_p
from typing import SupportsInt

from gemmc.runtime.devices.driver import bindings, call, raw_driver, raw_failure
from gemmc.runtime.devices.interface import COUNTER_BYTES

LEGACY_STREAM = 1
PER_THREAD_STREAM = 2
_SETS_PER_ALLOCATION = 64


def capture_id(stream: int) -> int | None:
    """Names the graph capture that `stream` is part of, if any. No two captures share a name."""
    if stream <= LEGACY_STREAM:
        return None  # The default stream cannot be captured.
    capturing, identity = c_int(), c_uint64()
    ask = raw_driver().cuStreamGetCaptureInfo_v2
    if status := ask(c_void_p(stream), byref(capturing), byref(identity), None, None, None):
        raise raw_failure("cuStreamGetCaptureInfo", status)
    return identity.value if capturing else None


def seconds_between(start: SupportsInt, end: SupportsInt) -> float:
    """Of two events that have happened."""
    milliseconds, ask = c_float(), raw_driver().cuEventElapsedTime
    if status := ask(byref(milliseconds), c_void_p(int(start)), c_void_p(int(end))):
        raise raw_failure("cuEventElapsedTime", status)
    return milliseconds.value / 1e3


@contextlib.contextmanager
def private_stream() -> Iterator[int]:
    """A stream that waits for no other, so it can work while another one is being captured."""
    stream = int(call("cuStreamCreate", bindings().CUstream_flags.CU_STREAM_NON_BLOCKING.value))
    try:
        yield stream
        call("cuStreamSynchronize", stream)
    finally:
        bindings().cuStreamDestroy(stream)


class Counters:
    """Zeroed words for kernels that count arrivals, shared only by launches that run in turn.

    There is a set for each stream of a GPU, and for each stream of each graph that is captured. A
    kernel leaves its set zero, so it is cleared once. None is ever given back: a graph may be
    replayed at any time.
    """

    def __init__(self, setting_up: Callable[[], AbstractContextManager[None]]) -> None:
        self._setting_up = setting_up
        self._taken: dict[Hashable, int] = {}
        self._free: list[int] = []
        self._thread = threading.local()

    def address(self, stream: int) -> int:
        """Needs a current context."""
        key: Hashable = stream, capture_id(stream)
        if stream == PER_THREAD_STREAM:
            # This handle names another stream on each thread. A thread's number is used again.
            key = key, vars(self._thread).setdefault("token", object())
        return self._taken.get(key) or self._take(key)

    def _take(self, key: Hashable) -> int:
        with self._setting_up():
            if key not in self._taken:
                self._free = self._free or _allocate()
                self._taken[key] = self._free.pop()
        return self._taken[key]


def _allocate() -> list[int]:
    size = _SETS_PER_ALLOCATION * COUNTER_BYTES
    start = int(call("cuMemAlloc", size))
    with private_stream() as stream:
        call("cuMemsetD8Async", start, 0, size, stream)
    return list(range(start, start + size, COUNTER_BYTES))
