"""Indices of which some are missing, and what `x[index]` means for those."""

import numpy as np


def picks(*shape, among, dtype=np.int32):
    """Some are negative, just past the end, or far off either way."""
    index = np.random.default_rng([among, *shape]).integers(0, max(among, 1), shape).astype(dtype)
    limits = np.iinfo(dtype)
    missing = [-1, among, limits.min, limits.max, 2**32 + 1 if dtype is np.int64 else -among]
    index.flat[1:15:3] = missing[: len(range(1, min(index.size, 15), 3))]
    return index


def take(x, index, axis=0):
    axis, index = axis % x.ndim, index.astype(np.float64)
    exists = (index >= 0) & (index < x.shape[axis])
    rows = np.zeros((*index.shape, *np.delete(x.shape, axis)), x.dtype)
    rows[exists] = np.moveaxis(x, axis, 0)[index[exists].astype(int)]
    return np.moveaxis(rows, range(index.ndim), range(axis, axis + index.ndim))
