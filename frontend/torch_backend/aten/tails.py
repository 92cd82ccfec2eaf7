"""What a value holds in its *tail*: the rows past the last group of a product.

PyTorch leaves a product's tail undefined, and a model may fill it with a `where`. A kernel zeroes
the tail of whatever it stores, so it may store only what is undefined or zero there.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node, map_arg
from torch.utils._python_dispatch import _disable_current_modes

from gemmc.frontend.torch_backend.aten import nodes, pointwise
from gemmc.frontend.torch_backend.aten.nodes import aten, example

# One of these two, or a tensor of the one number that each element holds where it is defined.
Tail = Any
UNDEFINED, VARYING = "undefined", "varying"


def tail_of(node: Node, known: Mapping[Node, Tail]) -> Tail:
    """That of an elementwise op, from those of its operands that depend on the product."""

    def given(operand: Node) -> Tail:
        if operand in known or not pointwise.is_constant(operand):
            return known.get(operand, VARYING)
        return torch.tensor(operand.args[-1], device="cpu").to(example(operand).dtype)

    with _disable_current_modes():
        tails = [*map(given, nodes.tensors_of(node))]
        if nodes.packet(node) is aten.where:
            defined = [x for x in map(given, node.args[1:]) if x is not UNDEFINED]
            if given(node.args[0]) is UNDEFINED or not defined:
                return UNDEFINED
            return VARYING if defined[1:] else defined[0]
        for unknown in (UNDEFINED, VARYING):
            if any(tail is unknown for tail in tails):
                return unknown
        return node.target(*map_arg(node.args, given), **node.kwargs)


def may_be_zero(tail: Tail) -> bool:
    with _disable_current_modes():
        return tail is UNDEFINED or (tail is not VARYING and tail.item() == 0)
