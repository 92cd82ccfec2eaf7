"""Runs gemm-profile on the fake driver, with a cuBLASLt that computes in NumPy.

A launch takes a millisecond for each column of its `wgmma`, and one of cuBLAS's takes 32. Launching
the width that CRASHING_WIDTH names kills the process.
"""

import ctypes
import os
import re
import sys

import ml_dtypes
import numpy as np
from support.fake import driver

from gemmc.tools.profile import main
from gemmc.tools.profile.run import cublas

TYPES = {0: np.float32, 2: np.float16, 14: ml_dtypes.bfloat16}


def milliseconds(ptx):
    width = re.search(r"\.m64n(\d+)k", ptx)[1]
    if width == os.environ.get("CRASHING_WIDTH"):
        os.kill(os.getpid(), 9)
    return float(width)


class Library:
    """Descriptors are dictionaries of what they were made with, and of attributes by number."""

    def __init__(self):
        self.objects = [None]

    def __getattr__(self, name):
        return getattr(self, re.search("Create|SetAttribute|Destroy", name)[0].lower())

    def create(self, handle, *arguments):
        handle._obj.value = len(self.objects)
        self.objects.append({"made": [getattr(each, "value", each) for each in arguments]})

    def setattribute(self, handle, attribute, value, size):
        self.objects[handle.value][attribute] = value._obj.value

    def destroy(self, handle):
        self.objects[handle.value] = None

    def cublasLtMatmulAlgoGetHeuristic(self, *arguments):
        arguments[-1]._obj.value = 1

    def cublasLtMatmul(self, _, operation, alpha, a, a_is, b, b_is, beta, c, c_is, d, d_is, *rest):
        settings = self.objects[operation.value]
        a, b, c, d = map(self.matrices, (a, b, c, d), (a_is, b_is, c_is, d_is))
        a, b = (x.swapaxes(1, 2) if settings[flag] else x for x, flag in ((a, 3), (b, 4)))

        def launch():
            driver.clock[0] += 32
            addend = beta._obj.value * c.astype(float) if beta._obj.value else 0
            d[...] = alpha._obj.value * a.astype(float) @ b.astype(float) + addend

        stream = rest[-1].value
        driver.captures[stream][1].append(launch) if stream in driver.captures else launch()

    def matrices(self, address, layout):
        described = self.objects[layout.value]
        code, rows, columns, pitch = described["made"]
        batch, dtype = described.get(5, 1), np.dtype(TYPES[code])
        assert (pitch, described.get(6, rows * columns)) == (rows, rows * columns)
        size = batch * rows * columns * dtype.itemsize
        memory = (ctypes.c_char * size).from_address(driver.host_address(address.value, size))
        return np.frombuffer(memory, dtype).reshape(batch, columns, rows).swapaxes(1, 2)


if __name__ == "__main__":
    driver.milliseconds = milliseconds
    library = Library()
    cublas._library = lambda: (library, None)
    sys.exit(main.main())
