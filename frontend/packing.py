"""Takes an integer array of packed elements as the bytes that a kernel reads."""

from __future__ import annotations

from typing import Any

import numpy as np

from gemmc.runtime.arrays import ArrayView, view_of
from gemmc.runtime.arrays.layout import as_bytes, dense_strides


def byte_view(view: ArrayView, axis: int) -> tuple[ArrayView, bool]:
    """What `bytes_along` gives, and whether that takes a copy."""
    in_place = as_bytes(view, axis)
    seen = in_place or as_bytes(_innermost(view, axis), axis)
    assert seen is not None, "the copy is contiguous along the axis"
    return seen, in_place is None


def bytes_along(array: Any, axis: int) -> Any:
    """An integer array as its bytes, laid along `axis`. Only wide, strided ones are copied."""
    view = view_of(array)
    if as_bytes(view, axis) is None:
        dense = _innermost(view, axis)
        copy, _ = view.library.empty(dense.dtype, dense.shape, dense.strides, dense.device, None)
        copy[...] = array
        array, view = copy, dense
    seen, _ = byte_view(view, axis)
    if isinstance(array, np.ndarray):
        last = array.swapaxes(axis, -1)
        return last.view(np.uint8).swapaxes(axis, -1)
    import torch

    start = array.storage_offset() * array.element_size()
    result = array.new_empty(0, dtype=torch.uint8)
    return result.set_(array.untyped_storage(), start, seen.shape, seen.strides)


def _innermost(view: ArrayView, axis: int) -> ArrayView:
    strides = dense_strides(view.shape, ((axis % len(view.shape),),))
    return view._replace(strides=strides, address=0)
