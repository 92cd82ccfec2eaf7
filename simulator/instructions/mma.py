"""A warp's matrix instructions: ldmatrix and stmatrix, which move 8x8 matrices, and mma.sync.

The sum is formed in f64 and rounded once; tensor cores round in their own way.
"""

from collections.abc import Callable
from functools import cache
from itertools import product

import numpy as np

from ..decoder import Decoder, handles
from ..errors import Fault
from ..lanes import ALL, WARP_SIZE, Array, Lanes
from ..machine import Run, Warp
from ..operands import Accumulator, Factor, Result, Vector
from ..parser import Operand
from ..spaces import own_shared

_ROW_BYTES = 16

# The types of A and B, in any mix; those of C and D, which agree; and the shapes' M and K.
_FAMILIES = [
    (["f16"], ["f16", "f32"], [(16, 8), (16, 16)]),
    (["bf16"], ["f32"], [(16, 8), (16, 16)]),
    (["tf32"], ["f32"], [(16, 4), (16, 8)]),
    (["f64"], ["f64"], [(8, 4), (16, 4), (16, 8), (16, 16)]),
    (["e4m3", "e5m2"], ["f16", "f32"], [(16, 16), (16, 32)]),
    (["s8", "u8"], ["s32"], [(8, 16), (16, 16), (16, 32)]),
    (["s4", "u4"], ["s32"], [(8, 32), (16, 32), (16, 64)]),
    (["b1"], ["s32"], [(8, 128), (16, 128), (16, 256)]),
]
_VARIANTS: dict[tuple[str, ...], tuple[int, int, int]] = {
    (f"m{m}n8k{k}", sum_, a, b, sum_): (m, 8, k)
    for factors, sums, shapes in _FAMILIES
    for a, b, sum_, (m, k) in product(factors, factors, sums, shapes)
}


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


def _decode_move(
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
    vector, rows, order = _decode_move(decoder, decoder.operands[0], decoder.operands[1])
    line = decoder.line

    def run(warp: Warp, lanes: Lanes) -> None:
        data, poison = warp.cta.shared.load(rows(warp, lanes), _ROW_BYTES, line, warp.clock)
        vector.write(warp, lanes, data.take(order), None if poison is None else poison.take(order))

    return run


@handles("stmatrix")
def store_matrix(decoder: Decoder, opcode: str) -> Run:
    vector, rows, order = _decode_move(decoder, decoder.operands[1], decoder.operands[0])
    inverse = np.argsort(order, axis=None).reshape(-1, _ROW_BYTES)

    def run(warp: Warp, lanes: Lanes) -> None:
        data, poison = vector.read(warp)
        poison = None if poison is None else poison.take(inverse)
        warp.cta.shared.store(rows(warp, lanes), data.take(inverse), poison, warp.clock)

    return run


def _count_differences(a: Array, b: Array) -> Array:
    result: Array = a.dot(1 - b) + (1 - a).dot(b)
    return result


@handles("mma")
def multiply_accumulate(decoder: Decoder, opcode: str) -> Run:
    decoder.aligned()
    decoder.require("row")
    decoder.require("col")
    saturates = "b1" not in decoder.modifiers and bool(decoder.take("satfinite"))
    if "f64" in decoder.modifiers:
        decoder.ignore("rn")
    is_xor = False
    if "b1" in decoder.modifiers:
        decoder.require("popc")
        is_xor = decoder.require("and", "xor") == "xor"
    multiply = _count_differences if is_xor else np.ndarray.dot
    variant = tuple(decoder.modifiers)
    if variant not in _VARIANTS:
        raise Fault(f"unknown instruction: no mma is known for .{'.'.join(variant)}")
    decoder.modifiers.clear()
    (m, n, k), (_, d_type, a_type, b_type, c_type) = _VARIANTS[variant], variant
    _, a_operand, b_operand, c_operand = decoder.operands
    a, b = Factor(decoder, a_operand, a_type, m, k), Factor(decoder, b_operand, b_type, n, k)
    c, d = Accumulator(decoder, c_operand, c_type, m, n), Result(decoder, d_type, m, n, saturates)
    touched = frozenset(decoder.touched)

    def run(warp: Warp, lanes: Lanes) -> None:
        require_full_warp(lanes)
        if warp.poison and not warp.poison.keys().isdisjoint(touched):
            d.write_poison(warp, a.read_poison(warp), b.read_poison(warp).T, c.read_poison(warp))
        d.write(warp, multiply(a.read(warp), b.read(warp).T) + c.read(warp))

    return run
