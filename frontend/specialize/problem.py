"""The function to compile, op for op, as plain data. It holds no sizes, so it keys the cache."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gemmc.dialect.plan.workload import longest_i32_sum, swap_last_two
from gemmc.dialect.rules.axes import rule_of
from gemmc.dialect.rules.graph import (
    ARGUMENT,
    BROADCAST,
    CONVERT,
    GROUPED_MATMUL,
    MATMUL,
    NARROW_RANK,
    SWEEP,
    TRANSPOSE,
)
from gemmc.frontend.errors import Site, error_at

AttributeValue = bool | int | str | tuple[int, ...]
_PRODUCTS = (MATMUL, GROUPED_MATMUL)


class ProblemStep(NamedTuple):
    """An argument or an op. A scalar's `rank` is None.

    An op of the `gemm` dialect has `attributes`, and any other step a node's `detail`.
    """

    op: str
    dtype: str
    rank: int | None
    operands: tuple[int, ...] = ()
    detail: int | str = ""
    attributes: tuple[tuple[str, AttributeValue], ...] = ()


@dataclass(frozen=True)
class Problem:
    """The arguments are the first steps. Names and lines are no part of what it prints as."""

    name: str
    steps: tuple[ProblemStep, ...]
    results: tuple[int, ...]
    # In bytes, for each argument and then each result; None for a scalar.
    alignments: tuple[int | None, ...]
    # For each packed argument, its position and the dimension that is K.
    packed: tuple[tuple[int, int], ...]
    # The positions of those that are interleaved.
    interleaved: tuple[int, ...]
    # K, if it is static.
    depth: int | None
    # Whether a part of a split starts inside a block of scales.
    ragged_parts: bool
    argument_names: tuple[str, ...] = field(compare=False, repr=False)
    sites: tuple[Site | None, ...] = field(compare=False, repr=False)

    @property
    def is_sweep(self) -> bool:
        return any(step.op == SWEEP for step in self.steps)


Dims = tuple[str, ...]


class Built(NamedTuple):
    """A step's value. A scalar has no `dims`."""

    step: int
    dims: Dims | None


class ProblemSteps:
    """A step that is added twice is kept once. It gets the `site` of the moment."""

    def __init__(self, site: Site | None) -> None:
        self.site = site
        self.steps: list[ProblemStep] = []
        self.sites: list[Site | None] = []
        self._numbers: dict[ProblemStep, int] = {}

    def add(
        self,
        op: str,
        dtype: str,
        dims: Dims | None,
        /,
        *operands: Built,
        detail: int | str = "",
        **attributes: AttributeValue,
    ) -> Built:
        rank = None if dims is None else len(dims)
        numbers = tuple(operand.step for operand in operands)
        step = ProblemStep(op, dtype, rank, numbers, detail, tuple(attributes.items()))
        number = self._numbers.setdefault(step, len(self.steps))
        if number == len(self.steps):
            self.steps.append(step)
            self.sites.append(self.site)
        return Built(number, dims)

    def dtype(self, value: Built) -> str:
        return self.steps[value.step].dtype

    def cast(self, value: Built, dtype: str) -> Built:
        """Between how a parameter is stored and how it is used."""
        if self.dtype(value) == dtype:
            return value
        return self.add(CONVERT, dtype, value.dims, value)

    def broadcast(self, value: Built, like: Built, **attributes: tuple[int, ...]) -> Built:
        dims = tuple((like.dims or ()).index(dim) for dim in value.dims or ())
        dtype = self.dtype(value)
        return self.add(
            BROADCAST, dtype, like.dims, value, like, detail="", dims=dims, **attributes
        )

    def transpose(self, value: Built) -> Built:
        return self.add(TRANSPOSE, self.dtype(value), swap_last_two(value.dims or ()), value)


def stored_type(dtype: str) -> str:
    return "i8" if dtype == "bool" else dtype


def with_exact_sums(problem: Problem, depth: int) -> Problem:
    """Keeps an integer product from wrapping on its way to a float, or to any other type.

    A function sees such a product as i32, and as in NumPy it may wrap while it stays one. Whether
    it can depends on K, which a trace does not know. If it could at K = `depth`, the problem sums
    in i64. Otherwise the kernel refuses a K at which it could.
    """
    products = {
        number: step
        for number, step in enumerate(problem.steps)
        if step.op in _PRODUCTS and step.dtype == "i32" and "acc" not in dict(step.attributes)
    }
    sums, is_converted = set(products), False
    for number, step in enumerate(problem.steps):
        if sums.isdisjoint(_values(step)):
            continue
        if step.dtype == "i32":
            sums.add(number)
        else:
            is_converted = True
    if not is_converted:
        return problem
    lhs, rhs = (_stored_type(problem, x) for x in next(iter(products.values())).operands[:2])
    if depth > longest_i32_sum(lhs, rhs):
        return _in_i64(problem, sums)
    steps = list(problem.steps)
    for number, step in products.items():
        steps[number] = step._replace(attributes=(*_without_exact(step), ("exact", True)))
    return replace(problem, steps=tuple(steps))


def _in_i64(problem: Problem, sums: set[int]) -> Problem:
    """The steps in `sums` compute in i64. Of those that are results, the low bits are stored."""
    steps: list[ProblemStep] = []
    sites = []
    renumbered: dict[int, int] = {}

    def add(step: ProblemStep, origin: int) -> int:
        steps.append(step)
        sites.append(problem.sites[origin])
        return len(steps) - 1

    def cast(op: str, dtype: str, number: int) -> int:
        return add(
            ProblemStep(op, dtype, problem.steps[number].rank, (renumbered[number],)), number
        )

    for number, step in enumerate(problem.steps):
        operands = [renumbered[operand] for operand in step.operands]
        if not sums.isdisjoint(_values(step)):
            if step.op == NARROW_RANK:
                raise error_at(
                    problem.sites[number],
                    "at this K the integer product may pass i32, which a search in one pass cannot "
                    'hold; search its .astype("i64")',
                )
            if (step.op, step.dtype) == (CONVERT, "i64"):
                renumbered[number] = operands[0]
                continue
            for index, operand in enumerate(_values(step)):
                if operand not in sums and problem.steps[operand].dtype == "i32":
                    operands[index] = cast(CONVERT, "i64", operand)
        if step.op in _PRODUCTS:
            step = step._replace(attributes=_without_exact(step))
        dtype = "i64" if number in sums else step.dtype
        renumbered[number] = add(step._replace(dtype=dtype, operands=tuple(operands)), number)
    results = [
        cast("arith.trunci", "i32", x) if x in sums else renumbered[x] for x in problem.results
    ]
    return replace(problem, steps=tuple(steps), results=tuple(results), sites=tuple(sites))


def _values(step: ProblemStep) -> tuple[int, ...]:
    """The operands that the epilogue computes with. Most others only lend a shape."""
    return () if step.op in _PRODUCTS else step.operands[: rule_of(step.op).reads]


def _without_exact(product: ProblemStep) -> tuple[tuple[str, AttributeValue], ...]:
    return tuple(pair for pair in product.attributes if pair[0] != "exact")


def _stored_type(problem: Problem, operand: int) -> str:
    while problem.steps[operand].op != ARGUMENT:
        operand = problem.steps[operand].operands[0]
    return problem.steps[operand].dtype
