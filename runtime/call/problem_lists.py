"""Runs unrelated problems in one launch, which reads them from a table in device memory."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gemmc.runtime.arrays import ArrayLibrary, ArrayView, view_of
from gemmc.runtime.arrays.handover import run_in_order
from gemmc.runtime.call.argument_checks import CallPlan, Checker
from gemmc.runtime.call.variants import RECORD_ALIGNMENT, SLOT_BYTES, CompiledVariant, Record
from gemmc.runtime.devices import Device, device_for
from gemmc.runtime.devices.driver import call
from gemmc.runtime.devices.gpu import open_gpu
from gemmc.runtime.devices.interface import BoundLaunch
from gemmc.runtime.devices.streams import capture_id, private_stream
from gemmc.runtime.errors import Error
from gemmc.runtime.format.description import WORKSPACE_ALIGNMENT, WORKSPACE_MB
from gemmc.runtime.format.expressions import Values
from gemmc.runtime.support.bounded_cache import BoundedCache
from gemmc.runtime.views import aligned_bytes

# A persistent kernel counts past the last work tile, and that must still fit an i32.
_MAX_ITEMS = 2**30

# One problem's, for each launch and each of its repeats.
Records = list[list[Record]]

T = TypeVar("T")
U = TypeVar("U")

_MAX_PROBLEMS = 4096


class Table(NamedTuple):
    """`launch` is the position of the one that reads it."""

    launch: int
    data: bytes
    problems: int
    total_items: int


class Sharing(NamedTuple):
    """Each problem's offset in a workspace of so many `bytes`.

    The problems from one of the `turns` on take it over when those before have finished.
    """

    offsets: list[int]
    turns: list[int]
    bytes: int


def share_workspace(sizes: Sequence[int]) -> Sharing:
    offsets: list[int] = []
    turns, end, most = [0], 0, 0
    for size in sizes:
        start = end + -end % WORKSPACE_ALIGNMENT
        if start and start + size > WORKSPACE_MB << 20:
            turns.append(len(offsets))
            start = 0
        offsets.append(start)
        end = start + size
        most = max(most, end)
    return Sharing(offsets, turns, most)


def tables_of(problems: Sequence[Records], turns: Sequence[int]) -> Iterator[Table]:
    """In the order in which their launches are issued."""
    for start, end in zip(turns, [*turns[1:], len(problems)], strict=True):
        for launch, repeats in enumerate(zip(*problems[start:end], strict=True)):
            for repeat in range(max(map(len, repeats))):
                yield _table(launch, [each[repeat] for each in repeats if repeat < len(each)])


def _table(launch: int, records: Sequence[Record]) -> Table:
    parts, total = [], 0
    for maps, items, scalars in records:
        total += items
        if items < 0 or total > _MAX_ITEMS:
            raise Error(f"the problems have {total} work tiles; a launch takes up to 2^30")
        parts += [maps, total.to_bytes(SLOT_BYTES, "little"), scalars]
    return Table(launch, b"".join(parts), len(records), total)


class Member(NamedTuple):
    """One problem of a group, checked against the signature."""

    views: list[ArrayView]
    numbers: list[int | float]
    plan: CallPlan


def in_problem(index: int, error: Error) -> Error:
    return type(error)(f"problem {index}: {error}")


def for_each_problem(function: Callable[[T], U], problems: Iterable[T]) -> list[U]:
    """As `map`, but an error says which problem caused it."""
    results: list[U] = []
    try:
        for problem in problems:
            results.append(function(problem))
    except Error as error:
        raise in_problem(len(results), error) from None
    return results


def read_members(checker: Checker, problems: Sequence[Sequence[Any]]) -> list[Member]:
    def read(args: Sequence[Any]) -> Member:
        views, numbers = checker.read_arguments(args)
        return Member(views, numbers, checker.plan(views))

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


class _Problem:
    """One that its variant takes. It keeps its records for the workspace that it last had."""

    def __init__(self, variant: CompiledVariant, device: Device, values: Values) -> None:
        self.variant, self.device, self._values = variant, device, values
        self.workspace_bytes = variant.workspace_bytes(values, device)
        self._last: tuple[int, Records] | None = None

    def records(self, workspace: int) -> Records:
        if (last := self._last) is None or last[0] != workspace:
            last = self._last = (
                workspace,
                self.variant.records(self._values, self.device, workspace),
            )
        return last[1]


class Groups:
    """Runs the variants of a kernel with a table. A problem's values follow `value_names`."""

    def __init__(self, checker: Checker, variants: Sequence[CompiledVariant]) -> None:
        self._checker = checker
        self._variants = variants
        self._problems: BoundedCache[_Problem] = BoundedCache(_MAX_PROBLEMS)

    def run(self, problems: Sequence[Sequence[Any]], stream: int | None) -> list[list[Any]]:
        """From each problem's arguments to its results."""
        members = read_members(self._checker, problems)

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
        device = device_for((member.views[0] for member in members), stream)
        first = members[0].views[0]
        if first.device is not None:
            placed = [plan.on_device(views, numbers, stream) for views, numbers, plan in members]
            self.launch([each.values for each in placed], first.library, first.device, stream)
            return [each.results for each in placed]
        with device.host_call(sum(member.plan.work for member in members), stream) as host:
            count = len(self._checker.signature.results)
            placed = [
                each.plan.from_host(each.views, each.numbers, host, count) for each in members
            ]
            chosen = self._choose([each.values for each in placed], device)
            tables = _tables(chosen, host.workspace)
            data = b"".join(table.data for table in tables)
            copy = aligned_bytes(len(data))
            copy[:] = np.frombuffer(data, np.uint8)
            address = host.place(view_of(copy), writable=False)
            counters = chosen[0].variant.needs_counters and host.counters()
            host.run(_bind(chosen[0], tables, address, counters))
        return [each.results for each in placed]

    def launch(
        self,
        problems: Sequence[tuple[Any, ...]],
        library: ArrayLibrary,
        ordinal: int,
        stream: int | None,
    ) -> None:
        """For problems that have passed the signature, and whose results are allocated."""
        handle = library.current_stream(ordinal) if stream is None else stream
        gpu = open_gpu(ordinal, handle)
        # Freed on return. The allocator reuses them only later on the same stream, or graph.
        owners = []

        def allocate(size: int) -> int:
            owner, address = library.empty("u8", (size,), (1,), ordinal, stream)
            owners.append(owner)
            return address

        with gpu.current():
            chosen = self._choose(problems, gpu)
            tables = _tables(chosen, allocate)
            data = b"".join([table.data for table in tables])
            if capture_id(handle) is None:
                address = allocate(len(data) + RECORD_ALIGNMENT)
                address += -address % RECORD_ALIGNMENT
                # The source is not pinned, so the driver has taken a copy when this returns.
                call("cuMemcpyHtoDAsync", address, data, len(data), handle)
            else:
                # A replay needs the same table, so it goes up now and stays.
                with gpu.setting_up(), private_stream() as aside:
                    address = int(call("cuMemAlloc", len(data)))
                    call("cuMemcpyHtoDAsync", address, data, len(data), aside)
            counters = chosen[0].variant.needs_counters and gpu.counters.address(handle)
            gpu.launch(_bind(chosen[0], tables, address, counters), handle)

    def _choose(self, problems: Sequence[tuple[Any, ...]], device: Device) -> list[_Problem]:
        """For the first variant that takes every problem. The last one's refusal is reported."""
        *others, last = self._variants
        for variant in others:
            with suppress(Error):
                return for_each_problem(partial(self._problem, variant, device), problems)
        return for_each_problem(partial(self._problem, last, device), problems)

    def _problem(
        self, variant: CompiledVariant, device: Device, values: tuple[Any, ...]
    ) -> _Problem:
        # `repr` tells -0.0 from 0.0.
        key: Any = variant, device, values, repr(values[: self._checker.number_count])
        if problem := self._problems.get(key):
            return problem
        named = self._checker.named(values)
        if reason := variant.refusal(named, device):
            raise Error(reason)
        return self._problems.put(key, _Problem(variant, device, named))


def _tables(problems: Sequence[_Problem], allocate: Callable[[int], int]) -> list[Table]:
    """`allocate` gives the address of a workspace."""
    offsets, turns, size = share_workspace([problem.workspace_bytes for problem in problems])
    workspace = allocate(size) if size else 0
    placed = zip(problems, offsets, strict=True)
    records = for_each_problem(lambda pair: pair[0].records(workspace + pair[1]), placed)
    return list(tables_of(records, turns))


def _bind(
    problem: _Problem, tables: Sequence[Table], address: int, counters: int
) -> Iterator[BoundLaunch]:
    """The tables lie one after another from `address`."""
    launches = []
    for launch, data, count, items in tables:
        values = {"table": address, "problems": count, "total_items": items, "counters": counters}
        launches.append(problem.variant.bind_table(launch, values, problem.device))
        address += len(data)
    return itertools.chain(*launches)
