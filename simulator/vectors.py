"""Operands such as `{a, b, c, d}` seen as bytes, for the instructions that only move data."""

import numpy as np

from . import poison
from .decoder import Decoder
from .errors import Fault
from .lanes import ALL, WARP_SIZE, Array, Lanes, flags
from .machine import Warp
from .parser import Operand
from .poison import Register
from .shared import Loaded
from .symbols import TYPES, unsigned


class Vector:
    """Each lane's elements, side by side. Poison travels with the bytes."""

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
