"""Ties a call's arguments to a kernel's parameters, and writes the signature that callers see."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gemmc.frontend.arguments import Argument, Number
from gemmc.frontend.graph import ARGUMENT, Graph
from gemmc.frontend.layouts import Layout
from gemmc.frontend.placement import Placement, place
from gemmc.frontend.shapes import Labelling, Use
from gemmc.runtime.arrays import ArrayView
from gemmc.runtime.description import Parameter, Signature


class Source(NamedTuple):
    """Where a parameter's value comes from: an argument, placed unless it is a number."""

    position: int
    dtype: str
    placement: Placement | None


@dataclass(frozen=True)
class Binding:
    """An argument is one parameter, or several in the rare case that its uses need other views."""

    sources: tuple[Source, ...]
    parameter_of: dict[Use, int]
    results: tuple[Placement, ...]
    signature: Signature
    # What the signature calls the extent of each labelled axis.
    extent_names: dict[str, str]


def bind_parameters(
    graph: Graph,
    labelling: Labelling,
    layout: Layout,
    names: Sequence[str],
    arguments: Sequence[Argument],
) -> Binding:
    uses: list[list[Use]] = [[] for _ in arguments]
    for use in labelling.uses:
        if graph.nodes[use.node].op == ARGUMENT:
            uses[int(graph.nodes[use.node].detail)].append(use)

    sources: list[Source] = []
    parameter_of: dict[Use, int] = {}
    ties = [(label, "1") for placement in layout.placements for label in placement.pinned]
    for position, argument in enumerate(arguments):
        if isinstance(argument, Number):
            is_double = any(graph.nodes[use.node].dtype == "f64" for use in uses[position])
            parameter_of.update(dict.fromkeys(uses[position], len(sources)))
            sources.append(Source(position, "f64" if is_double else argument.dtype, None))
        elif isinstance(argument, ArrayView):
            if not uses[position]:
                sources.append(Source(position, argument.dtype, _place_unused(argument, position)))
            firsts: dict[object, tuple[int, Placement]] = {}
            for use in uses[position]:
                placement = layout.arguments[use]
                view = placement.shape, placement.axes
                parameter_of[use], first = firsts.setdefault(view, (len(sources), placement))
                if parameter_of[use] == len(sources):
                    sources.append(Source(position, argument.dtype, placement))
                pairs = zip(first.labels, placement.labels, strict=True)
                ties += [(a, b) for a, b in pairs if a and b]

    extent_names = _merge(ties)

    def parameter(name: str, dtype: str, placement: Placement | None) -> Parameter:
        if placement is None:
            return Parameter(name, dtype, None)
        shape = tuple(extent_names.get(x, x) if x else "1" for x in placement.labels)
        return Parameter(name, dtype, shape, placement.axes)

    results = zip(graph.results, layout.results, strict=True)
    signature = Signature(
        tuple(parameter(names[s.position], s.dtype, s.placement) for s in sources),
        tuple(
            parameter(f"result{index}", graph.nodes[node].dtype, placement)
            for index, (node, placement) in enumerate(results)
        ),
    )
    return Binding(tuple(sources), parameter_of, layout.results, signature, extent_names)


def _place_unused(view: ArrayView, position: int) -> Placement:
    """Nothing reads it, but a compiled kernel takes the same arguments as the function."""
    labels = tuple(f"unused{position}_{axis}" for axis in range(len(view.shape)))
    parts = {"leading": labels[:-2], "rows": labels[-2:-1], "columns": labels[-1:]}
    groups = {dim: group for dim, group in parts.items() if group}
    placement = place(view, labels, groups, dict(zip(labels, view.shape, strict=True)))
    assert placement is not None, "a row-major copy folds"
    return placement


def _merge(ties: Sequence[tuple[str, str]]) -> dict[str, str]:
    """One name for labels whose extents are equal, as m and n are in `x @ x.T`. "1" sorts first."""
    names = {label: label for tie in ties for label in tie}
    for tie in ties:
        kept, dropped = sorted(names[label] for label in tie)
        names = {label: kept if name == dropped else name for label, name in names.items()}
    return names
