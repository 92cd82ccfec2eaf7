"""Has a call write into the tensor that a model updates, as in `acc.add_(a @ b)`.

Inductor's graphs are functional, and end with a `copy_` into each input that changes. So the call
becomes one of `gemmc.run_into`, in the wrapper that Inductor later turns into a mutation.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch._inductor import config
from torch.fx import Graph, Node

from gemmc.dialect.rules.graph import ARGUMENT, ancestors, is_elementwise
from gemmc.frontend.torch_backend import op
from gemmc.frontend.torch_backend.aten import nodes
from gemmc.frontend.torch_backend.aten.nodes import aten, example
from gemmc.frontend.torch_backend.program import TENSOR, TracedProgram
from gemmc.runtime.errors import Error

_MAX_SHAPES = 4096

_library = torch.library.Library("gemmc", "FRAGMENT")
_library.define(
    "run_into(str program, Tensor[] tensors, Scalar[]? numbers, Tensor(a!)[] outs) -> ()",
    tags=op.TAGS,
)
RUN_INTO = torch.ops.gemmc.run_into.default


def _run_into(
    text: str, tensors: Sequence[Any], numbers: Sequence[Any] | None, outs: Sequence[Any]
) -> None:
    """An array comes in the model's own shape, since Inductor would not write into a view."""
    program, function = op.load(text)
    shapes = _result_shapes(text, *(tensor.shape for tensor in tensors))
    views = [
        x if x.shape == shape else x.view(shape) for x, shape in zip(outs, shapes, strict=True)
    ]
    values = program.arguments(tensors, numbers or ())
    try:
        function(*values, out=views)
    except Error:
        # No guard keeps a later call's inputs from overlapping. Any other error comes again.
        for view, result in zip(views, function(*values), strict=True):
            view.copy_(result)


@functools.lru_cache(maxsize=_MAX_SHAPES)
def _result_shapes(text: str, *shapes: Sequence[int]) -> list[tuple[int, ...]]:
    return [*map(tuple, op.load(text)[0].result_shapes(shapes))]


_library.impl("run_into", _run_into, "CompositeExplicitAutograd")
torch.library.register_fake(RUN_INTO, lambda *_, **__: None, lib=_library)


def destination(node: Node) -> Node | None:
    """The `copy_` into an input that is a value's one use, if a kernel can write there."""
    if config.cpp_wrapper or len(users := nodes.users_of(node)) != 1:
        return None
    (copy,) = users
    if copy.target is not aten.copy_.default or copy.args[0].op != "placeholder":
        return None
    target, source = map(example, copy.args[:2])
    fits = target.dtype == source.dtype and target.device == source.device
    fits = fits and nodes.same_shape(target.shape, source.shape)
    return copy if fits and nodes.is_row_major(copy.args[0]) else None


def remove_copies(graph: Graph) -> None:
    """Before:  `copy_(acc, run(text, [a, b, acc])[0])`.  After:  `run_into(text, ..., [acc])`."""
    for call in graph.find_nodes(op="call_function", target=op.RUN):
        items = sorted(call.users, key=lambda item: item.args[1:])
        copies = [copy for item in items if (copy := destination(item))]
        is_all = len(copies) == len(items) == len(example(call))
        if is_all and all(_may_overwrite(call, *each) for each in enumerate(copies)):
            _rewrite(call, copies)


def _may_overwrite(call: Node, result: int, copy: Node) -> bool:
    """Whether nothing needs the old values after the call, nor in it but each for its own place."""
    target, (text, tensors, _) = copy.args[0], nodes.arguments(call).values()
    views = {*_views_of(target)}
    if any(user > call and user is not copy for view in views for user in view.users):
        return False
    shape, (program, _) = example(call)[result].shape, op.load(text)
    positions = [position for position, kind in enumerate(program.kinds) if kind == TENSOR]
    return all(
        nodes.unshaped(tensor) is target
        and nodes.same_shape(example(tensor).shape, shape)
        and _only_makes(program, position, result)
        for position, tensor in zip(positions, tensors, strict=True)
        if tensor in views
    )


def _views_of(node: Node) -> Iterator[Node]:
    yield node
    for user in (x for x in node.users if nodes.is_view(x) or nodes.is_reshape(x)):
        yield from _views_of(user)


def _only_makes(program: TracedProgram, position: int, result: int) -> bool:
    """Whether an argument goes into this result alone, and through elementwise ops alone."""
    graph, reached = program.graph, set()
    for number in ancestors(graph.nodes, graph.results):
        node = graph.nodes[number]
        if (node.op, node.detail) == (ARGUMENT, position):
            reached.add(number)
        elif not reached.isdisjoint(node.operands):
            if not is_elementwise(node):
                return False
            reached.add(number)
    return reached.isdisjoint(graph.results[:result] + graph.results[result + 1 :])


def _rewrite(call: Node, copies: Sequence[Node]) -> None:
    graph, outs = call.graph, [copy.args[0] for copy in copies]
    insert = functools.partial(nodes.insert_call, copies[0])
    with graph.inserting_before(call):
        wrapped = insert(auto_functionalized, RUN_INTO, **nodes.arguments(call), outs=outs)
        updated = insert(operator.getitem, wrapped, 1)
        for index, copy in enumerate(copies):
            copy.update_arg(1, insert(operator.getitem, updated, index))
    for node in sorted(_views_of(call), reverse=True):
        graph.erase_node(node)
