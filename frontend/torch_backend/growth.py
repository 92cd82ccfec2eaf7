"""Finds all that could join a product in one call: a DAG of steps, with further products.

It only translates. Where the kernels of a call begin and end is for `dialect/rules/cuts.py` to say.
"""

from __future__ import annotations

import heapq
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from torch.fx import Node

from gemmc.frontend.torch_backend import heads
from gemmc.frontend.torch_backend.aten import dequantized, nodes, pointwise, products, reductions
from gemmc.frontend.torch_backend.aten.casts import HALF_TYPES
from gemmc.frontend.torch_backend.aten.nodes import Refusal, Shape, aten, example, type_name
from gemmc.frontend.torch_backend.aten.tails import tail_of
from gemmc.frontend.torch_backend.program import size_hint
from gemmc.frontend.torch_backend.side_inputs import Reader, SideInputs
from gemmc.frontend.torch_backend.steps import (
    AtenStep,
    Frame,
    Input,
    Kind,
    inputs_of,
    is_staged,
    spanned_axes,
    walk,
    works_on_memory,
)
from gemmc.passes.planning.sweeps import LONGEST_ROW

# An epilogue is unrolled, so a longer one is slow to compile and likely to spill.
_MAX_STEPS = 64
# From so many rows on, an input of a large product's epilogue costs more than a launch does.
_MANY_ROWS = 512


class Region:
    """The call will stand where the first of the `candidates` does, and takes nothing past `fence`.

    It takes those products in their order, and ends at the first that it cannot. A later one would
    move far, and hold its result's memory meanwhile. `barred` has reasons to leave some nodes.
    """

    def __init__(self, candidates: Sequence[Node], fence: Node, barred: Mapping[Node, str]) -> None:
        self.seed = seed = candidates[0]
        self.products: list[AtenStep] = []
        # Of the products and of what depends on them, in the graph's order.
        self.steps: dict[Node, AtenStep] = {}
        # Those nodes, and the reshapes and tuples between them.
        self.members: set[Node] = set()
        self.stops: dict[Node, str] = {}
        # Products whose epilogue would do better in a call of their own. One ends the growth.
        self.better_apart: list[Node] = []
        self._candidates, self._fence, self._barred = candidates, fence, barred
        self._rows, self._ends = example(seed).shape[:-1], products.ends_of(seed)
        # The nodes of the work on heads. Each has a step for all, and nothing may follow it.
        self.on_heads: set[Node] = set()
        self._frames: list[Frame] = []
        self._side_inputs = SideInputs(example(seed).device)
        self._is_coarse = False
        self._epilogue_length = 0
        self._take_product(seed)

    def grow(self) -> None:
        pending: list[Node] = []
        seen: set[Node] = set()

        def queue_after(node: Node) -> None:
            following = self._candidates[len(self.products) :][:1]
            for user in {*node.users, *following} - seen:
                seen.add(user)
                heapq.heappush(pending, user)

        queue_after(self.seed)
        while pending and not self.better_apart:
            if (node := heapq.heappop(pending)) in self.on_heads:
                continue
            try:
                self._take(node)
            except Refusal as refusal:
                if not works_on_memory(node) and not nodes.is_view(node):
                    self.stops[node] = str(refusal)
            else:
                queue_after(node)

    def holds(self, value: AtenStep | Input) -> bool:
        """Whether it is one of the region's steps, and no side input."""
        return self.steps.get(value.node) is value

    def side_inputs_of(self, step: AtenStep) -> list[Input]:
        return inputs_of(x for x in step.operands.values() if not self.holds(x))

    def is_used_outside(self, step: AtenStep) -> bool:
        users = nodes.users_of(step.node)
        return any(user not in self.steps and user not in self.on_heads for user in users)

    def live_steps(self) -> list[AtenStep]:
        """All but those that a later step's rule goes round, as a logsumexp's does."""
        live = set(walk([*self.products, *filter(self.is_used_outside, self.steps.values())]))
        return [step for step in self.steps.values() if step in live]

    def _take(self, node: Node) -> None:
        if node >= self._fence:
            raise Refusal("a tensor is changed in place before it")
        if node in self._barred:
            raise Refusal(self._barred[node])
        if products.is_product(node):
            self._check_may_join(node)
            self._take_product(node)
        elif (nodes.is_reshape(node) or nodes.is_tuple(node)) and node.args[0] in self.members:
            self.members.add(node)
            with suppress(Refusal):
                self._take_heads(node)
        elif self._epilogue_length >= _MAX_STEPS:
            raise Refusal(f"the epilogue has {_MAX_STEPS} ops already")
        elif (reduction := reductions.match(node)) and self._has_rows_of(reduction.source):
            self._take_reduction(node, reduction)
        elif node.target is aten.slice.Tensor or _is_part(node):
            self._take_half(node)
        else:
            self._take_pointwise(node)

    def _add(self, step: AtenStep) -> None:
        self._check_is_ready(step)
        self.steps[step.node] = step
        self.members.add(step.node)
        self._epilogue_length += 1

    def _take_product(self, node: Node) -> None:
        rule, frame = products.rule_for(node), self._frame(example(node).shape[-1])
        is_coarse = self._is_coarse or type_name(node) in HALF_TYPES
        operands: dict[Node, AtenStep | Input] = {x: Input(x) for x in nodes.tensors_of(node)}
        if (addend := products.addend(node)) and addend not in self.members:
            operands[addend] = self._side_inputs.get(addend, node, Reader(frame, is_coarse))
        lhs, rhs = products.factors(node)
        operands[rhs], operands[lhs] = _factor(rhs), self._left_factor(lhs)
        operands |= {x: self._step_of(x) for x in operands if x in self.members}
        step = AtenStep(node, rule, operands, frame, Kind.PRODUCT)
        if weight := dequantized.weight_of(node):
            # A scaled value exists only inside the product, so it is no step of its own.
            del operands[rhs]
            operands |= {x: Input(x) for x in weight.tensors}

            def decoding(traced: Callable[[Node], Any]) -> Any:
                return rule(lambda x: weight.operand(traced) if x is rhs else traced(x))

            step.rule = decoding
        elif products.is_gram(node) and self.members.isdisjoint((lhs, rhs)):
            # The compiler finds a symmetric product only if both factors are one argument.
            del operands[rhs]
            step.rule = lambda traced: rule(lambda x: traced(lhs).mT if x is rhs else traced(x))
        self._add(step)
        self.products.append(step)
        self._is_coarse, self._epilogue_length = is_coarse, 1

    def _left_factor(self, node: Node) -> AtenStep | Input:
        """Products of one input read it through one argument, so that they can share a launch."""
        source = _unwidened(node)
        if example(node).ndim != 2 or len(self._rows) != 1 or not nodes.is_row_major(source):
            return _factor(node)
        earlier = (_unwidened(products.factors(x.node)[0]) for x in self.products)
        source = next((x for x in earlier if nodes.same_value(x, source)), source)
        read = Input(source, frame := self._frame(example(node).shape[-1]), (True, True))
        return read if type_name(source) == type_name(node) else _widened(node, read, frame)

    def _check_may_join(self, node: Node) -> None:
        """A product joins if it takes what the region computes, or shares its left factor."""
        lhs, rhs = products.factors(node)
        is_next = node in self._candidates[len(self.products) :][:1]
        is_alike = products.ends_of(node) is self._ends and example(node).ndim == 2
        if not is_next or not is_alike or not nodes.same_shape(example(node).shape[:1], self._rows):
            raise Refusal("it does not follow the region's products, or has other rows")
        computed = [x for x in nodes.tensors_of(node) if x in self.members]
        if not computed:
            shared = (_unwidened(products.factors(x.node)[0]) for x in self.products)
            if not any(nodes.same_value(_unwidened(lhs), x) for x in shared):
                raise Refusal("it shares nothing with the region")
        elif self._ends or rhs in computed or not all(map(self._is_in_frame, computed)):
            raise Refusal("it takes groups, or a reshaped value, from the region")
        for step in walk(map(self._step_of, computed), past_products=False):
            self._check_suits_sweep(step)

    def _check_suits_sweep(self, step: AtenStep) -> None:
        """Inductor does a norm in one launch, so a sweep must."""
        widths = [x.frame.width for x in step.sources if step.kind in (Kind.REDUCTION, Kind.SPREAD)]
        if not all(nodes.at_most(width, LONGEST_ROW) for width in widths):
            raise Refusal("a sweep may not hold a whole row")
        if step.is_swept and any(map(is_staged, self.side_inputs_of(step))):
            raise Refusal("an operand would take a launch of its own")

    def _take_reduction(self, node: Node, reduction: reductions.Reduction) -> None:
        source, frame = self._step_of(reduction.source), self._frame(1)
        if self._ends or not self.members.issuperset(reduction.totals):
            raise Refusal("it reduces a product of groups, or needs a total that is left")
        operands: dict[Node, AtenStep | Input] = {
            x: self._step_of(x) for x in (reduction.source, *reduction.totals)
        }
        if index := reduction.indices:
            operands[index] = Input(index, frame, (True,) * len(frame.shape), of=node)
        kind = Kind.SPREAD if reduction.name == "var" else Kind.REDUCTION
        step = AtenStep(node, reduction.rule, operands, frame, kind, source.is_swept)
        step.idiom = reduction.name
        self._add(step)

    def _take_half(self, node: Node) -> None:
        whole, rule = products.half_of(node)
        if not self._has_rows_of(whole):
            raise Refusal("it is no half of the product")
        source, frame = self._step_of(whole), self._frame(example(node).shape[-1])
        self._add(
            AtenStep(node, rule, {whole: source}, frame, Kind.HALF, source.is_swept, source.tail)
        )

    def _take_heads(self, reshape: Node) -> None:
        if self._ends or len(self._rows) != 1 or not nodes.is_reshape(reshape):
            return
        source = self._step_of(reshape)
        work = heads.work_after(reshape, source.frame.width)
        if not work or source.is_swept or work.last >= self._fence or len(work.ops) > _MAX_STEPS:
            return
        if reason := self._barred.get(work.last):
            self.stops[next(iter(reshape.users))] = reason
            return
        operands: dict[Node, AtenStep | Input] = {source.node: source}
        for table, shape in work.tables():
            read = self._table(table, shape, reshape)
            if operands.setdefault(table, read) != read:
                raise Refusal("an operand meets the rows in two ways")
        step = AtenStep(work.last, work.rule, operands, source.frame, Kind.HEADS, idiom="heads")
        step.order = heads.order_of(example(reshape).ndim, work.axis)
        if _obstacle([read.node for read in self.side_inputs_of(step)], self.seed) is None:
            self.steps[step.node] = step
            self.on_heads.update(work.ops)

    def _table(self, node: Node, shape: Shape, reshape: Node) -> Input:
        """An operand that all the heads share. Its `shape` has no axis for them."""
        (*own, run), rows = shape, example(reshape).shape[:-2]
        has_rows = not all(nodes.equal(extent, 1) for extent in own)
        read = Input(
            nodes.unshaped(node), self._shaped(*self._rows, 1, run), (has_rows, False, True)
        )
        if is_staged(read) or example(node).device != example(self.seed).device:
            raise Refusal("an operand would take a launch of its own")
        if not has_rows or nodes.same_shape(own, rows):
            return read
        return read._replace(stretched=(self._shaped(*shape), self._shaped(*rows, run)))

    def _take_pointwise(self, node: Node) -> None:
        rule, shape = pointwise.rule_for(node, is_coarse=self._is_coarse), example(node).shape
        inside = {x: self._step_of(x) for x in nodes.tensors_of(node) if x in self.members}
        whole = [step for x, step in inside.items() if nodes.same_shape(example(x).shape, shape)]
        totals = [x for x, step in inside.items() if not nodes.same_shape(example(x).shape, shape)]
        if not whole or not all(self._is_column(x, node, whole[0].frame) for x in totals):
            raise Refusal("it broadcasts the product")
        if totals and _latest_product(inside[x] for x in totals) < _latest_product(whole):
            self.better_apart.append(_latest_product(whole))
            raise Refusal("it spreads an earlier product's column")
        if adapter := self._adapter_to_leave(whole):
            self.better_apart.append(adapter)
        if not nodes.is_row_major(node):
            raise Refusal("its result is not row-major")
        is_swept = bool(totals) or all(step.is_swept for step in whole)
        reader = Reader(whole[0].frame, self._is_coarse, is_swept)
        operands = {
            x: inside.get(x) or self._side_inputs.get(x, node, reader)
            for x in nodes.tensors_of(node)
        }
        kind = Kind.SPREAD if totals else Kind.POINTWISE
        step = AtenStep(node, rule, operands, reader.frame, kind, is_swept)
        if self._ends:
            step.tail = tail_of(node, {x: source.tail for x, source in inside.items()})
        self._add(step)

    def _adapter_to_leave(self, terms: Sequence[AtenStep]) -> Node | None:
        """An adapter's second product, if that had better add its layer's result than be stored.

        In one call the layer goes last. That saves launches, and all bytes only if the two fold.
        """
        if not terms[1:] or size_hint(self._rows[-1]) < _MANY_ROWS:
            return None
        layer, *_, adapter = sorted(_latest_product([term]) for term in terms)
        chain = [x.node for x in walk([self.steps[adapter]]) if x.kind is Kind.PRODUCT]
        is_beside = layer not in chain and any(layer < x < adapter for x in chain)
        types = {type_name(x) for each in (layer, adapter) for x in products.factors(each)}
        return adapter if is_beside and types != {"bf16"} else None

    def _frame(self, width: Any) -> Frame:
        return self._shaped(*self._rows, width)

    def _shaped(self, *shape: Any) -> Frame:
        if not any(nodes.same_shape(frame.shape, shape) for frame in self._frames):
            self._frames.append(Frame(shape))
        return next(frame for frame in self._frames if nodes.same_shape(frame.shape, shape))

    def _step_of(self, node: Node) -> AtenStep:
        return self.steps[nodes.unshaped(node)]

    def _is_in_frame(self, node: Node) -> bool:
        return nodes.same_shape(example(node).shape, self._step_of(node).frame.shape)

    def _has_rows_of(self, node: Node) -> bool:
        """Whether a node is the region's, and its last axis is its frame's, of several columns."""
        if node not in self.members or not example(node).ndim:
            return False
        width = self._step_of(node).frame.width
        is_short = nodes.equal(width, 0) or nodes.equal(width, 1)
        return nodes.equal(example(node).shape[-1], width) and not is_short

    def _is_column(self, operand: Node, user: Node, frame: Frame) -> bool:
        """Whether an operand has one element for each row of its user's frame, in their order."""
        spans = spanned_axes(example(operand).shape, example(user).shape, frame.shape)
        return bool(spans and not spans[-1] and nodes.equal(self._step_of(operand).frame.width, 1))

    def _check_is_ready(self, step: AtenStep) -> None:
        """An input must be there before the seed, or be free to move there."""
        inputs = [read.node for read in self.side_inputs_of(step)]
        if (obstacle := _obstacle(inputs, self.seed)) is None:
            return
        latest = _latest_product([step])
        if step.kind is not Kind.PRODUCT and not _obstacle(inputs, latest):
            self.better_apart.append(latest)
        if obstacle in self.members:
            raise Refusal("an operand needs the whole product first")
        raise Refusal(f"an operand comes from a later {nodes.op_name(obstacle)}")


def _obstacle(inputs: Sequence[Node], anchor: Node) -> Node | None:
    """What keeps these nodes from moving before the anchor."""
    pending, seen = [*inputs], set()
    while pending:
        node = pending.pop()
        if node < anchor or node in seen:
            continue
        if products.is_product(node) or not nodes.is_pure(node):
            return node
        seen.add(node)
        pending += node.all_input_nodes
    return None


def _latest_product(steps: Iterable[AtenStep]) -> Node:
    return max(x.node for x in walk(steps, past_products=False) if x.kind is Kind.PRODUCT)


def _is_part(node: Node) -> bool:
    return node.target is operator.getitem and node.args[0].target in nodes.SPLITS


def _unwidened(node: Node) -> Node:
    node = nodes.unshaped(node)
    return nodes.unshaped(node.args[0]) if products.is_widening(node) else node


def _factor(node: Node) -> AtenStep | Input:
    """Looks through a cast that loses nothing, so that an int8 weight is read as it is stored."""
    source, frame = node.args and node.args[0], Frame(example(node).shape)
    is_transpose = node.target is aten.permute.default and list(node.args[1]) == [1, 0]
    if is_transpose and isinstance(inner := _factor(source), AtenStep):
        return AtenStep(node, lambda traced: traced(source).mT, {source: inner}, frame)
    return _widened(node, Input(source), frame) if products.is_widening(node) else Input(node)


def _widened(node: Node, read: Input, frame: Frame) -> AtenStep:
    dtype = type_name(node)
    return AtenStep(node, lambda traced: traced(read.node).astype(dtype), {read.node: read}, frame)
