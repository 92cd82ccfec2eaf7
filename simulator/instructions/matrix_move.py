"""ldmatrix and stmatrix: 8x8 matrices of 16-bit elements, between shared memory and fragments."""

from collections.abc import Callable
from functools import cache

import numpy as np

from ..decoder import Decoder, handles
from ..errors import Fault
from ..lanes import ALL, WARP_SIZE, Array, Lanes
from ..machine import Run, Warp
from ..operands import Vector
from ..parser import Operand
from ..spaces import own_shared

_ROW_BYTES = 16


@cache
def _byte_order(count: int, transpose: bool) -> Array:
    """For each lane and each byte of its registers, that byte's place among the matrices' rows."""
    lane, matrix, half, byte = np.indices((WARP_SIZE, count, 2, 2))
    row, column = lane // 4, lane % 4 * 2 + half
    if transpose:
        row, column = column, row
    order: Array = (matrix * 8 + row) * _ROW_BYTES + column * 2 + byte
    return order.reshape(WARP_SIZE, -1)


def require_full_warp(lanes: Lanes) -> None:
    if lanes != ALL:
        raise Fault(f"a matrix instruction needs all 32 lanes, found {lanes:#010x}")


def _decode(
    decoder: Decoder, registers: Operand, address: Operand
) -> tuple[Vector, Callable[[Warp, Lanes], Array], Array]:
    decoder.aligned()
    decoder.require("m8n8")
    decoder.require("b16")
    count = int(decoder.require("x1", "x2", "x4")[1:])
    space = decoder.take("shared", "shared::cta")
    vector, read = Vector(decoder, registers, "b32"), decoder.address(address)
    if vector.size != 4 * count:
        raise Fault(f"expected {count} registers, found {vector.size // 4}")

    def rows(warp: Warp, lanes: Lanes) -> Array:
        """Lane i gives row i % 8 of matrix i // 8."""
        require_full_warp(lanes)
        return own_shared(read(warp, lanes)[: 8 * count], space)

    return vector, rows, _byte_order(count, bool(decoder.take("trans")))


@handles("ldmatrix")
def load_matrix(decoder: Decoder, opcode: str) -> Run:
    vector, rows, order = _decode(decoder, decoder.operands[0], decoder.operands[1])
    line = decoder.line

    def run(warp: Warp, lanes: Lanes) -> None:
        data, poison = warp.cta.shared.load(rows(warp, lanes), _ROW_BYTES, line, warp.clock)
        vector.write(warp, lanes, data.take(order), None if poison is None else poison.take(order))

    return run


@handles("stmatrix")
def store_matrix(decoder: Decoder, opcode: str) -> Run:
    vector, rows, order = _decode(decoder, decoder.operands[1], decoder.operands[0])
    inverse = np.argsort(order, axis=None).reshape(-1, _ROW_BYTES)

    def run(warp: Warp, lanes: Lanes) -> None:
        data, poison = vector.read(warp)
        poison = None if poison is None else poison.take(inverse)
        warp.cta.shared.store(rows(warp, lanes), data.take(inverse), poison, warp.clock)

    return run
