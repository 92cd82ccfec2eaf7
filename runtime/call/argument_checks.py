"""Checks a call against a signature, plans what follows from its shapes, and allocates results."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gemmc.runtime.arrays import ArrayView, view_of
from gemmc.runtime.call.conditions import Array, Branch, Check, Conditions
from gemmc.runtime.devices.interface import HostCall
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.errors import Error
from gemmc.runtime.format.description import (
    APPENDED_EXTENTS,
    INDEXED_EXTENT,
    VIEWED_EXTENT,
    Definition,
    Signature,
)
from gemmc.runtime.format.expressions import Values, evaluate
from gemmc.runtime.format.scalars import checked_number
from gemmc.runtime.support.bounded_cache import BoundedCache
from gemmc.runtime.views import overlaps, span
from gemmc.runtime.weights import Weight

_MAX_PLANS = 4096


class Allocation(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Placed(NamedTuple):
    """The results that a call has allocated, and its values in the order of `value_names`."""

    results: list[Any]
    values: tuple[Any, ...]


@dataclass(eq=False)
class CallPlan:
    """What calls with the same types, shapes and strides share."""

    geometry: Values
    """Every `argN_sizeI` and `argN_strideI`."""
    checked: Values
    """Those, and all else that the checks of the layouts name."""
    allocations: list[Allocation]
    """The results, for a call without `out=`."""
    work: int
    """An estimate of one product's multiply-adds."""
    chained_work: int
    """The same for several products, whose rows each meet all the other arguments once."""

    def on_device(
        self, views: Sequence[ArrayView], numbers: Sequence[Any], stream: int | None
    ) -> Placed:
        library, ordinal = views[0].library, views[0].device
        results, addresses = [], [view.address for view in views]
        for dtype, shape, strides in self.allocations:
            result, address = library.empty(dtype, shape, strides, ordinal, stream)
            results.append(result)
            addresses.append(address)
        return Placed(results, (*numbers, *addresses, *self.geometry.values()))

    def from_host(
        self, views: Sequence[ArrayView], numbers: Sequence[Any], call: HostCall, result_count: int
    ) -> Placed:
        results = [views[0].library.empty(*new, None, None)[0] for new in self.allocations]
        fresh = [view_of(result) for result in results]
        for view in fresh:
            if view.address:
                # An element that the kernel misses then reads as NaN, never as an old answer.
                span(view).fill(0xFF)
        arrays = [*views, *fresh]
        addresses = [
            call.place(view, writable=index >= len(arrays) - result_count) if view.address else 0
            for index, view in enumerate(arrays)
        ]
        return Placed(results, (*numbers, *addresses, *self.geometry.values()))


class Checker:
    """One signature, prepared for checking calls. Lists of views hold only the arrays."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self.parameters = signature.arguments + signature.results
        count = len(signature.results)
        labels = ["out"] if count == 1 else [f"out[{index}]" for index in range(count)]
        self.conditions = Conditions(signature, labels)
        self._arrays = self.conditions.arrays

        numbers = {i: p for i, p in enumerate(self.parameters) if p.shape is None}
        address_names = [array.address for array in self._arrays]
        number_names = [f"arg{i}" for i in numbers]
        self._geometry_names = [name for a in self._arrays for name in (*a.sizes, *a.strides)]
        self.float_names = {
            f"arg{i}" for i, p in numbers.items() if DTYPES[p.dtype].kind == "float"
        }
        self.integer_names = {*address_names, *number_names, *self._geometry_names}
        self.integer_names -= self.float_names
        self.number_count = len(numbers)
        self.value_names = (*number_names, *address_names, *self._geometry_names)
        self._plans: BoundedCache[CallPlan] = BoundedCache(_MAX_PLANS)
        self._layout_checks: dict[tuple[int, ...], list[Check]] = {}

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

    def plan(self, views: Sequence[ArrayView]) -> CallPlan:
        """`views` are the array arguments, followed by those of `out=` if it was given."""
        key = tuple([(view.dtype, view.shape, view.strides, view.device) for view in views])
        return self._plans.get(key) or self._plans.put(key, self._new_plan(views))

    def _new_plan(self, views: Sequence[ArrayView]) -> CallPlan:
        values: Values = {}
        for array, view in zip(self._arrays, views, strict=False):
            self._check_type_and_device(array, view, views[0])
            values.update(zip(array.extents + array.steps, view.shape + view.strides, strict=True))
        widths = tuple(DTYPES[view.dtype].bytes for view in views)
        if widths not in self._layout_checks:
            passed = dict(zip(self._arrays, widths, strict=False))
            self._layout_checks[widths] = list(self.conditions.of_layouts(passed))
        _evaluate(self._layout_checks[widths], values)
        allocations = [
            Allocation(
                result.parameter.dtype, result.found_shape(values), result.found_steps(values)
            )
            for result in self._arrays[len(views) :]
        ]
        geometry = {name: values[name] for name in self._geometry_names}
        shapes = [array.found_shape(values) for array in self.conditions.inputs]
        chained = math.prod(shapes[0][:-1]) * sum(map(math.prod, shapes[1:]))
        return CallPlan(geometry, values, allocations, self._work(values), chained)

    def named(self, values: Sequence[Any]) -> Values:
        """What a variant's expressions may name."""
        return dict(zip(self.value_names, values, strict=True))

    def check_overlaps(self, plan: CallPlan, views: Sequence[ArrayView]) -> None:
        """Checks what depends on addresses, and so cannot be kept in a plan."""
        if not plan.allocations:
            values = plan.checked | {"meet": overlaps}
            for array, view in zip(self._arrays, views, strict=True):
                values[array.address], values[array.memory] = view.address, view
            _evaluate(self._overlap_checks, values)

    @functools.cached_property
    def _overlap_checks(self) -> list[Check]:
        return list(self.conditions.of_overlaps())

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

    def _check_type_and_device(self, array: Array, view: ArrayView, first: ArrayView) -> None:
        parameter, label = array.parameter, array.label
        if parameter.packed_axis is not None:
            if DTYPES[view.dtype].kind not in ("signed", "unsigned"):
                raise Error(f"{label} has type {view.dtype}, but the kernel takes packed integers")
        elif view.dtype != parameter.dtype:
            raise Error(f"{label} has type {view.dtype}, but the kernel takes {parameter.dtype}")
        if len(view.shape) != len(array.shape):
            raise Error(
                f"{label} has shape {view.shape}, but the kernel takes rank {len(array.shape)}: "
                f"({', '.join(array.shape)})"
            )
        if view.device != first.device:
            raise Error(
                f"{label} is on {_place(view)} but {self._arrays[0].label} is on {_place(first)}; "
                "all arrays must be on one device"
            )

    def _work(self, values: Values) -> int:
        inputs = self.conditions.inputs
        elements = [math.prod(array.found_shape(values)) for array in self._arrays]
        largest_result = max(elements[len(inputs) :])
        if largest_result == 0:
            return 0
        # An array that is only read reshaped has extents of its own, which are not the product's.
        uses = Counter(extent for array in self._arrays for extent in array.shape)
        apart = {e for x in inputs if all(uses[e] == 1 for e in x.shape) for e in x.shape}
        apart |= {extent for extent in uses if extent.startswith(INDEXED_EXTENT)}
        apart |= {e for e in uses if e.startswith(VIEWED_EXTENT) and uses[e] == 1}
        sizes = {
            name: values[x] for name, x in self.conditions.extents.items() if name not in apart
        }
        sizes["k"] = sizes.get("k", 0) + sum(sizes.pop(name, 0) for name in APPENDED_EXTENTS)
        work = math.prod(max(size, 1) for size in sizes.values())
        if any(extent.isdigit() and extent != "1" for array in inputs for extent in array.shape):
            # Fixed extents have no name to count once, but MK * KN * MN is the square of MNK.
            operands = sorted(elements[: len(inputs)])[-2:]
            work = max(work, math.isqrt(math.prod(operands) * largest_result))
        return max(int(work), largest_result)


@functools.lru_cache(maxsize=256)
def checker_for(signature: Signature) -> Checker:
    """Kernels of one signature share their plans."""
    return Checker(signature)


def _evaluate(checks: Iterable[Check], values: Values) -> None:
    """Adds the definitions to `values`, and raises at the first condition that fails."""
    for check in checks:
        if isinstance(check, Definition):
            values[check.name] = evaluate(check.value, values)
        elif isinstance(check, Branch):
            _evaluate(check.rare if evaluate(check.is_rare, values) else check.usual, values)
        elif not evaluate(check.holds, values):
            raise Error(check.explain(values) if check.explain else check.rule)


def _place(view: ArrayView) -> str:
    return "the host" if view.device is None else f"cuda:{view.device}"
