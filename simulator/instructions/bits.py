"""Logic, shifts and bit fields. NumPy, like PTX, shifts every bit out when the count is large."""

from collections.abc import Callable

import numpy as np

from .. import poison
from ..decoder import Decoder, handles
from ..lanes import WARP_SIZE, Array
from ..machine import Run, Warp
from ..symbols import INTEGER_TYPES, TYPES, unsigned

_LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


@handles(*_LOGIC)
def logic(decoder: Decoder, opcode: str) -> Run:
    type_ = decoder.require("pred", *INTEGER_TYPES)
    decoder.flow = poison.same_bytes
    return decoder.elementwise(_LOGIC[opcode], type_, type_)


@handles("not")
def invert(decoder: Decoder, opcode: str) -> Run:
    return decoder.elementwise(np.invert, decoder.require("pred", *INTEGER_TYPES))


@handles("lop3")
def lookup(decoder: Decoder, opcode: str) -> Run:
    def apply(a: Array, b: Array, c: Array, table: Array) -> Array:
        result = np.zeros_like(a)
        for row in range(8):
            if table[0] >> row & 1:
                result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    decoder.flow = poison.same_bytes
    return decoder.elementwise(apply, *[decoder.require("b32")] * 4)


@handles("shl", "shr")
def shift(decoder: Decoder, opcode: str) -> Run:
    type_ = decoder.require(*INTEGER_TYPES)
    function = np.left_shift if opcode == "shl" else np.right_shift
    size, distance = TYPES[type_].itemsize, decoder.reader(decoder.operands[2], "u32")

    def flow(warp: Warp, inputs: list[Array]) -> Array:
        """A byte comes from the two that hold its first and its last bit."""
        step = distance(warp).astype(np.int64)[:, None] * (-1 if opcode == "shl" else 1)
        result = poison.worst(inputs[1])
        for bit in (0, 7):
            wanted = (8 * np.arange(size) + bit + step) // 8
            source = wanted.clip(0, size - 1)
            is_copied = (source == wanted) | (opcode == "shr" and type_[0] == "s")
            result = np.maximum(result, np.take_along_axis(inputs[0], source, axis=1) * is_copied)
        return result

    decoder.flow = flow
    if type_[1:] == "32":
        return decoder.elementwise(function, type_, type_)
    return decoder.elementwise(
        lambda a, count: function(a, np.minimum(count, 64).astype(a.dtype)), type_, "u32"
    )


@handles("shf.l", "shf.r")
def funnel_shift(decoder: Decoder, opcode: str) -> Run:
    clamp = decoder.require("clamp", "wrap") == "clamp"

    def apply(low: Array, high: Array, count: Array) -> Array:
        count = np.minimum(count, 32) if clamp else count & 31
        both = high.astype(np.uint64) << 32 | low
        result: Array = both << count >> 32 if opcode == "shf.l" else both >> count
        return result

    return decoder.elementwise(apply, *[decoder.require("b32")] * 3)


def _low_bits(count: Array, like: Array) -> Array:
    result: Array = ~(~np.zeros_like(like) << count.astype(like.dtype))
    return result


@handles("bfe")
def extract_field(decoder: Decoder, opcode: str) -> Run:
    type_ = decoder.require("u32", "u64", "s32", "s64")

    def apply(a: Array, start: Array, length: Array) -> Array:
        start, length = (start & 0xFF).astype(a.dtype), (length & 0xFF).astype(a.dtype)
        shifted, mask = a >> start, _low_bits(length, a)
        if type_[0] == "u":
            return shifted & mask
        negative = (length > 0) & (shifted >> length - 1 & 1 != 0)
        return np.where(negative, shifted | ~mask, shifted & mask)

    return decoder.elementwise(apply, type_, "u32", "u32")


@handles("bfi")
def insert_field(decoder: Decoder, opcode: str) -> Run:
    type_ = decoder.require("b32", "b64")

    def apply(field: Array, base: Array, start: Array, length: Array) -> Array:
        mask = _low_bits(length & 0xFF, base) << (start & 0xFF)
        result: Array = base & ~mask | field << (start & 0xFF) & mask
        return result

    return decoder.elementwise(apply, type_, type_, "u32", "u32")


@handles("szext")
def extend(decoder: Decoder, opcode: str) -> Run:
    clamp = decoder.require("clamp", "wrap") == "clamp"

    def apply(a: Array, length: Array) -> Array:
        unused = (32 - (np.minimum(length, 32) if clamp else length & 31)).astype(a.dtype)
        result: Array = a << unused >> unused
        return result

    return decoder.elementwise(apply, decoder.require("u32", "s32"), "u32")


# A mode turns the low two bits of the selector into one of four general selectors.
_PERMUTATIONS = {
    "f4e": np.array([0x3210, 0x4321, 0x5432, 0x6543]),
    "b4e": np.array([0x5670, 0x6701, 0x7012, 0x0123]),
    "rc8": np.array([0x0000, 0x1111, 0x2222, 0x3333]),
    "ecl": np.array([0x3210, 0x3211, 0x3222, 0x3333]),
    "ecr": np.array([0x0000, 0x1110, 0x2210, 0x3210]),
    "rc16": np.array([0x1010, 0x3232, 0x1010, 0x3232]),
}


@handles("prmt")
def permute(decoder: Decoder, opcode: str) -> Run:
    mode = decoder.take(*_PERMUTATIONS)

    def nibbles(selector: Array) -> Array:
        if mode:
            selector = _PERMUTATIONS[mode][selector & 3]
        return selector[:, None] >> np.arange(0, 16, 4) & 15

    def apply(a: Array, b: Array, selector: Array) -> Array:
        choice = nibbles(selector)
        picked = np.take_along_axis(np.stack([a, b], axis=1).view(np.int8), choice & 7, axis=1)
        return np.where(choice & 8, picked >> 7, picked).view(np.uint32)[:, 0]

    def flow(warp: Warp, inputs: list[Array]) -> Array:
        picked = np.take_along_axis(np.hstack(inputs[:2]), nibbles(selector(warp)) & 7, axis=1)
        result: Array = np.maximum(picked, poison.worst(inputs[2]))
        return result

    selector = decoder.reader(decoder.operands[3], "b32")
    decoder.flow = flow
    return decoder.elementwise(apply, *[decoder.require("b32")] * 3)


# Each takes a lane's bits and their count.
_SCANS: dict[str, Callable[[int, int], int]] = {
    "popc": lambda value, width: value.bit_count(),
    "clz": lambda value, width: width - value.bit_length(),
    "brev": lambda value, width: int(f"{value:0{width}b}"[::-1], 2),
}


@handles(*_SCANS)
def scan(decoder: Decoder, opcode: str) -> Run:
    type_ = decoder.require("b32", "b64")
    function, size = _SCANS[opcode], TYPES[type_].itemsize
    return decoder.elementwise(
        lambda a: np.fromiter(
            (function(value, 8 * size) for value in a.tolist()), unsigned(size), WARP_SIZE
        ),
        type_,
    )


@handles("bfind")
def find_leading_bit(decoder: Decoder, opcode: str) -> Run:
    type_ = decoder.require("u32", "u64", "s32", "s64")
    as_shift = decoder.take("shiftamt")

    def apply(a: Array) -> Array:
        found = np.array([max(value, ~value).bit_length() - 1 for value in a.tolist()])
        return np.where(found >= 0, 8 * a.itemsize - 1 - found, -1) if as_shift else found

    return decoder.elementwise(apply, type_)
