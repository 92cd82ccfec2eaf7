"""Integer ops that LLVM lacks, or leaves undefined for some operands.

Undefined behaviour would let LLVM delete the kernel around it, so every input has a result here:
dividing by zero gives 0, the lowest number over -1 wraps, and a long shift moves every bit out.
"""

from __future__ import annotations

from mlir import ir
from mlir.dialects import scf

from gemmc.lowering.core.scalar import Scalar


def divide_unsigned(a: Scalar, b: Scalar) -> Scalar:
    return a.apply("arith.divui", b.apply("arith.maxui", 1)).unless(b.compare("eq", 0), 0)


def remainder_unsigned(a: Scalar, b: Scalar) -> Scalar:
    return a.apply("arith.remui", b.apply("arith.maxui", 1))


def ceil_divide_unsigned(a: Scalar, b: Scalar) -> Scalar:
    quotient = divide_unsigned(a, b)
    return (quotient + 1).where(remainder_unsigned(a, b).compare("ne", 0), quotient)


def divide(a: Scalar, b: Scalar) -> Scalar:
    # The product is the answer for both 0 and -1.
    unsafe = _is_zero_or_minus_one(b)
    return a.apply("arith.divsi", b.unless(unsafe, 1)).unless(unsafe, a * b)


def remainder(a: Scalar, b: Scalar) -> Scalar:
    unsafe = _is_zero_or_minus_one(b)
    return a.apply("arith.remsi", b.unless(unsafe, 1)).unless(unsafe, 0)


def floor_divide(a: Scalar, b: Scalar) -> Scalar:
    quotient = divide(a, b)
    rounded_up = remainder(a, b).compare("ne", 0) & (a ^ b).compare("slt", 0)
    return (quotient - 1).where(rounded_up, quotient)


def ceil_divide(a: Scalar, b: Scalar) -> Scalar:
    quotient = divide(a, b)
    rounded_down = remainder(a, b).compare("ne", 0) & (a ^ b).compare("sge", 0)
    return (quotient + 1).where(rounded_down, quotient)


def _is_zero_or_minus_one(x: Scalar) -> Scalar:
    return (x + 1).compare("ule", 1)


def shift_left(x: Scalar, count: Scalar) -> Scalar:
    return _shift("arith.shli", x, count).where(count.compare("ult", x.width), 0)


def shift_right_unsigned(x: Scalar, count: Scalar) -> Scalar:
    return _shift("arith.shrui", x, count).where(count.compare("ult", x.width), 0)


def shift_right(x: Scalar, count: Scalar) -> Scalar:
    return _shift("arith.shrsi", x, count)


def _shift(name: str, x: Scalar, count: Scalar) -> Scalar:
    # Selecting 0 is not enough: LLVM turns that into PTX's shift, which sees 32 bits of a count.
    return x.apply(name, count.apply("arith.minui", x.width - 1))


def power(base: Scalar, exponent: Scalar) -> Scalar:
    """Squares and multiplies, in a loop that LLVM unrolls when the exponent is a constant."""
    types = [base.type] * 3
    loop = scf.WhileOp(types, [base.like(1).value, base.value, exponent.value])
    with ir.InsertionPoint(before := loop.before.blocks.append(*types)):
        bits = Scalar(before.arguments[2], base.type)
        scf.ConditionOp(bits.compare("ne", 0).value, list(before.arguments))
    with ir.InsertionPoint(after := loop.after.blocks.append(*types)):
        product, square, bits = (Scalar(argument, base.type) for argument in after.arguments)
        product = (product * square).where((bits & 1).compare("ne", 0), product)
        bits = shift_right_unsigned(bits, bits.like(1))
        scf.YieldOp([product.value, (square * square).value, bits.value])
    # A negative power is a fraction, which truncates to 0, unless the base is 1 or -1.
    is_fraction = exponent.compare("slt", 0) & base.compare("ne", 1) & base.compare("ne", -1)
    return Scalar(loop.results[0], base.type).unless(is_fraction, 0)
