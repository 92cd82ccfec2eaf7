"""Decides where a call runs: on the arrays' GPU, on the first GPU, or on the simulator."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterable
from typing import Any

from gemmc.runtime.devices.driver import gpu_unavailable_reason
from gemmc.runtime.devices.gpu import Gpu, open_gpu
from gemmc.runtime.devices.interface import Device
from gemmc.runtime.devices.simulated import SimulatedDevice, SimulatorError
from gemmc.runtime.devices.streams import LEGACY_STREAM
from gemmc.runtime.errors import Error
from gemmc.runtime.views import ArrayView

__all__ = [
    "Device",
    "SimulatorError",
    "device_for",
    "gpu_of",
    "gpu_unavailable_reason",
    "stream_handle",
]

_SIMULATOR = SimulatedDevice()


def device_for(views: Iterable[ArrayView], stream: int | None = None) -> Device:
    """The device that a call on these arrays runs on; its `target` is what to compile for."""
    places = {view.device for view in views}
    if len(places) > 1:
        names = sorted("the host" if place is None else f"cuda:{place}" for place in places)
        raise Error(f"the arrays are on {' and '.join(names)}; all must be on one device")
    ordinal = places.pop() if places else None
    if ordinal is not None:
        return gpu_of(ordinal, stream)
    forced = _forced_device()
    if forced == "simulator":
        return _SIMULATOR
    reason = gpu_unavailable_reason()
    if reason is None:
        return open_gpu(0, stream or 0)
    if forced == "cuda":
        raise Error(f"GEMMC_DEVICE=cuda, but {reason}; unset it to run on the simulator")
    return _SIMULATOR


def gpu_of(ordinal: int, stream: int | None = None) -> Gpu:
    """The device for arrays that live on a GPU, in the context of `stream`."""
    if _forced_device() == "simulator":
        raise Error(
            f"GEMMC_DEVICE=simulator, but the arrays are on cuda:{ordinal}; "
            "the simulator takes NumPy arrays and CPU tensors"
        )
    return open_gpu(ordinal, stream or 0)


def _forced_device() -> str:
    forced = os.environ.get("GEMMC_DEVICE", "")
    if forced not in ("", "cuda", "simulator"):
        raise Error(f"GEMMC_DEVICE is {forced!r}; it must be 'cuda', 'simulator' or unset")
    return forced


def stream_handle(stream: Any) -> int:
    """The CUDA handle of a PyTorch stream, of one with `__cuda_stream__`, or the handle itself."""
    if hasattr(stream, "cuda_stream"):
        stream = stream.cuda_stream
    elif hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    if hasattr(stream, "__index__") and not isinstance(stream, bool):
        handle = operator.index(stream)
        if 0 <= handle < 2**64:
            # Both name the legacy stream, and PyTorch knows it only as 0.
            return 0 if handle == LEGACY_STREAM else handle
    raise Error(f"stream= must be a CUDA stream or its integer handle, found {stream!r}")
