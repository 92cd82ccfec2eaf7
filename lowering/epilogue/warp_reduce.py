"""What one thread does to reduce values: among its own registers, and with other lanes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from mlir import ir
from mlir.dialects import llvm, nvvm

from gemmc.dialect.hardware.targets import WARP_SIZE
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.index_builder import Int, i32, integer_type
from gemmc.dialect.ops.tile_reduce import MAX, MIN, SUM, combine
from gemmc.lowering.core.fragments import pack, reinterpret, run_type, unpack
from gemmc.lowering.core.scalar import constant, width_of
from gemmc.lowering.core.state import ALL_LANES


@dataclass(frozen=True)
class Reducer:
    kind: str
    type: ir.Type

    def neutral(self) -> Value:
        limit = 2 ** (self.type.width - 1) if isinstance(self.type, ir.IntegerType) else math.inf
        return constant({SUM: 0, MAX: -limit, MIN: limit - 1}[self.kind], self.type).value

    def fold(self, values: Sequence[Value]) -> Value:
        """As a tree, whose steps overlap and whose rounding errors grow slowly."""
        if len(values) == 1:
            return values[0]
        half = len(values) // 2
        return combine(self.kind, self.fold(values[:half]), self.fold(values[half:]))

    def across_lanes(self, value: Value, lanes: int) -> Value:
        """Over the lanes that differ in the bits of `lanes`. Each of them gets the same bits."""
        for bit in bits_in(lanes):
            value = combine(self.kind, value, from_partner(value, bit))
        return value


def bits_in(mask: int) -> list[int]:
    return [1 << place for place in range(mask.bit_length()) if mask >> place & 1]


def from_partner(value: Value, bit: int) -> Value:
    """From the lane whose number differs in that bit."""
    return from_lane(value, nvvm.ShflKind.bfly, Int(bit))


def from_lane(value: Value, kind: nvvm.ShflKind, lane: Int) -> Value:
    """Another lane's value, of any type."""

    def shuffled(word: Value) -> Value:
        mask, clamp = Int(ALL_LANES).value, Int(WARP_SIZE - 1).value
        result: Value = nvvm.shfl_sync(i32(), mask, word, lane.value, clamp, kind)
        return result

    width = width_of(value.type)
    if width == 64:
        words = unpack(reinterpret(value, run_type(i32(), 2)), 2)
        return reinterpret(pack([shuffled(word) for word in words]), value.type)
    bits = reinterpret(value, integer_type(width))
    word = shuffled(bits if width == 32 else llvm.zext(i32(), bits))
    return reinterpret(word if width == 32 else llvm.trunc(bits.type, word, 0), value.type)
