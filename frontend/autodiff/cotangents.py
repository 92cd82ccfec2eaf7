"""The forms that a cotangent takes on its way back through a function."""

from __future__ import annotations

from typing import NamedTuple

from gemmc.frontend.tracing.tracer import Tracer


class Term(NamedTuple):
    """`base * factor`, which broadcasts to the shape of its value. None is a factor of 1.

    Only the base depends on the results' cotangents. Elementwise rules work on the factor alone, so
    the forward pass can compute it, and save one array for a whole activation. If the factor
    `is_selected`, its zeros hold whatever the base is.
    """

    base: Tracer
    factor: Tracer | None = None
    is_selected: bool = False


class Piece(NamedTuple):
    """The cotangent of the range from `start` to `stop` along an axis of its value."""

    cotangent: Tracer
    axis: int
    start: int
    stop: int


# What a rule gives: operands, each with what it adds to that one's cotangent.
Shares = list[tuple[Tracer, Term | Piece]]
