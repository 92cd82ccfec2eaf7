"""Copies between strided device arrays with the driver alone, for libraries that cannot."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from gemmc.runtime.devices.driver import bindings, call
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.views import ArrayView

_MAX_PITCH = 2**31 - 1


class Plane(NamedTuple):
    """`height` rows of `width` bytes: the most that the driver copies in one call."""

    target: int
    target_pitch: int
    source: int
    source_pitch: int
    width: int
    height: int


class _Axis(NamedTuple):
    extent: int
    target_step: int
    source_step: int


def planes(target: ArrayView, source: ArrayView) -> Iterator[Plane]:
    width = DTYPES[target.dtype].bytes
    axes = [
        _Axis(extent, a * width, b * width)
        for extent, a, b in zip(target.shape, target.strides, source.strides, strict=True)
        if extent != 1
    ]
    while joined := next((x for x in axes if x.target_step == x.source_step == width), None):
        axes.remove(joined)
        width *= joined.extent
    pitched = [x for x in axes if all(width <= step <= _MAX_PITCH for step in x[1:])]
    rows = max(pitched, default=_Axis(1, width, width))
    if pitched:
        axes.remove(rows)
    for index in itertools.product(*(range(axis.extent) for axis in axes)):
        steps = list(zip(index, axes, strict=True))
        to = target.address + sum(i * axis.target_step for i, axis in steps)
        start = source.address + sum(i * axis.source_step for i, axis in steps)
        yield Plane(to, rows.target_step, start, rows.source_step, width, rows.extent)


def copy(target: ArrayView, source: ArrayView, stream: int) -> None:
    """The views have one shape and type. It needs a current context."""
    cuda = bindings()
    for plane in () if 0 in target.shape else planes(target, source):
        request = cuda.CUDA_MEMCPY2D()
        request.srcMemoryType = request.dstMemoryType = cuda.CUmemorytype.CU_MEMORYTYPE_DEVICE
        request.dstDevice, request.dstPitch = plane.target, plane.target_pitch
        request.srcDevice, request.srcPitch = plane.source, plane.source_pitch
        request.WidthInBytes, request.Height = plane.width, plane.height
        call("cuMemcpy2DAsync", request, stream)
