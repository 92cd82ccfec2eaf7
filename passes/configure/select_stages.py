from __future__ import annotations

from dataclasses import dataclass

from gemmc.passes.configure.selection import Selection


@dataclass(frozen=True)
class SelectStages(Selection):
    """Chooses how many k-tiles of the operands shared memory holds at once.

    Before:  gemm.config = {tile = array<i64: 128, 256, 64>, ...}
    After:   gemm.config = {tile = array<i64: 128, 256, 64>, stages = 4, ...}
    """

    name = "gemm-select-stages"
    fills = ("stages",)
