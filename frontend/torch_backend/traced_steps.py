"""Traces steps as one function, and asks the rules of sums and of cuts what its kernels will be."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch._inductor import config
from torch.utils._python_dispatch import _disable_current_modes

from gemmc.dialect.rules.cuts import cut
from gemmc.dialect.rules.graph import ARGUMENT, MATMUL, REDUCE, Dataflow
from gemmc.dialect.rules.one_kernel import is_one_kernel
from gemmc.dialect.rules.segments import Segment
from gemmc.frontend.errors import Site, in_python_terms
from gemmc.frontend.specialize.fusions import with_heads_fused, with_sums_folded
from gemmc.frontend.specialize.shape_inference import dataflow_of
from gemmc.frontend.torch_backend.aten import nodes, pointwise
from gemmc.frontend.torch_backend.aten.nodes import CAST, example, type_name
from gemmc.frontend.torch_backend.program import size_hint
from gemmc.frontend.torch_backend.steps import AtenStep, Input, Kind, inputs_of, walk
from gemmc.frontend.tracing.arguments import describe
from gemmc.frontend.tracing.graph import Graph, Value
from gemmc.frontend.tracing.trace import Placeholder, Trace
from gemmc.frontend.tracing.tracer import operand_of
from gemmc.runtime.arrays import ArrayView


class Kernel(NamedTuple):
    """The steps that a kernel is first to compute, and how much it holds."""

    steps: list[AtenStep]
    products: int
    inputs: int
    results: int
    reduces: bool

    def partial_sums(self) -> list[AtenStep]:
        """If it folds products into one, the steps that do not have them all yet."""
        terms = {step for step in self.steps if step.kind is Kind.PRODUCT}
        is_folded = len(terms) > self.products
        return [x for x in self.steps if is_folded and not terms <= {*walk([x], False)}]


def traced_as_eager(results: Sequence[AtenStep]) -> TracedSteps:
    """Rounds to 16 bits where that shows, or saves bytes. As under Inductor, the rest stay f32."""
    steps = set(walk(results))
    if config.emulate_precision_casts:
        return TracedSteps(results, steps)
    least = TracedSteps(results, rounded := _must_round(results))
    if not least.kernels[1:]:
        return least
    # The cuts are found in eager mode's types, but for casts that would keep a sum from folding.
    terms = (step for kernel in least.kernels for step in kernel.partial_sums())
    stored = TracedSteps(results, rounded | steps.difference(terms)).stored
    return least if stored <= rounded else TracedSteps(results, rounded | stored)


def _must_round(results: Sequence[AtenStep]) -> set[AtenStep]:
    """Later steps see the very value that is stored, which a backward pass may read."""
    steps = list(walk(results))
    operands = [x for step in steps if step.kind is Kind.PRODUCT for x in step.sources]
    totals = (step for step in steps if step.kind is Kind.REDUCTION)
    # A norm or a loss widens its input. That needs no more roundings than if it were stored.
    widenings = {
        step
        for step in walk(totals, past_products=False)
        if step.node.target is CAST and type_name(step.node) == "f32"
    }
    telling = {step for step in steps if pointwise.shows_rounding(step.node)}
    widened = [x for step in telling & widenings for x in step.sources]
    # The work on heads starts from the rounded product, since it may widen that.
    widened += [x for step in steps if step.kind is Kind.HEADS for x in step.sources]
    return {*results, *operands, *widened, *walk(telling - widenings, past_products=False)}


class TracedSteps:
    """The `graph` that gives some results from `inputs`, and its `kernels` in the call at hand."""

    def __init__(self, results: Sequence[AtenStep], rounded: Collection[AtenStep]) -> None:
        self.inputs = inputs_of(results)
        views = dict(enumerate(map(_view_of, self.inputs)))
        self._numbers: dict[AtenStep, int] = {}
        evaluate = functools.partial(self._evaluate, results, rounded)
        forms = [Placeholder(view.dtype, len(view.shape)) for view in views.values()]
        self.graph = Trace(evaluate, forms, ()).graph()

        # A rewrite hands each node's site on, so one that is a number says where a node came from.
        sites = tuple(Site("", number) for number in range(len(self.graph.nodes)))
        folded = with_sums_folded(replace(self.graph, sites=sites), views)
        folded = with_heads_fused(folded, views)
        origins = [site and site.line for site in folded.sites]
        segments = _segments(dataflow_of(folded, views))
        stored = {origins[number] for segment in segments for number in segment.outputs}
        self.stored = {step for step, number in self._numbers.items() if number in stored}

        self.kernels = [_kernel(folded, segment) for segment in segments]
        first = {origins[n]: at for at, each in [*enumerate(segments)][::-1] for n in each.nodes}
        homes: dict[AtenStep, int] = {}
        for step, number in self._numbers.items():
            homes[step] = first.get(number, max((homes[x] for x in step.sources), default=0))
            self.kernels[homes[step]].steps.append(step)

    def _evaluate(
        self, results: Sequence[AtenStep], rounded: Collection[AtenStep], *arguments: Any
    ) -> tuple[Any, ...]:
        traced: dict[AtenStep | Input, Any] = dict(zip(self.inputs, arguments, strict=True))
        for step in walk(results):
            value = step.rule({x: traced[each] for x, each in step.operands.items()}.__getitem__)
            traced[step] = value.astype(type_name(step.node)) if step in rounded else value
            recorded = operand_of(traced[step])
            self._numbers[step] = recorded.number if isinstance(recorded, Value) else -1
        return tuple(traced[step] for step in results)


def _view_of(read: Input) -> ArrayView:
    """At the sizes of the call that is being compiled. What is reshaped is dense."""
    tensor, shape = example(read.node), [*map(size_hint, read.shape)]
    with _disable_current_modes():
        meta = torch.empty(shape, dtype=read.dtype, device="meta")
        if nodes.same_shape(tensor.shape, read.shape):
            meta = meta.as_strided(shape, [*map(size_hint, tensor.stride())])
        view = describe("an input", meta, needs_data=False)
    assert isinstance(view, ArrayView)
    return view


def _segments(flow: Dataflow) -> Sequence[Segment]:
    numbers = range(len(flow.nodes))
    if is_one_kernel(flow):
        arguments = tuple(number for number in numbers if flow.nodes[number].op == ARGUMENT)
        return [Segment(arguments, tuple(numbers), tuple(set(flow.results)))]
    with in_python_terms(flow.nodes, [None] * len(numbers)):
        return cut(flow).segments


def _kernel(graph: Graph, segment: Segment) -> Kernel:
    ops = [graph.nodes[number].op for number in segment.nodes]
    results = sum(max(graph.results.count(number), 1) for number in segment.outputs)
    return Kernel([], ops.count(MATMUL), len(segment.inputs), results, REDUCE in ops)
