"""Chooses the variant for a call and evaluates its launches, the same way for every device."""

from __future__ import annotations

import itertools
import re
import struct
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from gemmc.runtime.call.argument_checks import Checker
from gemmc.runtime.call.conditions import MAX_ELEMENTS
from gemmc.runtime.devices.interface import BoundLaunch, Device, Entry, TiledTensor
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.errors import Error
from gemmc.runtime.format.description import (
    Assumption,
    Launch,
    Parameter,
    Scalar,
    TensorMap,
    Variant,
)
from gemmc.runtime.format.expressions import Expressions, Values, names_in
from gemmc.runtime.format.scalars import packer

MAX_CTAS = 2**31 - 1
MAX_REPEATS = 2**30
# Each repeat has a table, and all of them go up before the first launch.
MAX_TABLE_REPEATS = 2**14
RECORD_ALIGNMENT = 128
SLOT_BYTES = 8


class Record(NamedTuple):
    """In the table, the running sum of `items` takes a slot between the maps and the scalars."""

    maps: bytes
    items: int
    scalars: bytes


class _ScalarParameter:
    def __init__(self, scalar: Scalar, integers: Collection[str], floats: Collection[str]) -> None:
        self._scalar = scalar
        self._pack = packer(scalar.dtype)
        # A float argument can be handed on, but takes no part in arithmetic.
        takes_float = scalar.dtype in DTYPES and DTYPES[scalar.dtype].kind == "float"
        handed_on = takes_float and scalar.value in floats
        self._value = Expressions([scalar.value], floats if handed_on else integers)

    def encode(self, values: Values, device: Device) -> bytes:
        try:
            return self._pack(*self._value(values))
        except (struct.error, OverflowError):
            found = _found(self._scalar.value, values)
            raise Error(
                f"{self._scalar.value} does not fit the kernel's {self._scalar.dtype}{found}"
            ) from None


class _TensorMapParameter:
    def __init__(self, tensor_map: TensorMap, integers: Collection[str]) -> None:
        self._map = tensor_map
        self._fields = Expressions(
            [tensor_map.address, *tensor_map.sizes, *tensor_map.strides], integers
        )
        self._box = Expressions(tensor_map.box_sides, integers)

    def encode(self, values: Values, device: Device) -> bytes:
        fields, sides = self._fields(values), self._box(values)
        # More rows would overrun the kernel's stage.
        if self._map.rows and not 0 <= sides[1] <= self._map.box[1]:
            raise Error(
                f"a tensor map's rows, {self._map.rows[:80]}, are not 0 to its box's "
                f"{self._map.box[1]}{_found(self._map.rows, values)}"
            )
        box = tuple(side or 1 for side in sides)
        address, sizes, strides = fields[0], fields[1 : len(box) + 1], fields[len(box) + 1 :]
        if 0 in sizes:
            # The hardware has no empty map. The kernel may prefetch this one, but never uses it.
            address, sizes, strides = device.dummy_address(), (1,) * len(box), (16,) * len(strides)
        fixed = self._map
        return device.tensor_map(
            TiledTensor(
                fixed.element_bytes, address, sizes, strides, box, fixed.swizzle, fixed.tf32
            )
        )


def _compiled(
    parameters: Sequence[Scalar | TensorMap], integers: Collection[str], floats: Collection[str]
) -> list[_ScalarParameter | _TensorMapParameter]:
    return [
        _ScalarParameter(parameter, integers, floats)
        if isinstance(parameter, Scalar)
        else _TensorMapParameter(parameter, integers)
        for parameter in parameters
    ]


class _CompiledLaunch:
    def __init__(self, launch: Launch, integers: set[str], floats: set[str]) -> None:
        self._repeats = Expressions([launch.repeats], integers)
        self._max_repeats = MAX_TABLE_REPEATS if launch.table else MAX_REPEATS
        self._items = Expressions([launch.items], integers | {"repeat"})
        self._table = _compiled(launch.table, integers | {"workspace", "repeat"}, floats)
        if launch.table:
            integers, floats = {"table", "problems", "first_item", "total_items"}, set()
        else:
            integers = integers | {"workspace", "repeat"}
        integers = integers | {"counters", "resident_clusters"}
        self._cluster = launch.cluster
        self._ctas = Expressions([launch.blocks], integers)
        self._parameters = _compiled(launch.parameters, integers, floats)

    def record(self, values: Values, device: Device) -> Record:
        maps, scalars = bytearray(), bytearray()
        for field in self._table:
            if isinstance(field, _TensorMapParameter):
                maps += field.encode(values, device)
            else:
                scalars += field.encode(values, device).ljust(SLOT_BYTES, b"\0")
        scalars += bytes(-(SLOT_BYTES + len(scalars)) % RECORD_ALIGNMENT)
        return Record(bytes(maps), self._items(values)[0], bytes(scalars))

    def repeats(self, values: Values) -> Iterator[Values]:
        """The values for each."""
        (count,) = self._repeats(values)
        if not 0 <= count <= self._max_repeats:
            raise Error(
                f"a launch would be repeated {count} times; the most is {self._max_repeats}"
            )
        return (values | {"repeat": repeat} for repeat in range(count))

    def bind_each(
        self, issues: Iterator[Values], device: Device, entry: Entry
    ) -> Iterator[BoundLaunch]:
        """The first is worked out at once, so that an error precedes any work."""
        bound = (self._bind(values, device, entry) for values in issues)
        return filter(None, itertools.chain([next(bound, None)], bound))

    def _bind(self, values: Values, device: Device, entry: Entry) -> BoundLaunch | None:
        (ctas,) = self._ctas(values)
        if ctas == 0:
            return None
        if not 0 < ctas <= MAX_CTAS or ctas % self._cluster:
            raise Error(
                f"a launch needs {ctas} CTAs; a grid holds up to {MAX_CTAS}, "
                f"in whole clusters of {self._cluster}"
            )
        parameters = [parameter.encode(values, device) for parameter in self._parameters]
        return BoundLaunch(entry, int(ctas), parameters)


class CompiledVariant:
    """A variant with its expressions compiled, and its code loaded where it has run."""

    def __init__(self, variant: Variant, checker: Checker, max_sms: int | None) -> None:
        self.variant = variant
        self._parameters = checker.parameters
        self._max_sms = max_sms
        self._guard = Expressions([a.condition for a in variant.guard], checker.integer_names)
        integers = set(checker.integer_names)
        self._definitions: dict[str, Expressions] = {}
        for definition in variant.definitions:
            self._definitions[definition.name] = Expressions([definition.value], integers)
            integers.add(definition.name)
        self._workspace_bytes = Expressions(
            [variant.workspace_bytes], integers | {"resident_clusters"}
        )
        self._launches = [
            _CompiledLaunch(launch, integers, checker.float_names) for launch in variant.launches
        ]
        self.needs_counters = any(passes(launch, "counters") for launch in variant.launches)
        self._refusals: dict[Device, str | None] = {}
        self._loaded: dict[Device, tuple[list[Entry], list[int]]] = {}

    def refusal(self, values: Values, device: Device) -> str | None:
        """Why this variant cannot take the call, if it cannot."""
        if device not in self._refusals:
            self._refusals[device] = device.refusal(self.variant)
        if reason := self._refusals[device]:
            return reason
        holds = self._guard(values)
        if all(holds):
            return None
        return explain(self.variant.guard[holds.index(0)], values, self._parameters)

    def workspace_bytes(self, values: Values, device: Device) -> int:
        values = self._with_definitions(values)
        values["resident_clusters"] = max(self.load(device)[1], default=1)
        (size,) = self._workspace_bytes(values)
        if not 0 <= size <= MAX_ELEMENTS:
            raise Error(f"the workspace, {self.variant.workspace_bytes}, is not 0 to 2^56 bytes")
        return int(size)

    def bind(
        self, values: Values, device: Device, workspace: int, counters: int
    ) -> Iterator[BoundLaunch]:
        values = self._with_definitions(values) | {"workspace": workspace, "counters": counters}
        launches = [
            launch.bind_each(
                launch.repeats(values | {"resident_clusters": resident}), device, entry
            )
            for launch, entry, resident in zip(self._launches, *self.load(device), strict=True)
        ]
        return itertools.chain(*launches)

    def records(self, values: Values, device: Device, workspace: int) -> list[list[Record]]:
        """One problem's part of the table, for each repeat of each launch."""
        values = self._with_definitions(values) | {"workspace": workspace}
        return [
            [launch.record(each, device) for each in launch.repeats(values)]
            for launch in self._launches
        ]

    def bind_table(self, position: int, values: Values, device: Device) -> Iterator[BoundLaunch]:
        """It has a cluster for each item, and so keeps to `max_sms` by taking a wave at a time."""
        entries, residents = self.load(device)
        entry, resident, total = entries[position], residents[position], values["total_items"]
        in_waves = self._max_sms is not None and passes(entry.launch, "first_item")
        step = resident if in_waves else max(total, 1)
        values = values | {"resident_clusters": resident}
        waves = (
            values | {"first_item": first, "total_items": min(step, total - first)}
            for first in range(0, total, step)
        )
        return self._launches[position].bind_each(waves, device, entry)

    def load(self, device: Device) -> tuple[list[Entry], list[int]]:
        """Each launch's entry, and the clusters that it may keep resident."""
        if device not in self._loaded:
            variant = self.variant
            entries = [device.load(variant.of_module(x.module), x) for x in variant.launches]
            peers = ([x for x in entries if x is own or _match(x, own)] for own in entries)
            resident = [min(map(self._resident_clusters, each)) for each in peers]
            self._loaded[device] = entries, resident
        return self._loaded[device]

    def _with_definitions(self, values: Values) -> Values:
        values = values.copy()
        for name, value in self._definitions.items():
            (values[name],) = value(values)
        return values

    def _resident_clusters(self, entry: Entry) -> int:
        if self._max_sms is None:
            return entry.resident_clusters
        # The hardware spreads CTAs over idle SMs first, so each CTA may take an SM of its own.
        return min(entry.resident_clusters, self._max_sms // entry.launch.cluster)


def _match(a: Entry, b: Entry) -> bool:
    return a.launch.matched and b.launch.matched and a.launch.module == b.launch.module


def passes(launch: Launch, name: str) -> bool:
    """Whether a launch hands the value of this name to its code."""
    scalars = (parameter for parameter in launch.parameters if isinstance(parameter, Scalar))
    return any(name in names_in(scalar.value) for scalar in scalars)


def choose(variants: Sequence[CompiledVariant], values: Values, device: Device) -> CompiledVariant:
    reasons = []
    for variant in variants:
        reason = variant.refusal(values, device)
        if reason is None:
            return variant
        reasons.append(reason)
    if len(set(reasons)) == 1:
        raise Error(reasons[0])
    listed = "".join(f"\n  variant {index}: {reason}" for index, reason in enumerate(reasons))
    raise Error(f"no variant takes these arguments:{listed}")


def worded(assumption: Assumption, parameters: Sequence[Parameter]) -> str:
    """An assumption's message, under the caller's names."""
    names = {f"arg{index}": parameter.name for index, parameter in enumerate(parameters)}
    # Not `str.format`, which would let a file's text read attributes.
    message = re.sub(r"\{(arg\d+)\}", lambda m: names.get(m[1], m[0]), assumption.message)
    return f"the kernel assumes that {message}"


def explain(assumption: Assumption, values: Values, parameters: Sequence[Parameter]) -> str:
    """The same, with the values that broke it."""
    found = _found(assumption.condition, values)
    found = re.sub(r"arg(\d+)(_?)", lambda m: parameters[int(m[1])].name + "'s " * len(m[2]), found)
    return worded(assumption, parameters) + found


def _found(expression: str, values: Values) -> str:
    found = [
        f"{name} = {hex(values[name]) if name.endswith('_address') else values[name]}"
        for name in names_in(expression)
        if name in values
    ]
    return f" (found {', '.join(found)})" if found else ""
