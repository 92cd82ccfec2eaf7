"""Turns a graph, its labels and its layout into a `Problem`: the products, then the epilogue."""

from __future__ import annotations

import re

from gemmc.dialect.plan.workload import K, swap_last_two
from gemmc.dialect.rules.axes import Use
from gemmc.dialect.rules.graph import ARGUMENT, CONVERT, GROUPED_MATMUL, MATMUL, SCALE
from gemmc.frontend.specialize.axis_folding import Layout
from gemmc.frontend.specialize.axis_labelling import Labelling
from gemmc.frontend.specialize.binding import Binding
from gemmc.frontend.specialize.epilogue_builder import EpilogueBuilder
from gemmc.frontend.specialize.operand_placement import has_ragged_parts
from gemmc.frontend.specialize.problem import Built, Problem, ProblemSteps, stored_type
from gemmc.frontend.tracing.graph import Graph


def build_problem(
    name: str, graph: Graph, labelling: Labelling, layout: Layout, binding: Binding
) -> Problem:
    steps = ProblemSteps(graph.sites[graph.product])
    for index, (_, dtype, placement) in enumerate(binding.sources):
        steps.add(ARGUMENT, stored_type(dtype), placement.dims if placement else None, detail=index)
    parameters = {
        use: Built(number, layout.arguments[use].dims if use in layout.arguments else None)
        for use, number in binding.parameter_of.items()
    }
    epilogue = EpilogueBuilder(graph, labelling, layout, steps, parameters)
    products = _ProductBuilder(graph, labelling, steps, parameters, epilogue)
    results = epilogue.build(
        {use: products.build(use, layout.result_dims) for use in labelling.computed_products}
    )
    placements = (*(source.placement for source in binding.sources), *layout.results)
    interleaved = {
        graph.nodes[node.operands[0]].detail
        for node in graph.nodes
        if node.packing and node.packing.interleaved
    }
    return Problem(
        _symbol(name),
        tuple(steps.steps),
        tuple(result.step for result in results),
        tuple(placement.align if placement else None for placement in placements),
        tuple(
            (position, placement.dims.index(K))
            for position, placement in enumerate(placements)
            if placement and placement.packed_axis is not None
        ),
        tuple(i for i, source in enumerate(binding.sources) if source.position in interleaved),
        binding.depth,
        has_ragged_parts(labelling),
        tuple(parameter.name for parameter in binding.signature.arguments),
        tuple(steps.sites),
    )


def _symbol(name: str) -> str:
    """A name that PTX accepts."""
    symbol = re.sub(r"[^A-Za-z0-9_]", "", name).lstrip("_0123456789")
    return symbol or "kernel"


class _ProductBuilder:
    def __init__(
        self,
        graph: Graph,
        labelling: Labelling,
        steps: ProblemSteps,
        parameters: dict[Use, Built],
        epilogue: EpilogueBuilder,
    ) -> None:
        self._graph = graph
        self._labelling = labelling
        self._steps = steps
        self._parameters = parameters
        self._epilogue = epilogue

    def build(self, product: Use, dims: tuple[str, ...]) -> Built:
        lhs, rhs, *ends = self._labelling.uses[product]
        operands = [self._operand(lhs, depth_axis=-1), self._operand(rhs, depth_axis=-2)]
        operands += [self._parameters[use] for use in ends]
        self._steps.site = self._graph.sites[product.node]
        dtype = self._graph.nodes[product.node].dtype
        options = {name: value for name, value in self._graph.options._asdict().items() if value}
        return self._steps.add(
            GROUPED_MATMUL if ends else MATMUL, dtype, dims, *operands, **options
        )

    def _operand(self, use: Use, depth_axis: int) -> Built:
        value = self._oriented(use, depth_axis)
        for link in reversed(list(self._labelling.chain(use))):
            node = self._graph.nodes[link.node]
            if node.op == CONVERT:
                value = self._steps.add(CONVERT, node.dtype, value.dims, value)
            elif node.op == SCALE:
                value = self._scale(link, value, depth_axis)
        return value

    def _scale(self, use: Use, source: Built, depth_axis: int) -> Built:
        """`source` is in the product's orientation, which the user's scale may not have been."""
        factors = [
            self._oriented(factor, depth_axis) if factor.labels else self._epilogue.scalar(factor)
            for factor in self._labelling.uses[use][1:]
        ]
        block = self._graph.nodes[use.node].block
        block = block if use.labels[depth_axis].axis == K else swap_last_two(block)
        self._steps.site = self._graph.sites[use.node] or self._graph.sites[self._graph.product]
        return self._steps.add(SCALE, "f32", source.dims, source, *factors, block=block)

    def _oriented(self, use: Use, depth_axis: int) -> Built:
        """The argument behind a use, with K as its `depth_axis`."""
        value = self._parameters[self._labelling.argument_behind(use)]
        return value if (value.dims or ())[depth_axis] == K else self._steps.transpose(value)
