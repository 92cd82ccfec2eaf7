"""An array library on the fake driver's GPUs, whose arrays read like PyTorch's tensors."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
from support.fake import driver

from gemmc.runtime import arrays
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.views import Accessors


@dataclass
class DeviceArray:
    values: np.ndarray
    address: int
    device: int

    @property
    def dtype(self):
        return self.values.dtype

    @property
    def shape(self):
        return self.values.shape

    def stride(self):
        return tuple(step // self.values.itemsize for step in self.values.strides)

    def data_ptr(self):
        return self.address

    def __getitem__(self, index):
        part = self.values[index]
        offset = part.ctypes.data - self.values.ctypes.data
        return DeviceArray(part, self.address + offset, self.device)


class DeviceArrays:
    plain_types = frozenset({DeviceArray})
    accessors = Accessors("{0}.device", "{0}.stride()", "{0}.data_ptr()")
    stream = 0x70

    def view(self, array):
        host = arrays.view_of(array.values)
        return host._replace(address=array.address, device=array.device, owner=array, library=self)

    def empty(self, dtype, shape, strides, device, stream):
        driver.log.append(("empty", (dtype, stream)))
        size = math.prod(shape) * DTYPES[dtype].bytes
        data, address = driver.allocate(size) if size else (np.empty(0, np.uint8), 0)
        return DeviceArray(data.view(DTYPES[dtype].numpy).reshape(shape), address, device), address

    def allocator(self, dtype):
        return lambda shape, strides, device: self.empty(dtype, shape, strides, device, None)[0]

    def current_stream(self, device):
        return self.stream

    def is_writable(self, array):
        return True

    def mark_written(self, array):
        pass

    def to_numpy(self, array):
        return array.values


@pytest.fixture(autouse=True)
def clean_driver(monkeypatch):
    monkeypatch.setitem(arrays._libraries, DeviceArray, DeviceArrays())
    driver.log.clear()
    yield
    assert (driver.thread.contexts, driver.thread.capture_mode, driver.captures) == ([], 0, {})


def on_gpu(values, gpu="hopper"):
    dtype, ordinal = arrays.view_of(values).dtype, list(driver.MODELS).index(gpu)
    array, _ = DeviceArrays().empty(dtype, values.shape, None, ordinal, None)
    array.values[...] = values
    driver.log.pop()
    return array


def full(value, shape=(12, 8), gpu="hopper"):
    return on_gpu(np.full(shape, value, np.float32), gpu)


def logged(kind):
    return [details for name, details in driver.log if name == kind]
