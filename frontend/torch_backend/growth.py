"""Finds all that could join a product or a pair of them in a kernel: a DAG of ATen's steps.

A model reshapes between a product and its activation, and a kernel cannot. So every step works in
a frame: the product's own shape, or that with half the columns after the split of a gate.
"""

from __future__ import annotations

import heapq
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch._inductor.lowering import fallbacks, lowerings
from torch.fx import Node

from gemmc.dialect.ir.casts import is_exact
from gemmc.dialect.rules.graph import depth_first
from gemmc.frontend.torch_backend import dequantized, nodes, pointwise, products
from gemmc.frontend.torch_backend.casts import HALF_TYPES
from gemmc.frontend.torch_backend.nodes import (
    CAST,
    Refusal,
    Rule,
    Shape,
    aten,
    equal,
    example,
    is_view,
    packet,
    same_shape,
    type_name,
)
from gemmc.frontend.torch_backend.products import is_product
from gemmc.runtime.dtypes import DTYPES, OPERAND, types_for

# An epilogue is unrolled, so a longer one is slow to compile and likely to spill.
_MAX_STEPS = 64
_MAX_DEPTH = 16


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


class Region:
    """The kernel will stand where the first seed does, and takes nothing past `fence`."""

    def __init__(self, seeds: Sequence[Node], fence: Node) -> None:
        self.seeds = seeds
        # Of the seeds and of what depends on them, in the graph's order and without reshapes.
        self.steps: dict[Node, AtenStep] = {}
        # The arguments of a reshape from the frame to each node's shape, if that is another.
        self.sizes: dict[Node, Sequence[Any] | None] = {}
        self.stops: dict[Node, str] = {}
        self._fence = fence
        self._side_inputs = SideInputs(seeds[0])
        for seed in seeds:
            self._add(self._product(seed), None)

    def grow(self, *, with_halves: bool) -> None:
        pending = sorted({user for seed in self.seeds for user in seed.users})
        seen = set(pending)
        while pending:
            node = heapq.heappop(pending)
            try:
                self._take(node, with_halves)
            except Refusal as refusal:
                if not works_on_memory(node) and not nodes.is_view(node):
                    self.stops[node] = str(refusal)
                continue
            for user in node.users.keys() - seen:
                seen.add(user)
                heapq.heappush(pending, user)

    def _add(self, step: AtenStep, sizes: Sequence[Any] | None) -> None:
        for read in inputs_of([step]):
            self._check_is_ready(read.node)
        self.steps[step.node], self.sizes[step.node] = step, sizes

    def _product(self, node: Node) -> AtenStep:
        rule = products.rule_for(node)
        operands: dict[Node, AtenStep | Input] = {x: Input(x) for x in nodes.tensors_of(node)}
        if addend := products.addend(node):
            operands[addend] = self._side_inputs.get(addend, node, is_half=False)
        lhs, rhs = products.factors(node)
        # The two products of a gate read their common operand through one argument.
        operands[lhs], operands[rhs] = _factor(products.factors(self.seeds[0])[0]), _factor(rhs)
        if (weight := dequantized.weight_of(node)) is None:
            return AtenStep(node, rule, operands)
        # A scaled value exists only inside the product, so it is no step of its own.
        del operands[rhs]
        operands |= {x: Input(x) for x in weight.tensors}

        def decoding(traced: Callable[[Node], Any]) -> Any:
            return rule(lambda x: weight.operand(traced) if x is rhs else traced(x))

        return AtenStep(node, decoding, operands)

    def _take(self, node: Node, with_halves: bool) -> None:
        if node >= self._fence:
            raise Refusal("a tensor is changed in place before it")
        if nodes.is_reshape(node) and node.args[0] in self.sizes:
            self.sizes[node] = node.args[1]
        elif len(self.steps) >= _MAX_STEPS:
            raise Refusal(f"the epilogue has {_MAX_STEPS} ops already")
        elif with_halves and products.is_split(node):
            self.sizes[node] = self.sizes[node.args[0]]
        elif with_halves and node.target in (operator.getitem, aten.slice.Tensor):
            self._take_half(node)
        else:
            self._take_pointwise(node)

    def _take_half(self, node: Node) -> None:
        whole, rule = products.half_of(node, example(self.seeds[0]).shape[-1])
        if whole not in self.sizes or self._step_of(whole).is_half:
            raise Refusal("it is no half of the product")
        sizes = self.sizes[whole]
        step = AtenStep(node, rule, {whole: self._step_of(whole)}, is_half=True)
        self._add(step, sizes and [*sizes[:-1], int(example(node).shape[-1])])

    def _take_pointwise(self, node: Node) -> None:
        rule = pointwise.rule_for(node, is_coarse=self._side_inputs.is_coarse)
        inside = [operand for operand in nodes.tensors_of(node) if operand in self.sizes]
        if not inside or not all(
            nodes.same_shape(example(x).shape, example(node).shape) for x in inside
        ):
            raise Refusal("it broadcasts the product")
        if not nodes.is_row_major(node):
            raise Refusal("its result is not row-major")
        if products.is_grouped(self.seeds[0]) and nodes.packet(node) is aten.where:
            raise Refusal("a kernel zeroes the rows past the last group, which it may fill")
        is_half = self._step_of(inside[0]).is_half
        operands = {
            x: self._step_of(x) if x in inside else self._side_inputs.get(x, node, is_half)
            for x in nodes.tensors_of(node)
        }
        self._add(AtenStep(node, rule, operands, is_half), self.sizes[inside[0]])

    def _step_of(self, node: Node) -> AtenStep:
        return self.steps[nodes.unshaped(node)]

    def _check_is_ready(self, node: Node) -> None:
        """An input must be there before the first seed, or be free to move there."""
        pending, seen = [node], set()
        while pending:
            node = pending.pop()
            if node < self.seeds[0] or node in seen:
                continue
            if node in self.seeds:
                raise Refusal("an operand needs the whole product first")
            if products.is_product(node) or not nodes.is_pure(node):
                raise Refusal(f"an operand comes from a later {nodes.op_name(node)}")
            seen.add(node)
            pending += node.all_input_nodes


def _factor(node: Node) -> AtenStep | Input:
    """Looks through a cast that loses nothing, so that an int8 weight is read as it is stored."""
    is_transpose = node.target is aten.permute.default and list(node.args[1]) == [1, 0]
    if is_transpose and isinstance(inner := _factor(node.args[0]), AtenStep):
        return AtenStep(node, lambda traced: traced(node.args[0]).mT, {node.args[0]: inner})
    if node.target is CAST and type_name(source := node.args[0]) in types_for(OPERAND):
        dtype = type_name(node)
        if is_exact(DTYPES[type_name(source)], DTYPES[dtype]):
            return AtenStep(
                node, lambda traced: traced(source).astype(dtype), {source: Input(source)}
            )
    return Input(node)


class SideInputs:
    """The operands of an epilogue that do not come from the product.

    A kernel may read one, or compute it from what it is made of. The backward of GELU multiplies by
    a derivative in f32 that Inductor would never store; computing it reads only the saved input.
    """

    def __init__(self, product: Node) -> None:
        self._product = example(product)
        self.is_coarse = nodes.type_name(product) in HALF_TYPES
        self._known: dict[Input, AtenStep | Input] = {}

    def get(self, operand: Node, user: Node, is_half: bool, depth: int = 0) -> AtenStep | Input:
        while operand.target is aten.expand.default:
            operand = operand.args[0]
        frame = frame_of(self._product.shape, is_half)
        tensor, shape = example(operand), example(user).shape
        spans = spanned_axes(tensor.shape, shape, frame)
        if spans is None:
            raise Refusal(
                f"an operand of shape {list(tensor.shape)} is neither a vector nor a matrix once "
                f"{list(shape)} is folded to {list(frame)}"
            )
        read = Input(nodes.unshaped(operand), spans, is_half)
        if read not in self._known:
            self._known[read] = self._computed(read, depth) or self._read(read, operand, user)
        return self._known[read]

    def _read(self, read: Input, operand: Node, user: Node) -> Input:
        if example(operand).device != self._product.device:
            raise Refusal(f"an operand is on {example(operand).device}")
        if nodes.is_row_major(read.node) or sum(read.spans or ()) < 2:
            return read
        if nodes.same_shape(example(user).shape, frame_of(self._product.shape, read.is_half)):
            return read._replace(node=operand)
        raise Refusal("an operand would have to be copied to fold its axes")

    def _computed(self, read: Input, depth: int) -> AtenStep | None:
        """An input's step; None if reading is no dearer. Elements would redo a vector's work."""
        node = read.node
        if not pointwise.is_constant(node):
            is_whole = all(read.spans or ())
            if depth == _MAX_DEPTH or is_in_memory(node) or not (is_whole or node.target is CAST):
                return None
        with suppress(Refusal):
            rule = pointwise.rule_for(node, is_coarse=self.is_coarse)
            operands = {
                operand: self._operand(operand, read, depth + 1)
                for operand in nodes.tensors_of(node)
            }
            step = AtenStep(node, rule, operands, read.is_half)
            if sum(map(traffic, inputs_of([step]))) <= traffic(read):
                return step
        return None

    def _operand(self, operand: Node, user: Input, depth: int) -> AtenStep | Input:
        if all(user.spans or ()):
            return self.get(operand, user.node, user.is_half, depth)
        return self._read(user._replace(node=operand), operand, user.node)


def traffic(read: Input) -> int:
    """The bytes moved for each element of the frame: a read, and a write if there was none."""
    if not all(read.spans or ()):
        return 0
    return int(example(read.node).element_size()) * (1 if is_in_memory(read.node) else 2)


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
