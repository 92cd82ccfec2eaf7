"""What a kernel computes: a DAG of steps, each of which stands for a node of the ATen graph.

A model reshapes between a product and its activation, and a kernel cannot. So every step works in
a frame: the product's own shape, or that with half the columns after the split of a gate.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from torch.fx import Node

from gemmc.dialect.rules.graph import depth_first
from gemmc.frontend.torch_backend.nodes import Rule, Shape, equal, same_shape


class Input(NamedTuple):
    """A tensor that the kernel reads, reshaped to span these axes of the frame or else as it is."""

    node: Node
    spans: tuple[bool, ...] | None = None
    is_half: bool = False


@dataclass(eq=False)
class AtenStep:
    node: Node
    rule: Rule
    operands: dict[Node, AtenStep | Input] = field(repr=False)
    is_half: bool = False


def walk(roots: Iterable[AtenStep | Input]) -> Iterator[AtenStep | Input]:
    """The roots and all that they are computed from, once each and operands first."""
    return depth_first(
        [*roots], lambda x: [*x.operands.values()] if isinstance(x, AtenStep) else []
    )


def inputs_of(roots: Iterable[AtenStep | Input]) -> list[Input]:
    return [value for value in walk(roots) if isinstance(value, Input)]


def frame_of(product: Shape, is_half: bool) -> Shape:
    return (*product[:-1], product[-1] // 2) if is_half else tuple(product)


def spanned_axes(shape: Shape, user: Shape, frame: Shape) -> tuple[bool, ...] | None:
    """The axes of the frame along which an operand varies, if its user is reshaped to the frame.

    None if it varies along part of one: `(B, 1, N)` is no vector once `(B, S, N)` is `(B * S, N)`.
    """
    padded = [1] * (len(user) - len(shape)) + list(shape)
    if same_shape(padded, user):
        return (True,) * len(frame)
    axes, spans = list(zip(padded, user, strict=True)), []
    for extent in reversed(frame):
        own, whole = 1, 1
        while axes and not equal(whole, extent):
            mine, users = axes.pop()
            own, whole = own * mine, whole * users
        if not equal(own, 1) and not (equal(own, whole) and equal(whole, extent)):
            return None
        spans.append(not equal(own, 1))
    return tuple(reversed(spans))
