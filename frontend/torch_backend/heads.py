"""Finds the work on each head of a product, such as a norm and a rotary embedding, as one step.

A model reshapes to `[..., heads, width]`, and may then move the axis of heads. The step's values
are all `[rows, heads, run]`, and `dialect/rules/heads.py` brings them into the product's epilogue.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from torch._inductor import config
from torch.fx import Node

from gemmc.dialect.ir.limits import BLOCK_SIZES
from gemmc.dialect.rules.graph import depth_first
from gemmc.frontend.torch_backend.aten import nodes, pointwise, reductions
from gemmc.frontend.torch_backend.aten.nodes import CAST, Refusal, Rule, Shape, aten, example
from gemmc.frontend.tracing.shape_functions import concatenate

_TOTALS = ("sum", "mean", "max", "min")


class _Op(NamedTuple):
    """A node's rule, the axis of its heads, and whether it `mixes` the parts of a head."""

    rule: Rule
    axis: int
    mixes: bool = False


class HeadWork(NamedTuple):
    """The `ops` from a reshape on, in order. Only the last one's value has other users."""

    ops: dict[Node, _Op]

    @property
    def last(self) -> Node:
        return next(reversed(self.ops))

    @property
    def axis(self) -> int:
        return self.ops[self.last].axis

    def tables(self) -> Iterator[tuple[Node, Shape]]:
        """Each other operand, with its shape among the rows and the run of its user."""
        for node, op in list(self.ops.items())[1:]:
            for operand in (x for x in nodes.tensors_of(node) if x not in self.ops):
                shape = [*example(operand).shape]
                shape[:0] = [1] * (example(node).ndim - len(shape))
                yield operand, shape[: op.axis] + shape[op.axis + 1 :]

    def rule(self, traced: Callable[[Node], Any]) -> Any:
        """Rounds to 16 bits only what is widened, as the other steps of an epilogue do."""
        values: dict[Node, Any] = {}
        for node, op in self.ops.items():
            rounds = config.emulate_precision_casts or any(map(_shows_rounding, node.users))
            value = op.rule(lambda x: values[x] if x in values else traced(x))
            values[node] = value.astype(nodes.type_name(node)) if rounds else value
        return values[self.last]


def work_after(reshape: Node, width: Any) -> HeadWork | None:
    """The longest work that mixes a head's parts, if a reshape cuts `width` columns into heads."""
    shape = example(reshape).shape
    is_static = len(shape) > 2 and all(isinstance(size, int) for size in (*shape[-2:], width))
    if not is_static or shape[-1] not in BLOCK_SIZES[1:] or shape[-2] * shape[-1] != width:
        return None
    source, sizes = nodes.unshaped(reshape), tuple(shape[-2:])
    ops = {reshape: _Op(lambda traced: traced(source).unflatten(-1, sizes), len(shape) - 2)}
    pending, seen = sorted(reshape.users), set(reshape.users)
    while pending:
        with suppress(Refusal):
            node = heapq.heappop(pending)
            ops[node] = _op_for(node, ops, shape)
            for user in node.users.keys() - seen:
                seen.add(user)
                heapq.heappush(pending, user)
    for last in reversed(ops):
        needed = {*depth_first([last], lambda x: [y for y in x.all_input_nodes if y in ops])}
        is_closed = all(needed.issuperset(x.users) for x in needed - {last})
        is_whole = example(last).shape[-1] == shape[-1] and _lies_by_rows(last, ops[last].axis)
        if is_closed and is_whole and any(ops[x].mixes for x in needed):
            return HeadWork({x: op for x, op in ops.items() if x in needed})
    return None


def order_of(ndim: int, axis: int) -> list[int]:
    """The permutation that takes the heads from just before the last axis to another."""
    order = [*range(ndim - 2), ndim - 1]
    order.insert(axis, ndim - 2)
    return order


def _op_for(node: Node, ops: dict[Node, _Op], heads: Shape) -> _Op:
    inside = [x for x in nodes.tensors_of(node) if x in ops]
    source, ndim = inside[0], len(heads)
    axis, *others = {ops[x].axis for x in inside}
    if others or not nodes.is_tensor(node) or example(node).ndim != ndim:
        raise Refusal("it changes the axes")
    if node.target is aten.permute.default:
        order = [order_of(ndim, axis)[dim] for dim in node.args[1]]
        if order != order_of(ndim, axis := order.index(ndim - 2)):
            raise Refusal("it moves more than the heads")
        if axis == ndim - 1:
            raise Refusal("the last axis would run across the heads")
        return _Op(lambda traced: traced(source), axis)
    *outer, run = example(node).shape
    if not nodes.same_shape(outer, example(source).shape[:-1]) or not isinstance(run, int):
        raise Refusal("it changes the rows or the heads")
    if node.target is aten.slice.Tensor:
        given = nodes.arguments(node)
        if given["dim"] % ndim != ndim - 1 or given["step"] != 1 or node.all_input_nodes[1:]:
            raise Refusal("it is no run of a head")
        start, stop, _ = slice(given["start"], given["end"]).indices(example(source).shape[-1])
        return _Op(lambda traced: traced(source)[..., start:stop], axis)
    if node.target is aten.cat.default:
        parts = node.args[0]
        if any(x not in ops or example(x).dtype != example(node).dtype for x in parts):
            raise Refusal("it joins other values")
        return _Op(lambda traced: concatenate([*map(traced, parts)], -1), axis, mixes=True)
    if (total := reductions.match(node)) and total.name in _TOTALS:
        return _Op(total.rule, axis, mixes=True)
    rule = pointwise.rule_for(node, is_coarse=False)
    if pointwise.shows_rounding(node) and not _is_float_cast(node):
        raise Refusal("it needs all that leads to it rounded")
    for table in (example(x) for x in nodes.tensors_of(node) if x not in ops):
        if table.ndim >= ndim - axis and not nodes.equal(table.shape[axis - ndim], 1):
            raise Refusal("an operand differs from head to head")
    return _Op(rule, axis)


def _is_float_cast(node: Node) -> bool:
    floats = ("f16", "bf16", "f32")
    return node.target is CAST and all(nodes.type_name(x) in floats for x in (node, node.args[0]))


def _shows_rounding(node: Node) -> bool:
    return _is_float_cast(node) and pointwise.shows_rounding(node)


def _lies_by_rows(node: Node, axis: int) -> bool:
    """Whether it has the strides of a kernel's result, on which its users may count."""
    tensor = example(node)
    order = order_of(tensor.ndim, axis)
    return nodes.is_dense(tensor.permute([order.index(dim) for dim in range(tensor.ndim)]))
