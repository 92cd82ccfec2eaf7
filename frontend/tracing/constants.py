"""Checks the parameters of a traced function's calls that shape the kernel."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gemmc.frontend.errors import error_here
from gemmc.frontend.tracing.graph import Traced


def constant_in(what: str, value: object, low: int, high: int) -> int:
    number = _integer(what, value)
    if number is None or not low <= number <= high:
        raise error_here(f"{what} is an integer from {low} to {high}, found {value!r}")
    return number


def one_of(what: str, value: object, legal: Sequence[int]) -> int:
    number = _integer(what, value)
    if number is None or number not in legal:
        raise error_here(f"{what} is one of {', '.join(map(str, legal))}; found {value!r}")
    return number


def axis_of(function: str, axis: object, ndim: int) -> int:
    """An axis, counted from the first."""
    return constant_in(f"{function}'s axis", axis, -ndim, ndim - 1) % ndim


def pair_of(what: str, value: object) -> tuple[object, object]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise error_here(f"{what} is a pair, of rows and columns; found {value!r}")
    return value[0], value[1]


def _integer(what: str, value: object) -> int | None:
    if isinstance(value, Traced):
        raise error_here(
            f"{what} shapes the kernel, so it cannot be a run-time argument; "
            "write it in the function or take it from a closure"
        )
    return int(value) if isinstance(value, int | np.integer) and type(value) is not bool else None
