"""What planning knows of one GPU, or of the part of it that a context may use."""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Card:
    """`hertz` is the boost clock, and `dram_bytes_per_second` the memory's peak.

    `clusters` has how many clusters of 2, 3 and more CTAs run at once, each CTA on an SM of its
    own. A cluster lies within one GPC, and chips of one model differ in their GPCs' sizes.
    """

    name: str
    sms: int
    l2_bytes: int
    hertz: int
    dram_bytes_per_second: int
    clusters: tuple[int, ...] = ()

    def resident_clusters(self, size: int) -> int:
        return self.clusters[size - 2] if 0 <= size - 2 < len(self.clusters) else self.sms // size

    def limited_to(self, sms: int | None) -> Card:
        """The card as a kernel sees it that keeps to so many SMs."""
        if sms is None or sms >= self.sms:
            return self
        clusters = (min(count, sms // size) for size, count in enumerate(self.clusters, 2))
        return replace(self, sms=sms, clusters=tuple(clusters))
