"""tcgen05.mma: one thread has its CTA, or a pair of them, add a product to tensor memory.

In a pair, each CTA holds half of A's rows and half of B's columns, and gets its own rows of D.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..decoder import Decoder, each_lane, handles
from ..errors import Fault
from ..lanes import Array
from ..machine import Cta, Run, Warp
from ..matrix_descriptor import K_BYTES, as_rows, k_major_cells, mn_major_cells, tcgen05_descriptor
from ..operands import ELEMENT_BITS, SUM_TYPES, block_scaled, rounded_sums, scale_values, unpacker
from ..parser import Address, Operand
from ..shared import CELL
from ..symbols import unsigned
from ..tcgen05.instruction_descriptor import (
    KINDS,
    FactorFormat,
    InstructionDescriptor,
    instruction_descriptor,
)
from ..tcgen05.tensor_memory import LANES, QUARTER, Access, Region, Use, region, split_address
from .tcgen05 import cta_group

# The number of scales in a row, for each kind and each way to write it.
_SCALES: dict[str, dict[str | None, int]] = {
    "mxf8f6f4": dict.fromkeys((None, "block32", "scale_vec::1X"), 1),
    "mxf4": dict.fromkeys((None, "block32", "scale_vec::2X"), 2),
    "mxf4nvf4": {"block32": 2, "scale_vec::2X": 2, "block16": 4, "scale_vec::4X": 4},
}
# CUTLASS keeps a scale id in the two bits above these, and passes them along with the address.
_SCALE_ADDRESS = (1 << 30) - 1


class _Matrix(NamedTuple):
    """A, or the transpose of B, or their scales."""

    values: Array
    poison: Array  # The worst of each row.

    @staticmethod
    def of(values: Array, poison: Array | None) -> "_Matrix":
        clean = np.zeros(len(values), np.int32)
        return _Matrix(values, clean if poison is None else poison.max(axis=1))

    def scaled(self, scales: "_Matrix") -> "_Matrix":
        values = block_scaled(self.values, scales.values)
        return _Matrix(values, np.maximum(self.poison, scales.poison))


class _Product:
    """One execution of the instruction."""

    def __init__(self, warp: Warp, access: Access, kind: str, shape: InstructionDescriptor) -> None:
        self._warp, self._access, self._shape = warp, access, shape
        self._bits = KINDS[kind].element_bits

    def in_shared(self, cta: Cta, name: str, descriptor: int, rows: int) -> _Matrix:
        type_, mn_major, _ = self._format(name)
        matrix = tcgen05_descriptor(descriptor)
        if mn_major and type_ == "tf32":
            raise Fault("illegal matrix descriptor: transposed tf32 needs 32-byte swizzle atoms")
        is_padded = ELEMENT_BITS[type_] < self._bits
        width = "padded 4-bit" if is_padded else f"{self._bits}-bit"
        layout = f"{'MN' if mn_major else 'K'}-major, swizzle {matrix.swizzle}"
        self._warp.forms.add(f"tcgen05.mma {name} {width} {layout}")
        if mn_major:
            cells = mn_major_cells(matrix, 0, rows, self._bits // 8)
        else:
            cells = k_major_cells(matrix, 0, rows)
        data, poison = self._warp.pipeline.read(cta.shared, cells, self._access.line)
        used = slice(CELL // 2 if is_padded else CELL)
        if poison is not None:
            by_element = poison[:, used].reshape(-1, max(self._bits // 8, 1)).max(axis=1)
            poison = as_rows(by_element, rows, mn_major)
        return _Matrix.of(as_rows(unpacker(type_)(data[:, used]), rows, mn_major), poison)

    def in_tensor_memory(self, cta: Cta, address: int, rows: int) -> _Matrix:
        type_, mn_major, _ = self._shape.a
        if mn_major:
            raise Fault("illegal instruction descriptor: A in tensor memory cannot be transposed")
        if rows != LANES or ELEMENT_BITS[type_] < self._bits:
            raise Fault(f"A in tensor memory as {rows} rows of {type_} is not modelled")
        self._warp.forms.add(f"tcgen05.mma A {self._bits}-bit in tensor memory")
        words, poison = self._read(cta, address, K_BYTES // 4)
        return _Matrix.of(unpacker(type_)(words.copy()), poison)

    def scales(self, cta: Cta, name: str, address: int, rows: int, count: int) -> _Matrix:
        """Row r is in column r // 32 of lane r % 32, and again in each other quarter."""
        first, columns = self._format(name).scale_byte, -(-rows // QUARTER)
        self._warp.forms.add(f"tcgen05.mma scales of {name}, {count} from byte {first}")
        self._warp.forms.add(f"tcgen05.mma scales of {name}, {rows} from column {address % 4} of 4")
        words, poison = self._read(cta, address & _SCALE_ADDRESS, columns)

        def by_quarter(cells: Array) -> Array:
            return cells.T.reshape(columns, -1, QUARTER).swapaxes(0, 1).reshape(4, -1)[:, :rows]

        copies = by_quarter(words)[..., None].view(np.uint8)[..., first : first + count]
        poison = None if poison is None else by_quarter(poison).T
        defined = copies if poison is None else copies[:, ~poison.any(axis=1)]
        if (defined != defined[0]).any():
            raise Fault(f"the scales of {name} differ between the quarters of tensor memory")
        return _Matrix.of(scale_values(copies[0], str(self._shape.scale_type)), poison)

    def add(self, cta: Cta, address: int, a: _Matrix, b: _Matrix, accumulates: bool) -> None:
        shape, rows = self._shape, len(a.values)
        where, is_folded = _sum_region(address, rows, shape.m, shape.n)

        def placed(matrix: Array) -> Array:
            return np.vstack(np.hsplit(matrix, 2)) if is_folded else matrix

        sums = placed((-a.values if shape.negates else a.values).dot(b.values.T))
        poison = None
        if a.poison.any() or b.poison.any():
            poison = placed(np.maximum.outer(a.poison, b.poison))
        dtype = np.dtype(SUM_TYPES[shape.sum_type])
        bits = unsigned(dtype.itemsize)  # An f16 has the low half of a word.
        if accumulates:
            words, earlier = cta.tensor_memory.peek(where, self._access.line)
            sums += words.astype(bits, copy=False).view(dtype)
            if earlier is not None:
                poison = earlier if poison is None else np.maximum(poison, earlier)
        words = rounded_sums(sums, shape.sum_type, shape.saturates).view(bits)
        cta.tensor_memory.write(where, words, poison, self._access)

    def _format(self, name: str) -> FactorFormat:
        return self._shape.a if name == "A" else self._shape.b

    def _read(self, cta: Cta, address: int, columns: int) -> tuple[Array, Array | None]:
        lane, column = split_address(address)
        where = region(range(lane, lane + LANES), column, columns)
        return cta.tensor_memory.read(where, self._access._replace(use=Use.FACTOR))


@lru_cache(maxsize=256)
def _sum_region(address: int, rows: int, m: int, n: int) -> tuple[Region, bool]:
    """Where a CTA's `rows` of D lie, and whether their second half lies below the first."""
    lane, column = split_address(address)
    if m == 64:
        if lane not in (0, 16):
            raise Fault(f"D of 64 rows starts at lane 0 or 16, found {lane}")
        lanes = tuple(lane + row // 16 * QUARTER + row % 16 for row in range(rows))
        return region(lanes, column, n), False
    return region(range(lane, lane + LANES), column, n * rows // LANES), rows < LANES


def _scale_count(decoder: Decoder, kind: str) -> int:
    if kind not in _SCALES:
        return 0
    decoder.require("block_scale")
    size = decoder.take(*filter(None, _SCALES[kind]))
    if size not in _SCALES[kind]:
        raise Fault(f"unknown instruction: .kind::{kind} needs the size of its blocks")
    return _SCALES[kind][size]


def _forms(kind: str, size: int, scales: int, shape: InstructionDescriptor) -> list[str]:
    """One for each field of the descriptor, or for each few that act together."""
    fields = [f"cta_group::{size} M={shape.m}", f"A {shape.a.type}", f"B {shape.b.type}"]
    fields.append(f"{scales} scales in {shape.scale_type}" if scales else f"D {shape.sum_type}")
    fields += ["negated"] * shape.negates + ["saturated"] * shape.saturates
    if size == 2 and shape.b.mn_major:
        fields.append("cta_group::2 B MN-major")
    return [f"tcgen05.mma kind::{kind} {field}" for field in fields]


@handles("tcgen05.mma")
def multiply_accumulate(decoder: Decoder, opcode: str) -> Run:
    size, group = cta_group(decoder)
    kind = decoder.require(*(f"kind::{name}" for name in KINDS)).removeprefix("kind::")
    scales = _scale_count(decoder, kind)
    decoder.ignore("collector::a::discard")  # The default, which LLVM spells out.
    d_operand, a_operand, b_operand, descriptor, *rest = decoder.operands
    masks: list[Operand] = [*rest.pop(0)] if isinstance(rest[0], list) else []
    if len(rest) != (3 if scales else 1):
        raise Fault("unknown instruction: a scale for D is not modelled")
    a_is_shared = not isinstance(a_operand, Address)
    read_d = decoder.scalar(decoder.brackets(d_operand), "u32")
    read_a = decoder.scalar(a_operand, "u64" if a_is_shared else "u32")
    read_b, read_descriptor = decoder.scalar(b_operand, "u64"), decoder.scalar(descriptor, "u32")
    read_masks = [decoder.scalar(mask, "u32") for mask in masks]
    read_scales = [decoder.scalar(decoder.brackets(address), "u32") for address in rest[:-1]]
    read_accumulates, line = decoder.scalar(rest[-1], "pred"), decoder.line

    def issue(warp: Warp, lane: int) -> None:
        if any(read(warp, lane) for read in read_masks):
            raise Fault("disabled output lanes are not modelled")
        shape = instruction_descriptor(read_descriptor(warp, lane), kind, size, scales)
        warp.forms.update(_forms(kind, size, scales, shape))
        product = _Product(warp, warp.pipeline.issue(Use.SUM, lane, line), kind, shape)
        ctas, rows = group(warp), shape.m // size
        halves = [product.in_shared(cta, "B", read_b(warp, lane), shape.n // size) for cta in ctas]
        whole = _Matrix(*map(np.concatenate, zip(*halves, strict=True)))
        for cta in ctas:
            if a_is_shared:
                a = product.in_shared(cta, "A", read_a(warp, lane), rows)
            else:
                a = product.in_tensor_memory(cta, read_a(warp, lane), rows)
            b = whole
            if scales:
                of_a, of_b = (read(warp, lane) for read in read_scales)
                a = a.scaled(product.scales(cta, "A", of_a, rows, scales))
                b = b.scaled(product.scales(cta, "B", of_b, shape.n, scales))
            product.add(cta, read_d(warp, lane), a, b, bool(read_accumulates(warp, lane)))

    return each_lane(issue)
