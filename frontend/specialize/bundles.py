"""Lets small sweeps that are independent share a launch, as those of queries, keys and values can.

A *bundle* is one kernel with the parameters and the work of each of its sweeps, side by side. Each
keeps its own extents, and a CTA takes one tile of each that still has one.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from gemmc.dialect.ir.limits import MAX_RESULTS
from gemmc.dialect.plan.workload import BATCH, WHOLE, Access, M, N, Reshape, Workload
from gemmc.dialect.rules.graph import REDUCE, SLICE, TAKE, TRANSPOSE
from gemmc.dialect.rules.segments import Cuts, Segment
from gemmc.dialect.rules.signature import extent_of_sweep
from gemmc.frontend.specialize.binding import Binding, Source
from gemmc.frontend.specialize.problem import Problem, ProblemStep
from gemmc.frontend.specialize.sequence import SequencedKernel
from gemmc.frontend.specialize.specialization import Specialization, extent_names
from gemmc.passes.planning.sweeps import LONGEST_ROW, sweep_config
from gemmc.runtime.format.description import Parameter, Signature
from gemmc.runtime.format.linking import with_extents

# A CTA works through every sweep, if only on zeros. That costs less than a launch for a few waves.
_MOST_TILES = 512
# What a thread can hold and compute without crowding out other CTAs.
_MOST_PARAMETERS, _MOST_STEPS = 24, 200


def bundled(
    kernels: Sequence[SequencedKernel], cuts: Cuts
) -> tuple[tuple[SequencedKernel, ...], Cuts]:
    """Moves each sweep into the first bundle that takes it, but past no product and no writer."""
    segments, root_of = cuts.segments, cuts.aliases.root

    def may_pass(number: int, bundle: Sequence[int]) -> bool:
        written = {root_of(x) for each in bundle for x in segments[each].outputs}
        is_sweep = segments[bundle[0]].swept is not None
        return is_sweep and written.isdisjoint(map(root_of, segments[number].inputs))

    bundles: list[list[int]] = []
    for number in range(len(kernels)):
        within_reach = itertools.takewhile(partial(may_pass, number), reversed(bundles))
        for bundle in reversed(list(within_reach)):
            # The first one's tile serves them all, so it must hold any row that is reduced.
            longer = sorted(
                [*bundle, number], key=lambda x: -_row_length(kernels[x].specialization)
            )
            if _can_share([kernels[each].specialization for each in longer]):
                bundle[:] = longer
                break
        else:
            bundles.append([number])
    joined = tuple(_kernel([kernels[each] for each in bundle]) for bundle in bundles)
    return joined, cuts._replace(segments=[_segment([segments[x] for x in b]) for b in bundles])


def _can_share(sweeps: Sequence[Specialization]) -> bool:
    """Whether the first one's config serves them all."""
    problems = [each.problem for each in sweeps]
    if not all(map(_is_flat, sweeps)) or len(set(map(_row_length, sweeps)) - {0}) > 1:
        return False
    height, width = _tile(sweeps[0])
    sizes = (each.sizes for each in sweeps)
    return (
        max(x.batch * math.ceil(x.m / height) * math.ceil(x.n / width) for x in sizes)
        <= _MOST_TILES
        and sum(len(each.alignments) for each in problems) <= _MOST_PARAMETERS
        and sum(len(each.results) for each in problems) <= MAX_RESULTS
        and sum(len(each.steps) for each in problems) <= _MOST_STEPS
    )


def _is_flat(kernel: Specialization) -> bool:
    """Whether it is a sweep of row-major arrays that at most reduces rows, each within a tile."""
    steps = kernel.problem.steps
    blocks = {dict(step.attributes)["block"] for step in steps if step.op == REDUCE}
    return (
        kernel.problem.is_sweep
        and not kernel.guard
        and not any(step.op in (SLICE, TAKE, TRANSPOSE) for step in steps)
        and blocks <= {(1, WHOLE), (1, 1, WHOLE)}
        and _row_length(kernel) <= LONGEST_ROW
    )


def _row_length(sweep: Specialization) -> int:
    """What a tile must hold of a row. It is 0 if none is reduced."""
    return sweep.sizes.n * any(step.op == REDUCE for step in sweep.problem.steps)


def _tile(sweep: Specialization) -> tuple[int, int]:
    """A flat sweep's tile does not depend on its types or its elementwise work."""
    swept = Access("f32", (BATCH, M, N) if sweep.sizes.batch > 1 else (M, N))
    reshapes = (Reshape("reduce", (1, 1), (1, WHOLE)),) * bool(_row_length(sweep))
    return sweep_config(Workload((), (swept,), (), reshapes=reshapes), sweep.sizes, (N,)).tile[:2]


def _segment(segments: Sequence[Segment]) -> Segment:
    fields = zip(*((each.inputs, each.nodes, each.outputs) for each in segments), strict=True)
    inputs, nodes, outputs = (tuple(sorted(set().union(*field))) for field in fields)
    return segments[0]._replace(inputs=inputs, nodes=nodes, outputs=outputs)


def _kernel(kernels: Sequence[SequencedKernel]) -> SequencedKernel:
    """An array that several of them read is a parameter of each."""
    if len(kernels) == 1:
        return kernels[0]
    members = tuple(kernel.specialization for kernel in kernels)
    problem = _problem([member.problem for member in members])
    return SequencedKernel(
        replace(members[0], problem=problem, binding=_binding(kernels), members=members),
        tuple(place for kernel in kernels for place in kernel.inputs),
        tuple(place for kernel in kernels for place in kernel.outputs),
    )


def _problem(problems: Sequence[Problem]) -> Problem:
    """All the arguments come first, and then each one's other steps."""
    counts = [len(each.argument_names) for each in problems]
    order = sorted(
        ((member, at) for member, each in enumerate(problems) for at in range(len(each.steps))),
        key=lambda pair: pair[1] >= counts[pair[0]],
    )
    numbers = {pair: number for number, pair in enumerate(order)}

    def renumbered(member: int, at: int) -> ProblemStep:
        step = problems[member].steps[at]
        if at < counts[member]:
            return step._replace(detail=numbers[member, at])
        return step._replace(operands=tuple(numbers[member, x] for x in step.operands))

    pairs = list(zip(problems, counts, strict=True))
    return replace(
        problems[0],
        steps=tuple(itertools.starmap(renumbered, order)),
        results=tuple(numbers[at, x] for at, each in enumerate(problems) for x in each.results),
        alignments=(
            *(align for each, count in pairs for align in each.alignments[:count]),
            *(align for each, count in pairs for align in each.alignments[count:]),
        ),
        argument_names=tuple(name for each in problems for name in each.argument_names),
        sites=tuple(problems[member].sites[at] for member, at in order),
    )


def _binding(kernels: Sequence[SequencedKernel]) -> Binding:
    sources: list[Source] = []
    arguments: list[Parameter] = []
    results: list[Parameter] = []
    starts = itertools.accumulate((len(kernel.inputs) for kernel in kernels), initial=0)
    for number, (kernel, start) in enumerate(zip(kernels, starts, strict=False)):
        own = kernel.specialization.binding
        extents = extent_names(kernel.specialization)
        names = {name: extent_of_sweep(name, number) for name in extents}
        sources += [source._replace(position=start + source.position) for source in own.sources]
        arguments += [with_extents(each, names) for each in own.signature.arguments]
        results += [with_extents(each, names) for each in own.signature.results]
    bindings = [kernel.specialization.binding for kernel in kernels]
    placements = tuple(placement for each in bindings for placement in each.results)
    signature = Signature(tuple(arguments), tuple(results))
    return replace(bindings[0], sources=tuple(sources), results=placements, signature=signature)
