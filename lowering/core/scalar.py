"""One value in one thread, with operators that emit IR, so that a rule reads as its formula.

Python numbers become constants of the other operand's type. No operator fuses or reorders.
A value may also be a pair, a vector of two, on which the arithmetic operators act twice.
"""

from __future__ import annotations

from typing import TypeAlias

from mlir import ir
from mlir.dialects import arith, llvm

from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import element_type
from gemmc.dialect.ir.index_builder import emit_constant
from gemmc.lowering.core.fragments import pack, unpack

ScalarLike: TypeAlias = "Scalar | float"

# Multiplying a 16-bit pattern by this repeats it in both halves of a word.
BOTH_HALVES = 0x0001_0001


class Scalar:
    __slots__ = ("type", "value")

    def __init__(self, value: Value, type_: ir.Type) -> None:
        self.value = value
        self.type = type_

    @property
    def is_float(self) -> bool:
        return isinstance(element_type(self.type), ir.FloatType)

    @property
    def width(self) -> int:
        return width_of(self.type)

    def like(self, operand: ScalarLike) -> Scalar:
        return operand if isinstance(operand, Scalar) else constant(operand, self.type)

    def apply(self, name: str, *others: ScalarLike, to: ir.Type | None = None) -> Scalar:
        """Emits the op `name` on this value and `others`. Its result has this type, or `to`."""
        operands = [self.value, *(self.like(other).value for other in others)]
        result = self.type if to is None else to
        return Scalar(ir.Operation.create(name, [result], operands).result, result)

    def bitcast(self, to: ir.Type) -> Scalar:
        return self.apply("llvm.bitcast", to=to)

    def halves(self) -> list[Scalar]:
        """The elements of a pair."""
        return [Scalar(half, half.type) for half in unpack(self.value, 2)]

    def intrinsic(self, name: str, *others: ScalarLike, to: ir.Type | None = None) -> Scalar:
        """Calls `llvm.<name>`, which stands for one PTX instruction."""
        operands = [self.value, *(self.like(other).value for other in others)]
        result = self.type if to is None else to
        return Scalar(llvm.call_intrinsic(result, f"llvm.{name}", operands, [], []), result)

    def compare(self, predicate: str, other: ScalarLike) -> Scalar:
        """`predicate` is spelled as in `arith.cmpf` and `arith.cmpi`."""
        operands = self.value, self.like(other).value
        if self.is_float:
            flag = arith.cmpf(arith.CmpFPredicate[predicate.upper()], *operands)
        else:
            flag = arith.cmpi(arith.CmpIPredicate[predicate], *operands)
        return Scalar(flag, flag.type)

    def where(self, condition: Scalar, otherwise: ScalarLike) -> Scalar:
        return condition.apply("arith.select", self, self.like(otherwise), to=self.type)

    def unless(self, condition: Scalar, instead: ScalarLike) -> Scalar:
        return self.like(instead).where(condition, self)

    def fma(self, factor: ScalarLike, addend: ScalarLike) -> Scalar:
        return self.apply("llvm.intr.fma", factor, addend)

    def with_sign_of(self, other: Scalar) -> Scalar:
        # Not `math.copysign`, which would be inlined from libdevice once per element.
        return self.intrinsic("copysign", other)

    def __add__(self, other: ScalarLike) -> Scalar:
        return self.apply("arith.addf" if self.is_float else "arith.addi", other)

    def __sub__(self, other: ScalarLike) -> Scalar:
        return self.apply("arith.subf" if self.is_float else "arith.subi", other)

    def __rsub__(self, other: float) -> Scalar:
        return self.like(other) - self

    def __mul__(self, other: ScalarLike) -> Scalar:
        return self.apply("arith.mulf" if self.is_float else "arith.muli", other)

    def __neg__(self) -> Scalar:
        return self.apply("arith.negf") if self.is_float else 0 - self

    def __abs__(self) -> Scalar:
        return self.intrinsic("fabs")

    def __and__(self, other: ScalarLike) -> Scalar:
        return self.apply("arith.andi", other)

    def __or__(self, other: ScalarLike) -> Scalar:
        return self.apply("arith.ori", other)

    def __xor__(self, other: ScalarLike) -> Scalar:
        return self.apply("arith.xori", other)

    def __lshift__(self, count: int) -> Scalar:
        return self.apply("arith.shli", count)

    def __rshift__(self, count: ScalarLike) -> Scalar:
        """Shifts zeros in."""
        return self.apply("arith.shrui", count)


def constant(number: float, type_: ir.Type) -> Scalar:
    element = element_type(type_)
    value: ir.Attribute
    if isinstance(element, ir.FloatType):
        value = ir.FloatAttr.get(element, float(number))
    else:
        value = ir.IntegerAttr.get(element, int(number))
    if isinstance(type_, ir.VectorType):
        value = ir.DenseElementsAttr.get_splat(type_, value)
    return Scalar(emit_constant(value, type_), type_)


def pair_of(low: Scalar, high: Scalar) -> Scalar:
    return Scalar(pack([low.value, high.value]), pair_type(low.type))


def pair_type(element: ir.Type) -> ir.Type:
    return ir.VectorType.get([2], element)


def width_of(type_: ir.Type) -> int:
    """An `index` has 64 bits."""
    return type_.width if isinstance(type_, ir.FloatType | ir.IntegerType) else 64
