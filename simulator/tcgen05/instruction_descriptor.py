"""The 32 bits that give a tcgen05.mma its shape and its types, which ptxas cannot check."""

from functools import lru_cache
from typing import NamedTuple

from ..errors import Fault
from ..operands import ELEMENT_BITS

_NARROW = {0: "e4m3", 1: "e5m2", 3: "e2m3", 4: "e3m2", 5: "e2m1"}


class Kind(NamedTuple):
    """What the codes of a descriptor mean for one `.kind`."""

    factors: dict[int, str]
    sums: dict[int, str]  # Empty if it has scales, whose id lies in those bits.
    element_bits: int  # In shared memory, with any padding.
    reserved: int  # The bits that must be 0.


_UNSCALED = 1 << 6 | 1 << 23 | 1 << 29
_SCALED = 0b1011 | 1 << 6 | 7 << 24
_SATURATE, _NEGATE, _TRANSPOSE = 1 << 3, 3 << 13, 3 << 15
KINDS = {
    "f16": Kind({0: "f16", 1: "bf16"}, {0: "f16", 1: "f32"}, 16, _UNSCALED | _SATURATE),
    "tf32": Kind({2: "tf32"}, {1: "f32"}, 32, _UNSCALED | _SATURATE),
    "f8f6f4": Kind(_NARROW, {0: "f16", 1: "f32"}, 8, _UNSCALED | _SATURATE),
    "i8": Kind({0: "u8", 1: "s8"}, {2: "s32"}, 8, _UNSCALED | _NEGATE),
    "mxf8f6f4": Kind(_NARROW, {}, 8, _SCALED | 1 << 31),
    "mxf4": Kind({1: "e2m1"}, {}, 4, _SCALED | _TRANSPOSE),
    "mxf4nvf4": Kind({1: "e2m1"}, {}, 4, _SCALED | _TRANSPOSE),
}


class FactorFormat(NamedTuple):
    type: str
    mn_major: bool
    scale_byte: int  # The first of its scales in a word of tensor memory.


class InstructionDescriptor(NamedTuple):
    m: int
    n: int
    a: FactorFormat
    b: FactorFormat
    sum_type: str
    scale_type: str | None
    negates: bool
    saturates: bool


@lru_cache(maxsize=256)
def instruction_descriptor(bits: int, name: str, ctas: int, scales: int) -> InstructionDescriptor:
    """Decodes it for a kind, a CTA group and the number of scales in a row, which may be 0."""

    def require(holds: object, rule: str) -> None:
        if not holds:
            raise Fault(f"illegal instruction descriptor {bits:#010x} for .kind::{name}: {rule}")

    def field(first: int, width: int) -> int:
        return bits >> first & (1 << width) - 1

    def named(types: dict[int, str], code: int, matrix: str) -> str:
        require(code in types, f"{matrix} has no type {code}")
        return types[code]

    def factor(matrix: str, code: int, mn_major: int, scale_byte: int) -> FactorFormat:
        type_ = named(kind.factors, code, matrix)
        if type_ not in ELEMENT_BITS:
            raise Fault(f"tcgen05.mma in {type_} is not modelled")
        require(not mn_major or ELEMENT_BITS[type_] >= 8, f"{type_} cannot be transposed")
        if scales:
            require(scale_byte % scales == 0, f"{matrix}'s scale id is no multiple of {scales}")
        return FactorFormat(type_, bool(mn_major), scale_byte if scales else 0)

    kind = KINDS[name]
    require(not bits & kind.reserved, f"bit {(bits & kind.reserved).bit_length() - 1} must be 0")
    require(not field(2, 1), "it is sparse, and the instruction is not")
    if field(31, 1) and scales:
        raise Fault("tcgen05.mma with K = 96 is not modelled")
    a = factor("A", field(7, 3), field(15, 1), field(29, 2))
    b = factor("B", field(10, 3), field(16, 1), field(4, 2))

    sum_type, scale_type = "f32", None
    if scales:
        scale_type = "ue8m0" if field(23, 1) else "ue4m3"
        require(scale_type == "ue8m0" or scales == 4, "ue4m3 scales are for blocks of 16")
    else:
        sum_type = named(kind.sums, field(4, 2), "D")
    if name == "f16":
        require(a.type == b.type, f"A is {a.type} and B is {b.type}")
        require(sum_type == "f32" or a.type == "f16", "bf16 is summed in f32")

    m, n = field(24, 5) << 4, field(17, 6) << 3
    heights = (128,) if scales and ctas == 1 else (64 * ctas, 128 * ctas)
    require(m in heights, f"M is {' or '.join(map(str, heights))}, found {m}")
    is_coarse = (b.mn_major and kind.element_bits == 8) or (name == "i8" and (ctas > 1 or n > 32))
    step = (16 if is_coarse else 8) * ctas
    require(0 < n <= 256 and n % step == 0, f"N is a multiple of {step} up to 256, found {n}")
    if scales and m // ctas != 128:
        raise Fault("block scales for a CTA pair with M = 128 are not modelled")
    negates = field(13, 1) != field(14, 1)
    return InstructionDescriptor(m, n, a, b, sum_type, scale_type, negates, bool(field(3, 1)))
