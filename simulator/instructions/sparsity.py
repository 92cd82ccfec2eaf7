"""The metadata of mma.sp and wgmma.sp, which places the kept half of A's 16 rows along K.

The bits are where CUTLASS has them, in `ELayout_64x32` and `ELayout_64x64`.
"""

import numpy as np

from ..decoder import Decoder
from ..errors import Fault
from ..lanes import Array
from ..machine import Warp
from ..operands import Fragment
from ..parser import Operand

_ROWS = 16


class Metadata:
    """A register with a nibble for each four of a row's `k`, and the selector of its lanes."""

    def __init__(self, decoder: Decoder, register: Operand, selector: Operand, k: int) -> None:
        self.fragment = Fragment(decoder, register, 1, 4)
        pair = decoder.integer(selector)
        if pair not in range(64 // k):
            raise Fault(f"illegal sparsity selector {pair} for k{k}")
        row, nibble = np.indices((_ROWS, k // 4))
        if k == 32:
            thread, place = 2 * pair + nibble // 4, row // 8 * 4 + nibble % 4
        else:
            thread, place = nibble // 8 * 2 + row // 8, nibble % 8
        self._lanes, self._shifts = row % 8 * 4 + thread, 4 * place

    def multiply(self, warp: Warp, a: Array, b: Array) -> Array:
        """`a` by the rows of `b` that it names. As on the GPU, the others may hold anything."""
        if warp.poison and self.fragment.read_poison(warp, 4)[self._lanes].any():
            raise Fault("the metadata of a sparse MMA is undefined")
        nibbles = self.fragment.read(warp)[self._lanes] >> self._shifts & 15
        low, high = nibbles & 3, nibbles >> 2
        if (is_illegal := low >= high).any():
            row, run = np.argwhere(is_illegal)[0]
            raise Fault(
                f"illegal metadata {nibbles[row, run]:#06b} for row {row}, from k = {4 * run}: "
                "the two positions must ascend"
            )
        ks = np.stack([low, high], -1) + 4 * np.arange(low.shape[1])[:, None]
        product: Array = np.matmul(a[:, None], b[ks.reshape(_ROWS, -1)])[:, 0]
        return product
