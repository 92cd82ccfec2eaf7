"""What the driver knows of a stream."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from gemmc.runtime.devices.driver import bindings, call, failure

LEGACY_STREAM = 1
PER_THREAD_STREAM = 2


def capture_id(stream: int) -> int | None:
    """Names the graph capture that `stream` is part of, if any. No two captures share a name."""
    if stream <= LEGACY_STREAM:
        return None  # The default stream cannot be captured.
    status, capturing, identity, *_ = bindings().cuStreamGetCaptureInfo(stream)
    if status:
        raise failure("cuStreamGetCaptureInfo", status)
    return int(identity) if capturing else None


@contextlib.contextmanager
def private_stream() -> Iterator[int]:
    """A stream that waits for no other, so it can work while another one is being captured."""
    stream = int(call("cuStreamCreate", bindings().CUstream_flags.CU_STREAM_NON_BLOCKING.value))
    try:
        yield stream
        call("cuStreamSynchronize", stream)
    finally:
        bindings().cuStreamDestroy(stream)
