"""Lays out the device memory in which a kernel's blocks and launches meet."""

from __future__ import annotations

from collections.abc import Hashable

from gemmc.runtime.description import Assumption, Expression

ALIGNMENT = 256
LIMIT_MB = 64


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

    @property
    def limit(self) -> Assumption:
        """On the buffers that grow with the problem."""
        sizes = [size for size in self._sizes.values() if "resident_clusters" not in size]
        return Assumption(
            f"{' + '.join(sizes) or 0} <= {LIMIT_MB << 20}",
            f"the partial results of its reductions fit in {LIMIT_MB} MB of workspace; "
            "call it on fewer rows at a time",
        )

    def _padded_sizes(self) -> list[Expression]:
        return [f"ceildiv({size}, {ALIGNMENT}) * {ALIGNMENT}" for size in self._sizes.values()]
