"""Builds and loads a `libcuda.so.1` whose functions are Python's, for driver.py."""

import ctypes
import subprocess
import tempfile
from ctypes import c_char_p
from ctypes import c_void_p as pointer

from gemmc.runtime.devices.driver import RawDriver

# The bindings find every function through this one.
SHIM = """
#include <string.h>
void *(*lookup)(const char *);
int cuGetProcAddress_v2(const char *name, void **found, int v, unsigned long f, int *status) {
    /* As R535 does, but for the one function that is called only after asking for the version. */
    *found = v <= 12020 || !strcmp(name, "cuCtxGetDevResource") ? lookup(name) : 0;
    if (status) *status = !*found;
    return 0;
}
"""
# Others are found by name. Every argument fits a register or a stack slot, and none has over 12.
FORWARDER = """
int NAME(long a, long b, long c, long d, long e, long f,
         long g, long h, long i, long j, long k, long l) {
    return ((int (*)(long, long, long, long, long, long, long, long, long, long, long, long))
        lookup("NAME"))(a, b, c, d, e, f, g, h, i, j, k, l);
}
"""

functions = {}
"""The ctypes callback for each name, in bytes."""


@ctypes.CFUNCTYPE(pointer, c_char_p)
def lookup(name):
    return ctypes.cast(functions[name], pointer).value if name in functions else None


def install():
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/libcuda.so.1"
        command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", path]
        source = SHIM + "".join(FORWARDER.replace("NAME", name) for name in RawDriver._fields)
        subprocess.run(command, input=source, text=True, check=True)
        pointer.in_dll(ctypes.CDLL(path), "lookup").value = ctypes.cast(lookup, pointer).value
