"""NumPy arrays, which always live in host memory."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gemmc.runtime.dtypes import DTYPES, dtype_of
from gemmc.runtime.errors import Error
from gemmc.runtime.views import ArrayView, CopyingLibrary, Shape, aligned_bytes, elements


def element_strides(array: Any, address: int) -> tuple[int, ...]:
    """Of an array that has its strides in bytes."""
    dtype = dtype_of(array.dtype)
    steps = [step for n, step in zip(array.shape, array.strides, strict=True) if n > 1]
    if math.gcd(address, *steps) % dtype.bytes:
        raise Error(
            f"the {dtype} array's address and strides {array.strides} must be multiples of "
            f"its {dtype.bytes}-byte elements; pass a copy"
        )
    return tuple(step // dtype.bytes for step in array.strides)


class NumPyArrays(CopyingLibrary):
    def view(self, array: Any) -> ArrayView:
        if hasattr(array, "mask"):
            raise Error("a masked array's mask would be lost; pass array.filled(...)")
        address = array.ctypes.data if array.size else 0
        dtype, strides = dtype_of(array.dtype).name, element_strides(array, address)
        return ArrayView(dtype, array.shape, strides, address, None, array, self)

    def is_writable(self, array: Any) -> bool:
        return bool(array.flags.writeable)

    def empty(
        self, dtype: str, shape: Shape, strides: Shape, device: int | None, stream: int | None
    ) -> tuple[Any, int]:
        element = DTYPES[dtype]
        memory = aligned_bytes(math.prod(shape) * element.bytes)
        byte_strides = tuple(stride * element.bytes for stride in strides)
        array = np.ndarray(shape, element.numpy, memory.data, strides=byte_strides)
        return array, memory.ctypes.data if memory.size else 0

    def to_numpy(self, array: Any) -> np.ndarray[Any, Any]:
        return np.asarray(array)

    def from_numpy(self, values: np.ndarray[Any, Any], device: int | None) -> Any:
        return values

    def restrided(self, view: ArrayView) -> Any:
        return elements(view).view(DTYPES[view.dtype].numpy)

    def assign(self, target: Any, source: Any, stream: int | None) -> None:
        target[...] = source
