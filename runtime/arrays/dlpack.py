"""DLPack's capsules. We never consume one: it keeps its memory alive, and frees itself."""

from __future__ import annotations

import contextlib
import ctypes
import math
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

from gemmc.runtime.arrays.events import producing_for
from gemmc.runtime.devices.streams import LEGACY_STREAM, PER_THREAD_STREAM
from gemmc.runtime.dtypes import ARRAY_TYPES, DTYPES
from gemmc.runtime.errors import Error
from gemmc.runtime.views import ArrayLibrary, ArrayView, elements

VERSION = (1, 1)
CPU, CUDA = 1, 2
_PINNED, _MANAGED = 3, 13
_READ_ONLY = 1
_NAMES = {(row.dlpack_code, row.bits): name for name, row in ARRAY_TYPES.items()}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("context", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


# Prototypes of our own, as those on `ctypes.pythonapi` are shared with every other library.
_PROTOTYPE = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)
_pointer_in = _PROTOTYPE(("PyCapsule_GetPointer", ctypes.pythonapi))
_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)


class Import(NamedTuple):
    view: ArrayView
    is_writable: bool
    capsule: object


def take(array: Any, library: ArrayLibrary, stream: int = 0) -> Import:
    """Of a device array, the producer orders its pending work before `stream`."""
    name = type(array).__name__
    try:
        place, ordinal = array.__dlpack_device__()
        if place not in (CPU, CUDA, _PINNED, _MANAGED):
            raise Error(f"the {name} is on DLPack's device type {place}, not CUDA or the CPU")
        # Not every producer takes the per-thread stream, which waits for the legacy one anyway.
        stream = stream if stream > PER_THREAD_STREAM else LEGACY_STREAM
        ordering = {} if place in (CPU, _PINNED) else {"stream": stream}
        with producing_for(ordinal, stream) if ordering else contextlib.nullcontext():
            try:
                capsule = array.__dlpack__(**ordering, max_version=VERSION, copy=False)
            except TypeError:  # The producer predates version 1.
                capsule = array.__dlpack__(**ordering)
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
        raise Error(f"the {name} gives no DLPack tensor: {error}") from None
    tensor, flags = _open(capsule)
    dtype = _NAMES.get((tensor.code, tensor.bits)) if tensor.lanes == 1 else None
    if dtype is None:
        raise Error(
            f"the {name} has DLPack's type code {tensor.code} with {tensor.lanes} x {tensor.bits} "
            f"bits; the types are {', '.join(ARRAY_TYPES)}"
        )
    shape = tuple(tensor.shape[: tensor.ndim])
    dense = (math.prod(shape[axis + 1 :]) for axis in range(tensor.ndim))
    strides = tuple(tensor.strides[: tensor.ndim] if tensor.strides else dense)
    address = 0 if 0 in shape else (tensor.data or 0) + tensor.byte_offset
    if address % DTYPES[dtype].bytes or (not address and 0 not in shape):
        raise Error(f"the {name}'s address, {address:#x}, cannot hold elements of {dtype}")
    device = tensor.device_id if ordering else None
    view = ArrayView(dtype, shape, strides, address, device, array, library)
    return Import(view, not flags & _READ_ONLY, capsule)


def address_of(array: Any) -> int:
    """Of a producer's array whose layout is known, and which needs no ordering."""
    capsule = array.__dlpack__()
    tensor, _ = _open(capsule)
    return int((tensor.data or 0) + tensor.byte_offset)


def give(view: ArrayView, max_version: tuple[int, int] | None) -> object:
    """A capsule that keeps the view's owner alive.

    NumPy makes it, and we correct its type and device: a deleter must not be Python code, which
    cannot run while an exception is on its way.
    """
    array = elements(view)
    try:
        capsule = array.__dlpack__(max_version=max_version)
    except TypeError:  # NumPy 1 knows no versions.
        capsule = array.__dlpack__()
    tensor, _ = _open(capsule)
    tensor.code = DTYPES[view.dtype].dlpack_code
    tensor.device_type, tensor.device_id = device_of(view)
    return capsule


def device_of(view: ArrayView) -> tuple[int, int]:
    return (CPU, 0) if view.device is None else (CUDA, view.device)


def _open(capsule: object) -> tuple[_Tensor, int]:
    """The tensor and its flags."""
    if _is_named(capsule, b"dltensor"):
        return _Tensor.from_address(_pointer_in(capsule, b"dltensor")), 0
    if not _is_named(capsule, b"dltensor_versioned"):
        raise Error(f"__dlpack__ must return an unused DLPack capsule, found {capsule!r}")
    managed = _Versioned.from_address(_pointer_in(capsule, b"dltensor_versioned"))
    if managed.major != VERSION[0]:
        raise Error(f"the tensor is of DLPack {managed.major}, and gemmc reads {VERSION[0]}")
    return managed.tensor, managed.flags
