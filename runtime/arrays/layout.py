"""How a caller's array looks to a kernel, given a parameter's `axes`."""

from __future__ import annotations

import math
from typing import NamedTuple

from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.views import MAX_ALIGNMENT, ArrayView

Axes = tuple[tuple[int, ...], ...]


class Folded(NamedTuple):
    """The kernel's tensor. A stride is in elements, and 0 where the size is at most 1."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]


def fold(view: ArrayView, axes: Axes) -> Folded | None:
    """The tensor that the kernel sees, or None if the array's strides do not allow `axes`."""
    shape = view.shape
    used = {axis for group in axes for axis in group}
    if any(extent != 1 for axis, extent in enumerate(shape) if axis not in used):
        return None
    sizes = tuple(math.prod(shape[axis] for axis in group) for group in axes)
    if 0 in sizes:
        # Nothing is read, so any strides fit; the kernel gets ones that every guard accepts.
        return Folded(sizes, (*(0 for _ in sizes[:-1]), int(sizes[-1] > 1)))
    strides = []
    for group in axes:
        stride = _common_stride(view, group)
        if stride is None or stride < 0:
            return None
        strides.append(stride)
    if sizes and sizes[-1] > 1 and strides[-1] != 1:
        return None
    return Folded(sizes, tuple(strides))


def _common_stride(view: ArrayView, group: tuple[int, ...]) -> int | None:
    """The one stride that walks all of `group`, if there is one."""
    moving = [axis for axis in group if view.shape[axis] > 1]
    if not moving:
        return 0
    stride = expected = view.strides[moving[-1]]
    for axis in reversed(moving):
        if view.strides[axis] != expected:
            return None
        expected *= view.shape[axis]
    return stride


def as_bytes(view: ArrayView, axis: int) -> ArrayView | None:
    """The array's bytes, laid along `axis`; None if no one stride walks them."""
    size = DTYPES[view.dtype].bytes
    if size == 1:
        return view._replace(dtype="u8")
    if view.strides[axis] != 1 and view.shape[axis] > 1 and 0 not in view.shape:
        return None
    shape, strides = list(view.shape), [stride * size for stride in view.strides]
    shape[axis], strides[axis] = shape[axis] * size, 1
    return view._replace(dtype="u8", shape=tuple(shape), strides=tuple(strides))


def alignment(view: ArrayView, axes: Axes) -> int:
    """The largest power of two, up to 16, that divides the address and each outer byte stride."""
    folded = fold(view, axes)
    if folded is None:
        raise ValueError(f"strides {view.strides} do not fold to {axes}")
    element_bytes = DTYPES[view.dtype].bytes
    pitches = (stride * element_bytes for stride in folded.strides[:-1])
    return math.gcd(MAX_ALIGNMENT, view.address, *pitches)


def memory_order(rank: int, axes: Axes) -> list[int]:
    """An array's axes as they lie in memory, outermost first. Those left out of `axes` lead."""
    order = [axis for group in axes for axis in group]
    return [axis for axis in range(rank) if axis not in order] + order


def dense_strides(shape: tuple[int, ...], axes: Axes) -> tuple[int, ...]:
    """The strides of an array without gaps whose axes lie in memory in the order of `axes`."""
    strides = [0] * len(shape)
    stride = 1
    for axis in reversed(memory_order(len(shape), axes)):
        strides[axis] = stride
        stride *= max(shape[axis], 1)
    return tuple(strides)
