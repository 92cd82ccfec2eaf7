"""Asks the driver for the 128 bytes that describe a tensor to TMA."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

from gemmc.runtime.devices.driver import bindings, call
from gemmc.runtime.devices.interface import TiledTensor

MAP_BYTES = 128

# The major versions of Blackwell. Other GPUs may mean something else by bit 85.
MAJORS_TO_MEND = (10, 11, 12)
_LARGE_BYTE, _LARGE_MASK, _LARGE_TENSOR = 85 // 8, 1 << 85 % 8, 128 * 1024


def encode(tensor: TiledTensor, mends: bool) -> bytes:
    """Needs a current context."""
    tensor.check()
    wide = bindings().cuuint64_t
    element_type, tiling = _fixed_arguments(
        tensor.element_bytes, tensor.box, tensor.swizzle, tensor.tf32
    )
    tensor_map = call(
        "cuTensorMapEncodeTiled",
        element_type,
        len(tensor.sizes),
        tensor.address,
        [wide(size) for size in tensor.sizes],
        # An empty list becomes a null pointer, which the driver refuses even at rank 1.
        [wide(stride) for stride in tensor.strides or (0,)],
        *tiling,
    )
    encoded = memoryview(bytearray(ctypes.string_at(tensor_map.getPtr(), MAP_BYTES)))
    if mends:
        mend(encoded, tensor.element_bytes, tensor.sizes, tensor.strides)
    return encoded.tobytes()


def mend(
    encoded: memoryview, element_bytes: int, sizes: Sequence[int], strides: Sequence[int]
) -> None:
    """Works around a known issue in the release notes of NVIDIA's R595, which R580 has too.

    On Blackwell, bit 85 lets TMA touch 128 KB from a tensor's start. Drivers set it for some
    smaller tensors that are not dense, whose copies then fault where that memory is not mapped.
    """
    steps = zip(sizes, (element_bytes, *strides), strict=True)
    if element_bytes + sum((size - 1) * stride for size, stride in steps) < _LARGE_TENSOR:
        encoded[_LARGE_BYTE] &= ~_LARGE_MASK


def modes(element_bytes: int, swizzle: int, tf32: bool) -> tuple[Any, ...]:
    """The driver's data type, interleave, swizzle, L2 promotion and fill."""
    cuda = bindings()
    # A plain copy does not care what the bits mean, and zero is the same in every type.
    element_type = "CU_TENSOR_MAP_DATA_TYPE_" + ("TFLOAT32" if tf32 else f"UINT{8 * element_bytes}")
    pattern = f"CU_TENSOR_MAP_SWIZZLE_{f'{swizzle}B' if swizzle else 'NONE'}"
    return (
        getattr(cuda.CUtensorMapDataType, element_type),
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cuda.CUtensorMapSwizzle, pattern),
        cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )


@functools.lru_cache(maxsize=1024)
def _fixed_arguments(
    element_bytes: int, box: tuple[int, ...], swizzle: int, tf32: bool
) -> tuple[Any, tuple[Any, ...]]:
    word = bindings().cuuint32_t
    element_type, *rest = modes(element_bytes, swizzle, tf32)
    return element_type, ([word(side) for side in box], [word(1) for _ in box], *rest)
