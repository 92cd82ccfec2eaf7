"""The pieces of a region: ATen's ops as steps, the tensors that they read, and what that moves.

A model reshapes between a product and its activation, and a kernel cannot. So every step works in
a *frame*: the rows of the region's products, and some number of columns.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch._inductor.lowering import fallbacks, lowerings
from torch.fx import Node

from gemmc.dialect.rules.graph import depth_first
from gemmc.frontend.torch_backend.aten.nodes import (
    PACKED_FP4,
    Rule,
    Shape,
    aten,
    equal,
    example,
    is_view,
    op_name,
    packet,
    same_shape,
    users_of,
)
from gemmc.frontend.torch_backend.aten.products import is_product
from gemmc.frontend.torch_backend.aten.tails import UNDEFINED, Tail


@dataclass(frozen=True, eq=False)
class Frame:
    """A shape that can be hashed, even if it is symbolic. A region has one for each width."""

    shape: Shape

    @property
    def width(self) -> Any:
        return self.shape[-1]


class Input(NamedTuple):
    """A tensor that a kernel reads, reshaped to span these axes of a frame or else as it is.

    An index is that `of` a gather or an indexing. A table that some of the rows share is first
    `stretched` from one shape to another.
    """

    node: Node
    frame: Frame | None = None
    spans: tuple[bool, ...] = ()
    of: Node | None = None
    stretched: tuple[Frame, Frame] | None = None

    @property
    def dtype(self) -> Any:
        """PyTorch's type, but bytes for those that hold two values."""
        return torch.uint8 if (own := example(self.node).dtype) == PACKED_FP4 else own

    @property
    def shape(self) -> Shape:
        """Less leading axes of 1, so that a bias stays a vector whatever the rows."""
        if self.frame is None:
            return tuple(example(self.node).shape)
        pairs = zip(self.frame.shape, self.spans, strict=True)
        shape = [extent if is_spanned else 1 for extent, is_spanned in pairs]
        return shape[self.spans.index(True) :] if any(self.spans) else []


class Kind(Enum):
    PRODUCT = auto()
    POINTWISE = auto()
    HALF = auto()
    REDUCTION = auto()
    # It combines a row's total with the row, which takes a sweep.
    SPREAD = auto()
    # All the work on each head, up to its node.
    HEADS = auto()


@dataclass(eq=False)
class AtenStep:
    """A node's rule. `is_swept` if it comes after a spread, and so is in no product's kernel."""

    node: Node
    rule: Rule
    operands: dict[Node, AtenStep | Input] = field(repr=False)
    frame: Frame
    kind: Kind = Kind.POINTWISE
    is_swept: bool = False
    tail: Tail = UNDEFINED
    idiom: str = ""
    # How the node's axes are permuted from its result's, if they are.
    order: list[int] | None = None

    @property
    def name(self) -> str:
        return self.idiom or op_name(self.node)

    @property
    def sources(self) -> list[AtenStep]:
        return [x for x in self.operands.values() if isinstance(x, AtenStep)]


def walk(roots: Iterable[AtenStep], past_products: bool = True) -> Iterator[AtenStep]:
    """The roots and the steps that they are computed from, once each and operands first."""
    return depth_first(
        [*roots], lambda x: x.sources if past_products or x.kind is not Kind.PRODUCT else []
    )


def inputs_of(roots: Iterable[AtenStep | Input]) -> list[Input]:
    found = depth_first(
        [*roots], lambda x: [*x.operands.values()] if isinstance(x, AtenStep) else []
    )
    return [value for value in found if isinstance(value, Input)]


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


def traffic(read: Input) -> int:
    """The bytes moved for each element of the frame: a read, and a write if there was none."""
    if read.frame is None or not all(read.spans):
        return 0
    return int(example(read.node).element_size()) * (1 if is_in_memory(read.node) else 2)


def is_staged(read: Input) -> bool:
    """Whether Inductor would have to store it for one reader alone.

    What has other users, as a residual does, is about as cheap to store as to compute again.
    """
    return not is_in_memory(read.node) and len(users_of(read.node)) == 1


def is_written_anyway(node: Node) -> bool:
    """Whether some user can only read it from memory."""
    return any(
        is_written_anyway(user) if is_view(user) else works_on_memory(user) for user in node.users
    )


def is_in_memory(node: Node) -> bool:
    """Whether Inductor keeps a value in memory whatever we do, and does not recompute it."""
    while is_view(node):
        node = node.args[0]
    return works_on_memory(node) or is_written_anyway(node)


def works_on_memory(node: Node) -> bool:
    """Whether an op is not one that Inductor generates loops for, and so fuses with others."""
    if node.op != "call_function" or packet(node) in (None, aten.convolution) or is_product(node):
        return True
    return node.target in fallbacks or node.target not in lowerings
