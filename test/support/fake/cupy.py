"""The part of CuPy that a call uses, on the fake driver's GPUs."""

from types import SimpleNamespace

import numpy as np
from support.fake import driver

STREAM = 0x80


class ndarray:
    """`values` is the device's memory. As in CuPy, strides count bytes."""

    def __init__(self, shape, dtype, memory, strides):
        self.values = np.ndarray(shape, dtype, memory.bytes, memory.ptr - memory.start, strides)
        self.shape, self.dtype, self.strides = shape, np.dtype(dtype), strides
        self.size, self.data = self.values.size, memory
        self.device = SimpleNamespace(id=memory.device_id)

    def __dlpack__(self):
        raise AssertionError("the adapter reads the attributes")

    def __getitem__(self, index):
        part = self.values[index]
        ptr = self.data.ptr + part.ctypes.data - self.values.ctypes.data
        memory = SimpleNamespace(**vars(self.data) | {"ptr": ptr})
        return ndarray(part.shape, self.dtype, memory, part.strides)


def _alloc(size):
    data, address = driver.allocate(max(size, 1))
    return SimpleNamespace(bytes=data, start=address, ptr=address, device_id=0)


def asarray(values):
    array = ndarray(values.shape, values.dtype, _alloc(values.nbytes), values.strides)
    array.values[...] = values
    return array


cuda = SimpleNamespace(
    alloc=_alloc,
    get_current_stream=lambda device=None: SimpleNamespace(ptr=STREAM),
    runtime=SimpleNamespace(getDevice=lambda: 0),
)
