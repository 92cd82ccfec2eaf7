"""Finds the CUDA context that a call belongs in: its stream's."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from ctypes import byref, c_uint64, c_void_p

from gemmc.runtime.devices.driver import bindings, call, gpu_unavailable_reason, raw_driver
from gemmc.runtime.devices.streams import PER_THREAD_STREAM

# A handle, which a later context may get too, and an id, which none does.
Context = tuple[int, int]

_GREEN_CONTEXTS_SINCE = 12040


class Queries(threading.local):
    """Every call asks, so each thread keeps the memory that the driver answers in."""

    def __init__(self) -> None:
        raw = raw_driver()
        get_current, get_owner, get_id = raw.cuCtxGetCurrent, raw.cuStreamGetCtx, raw.cuCtxGetId
        asked, owner, current, identity = c_void_p(), c_void_p(), c_void_p(), c_uint64()
        to_owner, to_current, to_identity = byref(owner), byref(current), byref(identity)

        def context_of(stream: int, if_current: bool = False) -> Context | None:
            """With `if_current`, a context that is not the current one counts as none."""
            handle = current
            value = None if get_current(to_current) else current.value
            if stream > PER_THREAD_STREAM:
                asked.value = stream
                # Some drivers for CUDA 12 do not tell the owner of a green context's stream.
                if not get_owner(asked, to_owner) and owner.value != value:
                    handle, value = owner, None if if_current else owner.value
            if not value:
                return None
            return value, 0 if get_id(handle, to_identity) else identity.value

        self.context_of = context_of


queries = functools.cache(Queries)


def context_of(stream: int) -> Context | None:
    """The handle of a default stream stands for that of the current context, if there is one."""
    return queries().context_of(stream)


@functools.cache
def primary_context(ordinal: int) -> Context:
    """The one that array libraries use unless they are told otherwise. It is never released."""
    handle = call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", ordinal))
    return int(handle), int(call("cuCtxGetId", handle))


def is_on(context: Context, ordinal: int) -> bool:
    with pushed(context[0]):
        return int(call("cuCtxGetDevice")) == int(call("cuDeviceGet", ordinal))


def sm_share(handle: int) -> int | None:
    """The SMs that a context may use, which for a green one are a part of the GPU's."""
    if call("cuDriverGetVersion") < _GREEN_CONTEXTS_SINCE:
        return None
    cuda = bindings()
    status, part = cuda.cuCtxGetDevResource(handle, cuda.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
    return None if status else int(part.sm.smCount)


@contextlib.contextmanager
def pushed(handle: int) -> Iterator[None]:
    call("cuCtxPushCurrent", handle)
    try:
        yield
    finally:
        bindings().cuCtxPopCurrent()


def context_kept() -> contextlib.AbstractContextManager[None]:
    """For a call to a library that makes its own context current and leaves it so, as JAX does."""
    context = None if gpu_unavailable_reason() else context_of(0)
    return pushed(context[0]) if context else contextlib.nullcontext()
