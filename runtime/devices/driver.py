"""The CUDA driver, through cuda-python, with its status codes turned into errors."""

from __future__ import annotations

import functools
from typing import Any

from gemmc.runtime.errors import Error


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


def call(function: str, *args: Any) -> Any:
    """Calls the driver and returns its result, if it has one."""
    status, *results = getattr(bindings(), function)(*args)
    if status:
        raise failure(function, status)
    return results[0] if results else None


def failure(function: str, status: Any) -> Error:
    return Error(f"{function} failed with {status.name}")
