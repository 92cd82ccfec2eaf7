"""Zeroed words for kernels that count arrivals, shared only by launches that run one after another.

A kernel leaves them zero, so they are cleared once, when they are allocated.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager

from gemmc.runtime.devices.driver import call
from gemmc.runtime.devices.interface import COUNTER_BYTES
from gemmc.runtime.devices.streams import PER_THREAD_STREAM, capture_id, private_stream

_SETS_PER_ALLOCATION = 64


class Counters:
    """One set for each stream of a GPU, and for each stream of each graph that is captured.

    None is ever given back: a graph may be replayed at any time.
    """

    def __init__(self, setting_up: Callable[[], AbstractContextManager[None]]) -> None:
        self._setting_up = setting_up
        self._taken: dict[Hashable, int] = {}
        self._free: list[int] = []
        self._thread = threading.local()

    def address(self, stream: int) -> int:
        """Needs a current context."""
        # This handle names a different stream on each thread.
        taken = vars(self._thread) if stream == PER_THREAD_STREAM else self._taken
        key = stream, capture_id(stream)
        return taken.get(key) or self._take(taken, key)  # type: ignore[call-overload,arg-type]

    def _take(self, taken: dict[Hashable, int], key: Hashable) -> int:
        with self._setting_up():
            if key not in taken:
                self._free = self._free or _allocate()
                taken[key] = self._free.pop()
        return taken[key]


def _allocate() -> list[int]:
    size = _SETS_PER_ALLOCATION * COUNTER_BYTES
    start = int(call("cuMemAlloc", size))
    with private_stream() as stream:
        call("cuMemsetD8Async", start, 0, size, stream)
    return list(range(start, start + size, COUNTER_BYTES))
