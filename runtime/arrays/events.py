"""Marks in a CUDA stream, for libraries that cannot be told which stream we work on."""

from __future__ import annotations

import functools
import weakref
from typing import Any

from gemmc.runtime.devices.driver import bindings, call
from gemmc.runtime.devices.gpu import Gpu


class Event:
    """Stands for the work that was queued on `stream` when it was made."""

    def __init__(self, gpu: Gpu, stream: int) -> None:
        kinds = bindings().CUevent_flags
        flags = kinds.CU_EVENT_DISABLE_TIMING.value | kinds.CU_EVENT_BLOCKING_SYNC.value
        self._gpu = gpu
        with gpu.current():
            self._handle = call("cuEventCreate", flags)
            weakref.finalize(self, free_on, gpu, "cuEventDestroy", self._handle).atexit = False
            call("cuEventRecord", self._handle, stream)

    def precede(self, stream: int) -> None:
        """Makes another stream wait for it. The host does not."""
        with self._gpu.current():
            call("cuStreamWaitEvent", stream, self._handle, 0)

    def wait(self) -> None:
        with self._gpu.current():
            call("cuEventSynchronize", self._handle)

    def hold(self, objects: list[object]) -> None:
        """Keeps these alive until it has happened."""
        _waiter().submit(self._release, objects)

    def _release(self, objects: list[object]) -> None:
        # In the default mode, waiting would spoil any graph capture on another thread.
        relaxed = bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        with self._gpu.current():
            call("cuThreadExchangeStreamCaptureMode", relaxed)
            self.wait()
        objects.clear()


def free_on(gpu: Gpu, function: str, handle: object) -> None:
    """For a finaliser, which has nobody to report a failure to."""
    with gpu.current():
        getattr(bindings(), function)(handle)


@functools.cache
def _waiter() -> Any:
    from concurrent.futures import ThreadPoolExecutor  # Slow to import, and seldom needed.

    return ThreadPoolExecutor(1, thread_name_prefix="gemmc-release")
