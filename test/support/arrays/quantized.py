"""Packs and dequantises in plain NumPy, apart from the code under test."""

import numpy as np
import pytest

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def integers(low, high, *shape, dtype=np.int64, seed=0):
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(dtype)


def powers_of_two(*shape, dtype=np.float32, seed=0):
    """Scales that every type holds, and under which small sums stay exact."""
    return (2.0 ** integers(-2, 3, *shape, seed=seed)).astype(dtype)


def pack(values, bits=4, axis=-1, dtype=np.uint8):
    """Lowest bits first, into a row-major array. The last word is filled up with ones."""
    per_word = 8 * np.dtype(dtype).itemsize // bits
    codes = np.moveaxis(np.asarray(values, np.int64), axis, -1)
    spare = [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % per_word)]
    codes = np.pad(codes, spare, constant_values=-1) % (1 << bits)
    codes = codes.reshape(*codes.shape[:-1], codes.shape[-1] // per_word, per_word)
    words = (codes << bits * np.arange(per_word)).sum(-1).astype(dtype)
    return np.moveaxis(words, -1, axis).copy()


def dequantized(x, scales, block, zero=0):
    def spread(factor):
        factor = np.asarray(factor).astype(np.float64)
        for axis, size in zip((-2, -1), block, strict=True):
            if factor.ndim and size:
                factor = factor.take(np.arange(x.shape[axis]) // size, axis)
        return factor

    return (x.astype(np.float64) - spread(zero)) * spread(scales)


def swizzled(scales):
    """Each at the offset that cuBLAS's manual gives, with a row for every 128, among zeros."""
    *batch, rows, count = scales.shape
    r, c = np.indices((rows, count))
    bricks = np.zeros((*batch, -(-rows // 128), -(-count // 4) * 512), scales.dtype)
    bricks[..., r // 128, c // 4 * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4] = scales
    return bricks


def as_torch(array, device="cpu"):
    """With the same strides, whatever the type."""
    torch = pytest.importorskip("torch")
    bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
    return bits.view(getattr(torch, array.dtype.name)).to(device)
