"""mma.sync. The sum is formed in f64 and rounded once; tensor cores round in their own way."""

from itertools import product
from typing import NamedTuple

import numpy as np

from ..decoder import Decoder, handles
from ..errors import Fault
from ..lanes import Array, Lanes
from ..machine import Run, Warp
from ..operands import Accumulator, Factor, Result
from .matrix_move import require_full_warp


class _Shape(NamedTuple):
    m: int
    n: int
    k: int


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
_VARIANTS: dict[tuple[str, ...], _Shape] = {
    (f"m{m}n8k{k}", sum_, a, b, sum_): _Shape(m, 8, k)
    for factors, sums, shapes in _FAMILIES
    for a, b, sum_, (m, k) in product(factors, factors, sums, shapes)
}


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
