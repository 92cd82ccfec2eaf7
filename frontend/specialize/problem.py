"""The function to compile, op for op, as plain data. It holds no sizes, so it keys the cache."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from gemmc.frontend.errors import Site

AttributeValue = bool | int | str | tuple[int, ...]


class Step(NamedTuple):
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
    steps: tuple[Step, ...]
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
