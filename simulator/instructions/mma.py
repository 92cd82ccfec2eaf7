"""A warp's matrix instructions: ldmatrix and stmatrix, which move 8x8 matrices, and mma.sync.

The sum is formed in f64 and rounded once; tensor cores round in their own way.
"""

from collections.abc import Callable
from functools import cache
from itertools import product

import numpy as np

from ..decoder import Decoder, handles
from ..errors import Fault
from ..lanes import ALL, LANE_IDS, WARP_SIZE, Array, Lanes
from ..machine import Run, Warp
from ..operands import ELEMENT_BITS, Accumulator, Factor, Result, Vector, block_scaled, scale_values
from ..parser import Operand
from ..shared import Loaded
from ..spaces import own_shared
from .sparsity import Metadata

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
# Of mma.sp, only the deeper shape of each 16-bit and 8-bit type is modelled.
_SPARSE_VARIANTS: dict[tuple[str, ...], tuple[int, int, int]] = {
    (f"m16n8k{2 * k}", sum_, a, b, sum_): (16, 8, 2 * k)
    for (_, sum_, a, b, _), (m, _, k) in _VARIANTS.items()
    if ELEMENT_BITS[a] in (8, 16) and (m, k * ELEMENT_BITS[a]) == (16, 256)
}

# For each kind with block scales: K, the types of A and B, and the scales' number and type.
_SCALED_KINDS = {
    "kind::mxf8f6f4": (32, ["e4m3", "e5m2"], [(1, "ue8m0")]),
    "kind::mxf4": (64, ["e2m1"], [(2, "ue8m0")]),
    "kind::mxf4nvf4": (64, ["e2m1"], [(2, "ue8m0"), (4, "ue8m0"), (4, "ue4m3")]),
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
        return own_shared(warp, read(warp, lanes)[: 8 * count], space)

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
    if decoder.take("block_scale"):
        return _block_scaled_product(decoder)
    is_sparse = bool(decoder.take("sp", "sp::ordered_metadata"))
    variants = _SPARSE_VARIANTS if is_sparse else _VARIANTS
    saturates = "b1" not in decoder.modifiers and bool(decoder.take("satfinite"))
    if "f64" in decoder.modifiers:
        decoder.ignore("rn")
    is_xor = False
    if "b1" in decoder.modifiers:
        decoder.require("popc")
        is_xor = decoder.require("and", "xor") == "xor"
    multiply = _count_differences if is_xor else np.ndarray.dot
    variant = tuple(decoder.modifiers)
    if variant not in variants:
        raise Fault(f"unknown instruction: no mma is known for .{'.'.join(variant)}")
    decoder.modifiers.clear()
    (m, n, k), (_, d_type, a_type, b_type, c_type) = variants[variant], variant
    if len(decoder.operands) != (expected := 6 if is_sparse else 4):
        raise Fault(f"expected {expected} operands, found {len(decoder.operands)}")
    _, a_operand, b_operand, c_operand, *further = decoder.operands
    metadata = Metadata(decoder, further[0], further[1], k) if is_sparse else None
    a = Factor(decoder, a_operand, a_type, m, k // 2 if is_sparse else k)
    b = Factor(decoder, b_operand, b_type, n, k)
    c, d = Accumulator(decoder, c_operand, c_type, m, n), Result(decoder, d_type, m, n, saturates)
    touched = frozenset(decoder.touched)

    def run(warp: Warp, lanes: Lanes) -> None:
        require_full_warp(lanes)
        if warp.poison and not warp.poison.keys().isdisjoint(touched):
            d.write_poison(warp, a.read_poison(warp), b.read_poison(warp).T, c.read_poison(warp))
        factors = a.read(warp), b.read(warp).T
        sums = metadata.multiply(warp, *factors) if metadata else multiply(*factors)
        d.write(warp, sums + c.read(warp))

    return run


class _Scales:
    """The scales of A's 16 rows or B's 8 columns: some bytes of one register, in some lanes."""

    def __init__(
        self, decoder: Decoder, operands: list[Operand], matrix: str, count: int, type_: str
    ) -> None:
        register, selectors = operands
        self._vector = Vector(decoder, register, "b32")
        self._byte, self._thread = (decoder.uniform(at, "u16") for at in decoder.items(selectors))
        self._matrix, self._count, self._type = matrix, count, type_

    def read(self, warp: Warp) -> Loaded:
        byte, thread, count = self._byte(warp, ALL), self._thread(warp, ALL), self._count
        threads = 2 if self._matrix == "A" else 1  # Of each four, that hold scales.
        if byte > 3 or byte % count or thread >= 4 // threads:
            raise Fault(f"illegal selectors {{{byte}, {thread}}} for {count} scales a row")
        warp.forms.add(f"mma.sync scales of {self._matrix}, {count} from byte {byte}")
        warp.forms.add(f"mma.sync scales of {self._matrix}, thread {thread}")
        row = LANE_IDS[: 8 * threads]
        where = row % 8 * 4 + thread * threads + row // 8, slice(byte, byte + count)
        data, poison = self._vector.read(warp)
        poison = None if poison is None else poison[where]
        return scale_values(data[where], self._type), poison


def _block_scaled_product(decoder: Decoder) -> Run:
    kind = decoder.require(*_SCALED_KINDS)
    k, factors, scalings = _SCALED_KINDS[kind]
    decoder.require(f"m16n8k{k}")
    size = decoder.take("scale_vec::1X", "scale_vec::2X", "scale_vec::4X")
    count, scale = int(size[-2]) if size else k // 32, decoder.require("ue8m0", "ue4m3")
    if (count, scale) not in scalings:
        raise Fault(f"unknown instruction: .{kind} does not take {count} scales in {scale}")
    _, a_type, b_type, _ = (decoder.require(*of) for of in (["f32"], factors, factors, ["f32"]))
    fields = f"A {a_type}", f"B {b_type}", f"{count} scales in {scale}"
    decoder.forms += [f"mma.sync {kind} {field}" for field in fields]
    _, a_operand, b_operand, c_operand, *scales = decoder.operands
    a, b = Factor(decoder, a_operand, a_type, 16, k), Factor(decoder, b_operand, b_type, 8, k)
    c, d = Accumulator(decoder, c_operand, "f32", 16, 8), Result(decoder, "f32", 16, 8, False)
    a_scales = _Scales(decoder, scales[:2], "A", count, scale)
    b_scales = _Scales(decoder, scales[2:], "B", count, scale)
    touched = frozenset(decoder.touched)

    def poison_of(warp: Warp, factor: Factor, of_scales: Array | None) -> Array:
        own = factor.read_poison(warp)
        return own if of_scales is None else np.hstack([own, of_scales])

    def run(warp: Warp, lanes: Lanes) -> None:
        require_full_warp(lanes)
        (of_a, a_poison), (of_b, b_poison) = a_scales.read(warp), b_scales.read(warp)
        if warp.poison and not warp.poison.keys().isdisjoint(touched):
            rows, columns = poison_of(warp, a, a_poison), poison_of(warp, b, b_poison)
            d.write_poison(warp, rows, columns.T, c.read_poison(warp))
        product = block_scaled(a.read(warp), of_a).dot(block_scaled(b.read(warp), of_b).T)
        d.write(warp, product + c.read(warp))

    return run
