"""The function to compile, op for op, as plain data. It holds no sizes, so it keys the cache."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from gemmc.dialect.plan.workload import swap_last_two
from gemmc.dialect.rules.graph import BROADCAST, CONVERT, TRANSPOSE
from gemmc.frontend.errors import Site

AttributeValue = bool | int | str | tuple[int, ...]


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
