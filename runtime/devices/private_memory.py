"""Arrays on a GPU that no user sees, for work on one stream."""

from __future__ import annotations

import weakref
from collections import defaultdict
from typing import Any

from gemmc.runtime.devices.driver import bindings, call
from gemmc.runtime.devices.gpu import Gpu
from gemmc.runtime.errors import Error
from gemmc.runtime.views import MAX_ALIGNMENT, ArrayLibrary, ArrayView, Shape, span_size

_ALIGNMENT = 256


class _Lease:
    """Keeps an allocation from being handed out again."""


class PrivateMemory(ArrayLibrary):
    """An `ArrayLibrary` whose arrays are views. It needs a current context.

    Its memory comes from `lender`'s allocator, or else from the driver, and stays until `close`.
    """

    def __init__(self, gpu: Gpu, stream: int, lender: ArrayLibrary | None) -> None:
        self._ordinal = gpu.ordinal
        self._stream = stream
        self._lender = lender
        self._borrowed: list[Any] = []
        self._allocated: list[int] = []
        self._free: defaultdict[int, list[int]] = defaultdict(list)

    def copy(self, view: ArrayView) -> ArrayView:
        """A view may describe a larger array than its owner is. The owner's bytes then repeat.

        A host array's place in a cache line is an accident of its allocator, and would cost speed.
        """
        if min(view.strides, default=0) < 0:
            raise Error(f"an array has strides {view.strides}; a kernel takes no negative one")
        copy = self._new(
            view, view.address % (MAX_ALIGNMENT if view.device is None else _ALIGNMENT)
        )
        source = view if view.library is self else view.library.view(view.owner)
        size = span_size(view)
        done = min(size, span_size(source))
        if done:
            function = "cuMemcpyHtoDAsync" if source.device is None else "cuMemcpyDtoDAsync"
            call(function, copy.address, source.address, done, self._stream)
        while 0 < done < size:
            step = min(done, size - done)
            call("cuMemcpyDtoDAsync", copy.address + done, copy.address, step, self._stream)
            done += step
        return copy

    def empty(
        self, dtype: str, shape: Shape, strides: Shape, device: int | None, stream: int | None
    ) -> tuple[ArrayView, int]:
        view = self._new(ArrayView(dtype, shape, strides, 0, None, None, self), 0)
        return view, view.address

    def view(self, array: ArrayView) -> ArrayView:
        return array

    def current_stream(self, device: int) -> int:
        return self._stream

    def close(self) -> None:
        # After a faulting kernel these fail too, and the first error says more.
        bindings().cuStreamSynchronize(self._stream)
        for address in self._allocated:
            bindings().cuMemFree(address)
        self._borrowed.clear()

    def _new(self, like: ArrayView, offset: int) -> ArrayView:
        lease, address = _Lease(), 0
        if size := span_size(like):
            free = self._free[size]
            start = free.pop() if free else self._allocate(size + 2 * _ALIGNMENT)
            # The stream's order makes an allocation safe to use again as soon as it is dropped.
            weakref.finalize(lease, free.append, start)
            address = start + -start % _ALIGNMENT + offset
        return like._replace(address=address, device=self._ordinal, owner=lease, library=self)

    def _allocate(self, size: int) -> int:
        if self._lender is None:
            self._allocated.append(int(call("cuMemAlloc", size)))
            return self._allocated[-1]
        array, address = self._lender.empty("u8", (size,), (1,), self._ordinal, None)
        self._borrowed.append(array)
        return address
