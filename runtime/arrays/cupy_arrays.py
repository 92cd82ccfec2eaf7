"""CuPy's arrays, which always live on a GPU."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import cupy
import numpy as np

from gemmc.runtime.arrays.numpy_arrays import element_strides
from gemmc.runtime.devices.contexts import context_kept
from gemmc.runtime.dtypes import DTYPES, dtype_of
from gemmc.runtime.views import Accessors, ArrayView, CopyingLibrary, Shape


class CuPyArrays(CopyingLibrary):
    plain_types = frozenset({cupy.ndarray})
    accessors = Accessors(
        device="{0}.data.device_id",
        strides="{0}.strides",
        address="{0}.size and {0}.data.ptr",
        counts_bytes=True,
    )

    def view(self, array: Any) -> ArrayView:
        address = array.data.ptr if array.size else 0
        strides = element_strides(array, address)
        dtype = dtype_of(array.dtype).name
        return ArrayView(dtype, array.shape, strides, address, array.device.id, array, self)

    def current_stream(self, device: int) -> int:
        return int(cupy.cuda.get_current_stream(device).ptr)

    def empty(
        self, dtype: str, shape: Shape, strides: Shape, device: int | None, stream: int | None
    ) -> tuple[Any, int]:
        # The pool hands freed memory on in the order of the stream that it was taken on.
        with _on(device) if stream is None else _working_on(device, stream):
            memory = cupy.cuda.alloc(math.prod(shape) * DTYPES[dtype].bytes)
            return _array(memory, dtype, shape, strides), 0 if 0 in shape else memory.ptr

    def allocator(self, dtype: str) -> Callable[[Shape, Shape, int], Any]:
        element, width = DTYPES[dtype].numpy, DTYPES[dtype].bytes

        def allocate(shape: Shape, strides: Shape, device: int) -> Any:
            if device != cupy.cuda.runtime.getDevice():
                return self.empty(dtype, shape, strides, device, None)[0]
            memory = cupy.cuda.alloc(math.prod(shape) * width)
            return cupy.ndarray(shape, element, memory, tuple([s * width for s in strides]))

        return allocate

    def restrided(self, view: ArrayView) -> Any:
        with _on(view.owner.device.id):
            return _array(view.owner.data, view.dtype, view.shape, view.strides)

    def assign(self, target: Any, source: Any, stream: int | None) -> None:
        with _working_on(target.device.id, stream):
            _bits(target)[...] = _bits(source)

    def to_numpy(self, array: Any) -> np.ndarray[Any, Any]:
        with context_kept():
            return np.asarray(_bits(array).get().view(array.dtype))

    def from_numpy(self, values: np.ndarray[Any, Any], device: int | None) -> Any:
        with _on(device):
            return cupy.asarray(_bits(values)).view(values.dtype)


def _array(memory: Any, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    element = DTYPES[dtype]
    return cupy.ndarray(shape, element.numpy, memory, tuple(s * element.bytes for s in strides))


def _bits(array: Any) -> Any:
    """CuPy holds more types than its kernels can copy."""
    return array.view(f"u{array.itemsize}")


def _on(device: int | None) -> AbstractContextManager[Any]:
    """Selecting even the current device would replace the caller's context by the primary one."""
    return nullcontext() if device == cupy.cuda.runtime.getDevice() else cupy.cuda.Device(device)


@contextmanager
def _working_on(device: int | None, stream: int | None) -> Iterator[None]:
    with _on(device):
        current = cupy.cuda.get_current_stream()
        with current if stream in (None, current.ptr) else _stream_of(stream):
            yield


def _stream_of(handle: int | None) -> Any:
    # Its successor, `Stream.from_external`, is new in CuPy 14.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return cupy.cuda.ExternalStream(handle)
