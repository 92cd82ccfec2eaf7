"""The view that every array becomes, and what the runtime asks of an array library."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

Shape = tuple[int, ...]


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

    def is_writable(self, array: Any) -> bool: ...

    def mark_written(self, array: Any) -> None:
        """Tells the library that a kernel changed the array behind its back."""

    def empty(
        self,
        dtype: str,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        device: int | None,
        stream: int | None,
    ) -> tuple[Any, int]:
        """A new dense array for work on `stream`, and its address, a multiple of 16."""

    def current_stream(self, device: int) -> int: ...

    def to_numpy(self, array: Any) -> np.ndarray[Any, Any]: ...


class CopyingLibrary(ArrayLibrary, Protocol):
    """What a call needs of a library when a kernel cannot take an array as it is."""

    def restrided(self, view: ArrayView) -> Any:
        """An array that starts where the view's owner does, of the view's type and layout."""

    def assign(self, target: Any, source: Any, stream: int | None) -> None:
        """Copies between arrays of one type and shape."""

    def from_numpy(self, values: np.ndarray[Any, Any], device: int | None) -> Any:
        """The values are row-major, and the result may share their memory."""


class TensorLibrary(ArrayLibrary, Protocol):
    """A library whose arrays a `Shortcut` may read, through the attributes of a PyTorch tensor."""

    plain_types: frozenset[type]
    """The types whose attributes tell the truth about memory, as a subclass's may not."""

    def is_grad_enabled(self) -> bool: ...

    def allocator(self, dtype: str) -> Callable[[Shape, Shape, int], Any]:
        """A cheaper `empty` for the current stream: from shape, strides and GPU to the array."""
