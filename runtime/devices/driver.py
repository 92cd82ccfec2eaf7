"""The CUDA driver, through cuda-python, with its status codes turned into errors."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from gemmc.runtime.errors import Error

Function = Callable[..., int]

_LIBRARY = "libcuda.so.1"


@functools.cache
def bindings() -> Any:
    from cuda.bindings import driver

    return driver


@functools.cache
def gpu_unavailable_reason() -> str | None:
    """None if this process can use a GPU."""
    try:
        call("cuInit", 0)
        count = call("cuDeviceGetCount")
    except ImportError as error:
        return f"cuda-bindings cannot be imported ({error})"
    except RuntimeError:
        # The bindings raise this when they find no library to load, or too old a one.
        return "no NVIDIA driver is installed, or none for CUDA 12 or later"
    except Error as error:
        return f"the NVIDIA driver offers no GPU ({error})"
    return None if count else "the NVIDIA driver offers no GPU"


def require_gpus(ordinal: int) -> None:
    if reason := gpu_unavailable_reason():
        raise Error(f"cannot use cuda:{ordinal}: {reason}")


def use_device(number: int) -> None:
    """Makes this GPU the first, for every process that starts CUDA from here on."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and number >= len(visible.split(",")):
        raise Error(f"there is no GPU {number}: CUDA_VISIBLE_DEVICES is '{visible}'")
    os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[number] if visible else str(number)


def call(function: str, *args: Any) -> Any:
    """Calls the driver and returns its result, if it has one."""
    status, *results = getattr(bindings(), function)(*args)
    if status:
        raise failure(function, status)
    return results[0] if results else None


def device_attribute(device: Any, name: str) -> int:
    key = getattr(bindings().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call("cuDeviceGetAttribute", key, device))


def cuda_version() -> str:
    """The latest CUDA that the driver serves."""
    return "{}.{}".format(*divmod(call("cuDriverGetVersion") // 10, 100))


def failure(function: str, status: Any) -> Error:
    return Error(f"{function} failed with {status.name}")


class RawDriver(NamedTuple):
    """The few functions that every call needs, through ctypes.

    cuda-python converts each argument and builds an enum of each status, which costs as much as
    the launch itself. These take prepared ctypes objects, or an `int` for a C `int`, and return the
    status. It also has only the latest version of some functions, which an older driver lacks.
    """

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
