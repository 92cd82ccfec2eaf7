"""What the driver knows of a stream."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from ctypes import byref, c_float, c_int, c_uint64, c_void_p
from typing import SupportsInt

from gemmc.runtime.devices.driver import bindings, call, raw_driver, raw_failure

LEGACY_STREAM = 1
PER_THREAD_STREAM = 2


def capture_id(stream: int) -> int | None:
    """Names the graph capture that `stream` is part of, if any. No two captures share a name."""
    if stream <= LEGACY_STREAM:
        return None  # The default stream cannot be captured.
    capturing, identity = c_int(), c_uint64()
    ask = raw_driver().cuStreamGetCaptureInfo_v2
    if status := ask(c_void_p(stream), byref(capturing), byref(identity), None, None, None):
        raise raw_failure("cuStreamGetCaptureInfo", status)
    return identity.value if capturing else None


def seconds_between(start: SupportsInt, end: SupportsInt) -> float:
    """Of two events that have happened."""
    milliseconds, ask = c_float(), raw_driver().cuEventElapsedTime
    if status := ask(byref(milliseconds), c_void_p(int(start)), c_void_p(int(end))):
        raise raw_failure("cuEventElapsedTime", status)
    return milliseconds.value / 1e3


@contextlib.contextmanager
def private_stream() -> Iterator[int]:
    """A stream that waits for no other, so it can work while another one is being captured."""
    stream = int(call("cuStreamCreate", bindings().CUstream_flags.CU_STREAM_NON_BLOCKING.value))
    try:
        yield stream
        call("cuStreamSynchronize", stream)
    finally:
        bindings().cuStreamDestroy(stream)
