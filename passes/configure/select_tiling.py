from __future__ import annotations

from dataclasses import dataclass

from gemmc.passes.configure.selection import Selection


@dataclass(frozen=True)
class SelectTiling(Selection):
    """Chooses the tile, warps, cluster, schedule and orientation of least estimated time.

    Before:  gemm.config = {atom = "wgmma.m64k16"}
    After:   gemm.config = {atom = "wgmma.m64k16", tile = array<i64: 128, 256, 64>,
                            warps = array<i64: 8, 1>, schedule = "cooperative", ...}
    """

    name = "gemm-select-tiling"
    fills = ("tile", "warps", "cluster", "schedule", "split_k", "swap_ab", "raster")
