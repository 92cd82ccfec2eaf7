"""Everything that follows from a graph and the arguments' shapes and strides."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from gemmc.dialect.plan.workload import M, Sizes
from gemmc.frontend.errors import error_here
from gemmc.frontend.specialize.axis_folding import choose_layout
from gemmc.frontend.specialize.axis_labelling import label_axes
from gemmc.frontend.specialize.binding import Binding, bind_parameters
from gemmc.frontend.specialize.problem import Problem, with_exact_sums
from gemmc.frontend.specialize.problem_builder import build_problem
from gemmc.frontend.specialize.shape_inference import Shape
from gemmc.frontend.tracing.arguments import Argument
from gemmc.frontend.tracing.graph import Graph
from gemmc.frontend.tracing.guards import assumptions
from gemmc.runtime.arrays import ArrayView
from gemmc.runtime.format.description import Assumption


@dataclass(frozen=True)
class Specialization:
    """One kernel for a call. A bundle has its sweeps as `members`, and the first one's sizes."""

    problem: Problem
    binding: Binding
    sizes: Sizes
    split_axes: frozenset[str]
    guard: tuple[Assumption, ...]
    members: tuple[Specialization, ...] = ()

    @property
    def rows(self) -> tuple[str, ...]:
        """The signature's extents that steer the choice of kernel only by their product's class."""
        extents = self.binding.row_extents()
        # Where the parts of a split start decides the kernel too.
        is_free = M not in self.split_axes and math.prod(extents.values()) == self.sizes.m
        return tuple(extents) if is_free else ()


def specialize(
    name: str,
    graph: Graph,
    names: Sequence[str],
    arguments: Sequence[Argument],
    outs: Sequence[ArrayView] | None,
) -> Specialization:
    views = {i: view for i, view in enumerate(arguments) if isinstance(view, ArrayView)}
    labelling = label_axes(graph, views)
    if outs is not None:
        check_outs(outs, [(graph.nodes[r].dtype, labelling.shapes[r]) for r in graph.results])
    layout = choose_layout(labelling, outs)
    binding = bind_parameters(labelling, layout, names, arguments)
    sizes = layout.sizes(labelling.extents)
    problem = with_exact_sums(build_problem(name, labelling, layout, binding), sizes.k)
    needed = map(labelling.node, labelling.uses)
    guard = assumptions(needed, [source.position for source in binding.sources])
    return Specialization(problem, binding, sizes, frozenset(labelling.parts), guard)


def check_outs(outs: Sequence[ArrayView], results: Sequence[tuple[str, Shape]]) -> None:
    if len(outs) != len(results):
        raise error_here(
            f"out= needs {len(results)} arrays, one for each result, found {len(outs)}"
        )
    for index, (view, (dtype, shape)) in enumerate(zip(outs, results, strict=True)):
        if (view.dtype, view.shape) != (dtype, shape):
            label = "out" if len(outs) == 1 else f"out[{index}]"
            raise error_here(
                f"{label} is {view.dtype} of shape {view.shape}, "
                f"but the result is {dtype} of shape {shape}"
            )
