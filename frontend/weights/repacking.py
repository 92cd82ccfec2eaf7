"""Rearranges codes and scales, in an array's own library and on its own device."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gemmc.frontend.specialize.placement import bytes_along, row_major
from gemmc.runtime.arrays import is_array, library_of, view_of
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.weights import INTERLEAVED_RUN, Weight, interleaved_order


def with_array_operations(
    repack: Callable[[Mapping[str, Any]], Weight], tensors: Mapping[str, Any]
) -> Weight:
    """What follows is written for NumPy and PyTorch. Other arrays go through NumPy, and back."""
    arrays = {name: value for name, value in tensors.items() if is_array(value)}
    first = next(iter(arrays.values()), None)
    if first is None or isinstance(first, np.ndarray) or hasattr(first, "is_meta"):
        return repack(tensors)
    library, device = library_of(first), view_of(first).device

    def returned(values: Any) -> Any:
        values = values.copy(order="K")
        flat = view_of(library.from_numpy(values.ravel(order="K"), device))
        return library.restrided(flat._replace(shape=values.shape, strides=view_of(values).strides))

    on_host = {name: library_of(array).to_numpy(array) for name, array in arrays.items()}
    weight = repack({**tensors, **on_host})
    order = None if weight.order is None else returned(weight.order)
    return replace(weight, arrays=tuple(map(returned, weight.arrays)), order=order)


def transposed(array: Any) -> Any:
    return array.swapaxes(-1, -2)


def reinterpreted(array: Any, dtype: str) -> Any:
    return array.view(DTYPES[dtype].numpy if isinstance(array, np.ndarray) else DTYPES[dtype].torch)


def row_major_copy(array: Any, dtype: str | None = None) -> Any:
    copy = _empty(array, tuple(array.shape), dtype)
    copy[...] = array
    return copy


def column_major_copy(array: Any, dtype: str | None = None) -> Any:
    return transposed(row_major_copy(transposed(array), dtype))


def broadcast_copy(array: Any, shape: tuple[int, ...]) -> Any:
    copy = _empty(array, shape)
    copy[...] = array
    return copy


def zeros_for(like: Any, shape: tuple[int, ...], dtype: str | None = None) -> Any:
    """A row-major array in the library of `like`, on its device and by default of its type."""
    zeros = _empty(like, shape, dtype)
    zeros[...] = 0
    return zeros


def codes_of(words: Any, bits: int = 4) -> Any:
    """One u8 for each nibble or byte along the last axis, lowest first."""
    pairs = bytes_along(words, -1)
    if bits == 8:
        return pairs
    codes = _empty(pairs, (*pairs.shape[:-1], 2 * pairs.shape[-1]))
    codes[..., 0::2], codes[..., 1::2] = pairs & 15, pairs >> 4
    return codes


def packed(codes: Any) -> Any:
    """The inverse of `codes_of`, as bytes."""
    return codes[..., 0::2] | codes[..., 1::2] << 4


def loaded_nibbles(values: Any, element: str) -> tuple[Any, bool]:
    """A row-major copy of bytes of packed codes, and whether K let them be interleaved."""
    if 0 in values.shape or values.shape[-1] % (INTERLEAVED_RUN // 2):
        return row_major_copy(values), False
    order = interleaved_order(element)
    runs = values.reshape(*values.shape[:-1], -1, INTERLEAVED_RUN // 2)
    result = _empty(runs, tuple(runs.shape))
    # A byte at a time, which needs little memory beyond the result.
    for byte in range(INTERLEAVED_RUN // 2):
        low, high = (runs[..., k // 2] >> 4 * (k % 2) & 15 for k in order[2 * byte : 2 * byte + 2])
        result[..., byte] = low | high << 4
    return result.reshape(values.shape), True


def plain_bytes(weight: Weight) -> Any:
    """A weight's values as bytes, `[..., N, K * bits / 8]`, with K in the checkpoint's order."""
    values, bits = weight.arrays[0], DTYPES[weight.encoding.element].bits
    codes = codes_of(reinterpreted(values, "u8"), bits)
    if weight.encoding.interleaved:
        runs = codes.reshape(*codes.shape[:-1], -1, INTERLEAVED_RUN)
        places = np.argsort(interleaved_order(weight.encoding.element))
        codes = runs[..., places].reshape(codes.shape)
    if weight.order is not None:
        codes = columns_at(codes, library_of(weight.order).to_numpy(weight.order).argsort(-1))
    return packed(codes) if bits == 4 else row_major_copy(codes)


def columns_at(codes: Any, order: np.ndarray[Any, Any]) -> Any:
    """The columns of each matrix of a stack that its row of `order` names."""
    result = _empty(codes, tuple(codes.shape))
    for matrix in np.ndindex(order.shape[:-1]):
        result[matrix] = codes[matrix][:, order[matrix]]
    return result


def _empty(like: Any, shape: tuple[int, ...], dtype: str | None = None) -> Any:
    view = row_major(view_of(like)._replace(shape=shape))
    return view.library.empty(dtype or view.dtype, shape, view.strides, view.device, None)[0]
