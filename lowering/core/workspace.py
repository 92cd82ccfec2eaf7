"""Lays out the device memory in which a kernel's CTAs and launches exchange partial results.

Where those of all tiles would not fit, the host repeats a launch for each *chunk* of the tiles.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from gemmc.runtime.format.description import (
    WORKSPACE_ALIGNMENT,
    WORKSPACE_MB,
    Assumption,
    Definition,
    Expression,
    Variant,
)

_AXES = ("batch", "row", "column")


class Cut(NamedTuple):
    """An axis of so many `partials`, whose chunks are multiples of `unit`."""

    partials: Expression
    unit: int

    @property
    def narrowest(self) -> Expression:
        return f"min({self.partials}, {self.unit})"


class Bounds(NamedTuple):
    """A buffer's bytes if each axis is one chunk, and if all chunks are their narrowest."""

    most: Expression
    least: Expression
    axes: frozenset[int] = frozenset()


def width_of(axis: int) -> Expression:
    return f"{_AXES[axis]}_chunk"


def repeats_over(axes: Iterable[int]) -> Expression:
    return " * ".join(f"{_AXES[axis]}_chunks" for axis in axes) or "1"


def first_of(axis: int, axes: Iterable[int]) -> Expression:
    """Where this repeat's chunk starts, in a launch that goes through the chunks of `axes`."""
    faster = repeats_over(other for other in axes if other > axis)
    return f"(repeat // ({faster}) % {repeats_over([axis])} * {width_of(axis)})"


def chunk_definitions(
    cuts: dict[int, Cut], buffers: Sequence[Bounds], limit: int
) -> Iterator[Definition]:
    """Defines the chunks: one for each axis, if all fits.

    If not, each axis gets an equal part of the spare bytes. Dividing what a chunk has beyond its
    narrowest does at least as much to the buffers along it.
    """
    yield Definition("limit_bytes", str(limit))
    yield Definition("most_bytes", _sum(buffer.most for buffer in buffers))
    yield Definition("least_bytes", _sum(buffer.least for buffer in buffers))
    spare = f"max((limit_bytes - least_bytes) // {len(cuts)}, 1)"
    for axis, (partials, unit) in sorted(cuts.items()):
        name, along = _AXES[axis], [buffer for buffer in buffers if axis in buffer.axes]
        yield Definition(f"{name}_partials", partials)
        yield Definition(f"{name}_most", _sum(buffer.most for buffer in along))
        yield Definition(f"{name}_least", _sum(buffer.least for buffer in along))
        excess = f"(most_bytes > limit_bytes) * ({name}_most - {name}_least)"
        yield Definition(f"{name}_divisor", f"max(ceildiv({excess}, {spare}), 1)")
        units = f"1 + max({name}_partials - {unit}, 0) // ({name}_divisor * {unit})"
        width = f"max(({name}_divisor == 1) * {name}_partials, ({units}) * {unit})"
        yield Definition(width_of(axis), f"min({name}_partials, {width})")
        chunks = f"max(ceildiv({name}_partials, max({width_of(axis)}, 1)), 1)"
        yield Definition(repeats_over([axis]), chunks)


def in_one_chunk(variant: Variant) -> Variant:
    """Refuses sizes that need more: a chunk's width follows M, and orders a row's sum."""
    values = {each.name: each.value for each in variant.definitions}
    if not values:
        return variant
    fits = Assumption(
        f"{values['most_bytes']} <= {values['limit_bytes']}",
        f"the partial results of its reductions fit in {WORKSPACE_MB} MB of workspace, as "
        "batch_invariant needs; call it on fewer rows at a time",
    )
    return replace(variant, guard=(*variant.guard, fits))


def _sum(terms: Iterable[Expression]) -> Expression:
    return " + ".join(terms) or "0"


class Workspace:
    """The buffers of all of a kernel's launches, in the order in which they are first asked for.

    Each launch has its own `resident_clusters`. So a buffer that follows one whose size names it
    can serve a single launch only.
    """

    def __init__(self) -> None:
        self._sizes: dict[Hashable, Expression] = {}
        self._bounds: dict[Hashable, Bounds] = {}
        self.cuts: dict[int, Cut] = {}

    def address(self, key: Hashable, size: Expression, bounds: Bounds | None = None) -> Expression:
        """The address of the `size` bytes that `key` stands for. They are undefined at first.

        A size that depends on the width of chunks comes with its `bounds`.
        """
        self._sizes.setdefault(key, size)
        if "resident_clusters" not in size:
            self._bounds.setdefault(key, bounds or Bounds(size, size))
        return " + ".join(["workspace", *self._padded_sizes()[: list(self._sizes).index(key)]])

    @property
    def bytes(self) -> Expression:
        return " + ".join([*self._padded_sizes()[:-1], *list(self._sizes.values())[-1:]]) or "0"

    @property
    def limit(self) -> Assumption:
        """The limit on the buffers that grow with the problem."""
        least = _sum(buffer.least for buffer in self._bounds.values())
        return Assumption(
            f"{least} <= {self._limit_bytes}",
            f"the totals of its reductions fit in {WORKSPACE_MB} MB of workspace; "
            "call it on a part of the axes that they keep",
        )

    @property
    def definitions(self) -> tuple[Definition, ...]:
        """The host's definitions of the chunks that keep it within the limit."""
        if not self.cuts:
            return ()
        return tuple(chunk_definitions(self.cuts, list(self._bounds.values()), self._limit_bytes))

    @property
    def _limit_bytes(self) -> int:
        return (WORKSPACE_MB << 20) - WORKSPACE_ALIGNMENT * max(len(self._sizes) - 1, 0)

    def _padded_sizes(self) -> list[Expression]:
        step = WORKSPACE_ALIGNMENT
        return [f"ceildiv({size}, {step}) * {step}" for size in self._sizes.values()]
