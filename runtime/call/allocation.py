"""Allocates a call's results, and finds where the device sees each of its arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from gemmc.runtime.arrays import ArrayView, view_of
from gemmc.runtime.call.argument_checks import CallPlan
from gemmc.runtime.devices.interface import HostCall
from gemmc.runtime.views import span


class Placed(NamedTuple):
    results: list[Any]
    """Those that were allocated."""
    addresses: list[int]


def on_device(plan: CallPlan, views: Sequence[ArrayView], stream: int | None) -> Placed:
    library, ordinal = views[0].library, views[0].device
    results, addresses = [], [view.address for view in views]
    for dtype, shape, strides in plan.allocations:
        result, address = library.empty(dtype, shape, strides, ordinal, stream)
        results.append(result)
        addresses.append(address)
    return Placed(results, addresses)


def from_host(
    plan: CallPlan, views: Sequence[ArrayView], call: HostCall, result_count: int
) -> Placed:
    results = [views[0].library.empty(*new, None, None)[0] for new in plan.allocations]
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
    return Placed(results, addresses)
