"""Lays plain block scales out as `scale(..., swizzled=True)` takes them."""

import numpy as np

from gemmc.dialect.hardware.layouts import BRICK_BYTES, BRICK_ROWS, WORD_BYTES, brick_offset
from gemmc.dialect.ir.casts import Array


def swizzled(scales: Array) -> Array:
    """From [..., rows, scales of a row]. The padding is zeros."""
    *batch, rows, count = scales.shape
    down, along = -(-rows // BRICK_ROWS), -(-count // WORD_BYTES)
    bricks = np.zeros((*batch, down * along * BRICK_BYTES), scales.dtype)
    bricks[..., brick_offset(np.arange(rows)[:, None], np.arange(count), along)] = scales
    return bricks.reshape(*batch, down, along * BRICK_BYTES)
