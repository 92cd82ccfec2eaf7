"""The view that every array becomes, its bytes, and what the runtime asks of an array library.

Both `arrays/` and `devices/` build on this. The functions take no view with a negative stride.
"""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

import numpy as np

from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.errors import Error

Shape = tuple[int, ...]

Bytes = np.ndarray[Any, np.dtype[np.uint8]]

# No kernel asks more of an array's address or of its rows.
MAX_ALIGNMENT = 16
_HOST_ALIGNMENT = 256
_MAX_SEARCH_STEPS = 1_000_000


class ArrayView(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements."""
    address: int
    """Of the first element; 0 for an empty array."""
    device: int | None
    """The number of the CUDA device, or None for host memory."""
    owner: Any
    """The array itself, which keeps the memory alive."""
    library: ArrayLibrary


class ArrayLibrary(Protocol):
    """One adapter per library. A `stream` is a CUDA handle; None means the library's current."""

    def view(self, array: Any) -> ArrayView: ...

    def is_writable(self, array: Any) -> bool:
        return True

    def mark_written(self, array: Any) -> None:
        """Tells a library that keeps a record of writes that a kernel has changed the array."""
        return

    def empty(
        self, dtype: str, shape: Shape, strides: Shape, device: int | None, stream: int | None
    ) -> tuple[Any, int]:
        """A new dense array for work on `stream`, and its address, a multiple of 16."""

    def current_stream(self, device: int) -> int:
        """The default stream, for a library that has no current one."""
        return 0


class CopyingLibrary(ArrayLibrary, Protocol):
    """What a call needs of a library when a kernel cannot take an array as it is."""

    def restrided(self, view: ArrayView) -> Any:
        """An array that starts where the view's owner does, of the view's type and layout."""

    def assign(self, target: Any, source: Any, stream: int | None) -> None:
        """Copies between arrays of one type and shape."""

    def to_numpy(self, array: Any) -> np.ndarray[Any, Any]: ...

    def from_numpy(self, values: np.ndarray[Any, Any], device: int | None) -> Any:
        """The values are row-major, and the result may share their memory."""


class Accessors(NamedTuple):
    """How a shortcut reads an array: Python expressions of the array, `{0}`, and its `library`."""

    device: str
    strides: str
    address: str
    """It is 0 for an empty array."""
    is_unusual: str = ""
    """Whether the array is one for the general way, though its type is plain."""
    counts_bytes: bool = False
    """Whether the strides do."""


class TensorLibrary(ArrayLibrary, Protocol):
    """A library whose arrays a `Shortcut` may read. They have a `dtype` and a `shape`."""

    plain_types: frozenset[type]
    """The types whose attributes tell the truth about memory, as a subclass's may not."""
    accessors: Accessors

    def allocator(self, dtype: str) -> Callable[[Shape, Shape, int], Any]:
        """A cheaper `empty` for the current stream: from shape, strides and GPU to the array."""


def aligned_bytes(count: int, remainder: int = 0) -> Bytes:
    """Uninitialised bytes at an address that is `remainder` modulo 256."""
    try:
        padded = np.empty(count + _HOST_ALIGNMENT, np.uint8)
    except (MemoryError, ValueError):
        raise Error(f"cannot allocate {count:,} bytes of host memory") from None
    start = (remainder - padded.ctypes.data) % _HOST_ALIGNMENT
    return padded[start : start + count]


def broadcast(view: ArrayView, shape: Shape) -> ArrayView:
    """The same memory, repeated with stride 0 as NumPy would."""
    own = [0 if n == 1 else stride for n, stride in zip(view.shape, view.strides, strict=True)]
    return view._replace(shape=shape, strides=(0,) * (len(shape) - len(own)) + tuple(own))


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
