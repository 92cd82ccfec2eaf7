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
