"""Works out, for the host, how wide the bands of tiles may be for their slots to fit."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from gemmc.runtime.format.description import (
    WORKSPACE_MB,
    Assumption,
    Definition,
    Expression,
    Variant,
)

_AXES = ("batch", "row", "column")


class Cut(NamedTuple):
    """An axis of so many `slots`, whose bands are multiples of `unit`."""

    slots: Expression
    unit: int

    @property
    def narrowest(self) -> Expression:
        return f"min({self.slots}, {self.unit})"


class Buffer(NamedTuple):
    """Its bytes if each axis is one band, and if all bands are their narrowest."""

    most: Expression
    least: Expression
    axes: frozenset[int] = frozenset()


def width_of(axis: int) -> Expression:
    return f"{_AXES[axis]}_band"


def repeats_over(axes: Iterable[int]) -> Expression:
    return " * ".join(f"{_AXES[axis]}_bands" for axis in axes) or "1"


def first_of(axis: int, axes: Iterable[int]) -> Expression:
    """Where this repeat's band starts, in a launch that goes through the bands of `axes`."""
    faster = repeats_over(other for other in axes if other > axis)
    return f"(repeat // ({faster}) % {repeats_over([axis])} * {width_of(axis)})"


def definitions(
    cuts: dict[int, Cut], buffers: Sequence[Buffer], limit: int
) -> Iterator[Definition]:
    """If all fits, each axis is one band. If not, each gets an equal share of the spare bytes.

    Dividing what a band has beyond its narrowest does at least as much to the buffers along it.
    """
    yield Definition("limit_bytes", str(limit))
    yield Definition("most_bytes", _sum(buffer.most for buffer in buffers))
    yield Definition("least_bytes", _sum(buffer.least for buffer in buffers))
    share = f"max((limit_bytes - least_bytes) // {len(cuts)}, 1)"
    for axis, (slots, unit) in sorted(cuts.items()):
        name, along = _AXES[axis], [buffer for buffer in buffers if axis in buffer.axes]
        yield Definition(f"{name}_slots", slots)
        yield Definition(f"{name}_most", _sum(buffer.most for buffer in along))
        yield Definition(f"{name}_least", _sum(buffer.least for buffer in along))
        excess = f"(most_bytes > limit_bytes) * ({name}_most - {name}_least)"
        yield Definition(f"{name}_divisor", f"max(ceildiv({excess}, {share}), 1)")
        units = f"1 + max({name}_slots - {unit}, 0) // ({name}_divisor * {unit})"
        width = f"max(({name}_divisor == 1) * {name}_slots, ({units}) * {unit})"
        yield Definition(width_of(axis), f"min({name}_slots, {width})")
        bands = f"max(ceildiv({name}_slots, max({width_of(axis)}, 1)), 1)"
        yield Definition(repeats_over([axis]), bands)


def in_one_band(variant: Variant) -> Variant:
    """Refuses sizes that need more. A band's width follows M, and sets the order of a row's sum."""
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
