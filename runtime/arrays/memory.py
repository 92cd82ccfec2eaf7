"""An array's memory as plain bytes. No view here has a negative stride."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np

from gemmc.runtime.arrays.view import ArrayView
from gemmc.runtime.dtypes import DTYPES

Bytes = np.ndarray[Any, np.dtype[np.uint8]]

_MAX_SEARCH_STEPS = 1_000_000


def span_size(view: ArrayView) -> int:
    """The bytes from the first element to the end of the last, gaps included."""
    if 0 in view.shape:
        return 0
    last = sum((n - 1) * stride for n, stride in zip(view.shape, view.strides, strict=True))
    return (last + 1) * DTYPES[view.dtype].bytes


def span(view: ArrayView) -> Bytes:
    """Those bytes of a host array, with no copy."""
    return _array_at(view, shape=(span_size(view),), typestr="|u1")


def elements(view: ArrayView) -> np.ndarray[Any, Any]:
    """The elements as unsigned integers. Of a device array, only the addresses mean anything."""
    size = DTYPES[view.dtype].bytes
    strides = tuple(stride * size for stride in view.strides)
    return _array_at(view, shape=view.shape, strides=strides, typestr=f"<u{size}")


def overlaps(a: ArrayView, b: ArrayView) -> bool:
    """Whether any elements share memory; True where that is too costly to find."""
    lower, upper = (a, b) if a.address <= b.address else (b, a)
    if lower.address + span_size(lower) <= upper.address or 0 in upper.shape:
        return False
    try:
        return np.shares_memory(elements(a), elements(b), _MAX_SEARCH_STEPS)  # type: ignore[arg-type]
    except (np.exceptions.TooHardError, OverflowError):
        return True


def _array_at(view: ArrayView, **layout: object) -> np.ndarray[Any, Any]:
    interface = {"version": 3, "data": (view.address, False), **layout}
    return np.asarray(SimpleNamespace(__array_interface__=interface, keeps_alive=view.owner))
