"""The limits of cutting a tile's K among several clusters, which the planner and the pass share."""

from __future__ import annotations

from dataclasses import dataclass

from gemmc.dialect.hardware.layouts import COLUMN, LINE_BYTES, ROW
from gemmc.dialect.hardware.targets import KB
from gemmc.dialect.plan.config import Config

MAX_SPLITS = 64
# Stream-K numbers the k-tiles of a wave of tiles in 32 bits.
MAX_STREAM_K_TILES = 2**20
# The launch ABI gives a kernel this many counters. A CTA's tile takes one while it is cut.
COUNTERS = 1024
# It leaves room, within a call's 64 MB, for the workspace's other users.
_WORKSPACE_BYTES = 40 * KB * KB
# The CTA that arrives last reads all of a tile's partial sums, alone.
_GATHERED_BYTES = 512 * KB


@dataclass(frozen=True)
class Splitting:
    """The limits for one config. `sum_bytes` is the size of one CTA's accumulators."""

    config: Config
    sum_bytes: int

    def most_tiles(self, partials: int) -> int:
        """How many clusters' tiles can be cut, if each leaves that many partial sums."""
        ctas = min(COUNTERS, _WORKSPACE_BYTES // (partials * self.sum_bytes))
        return ctas // (self.config.cluster[ROW] * self.config.cluster[COLUMN])

    @property
    def most_slices(self) -> int:
        """The most K slices that stream-K makes of a tile's length."""
        return min(max(_GATHERED_BYTES // self.sum_bytes, 4), 16)

    @property
    def overhead_k_tiles(self) -> int:
        """What the reduction costs, in k-tiles. Stream-K cuts no tile to save less."""
        stage_bytes = (self.config.tile[ROW] + self.config.tile[COLUMN]) * LINE_BYTES
        return 4 + 3 * self.sum_bytes // stage_bytes
