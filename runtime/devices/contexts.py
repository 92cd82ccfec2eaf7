"""Finds the CUDA context that a call belongs in: its stream's."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from ctypes import byref, c_uint64, c_void_p

from gemmc.runtime.devices.driver import bindings, call, gpu_unavailable_reason, raw_driver
from gemmc.runtime.devices.streams import PER_THREAD_STREAM

# A handle, which a later context may get too, and an id, which none does.
Context = tuple[int, int]

_GREEN_CONTEXTS_SINCE = 12040

_thread = threading.local()


def context_of(stream: int) -> Context | None:
    """The handle of a default stream stands for that of the current context, if there is one."""
    try:
        ask: Callable[[int], Context | None] = _thread.ask
    except AttributeError:
        ask = _thread.ask = _new_query()
    return ask(stream)


def _new_query() -> Callable[[int], Context | None]:
    """Every call asks, so a thread keeps the memory that the driver answers in."""
    raw = raw_driver()
    get_current, get_owner, get_id = raw.cuCtxGetCurrent, raw.cuStreamGetCtx, raw.cuCtxGetId
    handle, identity = c_void_p(), c_uint64()
    to_handle, to_identity = byref(handle), byref(identity)

    def ask(stream: int) -> Context | None:
        # Some drivers for CUDA 12 do not tell the owner of a green context's stream.
        is_unknown = stream <= PER_THREAD_STREAM or get_owner(c_void_p(stream), to_handle)
        if (is_unknown and get_current(to_handle)) or not (value := handle.value):
            return None
        return value, 0 if get_id(handle, to_identity) else identity.value

    return ask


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
