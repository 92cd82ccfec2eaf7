"""A dictionary of limited size that threads may share."""

from __future__ import annotations

import threading
from collections.abc import Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class BoundedCache(Generic[Value]):
    """Forgets its oldest entry when full. A look-up is a plain `dict.get` and takes no lock."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: dict[Hashable, Value] = {}
        self._lock = threading.Lock()
        self.get = self._entries.get

    def put(self, key: Hashable, value: Value) -> Value:
        with self._lock:
            if len(self._entries) >= self._capacity:
                del self._entries[next(iter(self._entries))]
            self._entries[key] = value
        return value
