"""The two halves of a gated activation: parts of one product's columns, or two products."""

from __future__ import annotations

import operator
from typing import Any

from torch.fx import Node

from gemmc.frontend.torch_backend import nodes, products
from gemmc.frontend.torch_backend.nodes import Refusal, Rule, aten, example
from gemmc.frontend.tracing.shape_functions import split


def are_twins(first: Node, second: Node) -> bool:
    """Whether two products multiply one operand by weights of one type and shape."""
    if {nodes.packet(first), nodes.packet(second)} - {aten.mm, aten.addmm}:
        return False
    (lhs, weight), (other_lhs, other_weight) = map(products.factors, (first, second))
    a, b = example(weight), example(other_weight)
    is_alike = a.dtype == b.dtype and nodes.same_shape(
        (*a.shape, *a.stride()), (*b.shape, *b.stride())
    )
    return is_alike and nodes.same_value(lhs, other_lhs)


def is_split(node: Node) -> bool:
    return node.target in (aten.split.Tensor, aten.split_with_sizes.default)


def half_of(node: Node, columns: Any) -> tuple[Node, Rule]:
    """The value that a slice or a part of a split is half of, and the rule that takes it."""
    if node.target is operator.getitem:
        parts, part = node.args
        whole, start, step = parts.args[0], part * example(node).shape[-1], 1
        if len(example(parts)) != 2:
            raise Refusal("it is no half of the product")
    else:
        arguments = nodes.arguments(node)
        whole, start, step = node.args[0], arguments["start"] or 0, arguments["step"]
    shape = example(whole).shape
    if not all(isinstance(number, int) for number in (columns, start, step)) or columns % 2:
        raise Refusal("its columns do not halve")
    half = columns // 2
    if nodes.same_shape((*example(node).shape, shape[-1]), (*shape[:-1], half, columns)):
        if step == 2 and start in (0, 1):
            return whole, lambda traced: traced(whole)[..., start::2]
        if step == 1 and start in (0, half, -half):
            return whole, lambda traced: split(traced(whole), 2)[start != 0]
    raise Refusal("it is no half of the product")
