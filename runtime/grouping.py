"""Runs unrelated problems in one launch, which reads them from a table in device memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gemmc.runtime import placing
from gemmc.runtime.arrays import ArrayLibrary, ArrayView, view_of
from gemmc.runtime.arrays.handover import run_in_order
from gemmc.runtime.arrays.numpy_arrays import aligned_bytes
from gemmc.runtime.bounded_cache import BoundedCache
from gemmc.runtime.devices import Device, device_for
from gemmc.runtime.devices.driver import call
from gemmc.runtime.devices.gpu import open_gpu
from gemmc.runtime.devices.streams import capture_id, private_stream
from gemmc.runtime.errors import Error
from gemmc.runtime.expressions import Values
from gemmc.runtime.placing import Placed
from gemmc.runtime.planning import Plan, Planner
from gemmc.runtime.variants import RECORD_ALIGNMENT, SLOT_BYTES, CompiledVariant, Record

T = TypeVar("T")
U = TypeVar("U")

# A persistent kernel counts past the last item, and that must still fit an i32.
_MAX_ITEMS = 2**30
_MAX_RECORDS = 4096


class Member(NamedTuple):
    """One problem of a group, checked against the signature."""

    views: list[ArrayView]
    numbers: list[int | float]
    plan: Plan


def for_each_problem(function: Callable[[T], U], problems: Iterable[T]) -> list[U]:
    """As `map`, but an error says which problem caused it."""
    results: list[U] = []
    try:
        for problem in problems:
            results.append(function(problem))
    except Error as error:
        raise type(error)(f"problem {len(results)}: {error}") from None
    return results


def read_members(planner: Planner, problems: Sequence[Sequence[Any]]) -> list[Member]:
    def read(args: Sequence[Any]) -> Member:
        views, numbers = planner.read_arguments(args)
        return Member(views, numbers, planner.plan(views))

    return for_each_problem(read, problems)


def listed_problems(problems: object) -> Sequence[Sequence[Any]]:
    if not isinstance(problems, (list, tuple)):
        raise Error(f"grouped takes a list of argument tuples, found {type(problems).__name__}")
    for index, args in enumerate(problems):
        if not isinstance(args, (list, tuple)):
            raise Error(
                f"problem {index} must be a tuple of arguments, found {type(args).__name__}"
            )
    return problems


class Groups:
    """Runs the variants of a kernel with a table. A problem's values follow `value_names`."""

    def __init__(self, planner: Planner, variants: Sequence[CompiledVariant]) -> None:
        self._planner = planner
        self._variants = variants
        self._records: BoundedCache[Record] = BoundedCache(_MAX_RECORDS)

    def run(self, problems: Sequence[Sequence[Any]], stream: int | None) -> list[list[Any]]:
        """From each problem's arguments to its results."""
        members = read_members(self._planner, problems)

        def run(views: Sequence[ArrayView]) -> list[Any]:
            count = len(members[0].views)
            ready = [
                member._replace(views=list(views[index * count : (index + 1) * count]))
                for index, member in enumerate(members)
            ]
            return [result for each in self._run(ready, stream) for result in each]

        device_for(member.views[0] for member in members)
        results = iter(run_in_order(run, [x for member in members for x in member.views], stream))
        return [[next(results) for _ in member.plan.allocations] for member in members]

    def _run(self, members: Sequence[Member], stream: int | None) -> list[list[Any]]:
        device = device_for(member.views[0] for member in members)
        first = members[0].views[0]

        def values_of(placed: Sequence[Placed]) -> list[tuple[Any, ...]]:
            return [
                (*member.numbers, *each.addresses, *member.plan.geometry.values())
                for member, each in zip(members, placed, strict=True)
            ]

        if first.device is not None:
            placed = [placing.on_device(each.plan, each.views, stream) for each in members]
            self.launch(values_of(placed), first.library, first.device, stream)
            return [each.results for each in placed]
        with device.host_call(sum(member.plan.work for member in members), stream) as host:
            count = len(self._planner.signature.results)
            placed = [placing.from_host(each.plan, each.views, host, count) for each in members]
            variant, table, totals = self._table(values_of(placed), device)
            data = aligned_bytes(len(table))
            data[:] = np.frombuffer(table, np.uint8)
            totals["table"] = host.place(view_of(data), writable=False)
            host.run(variant.bind(totals, device, 0, variant.needs_counters and host.counters()))
        return [each.results for each in placed]

    def launch(
        self,
        problems: Sequence[tuple[Any, ...]],
        library: ArrayLibrary,
        ordinal: int,
        stream: int | None,
    ) -> None:
        """For problems that have passed the signature, and whose results are allocated."""
        gpu = open_gpu(ordinal)
        handle = library.current_stream(ordinal) if stream is None else stream
        with gpu.current():
            variant, table, totals = self._table(problems, gpu)
            if capture_id(handle) is None:
                size = len(table) + RECORD_ALIGNMENT
                _owner, address = library.empty("u8", (size,), (1,), ordinal, stream)
                address += -address % RECORD_ALIGNMENT
                # The source is not pinned, so the driver has taken a copy when this returns.
                call("cuMemcpyHtoDAsync", address, table, len(table), handle)
            else:
                # A replay needs the same table, so it goes up now and stays.
                with gpu.setting_up(), private_stream() as aside:
                    address = int(call("cuMemAlloc", len(table)))
                    call("cuMemcpyHtoDAsync", address, table, len(table), aside)
            counters = variant.needs_counters and gpu.counters.address(handle)
            gpu.launch(variant.bind(totals | {"table": address}, gpu, 0, counters), handle)

    def _table(
        self, problems: Sequence[tuple[Any, ...]], device: Device
    ) -> tuple[CompiledVariant, bytes, Values]:
        """Of the first variant that takes every problem. The last one's refusal is reported."""
        for variant in self._variants:
            try:
                records = for_each_problem(partial(self._record, variant, device), problems)
                break
            except Error:
                if variant is self._variants[-1]:
                    raise
        parts, total = [], 0
        for maps, items, scalars in records:
            total += items
            if items < 0 or total > _MAX_ITEMS:
                raise Error(f"the problems have {total} work items; a launch takes up to 2^30")
            parts += [maps, total.to_bytes(SLOT_BYTES, "little"), scalars]
        return variant, b"".join(parts), {"problems": len(problems), "total_items": total}

    def _record(self, variant: CompiledVariant, device: Device, values: tuple[Any, ...]) -> Record:
        # `repr` tells -0.0 from 0.0.
        key: Any = variant, device, values, repr(values[: self._planner.number_count])
        if record := self._records.get(key):
            return record
        named = dict(zip(self._planner.value_names, values, strict=True))
        if reason := variant.refusal(named, device):
            raise Error(reason)
        return self._records.put(key, variant.record(named, device))
