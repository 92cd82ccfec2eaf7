"""ATen's reductions of a last axis, as operations on traced values that keep that axis.

A logsumexp and a cross-entropy arrive decomposed into two passes over their input. Their last ops
are recognised, and get rules that take one.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.fx import Node

from gemmc.frontend.torch_backend.aten import nodes, pointwise, products
from gemmc.frontend.torch_backend.aten.casts import HALF_TYPES
from gemmc.frontend.torch_backend.aten.nodes import CAST, Rule, aten, example, packet, type_name
from gemmc.frontend.tracing.shape_functions import logsumexp, take_along_axis

# An arg-max of f64 would take two passes.
_TYPES = ("f32", *HALF_TYPES)
_METHODS = {
    aten.sum.dim_IntList: "sum",
    aten.mean.dim: "mean",
    aten.amax.default: "max",
    aten.amin.default: "min",
    aten.argmax.default: "argmax",
    aten.argmin.default: "argmin",
}
# For each result.
_METHODS_OF_TUPLES = {
    aten.max.dim: ("max", "argmax"),
    aten.min.dim: ("min", "argmin"),
    aten.var_mean.correction: ("var", "mean"),
}


class Reduction(NamedTuple):
    """A value for each row of `source`. Its rule may read their `totals`, and `indices`."""

    name: str
    source: Node
    rule: Rule
    totals: tuple[Node, ...] = ()
    indices: Node | None = None


def match(node: Node) -> Reduction | None:
    for matcher in (_plain, _taken, _logsumexp, _log_of_shifted_sum):
        if (found := matcher(node)) and type_name(found.source) in _TYPES:
            return found
    return None


def _plain(node: Node) -> Reduction | None:
    call, method = node, _METHODS.get(node.target)
    if node.target is operator.getitem and node.args[0].target in _METHODS_OF_TUPLES:
        call, method = node.args[0], _METHODS_OF_TUPLES[node.args[0].target][node.args[1]]
    if method is None or (x := _reduced(call, packet(call))) is None:
        return None
    if method != "var":
        return Reduction(method, x, lambda traced: getattr(traced(x), method)(-1, keepdims=True))

    def variance(traced: Callable[[Node], Any]) -> Any:
        centred = traced(x) - traced(x).mean(-1, keepdims=True)
        return (centred * centred).mean(-1, keepdims=True)

    is_biased = nodes.arguments(call)["correction"] == 0
    return Reduction(method, x, variance) if is_biased else None


def _taken(node: Node) -> Reduction | None:
    """One element of each row, or of its log-softmax."""
    if node.target is not aten.gather.default:
        return None
    x, axis, index = node.args[:3]
    *rows, _ = example(x).shape or [None]
    if axis not in (-1, len(rows)) or not nodes.same_shape(example(index).shape, (*rows, 1)):
        return None
    if (logits := _under_log_softmax(x)) is None:
        return Reduction(
            "gather", x, lambda traced: take_along_axis(traced(x), traced(index)), indices=index
        )

    def evaluate(traced: Callable[[Node], Any]) -> Any:
        total = logsumexp(traced(logits), -1, keepdims=True)
        # Eager mode gives NaN all along a row whose total is not finite.
        return take_along_axis(traced(logits), traced(index)) - total + (total - total)

    return Reduction("log_softmax", logits, evaluate, indices=index)


def _logsumexp(node: Node) -> Reduction | None:
    """`log(sum(exp(x - top))) + top`, where `top` is the maximum if that is finite, and else 0."""
    log, shift = _operands(node, aten.add, 2)
    x, top = _shifted_sum(log)
    if (
        x is None
        or not _is_same_column(shift, top, log)
        or _operands(top, aten.where, 3)[0] is None
    ):
        return None
    return Reduction("logsumexp", x, lambda traced: logsumexp(traced(x), -1, keepdims=True))


def _log_of_shifted_sum(node: Node) -> Reduction | None:
    """`log(sum(exp(x - top)))`, which a backward pass keeps."""
    x, top = _shifted_sum(node)
    if x is None or not _is_unmasked(x):
        return None
    return Reduction(
        "logsumexp",
        x,
        lambda traced: logsumexp(traced(x), -1, keepdims=True) - traced(top),
        totals=(top,),
    )


def _under_log_softmax(node: Node) -> Node | None:
    width, node = example(node).shape[-1], nodes.unshaped(node)
    if node.target is CAST and type_name(node) in HALF_TYPES:
        node = node.args[0]
    shifted, log = _operands(node, aten.sub, 2)
    x, top = _shifted_sum(log)
    if x is None or _operands(shifted, aten.sub, 2) != (x, top) or packet(top) is not aten.amax:
        return None
    fits = _is_same_column(log, log, top) and nodes.equal(example(x).shape[-1], width)
    return x if fits and _is_unmasked(x) else None


def _shifted_sum(node: Node | None) -> tuple[Any, Any]:
    """The `x` and the `top` of `log(sum(exp(x - top)))`, if that is each row's maximum."""
    (total,) = _operands(node, aten.log, 1)
    (shifted,) = _operands(_reduced(total, aten.sum), aten.exp, 1)
    x, top = _operands(shifted, aten.sub, 2)
    is_infinite, zero, maximum = _operands(top, aten.where, 3)
    if is_infinite is None:
        maximum = top
    elif not _is_zero(zero) or not _tests_for_infinity(is_infinite, maximum):
        return None, None
    if x is None or _reduced(maximum, aten.amax) is not x or example(top).ndim != example(x).ndim:
        return None, None
    return x, top


def _tests_for_infinity(test: Node, x: Node) -> bool:
    is_test = test.target is aten.eq.Scalar and test.args[1] == math.inf
    return is_test and _operands(test.args[0], aten.abs, 1) == (x,)


def _is_zero(node: Node) -> bool:
    return pointwise.is_constant(node) and node.args[-1] == 0


def _is_same_column(node: Node, column: Node, like: Node) -> bool:
    """Whether a node is that column in the shape of `like`, and so meets it without a broadcast."""
    is_same = nodes.unshaped(node) is nodes.unshaped(column)
    return is_same and nodes.same_shape(example(node).shape, example(like).shape)


def _is_unmasked(x: Node) -> bool:
    """Whether logits come from a product alone.

    One pass rounds their total at the size of their maximum. That is lost in a product's own
    rounding, but would show in a row that a mask fills with one vast number.
    """
    origins, pending = set(), {x}
    while pending:
        node = max(pending)
        pending.remove(node)
        if products.is_product(node) or not (operands := nodes.tensors_of(node)):
            origins.add(node)
        else:
            pending.update(operands)
    return len(origins) == 1


def _operands(node: Node | None, op: Any, count: int) -> tuple[Any, ...]:
    """The operands of such an op on tensors alone. For any other node each is None."""
    is_plain = node is not None and packet(node) is op and not node.kwargs
    if node is None or not is_plain or [*map(type, node.args)] != [Node] * count:
        return (None,) * count
    return tuple(node.args)


def _reduced(node: Node | None, op: Any) -> Node | None:
    """The operand of such a reduction, if that is of the last axis alone and changes no type."""
    if node is None or packet(node) is not op:
        return None
    arguments, x = nodes.arguments(node), node.args[0]
    axes = arguments.get("dim")
    axes = [*axes] if isinstance(axes, list | tuple) else [axes]
    is_last = example(x).ndim and axes in ([-1], [example(x).ndim - 1])
    return x if is_last and arguments.get("dtype") is None else None
