"""Runs unrelated problems in one launch, which reads them from a table in device memory."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gemmc.runtime import placing
from gemmc.runtime.arrays import ArrayView, view_of
from gemmc.runtime.arrays.numpy_arrays import aligned_bytes
from gemmc.runtime.devices import Device, device_for
from gemmc.runtime.devices.driver import call
from gemmc.runtime.devices.gpu import Gpu
from gemmc.runtime.devices.interface import BoundLaunch
from gemmc.runtime.devices.streams import private_stream
from gemmc.runtime.errors import Error
from gemmc.runtime.placing import Placed
from gemmc.runtime.planning import Plan, Planner
from gemmc.runtime.variants import RECORD_ALIGNMENT, CompiledVariant


class Member(NamedTuple):
    """One problem of a group, checked against the signature."""

    views: list[ArrayView]
    numbers: list[int | float]
    plan: Plan


@contextlib.contextmanager
def in_problem(index: int) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise type(error)(f"problem {index}: {error}") from None


def read_members(planner: Planner, problems: Sequence[Sequence[Any]]) -> list[Member]:
    members = []
    for index, args in enumerate(problems):
        with in_problem(index):
            views, numbers = planner.read_arguments(args)
            members.append(Member(views, numbers, planner.plan(views)))
    return members


def listed_problems(problems: object) -> Sequence[Sequence[Any]]:
    if not isinstance(problems, (list, tuple)):
        raise Error(f"grouped takes a list of argument tuples, found {type(problems).__name__}")
    for index, args in enumerate(problems):
        if not isinstance(args, (list, tuple)):
            raise Error(
                f"problem {index} must be a tuple of arguments, found {type(args).__name__}"
            )
    return problems


def run_group(
    planner: Planner,
    variants: Sequence[CompiledVariant],
    problems: Sequence[Sequence[Any]],
    stream: int | None,
) -> list[list[Any]]:
    """Each problem's results."""
    members = read_members(planner, problems)
    device = device_for(member.views[0] for member in members)
    first = members[0].views[0]

    def bind(
        placed: Sequence[Placed], upload: Callable[[bytes], int], counters: Callable[[], int]
    ) -> list[BoundLaunch]:
        values = [
            planner.values(member.plan, each.addresses, member.numbers)
            for member, each in zip(members, placed, strict=True)
        ]
        variant = _choose(variants, values, device)
        table, total_items = variant.table(values, device)
        shared = {"table": upload(table), "problems": len(members), "total_items": total_items}
        return variant.bind(shared, device, 0, counters() if variant.needs_counters else 0)

    if first.device is None:
        with device.host_call(sum(member.plan.work for member in members), stream) as host:
            count = len(planner.signature.results)
            placed = [placing.from_host(each.plan, each.views, host, count) for each in members]
            host.run(bind(placed, lambda table: host.place(_view(table), False), host.counters))
    else:
        assert isinstance(device, Gpu)
        placed = [placing.on_device(each.plan, each.views, stream) for each in members]
        with device.current():
            queue = _Queue(device, first, stream)
            device.launch(bind(placed, queue.upload, queue.counters), queue.handle)
    return [each.results for each in placed]


def _choose(
    variants: Sequence[CompiledVariant], problems: Sequence[dict[str, Any]], device: Device
) -> CompiledVariant:
    """The first variant that takes every problem. The last one's refusal is the one to report."""
    refusal = None
    for variant in variants:
        reasons = ((index, variant.refusal(each, device)) for index, each in enumerate(problems))
        refusal = next((f"problem {index}: {why}" for index, why in reasons if why), None)
        if refusal is None:
            return variant
    raise Error(refusal)


def _view(table: bytes) -> ArrayView:
    data = aligned_bytes(len(table))
    data[:] = np.frombuffer(table, np.uint8)
    return view_of(data)


class _Queue:
    """A group's stream. It keeps the table's memory until the launch has been queued."""

    def __init__(self, gpu: Gpu, like: ArrayView, stream: int | None) -> None:
        self._gpu = gpu
        self._library = like.library
        self._stream = stream
        self._table: Any = None
        self.handle = like.library.current_stream(gpu.ordinal) if stream is None else stream

    def counters(self) -> int:
        return self._gpu.counters.address(self.handle)

    def upload(self, table: bytes) -> int:
        source, size = _view(table), len(table)
        if self._gpu.is_capturing(self.handle):
            # A replay needs the same table, so it goes up now and stays: the graph copies nothing.
            with self._gpu.setting_up(), private_stream() as stream:
                address = int(call("cuMemAlloc", size))
                call("cuMemcpyHtoDAsync", address, source.address, size, stream)
            return address
        self._table, address = self._library.empty(
            "u8", (size + RECORD_ALIGNMENT,), (1,), self._gpu.ordinal, self._stream
        )
        address += -address % RECORD_ALIGNMENT
        # The source is not pinned, so the driver has taken its own copy when this returns.
        call("cuMemcpyHtoDAsync", address, source.address, size, self.handle)
        return address
