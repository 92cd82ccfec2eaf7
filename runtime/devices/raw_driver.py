"""The few driver functions that every call needs, through ctypes.

cuda-python converts each argument and builds an enum of each status, which costs as much as the
launch itself. These take prepared ctypes objects, or an `int` for a C `int`, and return the status.
It also has only the latest version of some functions, which an older driver lacks.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import NamedTuple

from gemmc.runtime.devices.driver import bindings, failure
from gemmc.runtime.errors import Error

Function = Callable[..., int]

_LIBRARY = "libcuda.so.1"


class RawDriver(NamedTuple):
    cuCtxGetCurrent: Function
    cuCtxGetId: Function
    cuEventElapsedTime: Function
    cuLaunchKernelEx: Function
    cuStreamGetCaptureInfo_v2: Function
    cuStreamGetCtx: Function
    cuTensorMapEncodeTiled: Function


@functools.cache
def raw_driver() -> RawDriver:
    """cuda-python has loaded the library by now, and this finds the same one."""
    may_block, keeps_gil = ctypes.CDLL(_LIBRARY), ctypes.PyDLL(_LIBRARY)
    try:
        return RawDriver(
            keeps_gil.cuCtxGetCurrent,
            keeps_gil.cuCtxGetId,
            may_block.cuEventElapsedTime,
            may_block.cuLaunchKernelEx,
            may_block.cuStreamGetCaptureInfo_v2,
            keeps_gil.cuStreamGetCtx,
            keeps_gil.cuTensorMapEncodeTiled,
        )
    except AttributeError as error:
        raise Error(f"gemmc needs an NVIDIA driver for CUDA 12 or newer ({error})") from None


def raw_failure(function: str, status: int) -> Error:
    return failure(function, bindings().CUresult(status))
