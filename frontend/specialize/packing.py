"""Takes an integer array of packed elements as the bytes that a kernel reads."""

from __future__ import annotations

from typing import Any

from gemmc.runtime.arrays import ArrayView, library_of, view_of
from gemmc.runtime.arrays.layout import as_bytes, dense_strides


def byte_view(view: ArrayView, axis: int) -> tuple[ArrayView, bool]:
    """What `bytes_along` gives, and whether that takes a copy."""
    in_place = as_bytes(view, axis)
    seen = in_place or as_bytes(_innermost(view, axis), axis)
    assert seen is not None, "the copy is contiguous along the axis"
    return seen, in_place is None


def bytes_along(array: Any, axis: int, stream: int | None = None) -> Any:
    """An integer array as its bytes, laid along `axis`. Only wide, strided ones are copied."""
    view, library = view_of(array), library_of(array)
    if as_bytes(view, axis) is None:
        dense = _innermost(view, axis)
        copy, _ = library.empty(dense.dtype, dense.shape, dense.strides, dense.device, stream)
        library.assign(copy, array, stream)
        view = view_of(copy)
    return library.restrided(byte_view(view, axis)[0])


def _innermost(view: ArrayView, axis: int) -> ArrayView:
    strides = dense_strides(view.shape, ((axis % len(view.shape),),))
    return view._replace(strides=strides, address=0)
