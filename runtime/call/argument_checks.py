"""Checks a call against a signature, and works out all that follows from shapes and strides."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gemmc.runtime.arrays import ArrayView, fold, view_of
from gemmc.runtime.arrays.layout import as_bytes, dense_strides
from gemmc.runtime.arrays.overlap import overlaps, overlaps_itself, same_view
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.errors import Error
from gemmc.runtime.format.description import Parameter, Signature
from gemmc.runtime.format.expressions import FUNCTIONS, Expressions, Values, names_in
from gemmc.runtime.format.scalars import checked_number
from gemmc.runtime.support.bounded_cache import BoundedCache
from gemmc.runtime.weights import Weight

MAX_ELEMENTS = 2**56
_MAX_PLANS = 4096


class Allocation(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(eq=False)
class Plan:
    """What calls with the same types, shapes and strides share."""

    geometry: Values
    """Every `argN_sizeI` and `argN_strideI`."""
    allocations: list[Allocation]
    """The results, for a call without `out=`."""
    work: int
    """An estimate of the multiply-adds."""


class Planner:
    """One signature, prepared for checking calls. Lists of views hold only the arrays."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self.parameters = signature.arguments + signature.results
        arrays = {i: p for i, p in enumerate(self.parameters) if p.shape is not None}
        numbers = {i: p for i, p in enumerate(self.parameters) if p.shape is None}
        self._arrays = list(arrays.values())
        self._inputs = self._arrays[: -len(signature.results)]
        position = {index: position for position, index in enumerate(arrays)}
        self._in_place = {(position[argument], result) for argument, result in signature.in_place}

        self._address_names = [f"arg{i}_address" for i in arrays]
        self._number_names = [f"arg{i}" for i in numbers]
        self._geometry_names = [
            f"arg{i}_{field}{axis}"
            for i, parameter in arrays.items()
            for field in ("size", "stride")
            for axis in range(len(parameter.axes))
        ]
        self.float_names = {f"arg{i}" for i, p in numbers.items() if _is_float(p)}
        self.integer_names = {*self._address_names, *self._number_names, *self._geometry_names}
        self.integer_names -= self.float_names
        self.number_count = len(numbers)
        self.value_names = (*self._number_names, *self._address_names, *self._geometry_names)

        # The first argument axis that bears a name decides that name's extent.
        self._sources: dict[str, tuple[int, int]] = {}
        for index, parameter in enumerate(self._inputs):
            for axis, extent in enumerate(parameter.shape or ()):
                if extent.isidentifier() and extent not in FUNCTIONS:
                    self._sources.setdefault(extent, (index, axis))
        self.extents = {name: (list(arrays)[i], axis) for name, (i, axis) in self._sources.items()}
        """For each name in the shapes, the parameter and the axis that it is read from."""
        self._plans: BoundedCache[Plan] = BoundedCache(_MAX_PLANS)
        self._shapes = [Expressions(p.shape or (), self._sources) for p in self._arrays]

    def read_arguments(self, args: Sequence[Any]) -> tuple[list[ArrayView], list[int | float]]:
        """Splits a call's arguments into arrays and numbers. An array may come as its view."""
        parameters = self.signature.arguments
        args = self.open_weights(args)
        if len(args) != len(parameters):
            names = ", ".join(parameter.name for parameter in parameters)
            raise Error(f"takes {len(parameters)} arguments ({names}), but {len(args)} were given")
        views, numbers = [], []
        for parameter, value in zip(parameters, args):  # noqa: B905 - `strict` is slow
            try:
                if parameter.shape is None:
                    numbers.append(checked_number(value, DTYPES[parameter.dtype]))
                else:
                    views.append(value if type(value) is ArrayView else view_of(value))
            except Error as error:
                raise Error(f"{parameter.name}: {error}") from None
        return views, numbers

    def read_outputs(self, arrays: Sequence[Any]) -> list[ArrayView]:
        count = len(self.signature.results)
        if len(arrays) != count:
            raise Error(f"out= needs {count} arrays, one for each result, but has {len(arrays)}")
        try:
            views = [x if type(x) is ArrayView else view_of(x) for x in arrays]
        except Error as error:
            raise Error(f"out: {error}") from None
        for view in views:
            if not view.library.is_writable(view.owner):
                raise Error("out= is read-only; pass a writable array")
        return views

    def plan(self, views: Sequence[ArrayView]) -> Plan:
        """`views` are the array arguments, followed by those of `out=` if it was given."""
        key = tuple([(view.dtype, view.shape, view.strides, view.device) for view in views])
        return self._plans.get(key) or self._plans.put(key, self._new_plan(views))

    def _new_plan(self, views: Sequence[ArrayView]) -> Plan:
        for index in range(len(views)):
            self._check_type_and_device(index, views)
        views = [self._as_seen(index, view) for index, view in enumerate(views)]
        extents = {name: views[i].shape[axis] for name, (i, axis) in self._sources.items()}
        shapes = [tuple(map(int, shape(extents))) for shape in self._shapes]
        for index, view in enumerate(views):
            if view.shape != shapes[index]:
                raise Error(self._shape_mismatch(index, views, shapes[index]))

        allocations = [
            _allocation(self._arrays[i], shapes[i]) for i in range(len(views), len(shapes))
        ]
        unborn = [ArrayView(*result, 0, None, None, views[0].library) for result in allocations]
        geometry: list[int] = []
        for index, view in enumerate([*views, *unborn]):
            folded = fold(view, self._arrays[index].axes)
            if folded is None:
                raise Error(self._layout_mismatch(index, view))
            if index >= len(self._inputs) and overlaps_itself(folded):
                raise Error(
                    f"{self._label(index)} has shape {view.shape} and strides {view.strides}, "
                    "so its elements overlap; each needs its own memory"
                )
            geometry += folded.sizes + folded.strides
        named = dict(zip(self._geometry_names, geometry, strict=True))
        return Plan(named, allocations, self._work(extents, shapes))

    def values(self, plan: Plan, addresses: Sequence[int], numbers: Sequence[Any]) -> Values:
        """What a variant's expressions may name."""
        values = plan.geometry.copy()
        values.update(zip(self._address_names, addresses, strict=True))
        values.update(zip(self._number_names, numbers, strict=True))
        return values

    def check_aliasing(self, views: Sequence[ArrayView]) -> None:
        """Blocks run in any order, so an output may overlap only the input that it replaces."""
        for index in range(len(self._inputs), len(views)):
            for other in range(index):
                if not overlaps(views[other], views[index]):
                    continue
                clash = f"{self._label(index)} overlaps {self._label(other)}"
                if (other, index - len(self._inputs)) not in self._in_place:
                    raise Error(
                        f"{clash}; it may share memory only with an epilogue input that is "
                        "indexed the same way, and that no later launch reads"
                    )
                if not same_view(views[other], views[index]):
                    raise Error(f"{clash}; to work in place they must be the very same view")

    def open_weights(self, args: Sequence[Any]) -> Sequence[Any]:
        """Each weight as its arrays, if it has the encoding that the kernel takes."""
        if Weight not in map(type, args):
            return args
        opened: list[Any] = []
        for value in args:
            if type(value) is not Weight:
                opened.append(value)
                continue
            for parameter in self.signature.arguments[len(opened) :][:1]:
                if parameter.encoding != str(value.encoding):
                    wanted = parameter.encoding and f"one of {parameter.encoding}"
                    raise Error(
                        f"{parameter.name}: found a weight of {value.encoding}, "
                        f"but the kernel takes {wanted or 'no weight there'}"
                    )
            opened += value.arrays
        return opened

    def _as_seen(self, index: int, view: ArrayView) -> ArrayView:
        axis = self._arrays[index].packed_axis
        seen = view if axis is None else as_bytes(view, axis)
        if seen is None:
            raise Error(
                f"{self._label(index)} is {view.dtype} with strides {view.strides}, but packed "
                f"elements wider than a byte need stride 1 on their packed axis, {axis}"
            )
        return seen

    def _label(self, index: int) -> str:
        result = index - len(self._inputs)
        if result < 0:
            return self._inputs[index].name
        return "out" if len(self.signature.results) == 1 else f"out[{result}]"

    def _check_type_and_device(self, index: int, views: Sequence[ArrayView]) -> None:
        parameter, view, label = self._arrays[index], views[index], self._label(index)
        if parameter.packed_axis is not None:
            if DTYPES[view.dtype].kind not in ("signed", "unsigned"):
                raise Error(f"{label} has type {view.dtype}, but the kernel takes packed integers")
        elif view.dtype != parameter.dtype:
            raise Error(f"{label} has type {view.dtype}, but the kernel takes {parameter.dtype}")
        wanted = parameter.shape or ()
        if len(view.shape) != len(wanted):
            raise Error(
                f"{label} has shape {view.shape}, but the kernel takes rank {len(wanted)}: "
                f"({', '.join(wanted)})"
            )
        if view.device != views[0].device:
            raise Error(
                f"{label} is on {_place(view)} but {self._label(0)} is on {_place(views[0])}; "
                "all arrays must be on one device"
            )

    def _shape_mismatch(
        self, index: int, views: Sequence[ArrayView], wanted: tuple[int, ...]
    ) -> str:
        found = views[index].shape
        axis = next(axis for axis in range(len(found)) if found[axis] != wanted[axis])
        extent = (self._arrays[index].shape or ())[axis]
        unit = "" if self._arrays[index].packed_axis is None else " in bytes"
        problem = f"{self._label(index)} has shape {found}{unit}, but its axis {axis} must be"
        problem += f" {extent}" if extent.isdigit() else f" {extent} = {wanted[axis]}"
        for name in names_in(extent):
            if name in self._sources:
                source, source_axis = self._sources[name]
                problem += (
                    f"; {name} is axis {source_axis} of {self._label(source)}, "
                    f"which has shape {views[source].shape}"
                )
        return problem

    def _layout_mismatch(self, index: int, view: ArrayView) -> str:
        axes = self._arrays[index].axes
        order = [axis for group in axes for axis in group]
        rules = [f"axis {a} of extent 1" for a in range(len(view.shape)) if a not in order]
        if axes and axes[-1]:
            rules.append(f"stride 1 on axis {axes[-1][-1]}")
        rules += [f"no gaps between axes {group}" for group in axes if len(group) > 1]
        return (
            f"{self._label(index)} has shape {view.shape} and strides {view.strides}, but the "
            f"kernel takes the stride order {tuple(order)}, outermost first, with "
            f"{', '.join([*rules, 'no negative stride'])}; for example strides "
            f"{dense_strides(view.shape, axes)}"
        )

    def _work(self, extents: Values, shapes: Sequence[tuple[int, ...]]) -> int:
        elements = [math.prod(shape) for shape in shapes]
        largest_result = max(elements[len(self._inputs) :])
        if largest_result == 0:
            return 0
        work = math.prod(max(extent, 1) for extent in extents.values())
        if any(e.isdigit() and e != "1" for p in self._inputs for e in p.shape or ()):
            # Fixed extents have no name to count once, but MK * KN * MN is the square of MNK.
            operands = sorted(elements[: len(self._inputs)])[-2:]
            work = max(work, math.isqrt(math.prod(operands) * largest_result))
        return max(int(work), largest_result)


@functools.lru_cache(maxsize=256)
def planner_for(signature: Signature) -> Planner:
    """Kernels of one signature share their plans."""
    return Planner(signature)


def _allocation(result: Parameter, shape: tuple[int, ...]) -> Allocation:
    if min(shape, default=0) < 0 or math.prod(max(n, 1) for n in shape) > MAX_ELEMENTS:
        raise Error(f"{result.name} would have a negative extent or more than 2^56 elements")
    return Allocation(result.dtype, shape, dense_strides(shape, result.axes))


def _is_float(parameter: Parameter) -> bool:
    return DTYPES[parameter.dtype].kind == "float"


def _place(view: ArrayView) -> str:
    return "the host" if view.device is None else f"cuda:{view.device}"
