"""Operands of several registers: vectors such as `{a, b, c, d}`, and the matrices of an MMA.

Every matrix is held in f64, which is exact for each type and for each integer sum.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from . import poison
from .decoder import Decoder
from .errors import Fault
from .floats import FORMATS
from .lanes import ALL, WARP_SIZE, Array, Lanes, flags
from .machine import Warp
from .parser import Operand
from .poison import Register
from .shared import Loaded
from .symbols import TYPES, unsigned

ELEMENT_BITS = {
    "f64": 64,
    "tf32": 32,
    **dict.fromkeys(("f16", "bf16"), 16),
    **dict.fromkeys(("e4m3", "e5m2", "s8", "u8"), 8),
    **dict.fromkeys(("e2m1", "s4", "u4"), 4),
    "b1": 1,
}
SUM_TYPES = {"f16": np.float16, "f32": np.float32, "f64": np.float64, "s32": np.int32}


class Vector:
    """Each lane's elements as bytes, for instructions that only move data. Poison goes along."""

    def __init__(self, decoder: Decoder, operand: Operand, type_: str) -> None:
        items = decoder.items(operand)
        self._dtype = TYPES[type_] if type_[0] == "s" else unsigned(TYPES[type_].itemsize)
        self.size = len(items) * self._dtype.itemsize
        self._registers = [decoder.register(item) for item in items]
        self._numbers = [register.number for register in self._registers if register]
        self._targets = [
            (column, register.number, unsigned(register.size))
            for column, register in enumerate(self._registers)
            if register
        ]
        self._reads = [None if item == "_" else decoder.reader(item, type_) for item in items]

    def read(self, warp: Warp) -> Loaded:
        columns = [read(warp) for read in self._reads if read]
        data = np.array(columns).T.copy().view(np.uint8)
        if not warp.poison or warp.poison.keys().isdisjoint(self._numbers):
            return data, None
        width = self._dtype.itemsize
        registers = (register or Register.absent(width) for register in self._registers)
        return data, np.hstack([poison.of(warp, register)[:, :width] for register in registers])

    def write(self, warp: Warp, lanes: Lanes, data: Array, taint: Array | None) -> None:
        """`data` and `taint` have a row for every lane of the warp."""
        columns = data.view(self._dtype).T.copy()
        for column, number, bits in self._targets:
            value = columns[column]
            if self._dtype is not bits:
                value = value.astype(bits)
            if lanes != ALL:
                value = np.where(flags(lanes), value, warp.registers[number])
            warp.registers[number] = value
        if taint is not None or warp.poison:
            if taint is None:
                taint = np.zeros((WARP_SIZE, self.size), np.int32)
            parts = np.hsplit(taint, len(self._registers))
            for register, part in zip(self._registers, parts, strict=True):
                if register:
                    poison.assign(warp, lanes, register, part)


class Fragment:
    """A matrix operand's registers, of `size` bytes: register by register, lane by lane."""

    def __init__(self, decoder: Decoder, operand: Operand, count: int, size: int) -> None:
        items = decoder.items(operand)
        if len(items) != count:
            raise Fault(f"expected a fragment of {count} registers, found {len(items)}")
        # An input may be an immediate, such as an accumulator that starts at zero.
        self._reads = [decoder.reader(item, f"b{8 * size}") for item in items]
        self._registers = [decoder.register(item) or Register.absent(size) for item in items]
        self._dtype = unsigned(size)
        self.numbers = [register.number for register in self._registers]

    def read(self, warp: Warp) -> Array:
        return np.concatenate([read(warp) for read in self._reads])

    def read_poison(self, warp: Warp, element_bytes: int) -> Array:
        """One entry for each element, in the order of `read`."""
        found = np.concatenate([poison.of(warp, register) for register in self._registers])
        return poison.worst(found.reshape(-1, element_bytes))[:, 0]

    def write(self, warp: Warp, values: Array) -> None:
        rows = values.view(self._dtype).reshape(-1, WARP_SIZE)
        for row, number in enumerate(self.numbers):
            warp.registers[number] = rows[row]

    def write_poison(self, warp: Warp, elements: Array, element_bytes: int) -> None:
        rows = elements.repeat(element_bytes).reshape(-1, WARP_SIZE, self._dtype.itemsize)
        for register, row in zip(self._registers, rows, strict=True):
            poison.assign(warp, ALL, register, row)


@cache
def unpacker(type_: str) -> Callable[[Array], Array]:
    """From rows of packed elements, lowest bits first, to rows of their values."""
    bits = ELEMENT_BITS[type_]
    if bits > 8:
        format_, carrier = FORMATS[type_], TYPES[type_]
        return lambda rows: format_.decode(rows.view(carrier))
    codes = np.arange(256)[:, None] >> np.arange(0, 8, bits) & (1 << bits) - 1
    if type_[0] == "s":
        codes -= codes >> bits - 1 << bits
    by_byte = FORMATS[type_].decode(codes) if type_ in FORMATS else codes.astype(np.float64)
    return lambda rows: by_byte.take(rows.view(np.uint8), axis=0).reshape(len(rows), -1)


def rounded_sums(sums: Array, type_: str, saturates: bool) -> Array:
    """A float rounds to nearest. An integer wraps, unless it saturates."""
    if saturates:
        sums = sums.clip(-(2**31), 2**31 - 1)
    elif type_ == "s32":
        sums = sums.astype(np.int64)
    return sums.astype(SUM_TYPES[type_])


def scale_values(codes: Array, type_: str) -> Array:
    """Decodes block scales. cuBLAS's manual says that the top bit of ue4m3 is ignored."""
    if type_ == "ue8m0":
        return FORMATS[type_].decode(codes)
    return FORMATS["e4m3"].decode(codes & 0x7F)


def block_scaled(values: Array, scales: Array) -> Array:
    """Cuts each row into as many blocks as it has scales, and multiplies each by its own."""
    scaled: Array = values.reshape(*scales.shape, -1) * scales[:, :, None]
    return scaled.reshape(values.shape)


@cache
def _fragment_order(rows: int, columns: int, run: int, per_register: int) -> Array:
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


@cache
def _inverse_order(rows: int, columns: int, run: int, per_register: int) -> Array:
    return np.argsort(_fragment_order(rows, columns, run, per_register), axis=None)


class Factor:
    """A, or the transpose of B. Whatever the type, a lane's run is one whole register."""

    def __init__(self, decoder: Decoder, operand: Operand, type_: str, rows: int, k: int) -> None:
        self._size = 8 if type_ == "f64" else 4
        words = k * ELEMENT_BITS[type_] // (8 * self._size)
        self.fragment = Fragment(decoder, operand, rows * words // WARP_SIZE, self._size)
        self._order = _fragment_order(rows, words, 1, 1)
        self._unpack = unpacker(type_)

    def read(self, warp: Warp) -> Array:
        return self._unpack(self.fragment.read(warp).take(self._order))

    def read_poison(self, warp: Warp) -> Array:
        """One entry for each register of each row."""
        return self.fragment.read_poison(warp, self._size).take(self._order)


class Accumulator:
    """C or D. A lane's run is two elements, which share a register if they are f16."""

    def __init__(self, decoder: Decoder, operand: Operand, type_: str, rows: int, n: int) -> None:
        self._dtype = np.dtype(SUM_TYPES[type_])
        size = max(self._dtype.itemsize, 4)
        packed = size // self._dtype.itemsize
        self.fragment = Fragment(decoder, operand, rows * n // (packed * WARP_SIZE), size)
        self._order = _fragment_order(rows, n, 2, packed)
        self._inverse = _inverse_order(rows, n, 2, packed)

    def read(self, warp: Warp) -> Array:
        return self.fragment.read(warp).view(self._dtype).take(self._order)

    def read_poison(self, warp: Warp) -> Array:
        return self.fragment.read_poison(warp, self._dtype.itemsize).take(self._order)


class Result(Accumulator):
    """D, the first operand."""

    def __init__(self, decoder: Decoder, type_: str, rows: int, n: int, saturates: bool) -> None:
        super().__init__(decoder, decoder.operands[0], type_, rows, n)
        if min(self.fragment.numbers) < 0:
            raise Fault("the result must go to registers")
        if saturates and type_ != "s32":
            raise Fault("unknown instruction: .satfinite is for integer sums")
        self._type, self._saturates = type_, saturates

    def write(self, warp: Warp, matrix: Array) -> None:
        sums = rounded_sums(matrix, self._type, self._saturates)
        self.fragment.write(warp, sums.take(self._inverse))

    def write_poison(self, warp: Warp, a: Array, b: Array, c: Array | int) -> None:
        """A poisoned element spoils its row of A, its column of B or its own place in C."""
        poison = np.maximum(np.maximum.outer(a.max(axis=1), b.max(axis=0)), c)
        self.fragment.write_poison(warp, poison.take(self._inverse), self._dtype.itemsize)
