"""What the selection passes know of a problem. Plain data: choosing a config needs no MLIR."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Generic, TypeVar

from gemmc.runtime.dtypes import DTYPES

BATCH, M, N, K = "batch", "m", "n", "k"
AXIS_AFTER_SWAP = {BATCH: BATCH, M: N, N: M, K: K}
DEFAULT_ALIGN = 16
# As the extent of a block of scales: the whole axis.
WHOLE = -1
# As a product's precision: its fp8 operands were widened, so their sums keep all of f32's bits.
FULL = "full"
# As a product's precision: short partial sums are added in f32, which rounds where MMAs truncate.
PROMOTED = "promoted"
# As a workload's symmetry: mirrored elements have the same bits if both sum K in one order, or they
# have the same value, and are rounded alike only if one is stored for both.
IN_BITS, IN_VALUE = "bits", "value"

T = TypeVar("T")


def swap_last_two(items: tuple[T, ...]) -> tuple[T, ...]:
    """What a transpose does to anything that has an entry for each axis."""
    return (*items[:-2], items[-1], items[-2])


def rounded_rows(rows: int) -> int:
    """Rounds up to a power of two, so that a class of M has one answer. No rows stay none."""
    return rows and 1 << (rows - 1).bit_length()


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
    """One scaling of an operand. A scale block is `outer` rows or columns by `depth` of K.

    A *run* is how many neighbouring rows' or columns' values one aligned access can read; it is 0
    for a lone number. `depth_run` is how many of one row's scales along K it can, or 0 if rows
    share them or they do not lie along K.
    """

    dtype: str
    outer: int
    depth: int
    has_zeros: bool = False
    scales_run: int = 1
    zeros_run: int = 1
    zeros_dtype: str = "f32"
    depth_run: int = 0
    # The scales lie in bricks, as tensor cores take them.
    swizzled: bool = False


@dataclass(frozen=True)
class Access:
    """A tensor that a kernel reads or writes. `axes` names each dimension's problem axis.

    `blocks` says how much of that axis one element covers: 1 unless given, or WHOLE. An operand
    may be one of several equal `parts` of its tensor, which a split cuts along M or N. One that is
    `gathered` has its rows picked by an index. One that is `sparse` keeps two of each four
    elements along K, beside its metadata. If results are cropped, only a `share` of the tiles
    moves it.
    """

    dtype: str
    axes: tuple[str, ...]
    align: int = DEFAULT_ALIGN
    scalings: tuple[Blocking, ...] = ()
    blocks: tuple[int, ...] = ()
    interleaved: bool = False
    parts: int = 1
    gathered: bool = False
    sparse: bool = False
    # The significant bits of a 4-bit integer less its zero point, if the problem bounds those.
    centred_digits: int | None = None
    share: float = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "blocks", self.blocks or (1,) * len(self.axes))

    @property
    def contiguous_axis(self) -> str:
        """Empty for a result of rank 0."""
        return self.axes[-1] if self.axes else ""

    @property
    def suits_tma(self) -> bool:
        """Whether its tiles are boxes of one array, whose rows start on 16 bytes."""
        return self.align >= DEFAULT_ALIGN and not self.gathered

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
    exact: bool = False


@dataclass(frozen=True)
class Reshape:
    """An op that moves values between the product's elements: "slice", "reduce" or "spread".

    `before` and `after` are how many of the product's rows and columns one element covers, or
    WHOLE. A split is not among these: it makes contractions. An "exchange", the "period" of
    an input, the start of a "crop" and what divides each "piece" of an operand's rows or columns
    have their window as `after`, though each element stays one.
    """

    kind: str
    before: tuple[int, int]
    after: tuple[int, int]
    across_batch: bool = False

    def swapped(self) -> Reshape:
        return replace(self, before=self.before[::-1], after=self.after[::-1])


@dataclass(frozen=True)
class Contraction(Generic[T]):
    """A sum over K of two operands' products, and the accumulator that it adds to.

    A tile's accumulators form a grid. Those in a row of it share their left operand, and those in
    a column their right one. So `relu(x @ v) * (x @ w)` has the accumulators (0, 0) and (0, 1).
    """

    lhs: T
    rhs: T
    accumulator: tuple[int, int] = (0, 0)


def operands_on(side: int, contractions: Sequence[Contraction[T]]) -> list[T]:
    """The operands that a tile loads on the left (side 0) or the right: a shared one only once."""
    return [(c.lhs, c.rhs)[side] for c in contractions if c.accumulator[1 - side] == 0]


@dataclass(frozen=True)
class WorkTiles:
    """How the tile scheduler lays work tiles over a problem.

    With a `grouped_axis`, the batch axis counts groups. Tiles start where groups do, unless the
    epilogue combines elements along that axis: then a tile `spans_groups`. Only the scheduler
    and the estimate of its waves read these two. All else asks for the properties.
    """

    grouped_axis: str | None = None
    spans_groups: bool = False

    @property
    def are_uniform(self) -> bool:
        """Whether each batch is a whole product, and the host knows every tile and its depth."""
        return self.grouped_axis is None

    @property
    def ragged_axis(self) -> str | None:
        """The axis along which many tiles are part empty, and the other operand changes."""
        return self.grouped_axis if self.grouped_axis != K else None

    @property
    def unaligned_axis(self) -> str | None:
        """The axis along which a tile may start at any index."""
        return None if self.spans_groups else self.ragged_axis

    @property
    def masked_axis(self) -> str | None:
        """The axis along which a k-tile adds to only some of an accumulator's elements."""
        return self.ragged_axis if self.spans_groups else None

    def swapped(self) -> WorkTiles:
        return replace(self, grouped_axis=self.grouped_axis and AXIS_AFTER_SWAP[self.grouped_axis])


@dataclass(frozen=True)
class Workload:
    """A problem without its sizes. `epilogue_cost` estimates instructions per product element.

    The contractions share one mainloop, so they agree in types, stride orders and scalings.
    `lhs` and `rhs` are the first one's operands, and stand for all.
    """

    contractions: tuple[Contraction[Access], ...]
    inputs: tuple[Access, ...]
    results: tuple[Access, ...]
    epilogue_cost: int = 0
    product: Product = Product()
    reshapes: tuple[Reshape, ...] = ()
    tiles: WorkTiles = WorkTiles()
    # Set if all the results are symmetric matrices.
    symmetry: str | None = None

    @property
    def lhs(self) -> Access:
        return self.contractions[0].lhs

    @property
    def rhs(self) -> Access:
        return self.contractions[0].rhs

    @cached_property
    def operands(self) -> tuple[Access, Access]:
        return self.lhs, self.rhs

    @cached_property
    def accumulators(self) -> tuple[int, int]:
        """How many lie down a tile, and how many across."""
        row, column = max(each.accumulator for each in self.contractions)
        return row + 1, column + 1

    def swapped(self) -> Workload:
        """The same problem, computed as its transpose."""
        return replace(
            self,
            contractions=tuple(
                Contraction(each.rhs.swapped(), each.lhs.swapped(), each.accumulator[::-1])
                for each in self.contractions
            ),
            inputs=tuple(access.swapped() for access in self.inputs),
            results=tuple(access.swapped() for access in self.results),
            reshapes=tuple(reshape.swapped() for reshape in self.reshapes),
            tiles=self.tiles.swapped(),
        )

    @staticmethod
    def from_dict(fields: dict[str, Any]) -> Workload:
        """The inverse of `dataclasses.asdict`, also after a trip through JSON."""
        return Workload(**{name: _from_json(name, value) for name, value in fields.items()})


# The record that each field holds, alone or in a tuple.
_RECORDS: dict[str, Any] = dict.fromkeys(("lhs", "rhs", "inputs", "results"), Access)
_RECORDS |= {"contractions": Contraction, "scalings": Blocking, "product": Product}
_RECORDS |= {"reshapes": Reshape, "tiles": WorkTiles}


def _from_json(field: str, value: Any) -> Any:
    if isinstance(value, dict):
        return _RECORDS[field](**{name: _from_json(name, each) for name, each in value.items()})
    is_sequence = isinstance(value, list | tuple)
    return tuple(_from_json(field, each) for each in value) if is_sequence else value
