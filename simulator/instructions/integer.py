"""Integer arithmetic."""

from collections.abc import Callable
from functools import cache

import numpy as np

from ..decoder import Decoder, handles
from ..lanes import Array, Lanes
from ..machine import Run, Warp
from ..symbols import CARRY, INTEGER_TYPES, TYPES, DType, unsigned


def _remainder(a: Array, b: Array) -> Array:
    return np.where(b == 0, ~np.zeros_like(a), np.fmod(a, b))


def _quotient(a: Array, b: Array) -> Array:
    """Rounds towards zero. Dividing by zero is unspecified and does not trap."""
    return np.where(b == 0, ~np.zeros_like(a), (a - np.fmod(a, b)) // b)


@cache
def _widened(dtype: DType) -> DType:
    return np.dtype(f"{dtype.kind}{2 * dtype.itemsize}")


def _signless(type_: str) -> str:
    """For results whose bits the sign does not change. Registers are read fastest as bits."""
    return f"b{type_[1:]}"


def _wide_product(a: Array, b: Array) -> Array:
    result: Array = a.astype(_widened(a.dtype)) * b
    return result


def _high_product(a: Array, b: Array) -> Array:
    if a.itemsize == 8:
        products = [x * y >> 64 for x, y in zip(a.tolist(), b.tolist(), strict=True)]
        return np.array(products, a.dtype)
    return (_wide_product(a, b) >> 8 * a.itemsize).astype(a.dtype)


def _not_below_zero(function: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    return lambda a, b: np.maximum(function(a, b), 0)


_UNARY = {"neg": np.negative, "abs": np.abs}
_BINARY: dict[str, Callable[[Array, Array], Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "div": _quotient,
    "rem": _remainder,
    "min": np.minimum,
    "max": np.maximum,
}
_PRODUCTS: dict[str, Callable[[Array, Array], Array]] = {
    "lo": np.multiply,
    "hi": _high_product,
    "wide": _wide_product,
}
_PAIRS = ("s16x2", "u16x2")


@handles(*_UNARY, types=INTEGER_TYPES)
def unary(decoder: Decoder, opcode: str) -> Run:
    return decoder.elementwise(_UNARY[opcode], decoder.require(*INTEGER_TYPES))


@handles(*_BINARY, types=INTEGER_TYPES + _PAIRS)
def binary(decoder: Decoder, opcode: str) -> Run:
    type_ = decoder.require(*INTEGER_TYPES, *_PAIRS)
    function = _BINARY[opcode]
    if opcode in ("min", "max") and decoder.take("relu"):
        function = _not_below_zero(function)
    if type_ in _PAIRS:
        half = TYPES[type_.removesuffix("x2")]
        return decoder.elementwise(
            lambda a, b: function(a.view(half), b.view(half)).view(np.uint32), "b32", "b32"
        )
    if opcode in ("add", "sub"):
        type_ = _signless(type_)
    return decoder.elementwise(function, type_, type_)


@handles("mul", "mad", types=INTEGER_TYPES)
def multiply(decoder: Decoder, opcode: str) -> Run:
    type_ = decoder.require(*INTEGER_TYPES)
    part = decoder.require(*_PRODUCTS)
    product = _PRODUCTS[part]
    if part == "lo":
        type_ = _signless(type_)
    if opcode == "mul":
        return decoder.elementwise(product, type_, type_)
    if decoder.take("cc"):
        return _with_carry(decoder, type_, product, carry_in=False, carry_out=True)
    addend = f"{type_[0]}{2 * int(type_[1:])}" if part == "wide" else type_
    return decoder.elementwise(lambda a, b, c: product(a, b) + c, type_, type_, addend)


@handles("dp4a")
def dot_product(decoder: Decoder, opcode: str) -> Run:
    a_byte, b_byte = (TYPES[f"{decoder.require('u32', 's32')[0]}8"] for _ in range(2))

    def apply(a: Array, b: Array, c: Array) -> Array:
        products = a.view(a_byte).astype(np.int64) * b.view(b_byte)
        result: Array = products.reshape(-1, 4).sum(axis=1) + c
        return result

    return decoder.elementwise(apply, "b32", "b32", "b32")


@handles("add.cc", "sub.cc", "addc", "subc", "madc")
def extended_precision(decoder: Decoder, opcode: str) -> Run:
    return _with_carry(
        decoder,
        decoder.require(*INTEGER_TYPES),
        _PRODUCTS[decoder.require("lo", "hi")] if opcode == "madc" else None,
        carry_in="." not in opcode,
        carry_out="." in opcode or bool(decoder.take("cc")),
        subtract=opcode.startswith("sub"),
    )


def _with_carry(
    decoder: Decoder,
    type_: str,
    product: Callable[[Array, Array], Array] | None,
    *,
    carry_in: bool,
    carry_out: bool,
    subtract: bool = False,
) -> Run:
    bits = unsigned(TYPES[type_].itemsize)
    write = decoder.destination(decoder.operands[0])
    write_carry = decoder.destination(CARRY if carry_out else "_")
    *firsts, last = (decoder.source(operand, type_) for operand in decoder.operands[1:])
    read_carry = decoder.source(CARRY if carry_in else "0", "u32")

    def run(warp: Warp, lanes: Lanes) -> None:
        values = [read(warp) for read in firsts]
        a = (product(*values) if product else values[0]).view(bits)
        b, carry = last(warp).view(bits), read_carry(warp).astype(bits)
        partial = a - b if subtract else a + b
        total = partial - carry if subtract else partial + carry
        wrapped = (a < b) | (partial < carry) if subtract else (partial < a) | (total < partial)
        write(warp, lanes, total)
        write_carry(warp, lanes, wrapped)

    return run
