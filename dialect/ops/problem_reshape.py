"""Problem-level ops whose result has fewer elements than their source.

The source must depend on the product. That rule, and those on chains of these ops, are in
`rules/epilogue.py`.
"""

from __future__ import annotations

from collections.abc import Sequence

from gemmc.dialect.ir.definition import Attribute, Op, Operand, Result
from gemmc.dialect.ir.elements import shape_of
from gemmc.dialect.ir.limits import MAX_GATES, STEPS
from gemmc.dialect.ops.problem_checks import (
    MATRICES,
    TENSOR,
    check_block,
    check_element_kept,
    check_result_shape,
    element_name,
    padded,
    tensor,
)
from gemmc.dialect.ops.tile_reduce import REDUCIBLE
from gemmc.dialect.plan.workload import WHOLE
from gemmc.dialect.rules.axes import count_blocks

REDUCTIONS = ("sum", "max", "min", "mean")


class Slice(Op, name="gemm.slice"):
    """Every `step`-th row and column from `offset`; or one `part` of so many equal `parts`.

    Each attribute has two entries, for the last two axes. A step or a number of parts must divide
    its extent. A *split* is a slice with `parts`, of which only one entry is above 1.

        %odd = "gemm.slice"(%c) {offset = array<i64: 0, 1>, step = array<i64: 1, 2>}
            : (tensor<?x8xf32>) -> tensor<?x4xf32>
        %right = "gemm.slice"(%c) {part = array<i64: 0, 1>, parts = array<i64: 1, 2>}
            : (tensor<?x8xf32>) -> tensor<?x4xf32>
    """

    source = Operand(MATRICES)
    offset = Attribute(tuple, (0, 0))
    step = Attribute(tuple, (1, 1))
    part = Attribute(tuple, (0, 0))
    parts = Attribute(tuple, (1, 1))
    result = Result(MATRICES)

    @property
    def is_split(self) -> bool:
        return "parts" in self.attributes

    @property
    def divisors(self) -> tuple[int, ...]:
        """By how much each dimension of the source shrinks."""
        return padded(self.parts if self.is_split else self.step, len(shape_of(self.source)))

    def check(self) -> None:
        check_element_kept(self, self.source, self.result)
        if set(self.attributes) not in ({"offset", "step"}, {"part", "parts"}):
            raise self.error("needs either 'offset' and 'step', or 'part' and 'parts'")
        if self.is_split:
            if len(self.parts) != 2 or min(self.parts) != 1 or not 1 < max(self.parts) <= MAX_GATES:
                raise self.error(
                    f"has parts = {list(self.parts)}; it must be rows and columns, "
                    f"one of them 1 and the other from 2 to {MAX_GATES}"
                )
            self._check_below("part", self.part, "parts", self.parts)
        else:
            if len(self.step) != 2 or not set(self.step).issubset(STEPS):
                raise self.error(
                    f"has step = {list(self.step)}; it must be rows and columns, "
                    f"each one of {', '.join(map(str, STEPS))}"
                )
            self._check_below("offset", self.offset, "step", self.step)
        shape = tuple(map(count_blocks, shape_of(self.source), self.divisors))
        _check_divides(self, shape_of(self.source), self.divisors)
        check_result_shape(self, self.result, shape)

    def _check_below(
        self, name: str, values: Sequence[int], limit_name: str, limits: Sequence[int]
    ) -> None:
        if len(values) != 2 or not all(0 <= v < n for v, n in zip(values, limits, strict=True)):
            raise self.error(
                f"has {name} = {list(values)}; it must be rows and columns, "
                f"each from 0 and below {limit_name} = {list(limits)}"
            )


class Reduce(Op, name="gemm.reduce"):
    """The "sum", "max", "min" or "mean" of each block, in f32, f64, or signed i32 or i64.

    `block` covers the last axes: rows and columns, the only axis of a vector, or with three entries
    the batch too. An entry is a power of two up to 128, or -1 for the whole axis; the batch takes
    1 or -1. The result keeps all whole axes with extent 1, or drops them all, as its type says.

    The last block may be short, and then holds only the elements that exist. With `exact`, sizes
    that would leave a short block are refused. A maximum or minimum is NaN if an element is; one
    of no elements is the type's least or greatest value.

    "mean" is for floats and whole axes. It divides the sum by the number of the source's elements
    that went into it. Rows past the last group of a grouped product go into no reduction.

        %pooled = "gemm.reduce"(%c) {kind = "max", block = array<i64: 2, 2>, exact = true}
            : (tensor<?x?xf32>) -> tensor<?x?xf32>
        %rows = "gemm.reduce"(%c) {kind = "sum", block = array<i64: 1, -1>}
            : (tensor<?x?xf32>) -> tensor<?xf32>
    """

    source = Operand(tensor(1))
    kind = Attribute(str, among=REDUCTIONS)
    block = Attribute(tuple)
    exact = Attribute(bool, False)
    result = Result(TENSOR)

    @property
    def blocks(self) -> tuple[int, ...]:
        """`block`, with an entry for every dimension of the source."""
        return padded(self.block, len(shape_of(self.source)))

    @property
    def kept_dims(self) -> tuple[int, ...]:
        """The source's dimension behind each of the result's."""
        drops = len(shape_of(self.result)) < len(shape_of(self.source))
        return tuple(dim for dim, size in enumerate(self.blocks) if not drops or size != WHOLE)

    @property
    def divisors(self) -> tuple[int, ...]:
        """What each dimension of the source must be a multiple of."""
        return tuple(size if self.exact and size != WHOLE else 1 for size in self.blocks)

    def check(self) -> None:
        check_element_kept(self, self.source, self.result)
        element = element_name(self.source)
        if element not in REDUCIBLE:
            raise self.error(
                f"cannot reduce {element}; the types are {', '.join(REDUCIBLE)}, so widen it first"
            )
        check_block(self, self.block, self.source)
        if self.kind == "mean" and (element.startswith("i") or max(self.block) > 1):
            raise self.error(
                f'has kind = "mean" for block = {list(self.block)} of {element}; a mean is of '
                "floats over whole axes, so take the sum and divide it"
            )
        _check_divides(self, shape_of(self.source), self.divisors)
        counts = tuple(map(count_blocks, shape_of(self.source), self.blocks))
        check_result_shape(self, self.result, [counts[dim] for dim in self.kept_dims])


def _check_divides(op: Op, shape: Sequence[int], divisors: Sequence[int]) -> None:
    for dim, (extent, divisor) in enumerate(zip(shape, divisors, strict=True)):
        if extent >= 0 and extent % divisor:
            raise op.error(
                f"divides dimension {dim} by {divisor}, but it has {extent} elements; "
                f"it must have a multiple of {divisor}"
            )
