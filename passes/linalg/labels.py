"""Says where along the problem's axes each element of a tensor lies.

A dimension's index is read as a mixed-radix number, outermost digit first. If 48 rows are reshaped
to 2 x 24, the two dimensions are the digits (m, stride 24, extent 2) and (m, stride 1, extent 24).
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import chain
from typing import NamedTuple

from mlir import ir

from gemmc.dialect.plan.workload import BATCH, WHOLE, K, M, N
from gemmc.passes.linalg.remarks import Declined


@dataclass(frozen=True)
class Size:
    """An extent: `factor` times some run-time sizes, each 0 or more, in ascending order."""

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
        """The size as an expression in a kernel's signature."""
        factor = [] if self.factor == 1 and self.symbols else [str(self.factor)]
        return " * ".join([*factor, *(f"d{symbol}" for symbol in self.symbols)])


ZERO, ONE = Size(0), Size(1)
Shape = tuple[Size, ...]


def product(sizes: Iterable[Size]) -> Size:
    return reduce(Size.__mul__, sizes, ONE)


def tensor_type(shape: Iterable[Size], element: ir.Type) -> ir.Type:
    return ir.RankedTensorType.get([size.in_type for size in shape], element)


_AXIS_NAMES = {BATCH: "batch", M: "rows", N: "columns", K: "summed axis"}


class Digit(NamedTuple):
    axis: str
    stride: Size
    extent: Size

    @property
    def span(self) -> Size:
        return self.stride * self.extent


# One dimension. It has no digits if its extent is 1.
Label = tuple[Digit, ...]
Labels = tuple[Label, ...]
# The axes of a value in the kernel, in order, with their extents.
Frame = Mapping[str, Size]


def axis_name(axis: str) -> str:
    return _AXIS_NAMES.get(axis, "axes")


def extent_of(label: Label) -> Size:
    return product(digit.extent for digit in label)


def joined(labels: Iterable[Iterable[Digit]]) -> Label:
    """The label of several dimensions collapsed into one. Equal meanings give equal labels."""
    digits: list[Digit] = []
    for digit in chain.from_iterable(labels):
        if digits and (digits[-1].axis, digits[-1].stride) == (digit.axis, digit.span):
            digits[-1] = digit._replace(extent=digits[-1].extent * digit.extent)
        elif digit.extent != ONE:
            digits.append(digit)
    return tuple(digits)


def reshaped(labels: Labels, shape: Sequence[Size]) -> Labels:
    digits = list(joined(labels))
    result = [_take_innermost(digits, size) for size in reversed(shape)]
    if digits:
        raise Declined("its sizes are not provably those of its source")
    return tuple(reversed(result))


def _take_innermost(digits: list[Digit], size: Size) -> Label:
    taken: list[Digit] = []
    while size != ONE:
        if not digits:
            raise Declined("its sizes are not provably those of its source")
        digit = digits.pop()
        if rest := size.over(digit.extent):
            size = rest
        elif outer := digit.extent.over(size):
            digits.append(Digit(digit.axis, digit.stride * size, outer))
            digit, size = digit._replace(extent=size), ONE
        else:
            raise Declined(f"it reshapes across the product's {axis_name(digit.axis)}")
        taken.insert(0, digit)
    return tuple(taken)


def outermost_first(labels: Labels, axis: str, frame: Frame) -> list[Digit]:
    """The digits along an axis, which must leave out only its innermost part."""
    remaining = [digit for label in labels for digit in label if digit.axis == axis]
    ordered: list[Digit] = []
    while remaining:
        span = ordered[-1].stride if ordered else frame.get(axis)
        digit = next((digit for digit in remaining if digit.span == span), None)
        if digit is None:
            raise Declined(f"it has a tensor that follows only a part of the {axis_name(axis)}")
        remaining.remove(digit)
        ordered.append(digit)
    return ordered


def blocks_of(labels: Labels, frame: Frame) -> dict[str, int]:
    """How much of each axis one element of a tensor with these labels stands for."""
    if stray := [digit for digit in chain.from_iterable(labels) if digit.axis not in frame]:
        raise Declined(f"it has a tensor that must not vary along the {axis_name(stray[0].axis)}")
    blocks = {}
    for axis, extent in frame.items():
        digits = outermost_first(labels, axis, frame)
        block = digits[-1].stride.static if digits else 1 if extent == ONE else WHOLE
        if block is None:
            raise Declined(f"it has blocks of a dynamic size along the {axis_name(axis)}")
        blocks[axis] = block
    return blocks


def coarsened(labels: Labels, blocks: Mapping[str, int]) -> Labels:
    """The labels along axes that count blocks."""

    def coarse(digit: Digit) -> Digit:
        stride = digit.stride.over(Size(blocks.get(digit.axis, 1)))
        assert stride is not None, "a block divides the strides outside it"
        return digit._replace(stride=stride)

    return tuple(joined([map(coarse, label)]) for label in labels)


def frame_of(labels: Labels, axes: Iterable[str]) -> Frame:
    digits = list(chain.from_iterable(labels))
    return {axis: product(d.extent for d in digits if d.axis == axis) for axis in axes}


@dataclass(frozen=True)
class Folding:
    """How a tensor of any rank folds into a kernel's parameter, which has a dimension per axis.

    `groups` lists, for each dimension of the parameter, those of `shape` that it holds. A dimension
    of extent 1 is in no group, and an empty group has extent 1.
    """

    shape: Shape
    groups: tuple[tuple[int, ...], ...]

    @property
    def folded(self) -> Shape:
        return tuple(product(self.shape[dim] for dim in group) for group in self.groups)

    @property
    def order(self) -> list[int]:
        return [dim for group in self.groups for dim in group]

    @property
    def changes_nothing(self) -> bool:
        return self.folded == self.shape and self.order == sorted(self.order)

    @property
    def is_view(self) -> bool:
        """Whether a kernel can take a dense array of `shape` where it lies."""
        dims = [dim for dim, size in enumerate(self.shape) if size != ONE]
        groups = [[dims.index(dim) for dim in group] for group in self.groups if group]
        is_contiguous = not groups or groups[-1][-1] == len(dims) - 1
        return is_contiguous and all(g == list(range(g[0], g[-1] + 1)) for g in groups)


def fold(
    labels: Labels, frame: Frame, axes: Sequence[str], *, as_row: bool = False
) -> tuple[Folding, tuple[str, ...]]:
    """A folding, and its groups' axes: `axes`, with the last two in their order in memory.

    A vector that has to be a matrix is one row `as_row`, which is the faster to load.
    """
    if mixed := next((label for label in labels if len(label) > 1), None):
        names = " and the ".join(dict.fromkeys(axis_name(digit.axis) for digit in mixed))
        raise Declined(f"it has a tensor with a dimension that mixes parts of the {names}")
    groups = {
        axis: tuple(labels.index((digit,)) for digit in outermost_first(labels, axis, frame))
        for axis in axes
    }
    order = list(axes)
    if len(order) >= 2 and BATCH not in order[-2:]:
        rows, columns = groups[order[-2]], groups[order[-1]]
        if rows and (rows[-1] > columns[-1] if columns else as_row):
            order[-2:] = order[-1], order[-2]
    folding = Folding(tuple(map(extent_of, labels)), tuple(groups[axis] for axis in order))
    return folding, tuple(order)
