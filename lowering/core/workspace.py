"""Lays out the device memory in which a kernel's blocks and launches meet."""

from __future__ import annotations

from collections.abc import Hashable

from gemmc.lowering.core import chunks
from gemmc.lowering.core.chunks import Buffer, Cut
from gemmc.runtime.format.description import (
    WORKSPACE_ALIGNMENT,
    WORKSPACE_MB,
    Assumption,
    Definition,
    Expression,
)


class Workspace:
    """Buffers lie in the order in which they are first asked for.

    Each launch has its own `resident_clusters`. So a buffer that follows one whose size names it
    can serve a single launch only.
    """

    def __init__(self) -> None:
        self._sizes: dict[Hashable, Expression] = {}
        self._ranges: dict[Hashable, Buffer] = {}
        self.cuts: dict[int, Cut] = {}

    def address(self, key: Hashable, size: Expression, range_: Buffer | None = None) -> Expression:
        """Of the `size` bytes that `key` stands for. Their content is undefined at first.

        A size that depends on the width of bands comes with its `range_`.
        """
        self._sizes.setdefault(key, size)
        if "resident_clusters" not in size:
            self._ranges.setdefault(key, range_ or Buffer(size, size))
        return " + ".join(["workspace", *self._padded_sizes()[: list(self._sizes).index(key)]])

    @property
    def bytes(self) -> Expression:
        return " + ".join([*self._padded_sizes()[:-1], *list(self._sizes.values())[-1:]]) or "0"

    @property
    def limit(self) -> Assumption:
        """On the buffers that grow with the problem."""
        least = " + ".join(buffer.least for buffer in self._ranges.values()) or "0"
        return Assumption(
            f"{least} <= {self._limit_bytes}",
            f"the totals of its reductions fit in {WORKSPACE_MB} MB of workspace; "
            "call it on a part of the axes that they keep",
        )

    @property
    def definitions(self) -> tuple[Definition, ...]:
        """Of the bands that keep it within the limit."""
        if not self.cuts:
            return ()
        return tuple(chunks.definitions(self.cuts, list(self._ranges.values()), self._limit_bytes))

    @property
    def _limit_bytes(self) -> int:
        return (WORKSPACE_MB << 20) - WORKSPACE_ALIGNMENT * max(len(self._sizes) - 1, 0)

    def _padded_sizes(self) -> list[Expression]:
        step = WORKSPACE_ALIGNMENT
        return [f"ceildiv({size}, {step}) * {step}" for size in self._sizes.values()]
