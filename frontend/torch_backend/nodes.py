"""Questions about the nodes of an ATen graph. None of them adds a guard on a symbolic size."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from gemmc.runtime.dtypes import ARRAY_TYPES

aten = torch.ops.aten
CAST = torch.ops.prims.convert_element_type.default

# Each extent is an int or a SymInt.
Shape = Sequence[Any]
# Gives a node's traced value, from a function that gives those of its operands.
Rule = Callable[[Callable[[Node], Any]], Any]

_RESHAPES = (aten.reshape.default, aten.view.default, aten._unsafe_view.default)
_TYPE_NAMES = {f"torch.{row.library_name}": name for name, row in ARRAY_TYPES.items()}
# Its shape counts bytes, and a kernel takes it as those.
PACKED_FP4 = torch.float4_e2m1fn_x2
_TYPE_NAMES[str(PACKED_FP4)] = "e2m1"


class Refusal(Exception):
    """Says why a node cannot be part of a kernel."""


def is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def tensors_of(node: Node) -> list[Node]:
    return [operand for operand in node.all_input_nodes if is_tensor(operand)]


def example(node: Node) -> Any:
    """The fake tensor that gives a node's type, shape, strides and device."""
    return node.meta["val"]


def type_name(node: Node) -> str:
    """The name of a node's type: ours, or PyTorch's for one that we lack."""
    name = str(example(node).dtype)
    return _TYPE_NAMES.get(name, name.removeprefix("torch."))


def packet(node: Node) -> Any:
    """The op, whichever of its overloads the node calls."""
    return getattr(node.target, "overloadpacket", None)


def op_name(node: Node) -> str:
    return str(getattr(packet(node) or node.target, "__name__", node.target))


def arguments(node: Node) -> dict[str, Any]:
    """A node's arguments by the names in its op's schema, with the defaults filled in."""
    schema = node.target._schema.arguments
    given = {each.name: value for each, value in zip(schema, node.args, strict=False)}
    return {each.name: each.default_value for each in schema} | given | dict(node.kwargs)


def site(node: Node) -> str:
    """The innermost line of the model that made the node, or its forward op."""
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith(torch.__path__[0])]
    return ":".join((own or frames)[-1]) if frames else "an unknown line"


def equal(a: Any, b: Any) -> bool:
    """Whether two extents are equal for every input."""
    return bool(statically_known_true(a == b))


def same_shape(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(map(equal, a, b))


def is_row_major(node: Node) -> bool:
    tensor, expected = example(node), 1
    for extent, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        if equal(extent, 1):
            continue
        # The stride over an extent that may be 0 is written as if that were 1.
        if not equal(stride, expected) and not equal(stride, torch.sym_max(1, expected)):
            return False
        expected = stride * extent
    return True


def is_reshape(node: Node) -> bool:
    return node.target in _RESHAPES


def is_view(node: Node) -> bool:
    return node.target is operator.getitem or getattr(node.target, "is_view", False)


def is_pure(node: Node) -> bool:
    """Whether it may run earlier, or not at all. What other libraries' ops do is unknown."""
    if node.op == "get_attr" or node.target is operator.getitem:
        return True
    if not isinstance(node.target, torch._ops.OpOverload):
        return node.op == "call_function" and isinstance(node.meta.get("val"), torch.SymInt)
    if node.target.namespace == "prims":
        return True
    is_random = torch.Tag.nondeterministic_seeded in node.target.tags
    return node.target.namespace == "aten" and not is_random and not node.is_impure()


def mutates(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def unshaped(node: Node) -> Node:
    """What lies under any reshapes."""
    while is_reshape(node):
        node = node.args[0]
    return node


def same_value(a: Node, b: Node) -> bool:
    """Whether two nodes are one tensor, which each layer reshapes anew and autocast also casts."""
    first, second = unshaped(a), unshaped(b)
    if first.target is CAST and second.target is CAST and first.args[1] == second.args[1]:
        first, second = first.args[0], second.args[0]
    return first is second and same_shape(example(a).shape, example(b).shape)
