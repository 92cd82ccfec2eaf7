"""mma.sync. The sum is formed in f64 and rounded once; tensor cores round in their own way."""

from functools import cache
from typing import NamedTuple

import numpy as np

from ..decoder import Decoder
from ..errors import Fault
from ..floats import FORMATS
from ..lanes import WARP_SIZE, Array, Lanes
from ..machine import Run, Warp
from ..symbols import TYPES
from ..vectors import Fragment
from .matrix_move import require_full_warp
from .table import handles


class _Shape(NamedTuple):
    m: int
    n: int
    k: int


# By shape and the types of D, A, B and C.
_VARIANTS: dict[tuple[str, ...], _Shape] = {
    ("m16n8k8", "f32", "f16", "f16", "f32"): _Shape(16, 8, 8),
    ("m16n8k8", "f32", "bf16", "bf16", "f32"): _Shape(16, 8, 8),
    ("m16n8k16", "f32", "f16", "f16", "f32"): _Shape(16, 8, 16),
    ("m16n8k16", "f32", "bf16", "bf16", "f32"): _Shape(16, 8, 16),
}


@cache
def fragment_order(rows: int, columns: int, run: int, per_register: int) -> Array:
    """For each element of a matrix, its place in a `Fragment`.

    Every fragment in the ISA is made of tiles of 8 rows, in which lane l holds `run` neighbours in
    row l // 4. Tiles follow each other down the rows first. B is the transpose of such a matrix.
    """
    row, column = np.indices((rows, columns))
    lane = row % 8 * 4 + column // run % 4
    tile = column // (4 * run) * (rows // 8) + row // 8
    register, within = np.divmod(tile * run + column % run, per_register)
    order: Array = (register * WARP_SIZE + lane) * per_register + within
    return order


class Accumulator:
    """A fragment of 16 rows of f32."""

    def __init__(self, decoder: Decoder, operand: int, columns: int) -> None:
        self.fragment = Fragment(decoder, decoder.operands[operand], columns // 2)
        if operand == 0 and min(self.fragment.numbers) < 0:
            raise Fault("the result must go to registers")
        self._order = fragment_order(16, columns, 2, 1)
        self._inverse = _inverse_order(columns)

    def read(self, warp: Warp) -> Array:
        return self.fragment.read(warp).view(np.float32).take(self._order)

    def read_poison(self, warp: Warp) -> Array:
        return self.fragment.read_poison(warp, 4).take(self._order)

    def write(self, warp: Warp, matrix: Array) -> None:
        self.fragment.write(warp, matrix.astype(np.float32).take(self._inverse))

    def write_poison(self, warp: Warp, a: Array, b: Array, c: Array | int) -> None:
        """A poisoned element spoils its row of A, its column of B or its own place in C."""
        poison = np.maximum(np.maximum.outer(a.max(axis=1), b.max(axis=0)), c)
        self.fragment.write_poison(warp, poison.take(self._inverse))


@cache
def _inverse_order(columns: int) -> Array:
    return np.argsort(fragment_order(16, columns, 2, 1), axis=None)


class _Factor:
    """A, or the transpose of B."""

    def __init__(self, decoder: Decoder, operand: int, type_: str, rows: int, k: int) -> None:
        self._dtype, self._format = TYPES[type_], FORMATS[type_]
        packed = 4 // self._dtype.itemsize
        registers = rows * k // (packed * WARP_SIZE)
        self._fragment = Fragment(decoder, decoder.operands[operand], registers)
        self._order = fragment_order(rows, k, packed, packed)

    def read(self, warp: Warp) -> Array:
        return self._format.decode(self._fragment.read(warp).view(self._dtype).take(self._order))

    def read_poison(self, warp: Warp) -> Array:
        return self._fragment.read_poison(warp, self._dtype.itemsize).take(self._order)


@handles("mma")
def multiply_accumulate(decoder: Decoder, opcode: str) -> Run:
    decoder.aligned()
    decoder.require("row")
    decoder.require("col")
    variant = tuple(decoder.modifiers)
    if variant not in _VARIANTS:
        raise Fault(f"unknown instruction: no mma is known for .{'.'.join(variant)}")
    decoder.modifiers.clear()
    m, n, k = _VARIANTS[variant]
    a, b = _Factor(decoder, 1, variant[2], m, k), _Factor(decoder, 2, variant[3], n, k)
    c, d = Accumulator(decoder, 3, n), Accumulator(decoder, 0, n)
    touched = frozenset(decoder.touched)

    def run(warp: Warp, lanes: Lanes) -> None:
        require_full_warp(lanes)
        if warp.poison and not warp.poison.keys().isdisjoint(touched):
            d.write_poison(warp, a.read_poison(warp), b.read_poison(warp).T, c.read_poison(warp))
        d.write(warp, a.read(warp).dot(b.read(warp).T) + c.read(warp))

    return run
