"""What the selection passes know of a problem. Plain data: choosing a config needs no MLIR."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

BATCH, M, N, K = "batch", "m", "n", "k"
AXIS_AFTER_SWAP = {BATCH: BATCH, M: N, N: M, K: K}
DEFAULT_ALIGN = 16
# As the extent of a block of scales: the whole axis.
WHOLE = -1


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
class Blocking:
    """One scaling of an operand. A block is `outer` rows or columns by `depth` of K."""

    dtype: str
    outer: int
    depth: int
    has_zeros: bool = False


@dataclass(frozen=True)
class Access:
    """A tensor that a kernel reads or writes. `axes` names each dimension's problem axis."""

    dtype: str
    axes: tuple[str, ...]
    align: int = DEFAULT_ALIGN
    scalings: tuple[Blocking, ...] = ()

    @property
    def contiguous_axis(self) -> str:
        return self.axes[-1]

    @property
    def has_zeros(self) -> bool:
        return any(scaling.has_zeros for scaling in self.scalings)

    def swapped(self) -> Access:
        return replace(self, axes=tuple(AXIS_AFTER_SWAP[axis] for axis in self.axes))


@dataclass(frozen=True)
class Product:
    """The product's type and its attributes. `tail_bits` is what K leaves of a last byte."""

    dtype: str = "f32"
    op: str | None = None
    acc: str | None = None
    precision: str | None = None
    fast_accum: bool = False
    tail_bits: int = 0


@dataclass(frozen=True)
class Workload:
    """A problem without its sizes. `epilogue_cost` estimates instructions per result element."""

    lhs: Access
    rhs: Access
    inputs: tuple[Access, ...]
    results: tuple[Access, ...]
    epilogue_cost: int = 0
    product: Product = Product()

    @property
    def operands(self) -> tuple[Access, Access]:
        return self.lhs, self.rhs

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
            scalings = tuple(Blocking(**scaling) for scaling in entry["scalings"])
            return Access(entry["dtype"], tuple(entry["axes"]), entry["align"], scalings)

        return Workload(
            access(fields["lhs"]),
            access(fields["rhs"]),
            tuple(map(access, fields["inputs"])),
            tuple(map(access, fields["results"])),
            fields["epilogue_cost"],
            Product(**fields["product"]),
        )
