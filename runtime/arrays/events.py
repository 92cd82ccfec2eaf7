"""Marks in a CUDA stream, for libraries that cannot be told which stream we work on."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

from gemmc.runtime.devices.contexts import context_kept
from gemmc.runtime.devices.driver import bindings, call, gpu_unavailable_reason
from gemmc.runtime.devices.gpu import open_gpu, primary_gpu
from gemmc.runtime.devices.streams import LEGACY_STREAM


class Event:
    """Stands for the work that was queued on `stream` when it was made."""

    def __init__(self, ordinal: int, stream: int) -> None:
        kinds = bindings().CUevent_flags
        flags = kinds.CU_EVENT_DISABLE_TIMING.value | kinds.CU_EVENT_BLOCKING_SYNC.value
        self._ordinal = ordinal
        with open_gpu(ordinal, stream).current():
            self._handle = call("cuEventCreate", flags)
            free_with(self, ordinal, "cuEventDestroy", self._handle)
            call("cuEventRecord", self._handle, stream)

    def precede(self, stream: int) -> None:
        """Makes another stream wait for it, which may be another context's. The host does not."""
        with open_gpu(self._ordinal, stream).current():
            call("cuStreamWaitEvent", stream, self._handle, 0)

    def wait(self) -> None:
        with open_gpu(self._ordinal).current():
            call("cuEventSynchronize", self._handle)

    def hold(self, objects: list[object]) -> None:
        """Keeps these alive until it has happened."""
        _waiter().submit(self._release, objects)

    def _release(self, objects: list[object]) -> None:
        # In the default mode, waiting would spoil any graph capture on another thread.
        relaxed = bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        with open_gpu(self._ordinal).current():
            call("cuThreadExchangeStreamCaptureMode", relaxed)
            self.wait()
        objects.clear()


def free_with(owner: object, ordinal: int, function: str, handle: object) -> None:
    """Has the driver free `handle` when `owner` goes. By then nobody could hear of a failure."""
    gpu = primary_gpu(ordinal)  # A green context may be gone by then, and its memory outlives it.

    def free() -> None:
        with gpu.current():
            getattr(bindings(), function)(handle)

    weakref.finalize(owner, free).atexit = False


@contextlib.contextmanager
def producing_for(ordinal: int, stream: int) -> Iterator[None]:
    """Around a request that a library order its pending work before `stream`.

    A library that keeps to the primary context takes the legacy stream for that context's.
    """
    with context_kept():
        yield
    if stream != LEGACY_STREAM or gpu_unavailable_reason():
        return
    if open_gpu(ordinal) is not (primary := primary_gpu(ordinal)):
        with primary.current():
            produced = Event(ordinal, stream)
        produced.precede(stream)


@functools.cache
def _waiter() -> Any:
    from concurrent.futures import ThreadPoolExecutor  # Slow to import, and seldom needed.

    return ThreadPoolExecutor(1, thread_name_prefix="gemmc-release")
