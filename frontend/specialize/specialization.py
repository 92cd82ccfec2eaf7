"""Everything that follows from a graph and the arguments' shapes and strides."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from gemmc.dialect.plan.workload import BATCH, M, N, Sizes
from gemmc.dialect.rules.signature import extent_of_sweep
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
from gemmc.runtime.format.description import Assumption, Expression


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
    def layer(self) -> tuple[Problem, Sizes]:
        """What it has in common with the same product at any other M."""
        return self.problem, replace(self.sizes, m=0)

    @property
    def free_dims(self) -> tuple[str, ...]:
        """Those whose size steers the choice of kernel only by its class.

        A sweep's columns are among them, unless they decide the pitch of a result.
        """
        if not self.problem.is_sweep:
            return (M,)
        stored = (x for result in self.binding.results if result.shape[1:] for x in result.labels)
        is_pitch = any(label and label.axis == N and not label.is_whole for label in stored)
        return (BATCH, M) if is_pitch else (BATCH, M, N)

    def folded_into(self, dim: str) -> tuple[str, ...]:
        """The signature's extents that multiply to its size along `dim`, and decide no more."""
        extents = self.binding.row_extents(dim)
        is_all = math.prod(extents.values()) == getattr(self.sizes, dim)
        # Where the parts of a split start decides the kernel too.
        return tuple(extents) if is_all and dim not in self.split_axes else ()


def members_of(
    kernel: Specialization, extents: Mapping[str, Expression]
) -> Iterator[tuple[Specialization, dict[str, Expression]]]:
    """Each sweep of a bundle, or else the kernel, with the `extents` that it has, by its names."""
    for number, member in enumerate(kernel.members or [kernel]):
        names = {name: extent_of_sweep(name, number) for name in extent_names(member)}
        yield member, {name: extents[own] for name, own in names.items() if own in extents}


def extent_names(kernel: Specialization) -> set[str]:
    signature = kernel.binding.signature
    sizes = (size for each in signature.arguments + signature.results for size in each.shape or ())
    return {size for size in sizes if size.isidentifier()}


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
