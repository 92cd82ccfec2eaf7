"""Questions about the nodes of an ATen graph. Only `at_most` adds a guard on a symbolic size."""

from __future__ import annotations

import operator
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from gemmc.runtime.dtypes import ARRAY_TYPES

aten = torch.ops.aten
CAST = torch.ops.prims.convert_element_type.default

# Each extent is an int or a SymInt.
Shape = Sequence[Any]
# Gives a node's traced value, from a function that gives those of its operands.
Rule = Callable[[Callable[[Node], Any]], Any]

_RESHAPES = (aten.reshape.default, aten.view.default, aten._unsafe_view.default)
SPLITS = (aten.split.Tensor, aten.split_with_sizes.default)
_TUPLES = (*SPLITS, aten.max.dim, aten.min.dim, aten.var_mean.correction)
# Each is a reshape if it only adds or drops axes of extent 1.
_INDEXINGS = (aten.alias, aten.expand, aten.select, aten.slice, aten.squeeze, aten.unsqueeze)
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


def at_most(extent: Any, limit: int) -> bool:
    """Whether it is in this call and, by a guard if need be, in every other that the graph serves.

    A size that has a range already gets no guard, as PyTorch refuses one inside a user's range.
    """
    if (is_known := statically_known_true(extent <= limit)) or isinstance(extent, int):
        return bool(is_known)
    symbols, ranges = extent.node.expr.free_symbols, extent.node.shape_env.var_to_range
    has_range = len(symbols) == 1 and all(ranges[x].upper <= sys.maxsize // 2 for x in symbols)
    return not has_range and bool(guard_or_false(extent <= limit))


def same_shape(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(map(equal, a, b))


def is_row_major(node: Node) -> bool:
    return is_dense(example(node))


def is_dense(tensor: Any) -> bool:
    expected = 1
    for extent, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        if equal(extent, 1):
            continue
        # The stride over an extent that may be 0 is written as if that were 1.
        if not equal(stride, expected) and not equal(stride, torch.sym_max(1, expected)):
            return False
        expected = stride * extent
    return True


def is_reshape(node: Node) -> bool:
    if packet(node) not in _INDEXINGS:
        return node.target in _RESHAPES
    before, after = ([n for n in example(x).shape if not equal(n, 1)] for x in (node.args[0], node))
    return same_shape(before, after)


def is_view(node: Node) -> bool:
    return node.target is operator.getitem or getattr(node.target, "is_view", False)


def users_of(node: Node) -> list[Node]:
    """Looks through reshapes, and through an op of several results to each of those."""
    return [
        each
        for user in node.users
        for each in (users_of(user) if is_reshape(user) or is_tuple(user) else [user])
    ]


def is_tuple(node: Node) -> bool:
    """Whether it is an op of several results, each of which a kernel may take by itself."""
    return node.target in _TUPLES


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
    """Whether two nodes have the same elements, as do the casts that autocast makes anew."""
    first, second = unshaped(a), unshaped(b)
    if first.target is CAST and second.target is CAST and first.args[1] == second.args[1]:
        first, second = first.args[0], second.args[0]
    return first is second


def insert_call(origin: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    """Adds a node at the graph's insertion point, for the same line of the model as `origin`."""
    node = origin.graph.call_function(target, args, kwargs)
    with example(origin).fake_mode:
        node.meta["val"] = target(*map_arg(args, example), **map_arg(kwargs, example))
    node.meta["stack_trace"] = origin.meta.get("stack_trace")
    return node


def erase_unused(candidates: Iterable[Node]) -> None:
    """Erases dead nodes at once, since the next product's choices depend on who uses a value."""
    pending = set(candidates)
    while pending:
        node = max(pending)
        pending.remove(node)
        if not node.users and is_pure(node):
            pending.update(node.all_input_nodes)
            node.graph.erase_node(node)
