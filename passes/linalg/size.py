"""An extent that may be known only at run time."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from mlir import ir


@dataclass(frozen=True)
class Size:
    """`factor` times some symbols, in ascending order. Each symbol is a size, so 0 or more."""

    factor: int = 1
    symbols: tuple[int, ...] = ()

    @property
    def static(self) -> int | None:
        return None if self.symbols else self.factor

    @property
    def in_type(self) -> int:
        return ir.ShapedType.get_dynamic_size() if self.symbols else self.factor

    def __mul__(self, other: Size) -> Size:
        factor = self.factor * other.factor
        return Size(factor, tuple(sorted(self.symbols + other.symbols)) if factor else ())

    def over(self, divisor: Size) -> Size | None:
        """The quotient, if it is sure to be whole."""
        own, theirs = Counter(self.symbols), Counter(divisor.symbols)
        if divisor.factor == 0 or self.factor % divisor.factor or theirs - own:
            return None
        return Size(self.factor // divisor.factor, tuple((own - theirs).elements()))

    def common(self, other: Size) -> Size:
        """The greatest divisor of both."""
        shared = Counter(self.symbols) & Counter(other.symbols)
        return Size(math.gcd(self.factor, other.factor), tuple(shared.elements()))

    def __str__(self) -> str:
        """As an expression in a kernel's signature."""
        factor = [] if self.factor == 1 and self.symbols else [str(self.factor)]
        return " * ".join([*factor, *(f"d{symbol}" for symbol in self.symbols)])


ZERO, ONE = Size(0), Size(1)
Shape = tuple[Size, ...]


def product(sizes: Iterable[Size]) -> Size:
    total = ONE
    for size in sizes:
        total *= size
    return total


def tensor_type(shape: Iterable[Size], element: ir.Type) -> ir.Type:
    return ir.RankedTensorType.get([size.in_type for size in shape], element)
