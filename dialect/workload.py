"""What the selection passes know of a problem. Plain data: choosing a config needs no MLIR."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

BATCH, M, N, K = "batch", "m", "n", "k"
SWAPPED = {BATCH: BATCH, M: N, N: M, K: K}
DEFAULT_ALIGN = 16


@dataclass(frozen=True)
class Sizes:
    """The extents to tune for. A kernel runs at any other size too."""

    m: int = 4096
    n: int = 4096
    k: int = 4096
    batch: int = 1

    def swapped(self) -> Sizes:
        return replace(self, m=self.n, n=self.m)


@dataclass(frozen=True)
class Access:
    """A tensor that a kernel reads or writes. `axes` names each dimension's problem axis."""

    dtype: str
    axes: tuple[str, ...]
    align: int = DEFAULT_ALIGN

    @property
    def contiguous_axis(self) -> str:
        return self.axes[-1]

    def swapped(self) -> Access:
        return replace(self, axes=tuple(SWAPPED[axis] for axis in self.axes))


@dataclass(frozen=True)
class Workload:
    """A problem without its sizes. `epilogue_cost` estimates instructions per result element."""

    lhs: Access
    rhs: Access
    inputs: tuple[Access, ...]
    results: tuple[Access, ...]
    epilogue_cost: int = 0

    def swapped(self) -> Workload:
        """The same problem, computed as its transpose."""
        return replace(
            self,
            lhs=self.rhs.swapped(),
            rhs=self.lhs.swapped(),
            inputs=tuple(access.swapped() for access in self.inputs),
            results=tuple(access.swapped() for access in self.results),
        )

    @staticmethod
    def from_dict(fields: dict[str, Any]) -> Workload:
        """The inverse of `dataclasses.asdict`, also after a trip through JSON."""

        def access(entry: dict[str, Any]) -> Access:
            return Access(entry["dtype"], tuple(entry["axes"]), entry["align"])

        return Workload(
            access(fields["lhs"]),
            access(fields["rhs"]),
            tuple(map(access, fields["inputs"])),
            tuple(map(access, fields["results"])),
            fields["epilogue_cost"],
        )
