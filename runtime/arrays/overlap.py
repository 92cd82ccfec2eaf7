"""Whether arrays share memory, element by element: windows of one buffer may interleave."""

from __future__ import annotations

import numpy as np

from gemmc.runtime.arrays.layout import Folded
from gemmc.runtime.arrays.memory import elements, span_size
from gemmc.runtime.arrays.view import ArrayView

_MAX_SEARCH_STEPS = 1_000_000


def overlaps(a: ArrayView, b: ArrayView) -> bool:
    """The exact answer; True where it is too costly to find."""
    lower, upper = (a, b) if a.address <= b.address else (b, a)
    if lower.address + span_size(lower) <= upper.address or 0 in upper.shape:
        return False
    try:
        return np.shares_memory(elements(a), elements(b), _MAX_SEARCH_STEPS)  # type: ignore[arg-type]
    except (np.exceptions.TooHardError, OverflowError):
        return True


def overlaps_itself(tensor: Folded) -> bool:
    """False if each axis steps over everything that the axes with smaller strides reach."""
    if 0 in tensor.sizes:
        return False
    reach = 0
    for stride, size in sorted(zip(tensor.strides, tensor.sizes, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False


def same_view(a: ArrayView, b: ArrayView) -> bool:
    return (a.dtype, a.shape, a.address) == (b.dtype, b.shape, b.address) and all(
        n == 1 or s == t for n, s, t in zip(a.shape, a.strides, b.strides, strict=True)
    )
