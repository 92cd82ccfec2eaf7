"""The 64 bits that tell wgmma and tcgen05 how a matrix lies in shared memory."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from .errors import Fault
from .lanes import Array
from .shared import CELL, swizzled

K_BYTES = 32  # What one instruction takes of each row, whatever the element type.

_SWIZZLES = (0, 128, 64, 32)
_FIELD = 0x3FFF
_TCGEN05_VERSION = 1 << 46
_TCGEN05_FIELDS = _FIELD | _FIELD << 16 | _FIELD << 32 | 0xF << 49 | 7 << 61


class MatrixDescriptor(NamedTuple):
    start: int
    leading: int
    stride: int
    swizzle: int


@lru_cache(maxsize=4096)
def wgmma_descriptor(bits: int) -> MatrixDescriptor:
    if bits >> 49 & 7 and bits >> 62:  # It shifts the swizzle, so without one it does nothing.
        raise Fault("a matrix descriptor's base offset is not modelled")
    start, leading, stride = ((bits >> shift & _FIELD) << 4 for shift in (0, 16, 32))
    return MatrixDescriptor(start, leading, stride, _SWIZZLES[bits >> 62])


@lru_cache(maxsize=4096)
def tcgen05_descriptor(bits: int) -> MatrixDescriptor:
    """It is wgmma's with a version, and with two more modes."""
    if wrong := bits & ~_TCGEN05_FIELDS ^ _TCGEN05_VERSION:
        bit = wrong.bit_length() - 1
        raise Fault(f"illegal matrix descriptor {bits:#x}: bit {bit} must be {~bits >> bit & 1}")
    if bits >> 61 in (3, 5, 7):
        raise Fault(f"illegal matrix descriptor {bits:#x}: there is no swizzle {bits >> 61}")
    if bits >> 61 == 1:
        raise Fault("a matrix descriptor's swizzle of 32-byte atoms is not modelled")
    if bits >> 52 & 1:
        raise Fault("a matrix descriptor's absolute leading address is not modelled")
    return wgmma_descriptor(bits)


@lru_cache(maxsize=4096)
def k_major_cells(matrix: MatrixDescriptor, first: int, rows: int, depth: int = K_BYTES) -> Array:
    """The addresses of `depth` bytes of each row, over (row, cell of K)."""
    width = matrix.swizzle or CELL  # Of one line of the 8-line atom.
    row, cell = np.ogrid[first : first + rows, : depth // CELL]
    along = CELL if matrix.swizzle else matrix.leading
    offsets = row // 8 * matrix.stride + row % 8 * width + cell * along
    return swizzled((matrix.start + offsets).ravel(), matrix.swizzle)


@lru_cache(maxsize=4096)
def mn_major_cells(
    matrix: MatrixDescriptor, first: int, rows: int, size: int, depth: int = K_BYTES
) -> Array:
    """The addresses of rows of `size`-byte elements, over (k, cell of rows)."""
    width = matrix.swizzle or CELL
    k, offset = np.ogrid[: depth // size, first * size : (first + rows) * size : CELL]
    across, down = matrix.leading, matrix.stride
    if not matrix.swizzle:
        across, down = down, across
    offsets = offset // width * across + offset % width + k // 8 * down + k % 8 * width
    return swizzled((matrix.start + offsets).ravel(), matrix.swizzle)


def as_rows(elements: Array, rows: int, mn_major: bool) -> Array:
    """From elements in the order of their cells to one row for each row of the matrix."""
    return elements.reshape(-1, rows).T if mn_major else elements.reshape(rows, -1)
