"""What the selection passes know of a problem. Plain data: choosing a config needs no MLIR."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from gemmc.runtime.dtypes import DTYPES

BATCH, M, N, K = "batch", "m", "n", "k"
AXIS_AFTER_SWAP = {BATCH: BATCH, M: N, N: M, K: K}
DEFAULT_ALIGN = 16
# As the extent of a block of scales: the whole axis.
WHOLE = -1
# As a product's precision: its fp8 operands were widened, so their sums keep all of f32's bits.
FULL = "full"

T = TypeVar("T")


def swap_last_two(items: tuple[T, ...]) -> tuple[T, ...]:
    """What a transpose does to anything that has an entry for each axis."""
    return (*items[:-2], items[-1], items[-2])


def longest_i32_sum(lhs: str, rhs: str) -> int:
    """The K up to which a product of these integer types fits i32, whatever their values."""
    types = DTYPES[lhs], DTYPES[rhs]
    largest = [2**t.bits - 1 if t.kind == "unsigned" else 2 ** (t.bits - 1) for t in types]
    return int((2**31 - 1) // math.prod(largest))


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
    """A tensor that a kernel reads or writes. `axes` names each dimension's problem axis.

    `blocks` says how much of that axis one element covers: 1 unless given, or WHOLE.
    """

    dtype: str
    axes: tuple[str, ...]
    align: int = DEFAULT_ALIGN
    scalings: tuple[Blocking, ...] = ()
    blocks: tuple[int, ...] = ()
    interleaved: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "blocks", self.blocks or (1,) * len(self.axes))

    @property
    def contiguous_axis(self) -> str:
        """Empty for a result of rank 0."""
        return self.axes[-1] if self.axes else ""

    def block_along(self, axis: str) -> int:
        """WHOLE along an axis that it lacks."""
        return self.blocks[self.axes.index(axis)] if axis in self.axes else WHOLE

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
    # It changes no config, so it stays out of the text that tuned ones are filed under.
    exact: bool = field(default=False, repr=False)


@dataclass(frozen=True)
class Reshape:
    """An op that moves values between the product's elements: "slice", "reduce" or "spread".

    `before` and `after` are how many of the product's rows and columns one element covers, or
    WHOLE. A split is not among these: it makes gates.
    """

    kind: str
    before: tuple[int, int]
    after: tuple[int, int]
    across_batch: bool = False

    def swapped(self) -> Reshape:
        return replace(self, before=self.before[::-1], after=self.after[::-1])


@dataclass(frozen=True)
class Workload:
    """A problem without its sizes. `epilogue_cost` estimates instructions per product element.

    A tile has an accumulator for each of the `gates`. They differ in the operand that runs along
    `gate_axis`: each has its own such argument or, with `gate_is_split`, an equal part of one.
    With a `grouped_axis`, the batch axis counts groups. An epilogue that `straddles_groups` has
    steps, splits or blocks along that axis, so its tiles cannot start where groups do.
    """

    lhs: Access
    rhs: Access
    inputs: tuple[Access, ...]
    results: tuple[Access, ...]
    epilogue_cost: int = 0
    product: Product = Product()
    gates: int = 1
    gate_axis: str = N
    gate_is_split: bool = False
    grouped_axis: str | None = None
    reshapes: tuple[Reshape, ...] = ()
    straddles_groups: bool = False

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
            gate_axis=AXIS_AFTER_SWAP[self.gate_axis] if self.gates > 1 else self.gate_axis,
            grouped_axis=self.grouped_axis and AXIS_AFTER_SWAP[self.grouped_axis],
            reshapes=tuple(reshape.swapped() for reshape in self.reshapes),
        )

    @staticmethod
    def from_dict(fields: dict[str, Any]) -> Workload:
        """The inverse of `dataclasses.asdict`, also after a trip through JSON."""

        def access(entry: dict[str, Any]) -> Access:
            scalings = tuple(Blocking(**scaling) for scaling in entry["scalings"])
            axes, blocks = tuple(entry["axes"]), tuple(entry.get("blocks", ()))
            return Access(
                entry["dtype"], axes, entry["align"], scalings, blocks, entry["interleaved"]
            )

        def reshape(entry: dict[str, Any]) -> Reshape:
            before, after = tuple(entry["before"]), tuple(entry["after"])
            return Reshape(entry["kind"], before, after, entry["across_batch"])

        return Workload(
            access(fields["lhs"]),
            access(fields["rhs"]),
            tuple(map(access, fields["inputs"])),
            tuple(map(access, fields["results"])),
            fields["epilogue_cost"],
            Product(**fields["product"]),
            fields.get("gates", 1),
            fields.get("gate_axis", N),
            fields.get("gate_is_split", False),
            fields.get("grouped_axis"),
            tuple(map(reshape, fields.get("reshapes", ()))),
            fields.get("straddles_groups", False),
        )
