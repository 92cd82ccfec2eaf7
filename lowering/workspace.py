"""Lays out the device memory in which a kernel's blocks and launches meet."""

from __future__ import annotations

from collections.abc import Hashable

from gemmc.runtime.description import Expression

ALIGNMENT = 256


class Workspace:
    """Buffers lie in the order in which they are first asked for.

    Each launch has its own `resident_clusters`. So a buffer that follows one whose size names it
    can serve a single launch only.
    """

    def __init__(self) -> None:
        self._sizes: dict[Hashable, Expression] = {}

    def address(self, key: Hashable, size: Expression) -> Expression:
        """Of the `size` bytes that `key` stands for. Their content is undefined at first."""
        self._sizes.setdefault(key, size)
        return " + ".join(["workspace", *self._padded_sizes()[: list(self._sizes).index(key)]])

    @property
    def bytes(self) -> Expression:
        return " + ".join([*self._padded_sizes()[:-1], *list(self._sizes.values())[-1:]]) or "0"

    def _padded_sizes(self) -> list[Expression]:
        return [f"ceildiv({size}, {ALIGNMENT}) * {ALIGNMENT}" for size in self._sizes.values()]
