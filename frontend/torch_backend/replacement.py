"""Checks the function of the chosen steps, and puts its call in their place."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch._inductor import config
from torch.fx import Node, map_arg

from gemmc.dialect.hardware.targets import DEFAULT_TARGET
from gemmc.dialect.ir.limits import MAX_ARGUMENTS, MAX_RESULTS
from gemmc.dialect.rules.graph import depth_first
from gemmc.frontend.torch_backend import op
from gemmc.frontend.torch_backend.aten import nodes, products
from gemmc.frontend.torch_backend.aten.nodes import Refusal, Shape, aten, example
from gemmc.frontend.torch_backend.growth import Region
from gemmc.frontend.torch_backend.program import TENSOR, TracedProgram
from gemmc.frontend.torch_backend.steps import AtenStep, Input, Kind, inputs_of
from gemmc.frontend.torch_backend.traced_steps import TracedSteps, traced_as_eager
from gemmc.frontend.tracing.graph import Graph
from gemmc.runtime.errors import Error

# Of one product's kernel. With more it would spill, or have tiles of an awkward width.
_MAX_RESULTS, _MAX_INPUTS, _MAX_PRODUCTS = 4, 16, 2


class ProductKernel(NamedTuple):
    """The steps of a product's kernel, and those of the sweeps just before it."""

    prologue: list[AtenStep]
    steps: list[AtenStep]
    results: int


class Replacement:
    """A call that can replace some steps. Making one changes nothing, and may raise a `Refusal`.

    The region's other live steps are `left` to Inductor.
    """

    def __init__(
        self, region: Region, steps: Sequence[AtenStep], left: Collection[AtenStep]
    ) -> None:
        self.region, self.steps, self.left = region, steps, left
        read_later = {source for step in left for source in step.sources}
        self._results = [x for x in steps if x in read_later or region.is_used_outside(x)]
        self._seed, self._inputs = region.seed, inputs_of(self._results)
        is_several = len(region.products) > 1
        if is_several and (self._results[MAX_RESULTS:] or self._inputs[MAX_ARGUMENTS:]):
            raise Refusal("the call would have too many inputs or results")
        try:
            traced = traced_as_eager(self._results)
            self.kernels = self._kernels_of(traced)
            self._text = self._checked(traced.graph)
        except Error as error:
            raise Refusal(str(error)) from None

    def apply(self) -> None:
        graph = self._seed.graph
        with graph.inserting_before(self._seed):
            tensors = [self._argument(read) for read in self._inputs]
            call = self._call(op.RUN, self._text, tensors)
            results = [self._call(operator.getitem, call, i) for i in range(len(self._results))]
        for step, result in zip(self._results, results, strict=True):
            # The sizes may be computed after the seed, but not after this node.
            with graph.inserting_before(step.node):
                step.node.replace_all_uses_with(self._shaped_like(result, step))
        nodes.erase_unused(self.region.members | self.region.on_heads)
        if products.target_of(self._seed):
            op.compile_ahead(op.load(self._text)[1], map_arg(tensors, example))

    def _kernels_of(self, traced: TracedSteps) -> list[ProductKernel]:
        """Refuses a sweep that Inductor would not have launched, and a kernel that is too large."""
        kernels: list[ProductKernel] = []
        prologue: list[AtenStep] = []
        for steps, count, inputs, results, reduces in traced.kernels:
            own = sorted(filter(self.region.holds, steps), key=lambda step: step.node)
            multiplies = any(step.kind is Kind.PRODUCT for step in own)
            if own and not count and not reduces:
                raise Refusal("it would take a launch of its own")
            if count > _MAX_PRODUCTS or results > _MAX_RESULTS or inputs > _MAX_INPUTS:
                raise Refusal(
                    f"the kernel would have over {_MAX_INPUTS} inputs or {_MAX_RESULTS} results"
                )
            if multiplies:
                kernels.append(ProductKernel(prologue, own, results))
            prologue = [] if multiplies else prologue + own
        if prologue:
            raise Refusal("it would take a launch of its own")
        return kernels

    def _checked(self, graph: Graph) -> str:
        """The program's text. An error at its first call would come too late."""
        tensors = [(read.dtype, read.shape) for read in self._inputs]
        options = {"tune": True} if config.max_autotune or config.max_autotune_gemm else {}
        text = str(TracedProgram(nodes.op_name(self._seed), TENSOR * len(tensors), graph, options))
        program, function = op.load(text)
        program.result_shapes([shape for _, shape in tensors])
        op.check(function, tensors, products.target_of(self._seed) or DEFAULT_TARGET)
        return text

    def _argument(self, read: Input) -> Node:
        _move_before(node := read.node, self._seed)
        if read.of:
            node = self._bounded(node, read.of)
        if read.stretched:
            return self._stretched(node, *(x.shape for x in read.stretched), read.shape)
        if not nodes.same_shape(example(node).shape, read.shape):
            node = self._call(aten.reshape.default, node, [*map(self._size, read.shape)])
        if read.dtype != example(node).dtype:
            node = self._call(aten.view.dtype, node, read.dtype)
        return node

    def _stretched(self, table: Node, *shapes: Shape) -> Node:
        """It takes a copy, which all the layers that read the table share."""
        targets = aten.reshape.default, aten.expand.default, aten.reshape.default
        for target, shape in zip(targets, shapes, strict=True):
            earlier = (x for x in table.users if x.target is target and x < self._seed)
            found = next((x for x in earlier if nodes.same_shape(example(x).shape, shape)), None)
            table = found or self._call(target, table, [*map(self._size, shape)])
        return table

    def _bounded(self, index: Node, user: Node) -> Node:
        """What the user's op picks from 0, 1, 2 and so on. So Inductor still checks each index."""
        is_gather = user.target is aten.gather.default
        count = self._size(example(user.args[0]).shape[-1 if is_gather else 0])
        options = {"start": 0, "step": 1, "requires_grad": False}
        options |= {"dtype": example(index).dtype, "device": example(index).device}
        every = self._call(torch.ops.prims.iota.default, count, **options)
        flat = self._call(aten.reshape.default, index, [-1])
        return self._call(user.target, every, *((0, flat) if is_gather else ([flat],)))

    def _size(self, extent: Any) -> int | Node:
        """A symbolic extent of a frame is a factor's, a reshape's or the number of groups."""
        if isinstance(extent, int):
            return extent
        sources = [products.factors(self._seed)[0], products.ends_of(self._seed)]
        sources += [products.factors(step.node)[1] for step in self.region.products]
        if (found := next(_axes_of(extent, filter(None, sources)), None)) is None:
            number = next(x for x in self._numbers() if nodes.equal(example(x), extent))
            _move_before(number, self._seed)
            return number
        _move_before(found[0], self._seed)
        return self._call(aten.sym_size.int, *found)

    def _numbers(self) -> list[Node]:
        """The symbolic sizes that the region's nodes are given."""
        given = {x for member in self.region.members for x in member.all_input_nodes}
        return sorted(x for x in given if isinstance(x.meta.get("val"), torch.SymInt))

    def _shaped_like(self, result: Node, step: AtenStep) -> Node:
        """A symbolic extent is the result's own, or one that a reshape on the way was given."""
        shape, order = example(step.node).shape, step.order
        if order:
            shape = [shape[order.index(axis)] for axis in range(len(shape))]
        numbers = [x for x in self._numbers() if x < step.node]

        def size(extent: Any) -> int | Node:
            if isinstance(extent, int):
                return extent
            if own := next(_axes_of(extent, [result]), None):
                return self._call(aten.sym_size.int, *own)
            return next((x for x in numbers if nodes.equal(example(x), extent)), -1)

        if not nodes.same_shape(example(result).shape, shape):
            result = self._call(aten.reshape.default, result, [*map(size, shape)])
        return self._call(aten.permute.default, result, order) if order else result

    def _call(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        return nodes.insert_call(self._seed, target, *args, **kwargs)


def _axes_of(extent: Any, tensors: Iterable[Node]) -> Iterator[tuple[Node, int]]:
    """Each tensor and axis that has this extent."""
    for tensor in tensors:
        shape = example(tensor).shape
        yield from ((tensor, axis) for axis, own in enumerate(shape) if nodes.equal(own, extent))


def _move_before(node: Node, anchor: Node) -> None:
    needed = depth_first([node], lambda x: x.all_input_nodes if x > anchor else [])
    for late in sorted(x for x in needed if x > anchor):
        anchor.prepend(late)
