"""Collects a problem's steps, each with the kernel's dimension that each of its own runs along."""

from __future__ import annotations

from typing import NamedTuple

from gemmc.dialect.plan.workload import swap_last_two
from gemmc.frontend.errors import Site
from gemmc.frontend.specialize.problem import AttributeValue, Step
from gemmc.frontend.tracing.graph import BROADCAST, CONVERT, TRANSPOSE

Dims = tuple[str, ...]


class Built(NamedTuple):
    """A step's value. A scalar has no `dims`."""

    step: int
    dims: Dims | None


class Steps:
    """A step that is added twice is kept once. It gets the `site` of the moment."""

    def __init__(self, site: Site | None) -> None:
        self.site = site
        self.steps: list[Step] = []
        self.sites: list[Site | None] = []
        self._numbers: dict[Step, int] = {}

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
        step = Step(op, dtype, rank, numbers, detail, tuple(attributes.items()))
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
