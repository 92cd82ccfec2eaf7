"""Random products whose every sum is exact, for other compilers' kernels to compute."""

from typing import NamedTuple

import ml_dtypes
import numpy as np
from support.kernels.ptx import aligned

from gemmc.simulator import Memory

TYPES = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "tf32": np.float32,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "s8": np.int8,
    "u8": np.uint8,
    "ue8m0": ml_dtypes.float8_e8m0fnu,
    "ue4m3": ml_dtypes.float8_e4m3fn,
}
SCALE_BLOCK = {"ue8m0": 32, "ue4m3": 16}


class Factor(NamedTuple):
    """A, or the transpose of B."""

    stored: np.ndarray
    scales: np.ndarray | None
    values: np.ndarray


def factor(random, rows, k, type_, scale=None):
    if type_ in ("s8", "u8", "e2m1"):
        stored = random.integers(0, 16 if type_ == "e2m1" else 256, (rows, k), np.uint8)
        stored = stored.view(TYPES[type_])
    else:
        stored = random.integers(-4, 5, (rows, k)).astype(TYPES[type_])
    values = stored.astype(float)
    if type_ == "e2m1":
        codes = stored.view(np.uint8)
        stored = codes[:, ::2] | codes[:, 1::2] << 4
    if scale is None:
        return Factor(stored, None, values)
    choices = [0.5, 1, 2] if scale == "ue8m0" else [0.5, 1, 1.5, 2]
    scales = random.choice(choices, (rows, k // SCALE_BLOCK[scale]))
    scaled = values * scales.repeat(SCALE_BLOCK[scale], axis=1)
    return Factor(stored, scales.astype(TYPES[scale]), scaled)


def blocked(scales):
    """To blocks of 128 rows by 4 scales, in which (r, g) is at r % 32 * 16 + r // 32 * 4 + g."""
    rows, groups = scales.shape
    blocks = scales.reshape(rows // 128, 4, 32, groups // 4, 4).transpose(0, 3, 2, 1, 4)
    return blocks.copy().reshape(1, rows // 128, groups // 4, 2, 256)


class Problem:
    """C = A @ B.T, with C full of what no kernel would write."""

    def __init__(self, m, n, k, a, b, scale=None):
        random = np.random.default_rng(0)
        self.a, self.b = factor(random, m, k, a, scale), factor(random, n, k, b, scale)
        self.c = aligned(np.full((m, n), -(2**31), np.int32 if a in ("s8", "u8") else np.float32))
        self.memory = Memory()

    def place(self, array):
        """The device address of C, or of a read-only copy of another array."""
        placed = array if array is self.c else aligned(array)
        return self.memory.map(placed.reshape(-1).view(np.uint8), writable=array is self.c)

    def check(self):
        np.testing.assert_array_equal(self.c, self.a.values @ self.b.values.T)
