"""The arrays of any library that speaks DLPack, and the results that we hand to it."""

from __future__ import annotations

import copy
import itertools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from gemmc.runtime.arrays import dlpack
from gemmc.runtime.arrays.events import Event, free_with
from gemmc.runtime.arrays.layout import dense_strides
from gemmc.runtime.devices import gpu_of
from gemmc.runtime.devices.contexts import context_kept
from gemmc.runtime.devices.driver import bindings, call
from gemmc.runtime.dtypes import DTYPES, dtype_of
from gemmc.runtime.views import ArrayView, Shape, aligned_bytes, elements

_MAX_PITCH = 2**31 - 1


class DLPackArray:
    """An array that gemmc made. Any library's `from_dlpack` takes it without a copy."""

    def __init__(self, view: ArrayView, library: DLPackArrays, ready: Event | None = None) -> None:
        """The view's owner is the memory. `library` is the one that the array is made for."""
        self.shape, self.dtype = view.shape, DTYPES[view.dtype].numpy
        self._view = view
        self._library = library
        self._ready = ready

    def view(self) -> ArrayView:
        return self._view._replace(owner=self, library=self._library)

    def adopted(self, ready: Event | None) -> Any:
        """The library's own array in the same memory, which holds its values after `ready`."""
        self._ready = ready
        if self._view.device is None:
            return self._library.adopt(self)
        with context_kept():
            return self._library.adopt(self)

    def __repr__(self) -> str:
        return f"<gemmc array {self._view.dtype}{list(self.shape)}>"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        if self._view.device is not None:
            raise TypeError(f"the array is on cuda:{self._view.device}, which NumPy cannot read")
        values = elements(self._view).view(self.dtype)
        return np.array(values, dtype) if copy else np.asarray(values, dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.device_of(self._view)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a gemmc array is exported only where it is, and without a copy")
        if self._ready and stream != -1:
            self._ready.precede(stream or 0)
        return dlpack.give(self._view, max_version)


class DLPackArrays:
    """DLPack tells nothing of a library's streams or allocator, so this assumes the least."""

    is_mutable = True

    def __init__(self, adopt: Callable[[DLPackArray], Any] | None) -> None:
        self._adopt = adopt
        self._original = self
        self._made: list[object] | None = None

    @classmethod
    def of(cls, array: Any) -> DLPackArrays:
        """Results go through the `from_dlpack` of the array's namespace or package, if any."""
        package = sys.modules.get(type(array).__module__.partition(".")[0])
        namespace = array.__array_namespace__() if hasattr(array, "__array_namespace__") else None
        return cls(getattr(namespace or package, "from_dlpack", None))

    def collecting(self, made: list[object]) -> DLPackArrays:
        """The same library, which also lists every array that it makes in `made`."""
        library = copy.copy(self)
        library._made = made
        return library

    def view(self, array: Any) -> ArrayView:
        return array.view() if isinstance(array, DLPackArray) else self.take(array, 0).view

    def take(self, array: Any, stream: int) -> dlpack.Import:
        return dlpack.take(array, self, stream)

    def adopt(self, array: DLPackArray) -> Any:
        return array if self._adopt is None else self._adopt(array)

    def is_writable(self, array: Any) -> bool:
        if isinstance(array, DLPackArray):
            return True
        return self.is_mutable and self.take(array, 0).is_writable

    def mark_written(self, array: Any) -> None:
        """DLPack has no word for it."""

    def current_stream(self, device: int) -> int:
        return 0

    def empty(
        self, dtype: str, shape: Shape, strides: Shape, device: int | None, stream: int | None
    ) -> tuple[DLPackArray, int]:
        size = math.prod(shape) * DTYPES[dtype].bytes
        memory: object
        if device is None:
            memory = host = aligned_bytes(max(size, 1))
            address = host.ctypes.data
        else:
            memory, address = self._allocate(max(size, 1), device, stream or 0)
        address = address if size else 0
        view = ArrayView(dtype, shape, strides, address, device, memory, self._original)
        array = DLPackArray(view, self._original)
        if self._made is not None:
            self._made.append(array)
        return array, address

    def _allocate(self, size: int, device: int, stream: int) -> tuple[object, int]:
        """Freeing this waits for the GPU, so it is safe whichever stream a consumer used."""
        memory = _Memory()
        with gpu_of(device, stream).current():
            address = int(call("cuMemAlloc", size))
        free_with(memory, device, "cuMemFree", address)
        return memory, address

    def restrided(self, view: ArrayView) -> DLPackArray:
        imported = self.take(view.owner, 0)
        ready = None if view.device is None else Event(view.device, 0)
        return DLPackArray(
            view._replace(address=imported.view.address, owner=imported), self, ready
        )

    def assign(self, target: Any, source: Any, stream: int | None) -> None:
        """The host waits for it, as the target's library cannot."""
        imports = [self.take(array, stream or 0) for array in (target, source)]
        to, start = (each.view for each in imports)
        if to.device is None:
            elements(to)[...] = elements(start)
            return
        with gpu_of(to.device, stream).current():
            _copy_on_device(to, start, stream or 0)
            call("cuStreamSynchronize", stream or 0)

    def to_numpy(self, array: Any) -> np.ndarray[Any, Any]:
        imported = self.take(array, 0)
        view = imported.view
        values = np.empty(view.shape, DTYPES[view.dtype].numpy)
        if view.device is None:
            values.view(f"u{values.itemsize}")[...] = elements(view)
        elif values.size:
            dense, address = self._like(values, view.device)
            self.assign(dense, array, None)
            with gpu_of(view.device).current():
                call("cuMemcpyDtoH", values.ctypes.data, address, values.nbytes)
        return values

    def from_numpy(self, values: np.ndarray[Any, Any], device: int | None) -> Any:
        array, address = self._like(values, device)
        if device is None:
            elements(array.view())[...] = values.view(f"u{values.itemsize}")
            return array.adopted(None)
        if values.size:
            with gpu_of(device).current():
                call("cuMemcpyHtoD", address, values.ctypes.data, values.nbytes)
        return array.adopted(Event(device, 0))

    def _like(self, values: np.ndarray[Any, Any], device: int | None) -> tuple[DLPackArray, int]:
        strides = dense_strides(values.shape, ())
        return self.empty(dtype_of(values.dtype).name, values.shape, strides, device, None)


class _Memory:
    """Frees an allocation of the driver's when it goes."""


class Plane(NamedTuple):
    """`height` rows of `width` bytes: the most that the driver copies in one call."""

    target: int
    target_pitch: int
    source: int
    source_pitch: int
    width: int
    height: int


class _Axis(NamedTuple):
    extent: int
    target_step: int
    source_step: int


def planes(target: ArrayView, source: ArrayView) -> Iterator[Plane]:
    width = DTYPES[target.dtype].bytes
    axes = [
        _Axis(extent, a * width, b * width)
        for extent, a, b in zip(target.shape, target.strides, source.strides, strict=True)
        if extent != 1
    ]
    while joined := next((x for x in axes if x.target_step == x.source_step == width), None):
        axes.remove(joined)
        width *= joined.extent
    pitched = [x for x in axes if all(width <= step <= _MAX_PITCH for step in x[1:])]
    rows = max(pitched, default=_Axis(1, width, width))
    if pitched:
        axes.remove(rows)
    for index in itertools.product(*(range(axis.extent) for axis in axes)):
        steps = list(zip(index, axes, strict=True))
        to = target.address + sum(i * axis.target_step for i, axis in steps)
        start = source.address + sum(i * axis.source_step for i, axis in steps)
        yield Plane(to, rows.target_step, start, rows.source_step, width, rows.extent)


def _copy_on_device(target: ArrayView, source: ArrayView, stream: int) -> None:
    """Copies between views of one shape and type with the driver alone, in the current context."""
    cuda = bindings()
    for plane in () if 0 in target.shape else planes(target, source):
        request = cuda.CUDA_MEMCPY2D()
        request.srcMemoryType = request.dstMemoryType = cuda.CUmemorytype.CU_MEMORYTYPE_DEVICE
        request.dstDevice, request.dstPitch = plane.target, plane.target_pitch
        request.srcDevice, request.srcPitch = plane.source, plane.source_pitch
        request.WidthInBytes, request.Height = plane.width, plane.height
        call("cuMemcpy2DAsync", request, stream)
