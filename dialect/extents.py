"""Gathers what a function's types and hints say about the extents of its problem axes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlir import ir

from gemmc.dialect.attributes import argument_attributes, read
from gemmc.dialect.definition import Value
from gemmc.dialect.diagnostics import LocatedError, position_of
from gemmc.dialect.elements import shape_of
from gemmc.dialect.indexing import Axes, Use, body_of, result_uses, uses_in_order
from gemmc.dialect.workload import BATCH, SWAPPED, K, M, N

AXES = (BATCH, M, N, K)
ALIGN, SHAPE_HINT = "gemm.align", "gemm.shape_hint"


@dataclass(frozen=True)
class Extents:
    """Extents go by the caller's names: m and n are those from before any operand swap.

    Axes that an argument ties together, as m and n in `x @ x.T`, are one extent, which takes the
    name of the first.
    """

    # For each of the caller's axes that the problem has, its extent.
    of_axis: dict[str, str]
    # For each value that a result needs, the extent of each dimension.
    of_value: dict[Value, Axes]
    static: dict[str, int]
    hinted: dict[str, int]


def extents_of(function: ir.OpView) -> Extents:
    """Raises if two types or hints disagree."""
    uses = list(uses_in_order(result_uses(function), shapes=True))
    if read(function, "gemm.swapped"):
        uses = [Use(value, tuple(SWAPPED[axis] for axis in axes)) for value, axes in uses]
    of_axis = _tie_axes(uses)
    of_value = {value: tuple(of_axis[axis] for axis in axes) for value, axes in uses}

    static: dict[str, int] = {}
    for value, names in of_value.items():
        for name, size in zip(names, shape_of(value), strict=True):
            if size >= 0 and static.setdefault(name, size) != size:
                raise LocatedError(
                    location_of(value, function),
                    f"{value.type} makes {name} {size}, but another type makes it {static[name]}",
                )

    hinted: dict[str, int] = {}
    for value, hint in _hints(function):
        # An unused argument runs along no axis.
        for name, size in zip(of_value.get(value, ()), hint, strict=False):
            known = static[name] if name in static else hinted.setdefault(name, size)
            if known != size:
                source = "a type" if name in static else "another hint"
                raise LocatedError(
                    location_of(value, function),
                    f"'{SHAPE_HINT}' makes {name} {size}, but {source} makes it {known}",
                )
    return Extents(of_axis, of_value, static, hinted)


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


def _tie_axes(uses: list[Use]) -> dict[str, str]:
    """Two axes have one extent when one dimension of a value runs along both."""
    extent = {axis: axis for use in uses for axis in use.axes}
    first_axes: dict[Value, Axes] = {}
    for value, axes in uses:
        for pair in zip(first_axes.setdefault(value, axes), axes, strict=True):
            kept, dropped = sorted((extent[axis] for axis in pair), key=AXES.index)
            if kept != dropped:
                extent = {axis: kept if name == dropped else name for axis, name in extent.items()}
    return extent
