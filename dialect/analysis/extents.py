"""Gathers what a function's types and hints say about the extents of its problem axes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from mlir import ir

from gemmc.dialect.analysis.axes import Axes, Use, body_of, operand_uses
from gemmc.dialect.analysis.block_sizes import Grains, Read, reads_of
from gemmc.dialect.ir.attributes import argument_attributes, read
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.diagnostics import LocatedError, position_of
from gemmc.dialect.ir.elements import shape_of
from gemmc.dialect.ir.function_attrs import RAGGED_PARTS, SWAPPED
from gemmc.dialect.ops.problem import spell_shape
from gemmc.dialect.ops.problem_reshape import Reduce, Slice
from gemmc.dialect.plan.granularity import FULL, Grain
from gemmc.dialect.plan.workload import AXIS_AFTER_SWAP, BATCH, WHOLE, K, M, N

AXES = (BATCH, M, N, K)
ALIGN, SHAPE_HINT, PACKED_AXIS = "gemm.align", "gemm.shape_hint", "gemm.packed_axis"

# For each dimension of a value, how much of its axis one element covers.
Blocks = tuple[int, ...]


class Division(NamedTuple):
    """What is left of an extent at some grain must be a multiple of `divisor`, for a `reason`."""

    extent: str
    grain: Grain
    divisor: int
    reason: str

    def holds(self, size: int) -> bool:
        return self.grain.count(size) % self.divisor == 0

    def assumption(self) -> str:
        count = self.grain.spell(self.extent)
        return f"{count} is a multiple of {self.divisor}, as {self.reason} needs"

    def refusal(self, size: int) -> str:
        return f"{self.extent} is {size}, but the function assumes that {self.assumption()}"


@dataclass(frozen=True)
class Extents:
    """Extents go by the caller's names: m and n are those from before any operand swap.

    Axes that an argument ties together, as m and n in `x @ x.T`, are one extent, which takes the
    name of the first.
    """

    # For each of the caller's axes that the problem has, its extent.
    of_axis: dict[str, str]
    # For each value that a result needs, the extent of each dimension, and its grain.
    of_value: dict[Value, Axes]
    grains: dict[Value, Grains]
    # Each with the value that asks for it.
    divisions: dict[Division, Value]
    static: dict[str, int]
    hinted: dict[str, int]

    def shape(self, value: Value, sizes: Mapping[str, int]) -> tuple[int, ...]:
        """A value's shape when the extents have `sizes`; -1 where they do not settle it."""
        dimensions = zip(self.of_value[value], self.grains[value], strict=True)
        return tuple(grain.count(sizes.get(name, -1)) for name, grain in dimensions)

    def spell(self, names: Axes, grains: Grains) -> tuple[str, ...]:
        """Sizes as a signature writes them."""
        pairs = zip(names, grains, strict=True)
        return tuple(grain.spell(name, self._is_exact(name, grain)) for name, grain in pairs)

    def counts_blocks(self, value: Value) -> bool:
        """Whether a value has an element for each block, of which the last may be short."""
        names, grains = self.of_value.get(value, ()), self.grains.get(value, ())
        return not all(map(self._is_exact, names, grains))

    def parts_along(self, name: str) -> int:
        """How many parts a split makes of an extent; 1 if there is none."""
        dimensions = (zip(self.of_value[v], self.grains[v], strict=True) for v in self.of_value)
        return max(grain.parts for pairs in dimensions for own, grain in pairs if own == name)

    def _is_exact(self, name: str, grain: Grain) -> bool:
        return grain.block == 1 or any(
            (division.extent, division.grain.parts) == (name, grain.parts)
            and division.grain.block < grain.block <= division.grain.block * division.divisor
            and division.divisor % (grain.block // division.grain.block) == 0
            and self._is_exact(name, division.grain)
            for division in self.divisions
        )


def granularity(function: ir.OpView) -> dict[Use, Blocks]:
    """For each dimension of each use, how much of its axis one element covers, or WHOLE.

    It has every use that the results need, if only for its shape, with operands first.
    """
    return {use: tuple(grain.block for grain in grains) for use, grains in reads_of(function)}


def parts_of(function: ir.OpView) -> dict[Use, tuple[int, ...]]:
    """For each dimension of the same uses, how many such parts make up its axis.

    That is above 1 only along the axis of a split, for the values after it and the arguments that
    join them. A dimension that is reduced whole has 1.
    """
    return {use: tuple(grain.parts for grain in grains) for use, grains in reads_of(function)}


def extents_of(function: ir.OpView) -> Extents:
    """Raises if two types or hints disagree."""
    reads = list(reads_of(function))
    callers = AXIS_AFTER_SWAP if read(function, SWAPPED) else {axis: axis for axis in AXES}
    of_axis = _tie_axes(reads, callers)
    name_of = {axis: of_axis[caller] for axis, caller in callers.items() if caller in of_axis}
    divisions = dict(_divisions(reads, name_of, read(function, RAGGED_PARTS, False)))
    extents = Extents(of_axis, {}, {}, divisions, {}, {})
    for (value, axes), grains in reads:
        _add_value(function, extents, value, tuple(name_of[axis] for axis in axes), grains)
    for value in extents.of_value:
        _add_static_sizes(function, extents, value)
    for division, value in extents.divisions.items():
        if not division.holds(size := extents.static.get(division.extent, 0)):
            raise LocatedError(location_of(value, function), division.refusal(size))

    def is_coarse(value: Value) -> bool:
        return any(grain != FULL for grain in extents.grains.get(value, ()))

    for value in filter(is_coarse, extents.of_value):
        _check_block_counts(function, extents, value)
    # A count of blocks only bounds an extent, so the hints that state one go first.
    for value, hint in sorted(_hints(function), key=lambda pair: is_coarse(pair[0])):
        # An unused argument runs along no axis.
        if value in extents.of_value:
            _add_hint(function, extents, value, hint)
    return extents


def parameters_of(function: ir.OpView) -> list[tuple[Value, dict[str, object]]]:
    """The arguments and then the returned values, each with its attributes."""
    body = body_of(function)
    *_, terminator = body
    attributes = argument_attributes(function) + argument_attributes(function, "res_attrs")
    return list(zip([*body.arguments, *terminator.operands], attributes, strict=True))


def location_of(value: Value, function: ir.OpView) -> ir.Location:
    """Where a value is defined; the function, if that is all that has a place in a file."""
    return value.location if position_of(value.location) else function.location


def _hints(function: ir.OpView) -> Iterator[tuple[Value, tuple[int, ...]]]:
    for value, attributes in parameters_of(function):
        hint = attributes.get(SHAPE_HINT)
        if isinstance(hint, tuple):
            yield value, hint


def _tie_axes(reads: list[Read], callers: Mapping[str, str]) -> dict[str, str]:
    """Two axes have one extent when one dimension of a value runs along both, one to one."""
    extent = {callers[axis]: callers[axis] for use, _ in reads for axis in use.axes}
    first_axis: dict[tuple[Value, int], str] = {}
    for (value, axes), grains in reads:
        for dim, axis in enumerate(callers[axis] for axis in axes):
            if grains[dim] == FULL:
                first = first_axis.setdefault((value, dim), axis)
                kept, dropped = sorted((extent[first], extent[axis]), key=AXES.index)
                if kept != dropped:
                    extent = {a: kept if name == dropped else name for a, name in extent.items()}
    return extent


def _divisions(
    reads: list[Read], name_of: Mapping[str, str], is_ragged: bool
) -> Iterator[tuple[Division, Value]]:
    grains_of = dict(reads)
    splits: dict[tuple[str, int], Value] = {}
    for use in grains_of:
        op = use.value.owner
        if not isinstance(op, Slice | Reduce):
            continue
        (source,) = operand_uses(use)
        is_split = isinstance(op, Slice) and op.is_split
        for axis, grain, divisor in zip(source.axes, grains_of[source], op.divisors, strict=True):
            if divisor == 1:
                continue
            what = "split into" if is_split else "step of" if isinstance(op, Slice) else "window of"
            yield Division(name_of[axis], grain, divisor, f"a {what} {divisor}"), use.value
            if is_split and not is_ragged:
                splits[axis, divisor] = use.value
    # A kernel counts a part's blocks from the part's own start.
    for (split_axis, parts), value in splits.items():
        for use, grains in reads:
            for axis, grain in zip(use.axes, grains, strict=True):
                if axis == split_axis and grain.parts == 1 and grain.block > 1:
                    reason = "starting each part on a whole block of scales"
                    yield Division(name_of[axis], Grain(1, parts), grain.block, reason), value


def _add_value(
    function: ir.OpView, extents: Extents, value: Value, names: Axes, grains: Grains
) -> None:
    """A signature has one expression for each size, so all uses must come to the same."""
    known = extents.of_value.setdefault(value, names), extents.grains.setdefault(value, grains)
    if known == (names, grains):
        return
    first, second = extents.spell(*known), extents.spell(names, grains)
    if first != second or known[1] != grains:
        raise LocatedError(
            location_of(value, function),
            f"{value.type} is read both as ({', '.join(first)}) and as ({', '.join(second)}); "
            "pass it as two arguments",
        )


def _add_static_sizes(function: ir.OpView, extents: Extents, value: Value) -> None:
    static, names = extents.static, extents.of_value[value]
    for name, grain, size in zip(names, extents.grains[value], shape_of(value), strict=True):
        if grain == FULL and size >= 0 and static.setdefault(name, size) != size:
            raise LocatedError(
                location_of(value, function),
                f"{value.type} makes {name} {size}, but another type makes it {static[name]}",
            )


def _check_block_counts(function: ir.OpView, extents: Extents, value: Value) -> None:
    wanted = extents.shape(value, extents.static)
    if any(0 <= size != count for size, count in zip(shape_of(value), wanted, strict=True)):
        sizes = ", ".join(extents.spell(extents.of_value[value], extents.grains[value]))
        raise LocatedError(
            location_of(value, function),
            f"{value.type} has one element for each block, ({sizes}), "
            f"so the other types make its shape {spell_shape(wanted)}",
        )


def _add_hint(function: ir.OpView, extents: Extents, value: Value, hint: tuple[int, ...]) -> None:
    static, names = extents.static, extents.of_value[value]
    for name, grain, size in zip(names, extents.grains[value], hint, strict=True):
        if grain.block == WHOLE:
            known, source = 1, "its block"
        elif name in static:
            known, source = grain.count(static[name]), "a type"
        else:
            largest = min(size * grain.block * grain.parts, 2**63 - 1)
            known, source = grain.count(extents.hinted.setdefault(name, largest)), "another hint"
        if known != size:
            what = "a size" if grain.block == WHOLE else extents.spell((name,), (grain,))[0]
            raise LocatedError(
                location_of(value, function),
                f"'{SHAPE_HINT}' makes {what} {size}, but {source} makes it {known}",
            )
