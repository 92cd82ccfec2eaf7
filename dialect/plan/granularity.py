"""How finely a dimension samples its problem axis. Plain data, which tracing uses too."""

from __future__ import annotations

from typing import NamedTuple

from gemmc.dialect.plan.workload import WHOLE


class Grain(NamedTuple):
    """A dimension spans one of an axis's equal `parts`, and an element covers `block` of that."""

    block: int = 1
    parts: int = 1

    def coarser(self, block: int) -> Grain:
        return (
            Grain(WHOLE) if WHOLE in (block, self.block) else Grain(self.block * block, self.parts)
        )

    def count(self, extent: int) -> int:
        """The dimension's size. A dynamic extent is negative, and so is its count."""
        if self.block == WHOLE:
            return 1
        return extent if extent < 0 else -(-(extent // self.parts) // self.block)

    def spell(self, extent: str, is_exact: bool = False) -> str:
        """`count` as an expression. `is_exact` tells that no block is short."""
        if self.block == WHOLE:
            return "1"
        divisor = self.parts * (self.block if is_exact else 1)
        divided = extent if divisor == 1 else f"{extent} // {divisor}"
        return divided if is_exact or self.block == 1 else f"ceildiv({divided}, {self.block})"


FULL = Grain()
