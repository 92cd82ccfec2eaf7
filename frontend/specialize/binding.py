"""Ties a call's arguments to a kernel's parameters, and writes the signature that callers see."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from gemmc.dialect.plan.workload import K
from gemmc.frontend.specialize.axis_folding import Layout
from gemmc.frontend.specialize.axis_labelling import Labelling, Use
from gemmc.frontend.specialize.labels import base_and_grain, base_of
from gemmc.frontend.specialize.placement import Placement, place
from gemmc.frontend.tracing.arguments import Argument, Number, Static
from gemmc.frontend.tracing.graph import ARGUMENT, Graph
from gemmc.runtime.arrays import ArrayView
from gemmc.runtime.format.description import Parameter, Signature
from gemmc.runtime.weights import Encoding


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
    # K, if an unpack's count fixes it.
    depth: int | None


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

    # A packed argument goes by the type of its elements, not that of the array which holds them.
    packed = {
        operands[0]: graph.nodes[use.node].dtype
        for use, operands in labelling.uses.items()
        if graph.nodes[use.node].packing
    }
    sources: list[Source] = []
    parameter_of: dict[Use, int] = {}
    ties = [(label, "1") for placement in layout.placements for label in placement.pinned]
    for position, argument in enumerate(arguments):
        if isinstance(argument, Number):
            types = {graph.nodes[use.node].dtype for use in uses[position]}
            parameter_of.update(dict.fromkeys(uses[position], len(sources)))
            sources.append(
                Source(position, types.pop() if len(types) == 1 else argument.dtype, None)
            )
        elif isinstance(argument, ArrayView):
            if not uses[position]:
                sources.append(Source(position, argument.dtype, _place_unused(argument, position)))
            firsts: dict[object, tuple[int, Placement]] = {}
            for use in uses[position]:
                placement = layout.arguments[use]
                # Equal numbers of blocks do not make extents equal, so such uses stay apart.
                blocks = tuple(x if x and x != base_of(x) else "" for x in placement.labels)
                view = placement.shape, placement.axes, blocks
                parameter_of[use], first = firsts.setdefault(view, (len(sources), placement))
                if parameter_of[use] == len(sources):
                    sources.append(Source(position, packed.get(use, argument.dtype), placement))
                elif placement.align < first.align:
                    lowered = first._replace(align=placement.align)
                    firsts[view] = parameter_of[use], lowered
                    sources[parameter_of[use]] = sources[parameter_of[use]]._replace(
                        placement=lowered
                    )
                pairs = zip(first.labels, placement.labels, strict=True)
                ties += [(a, b) for a, b in pairs if a and b and a != b]

    packings = [graph.nodes[use.node].packing for use in labelling.uses]
    is_fixed = any(packing and packing.length is not None for packing in packings)
    depth = labelling.extents[K] if is_fixed else None
    extent_names = _merge(ties if depth is None else [*ties, (K, str(depth))])
    if depth is None:
        extent_names |= _depth_in_bytes(layout)

    exact = labelling.exact_labels

    def parameter(name: str, dtype: str, placement: Placement | None) -> Parameter:
        if placement is None:
            return Parameter(name, dtype, None)
        shape = [_expression(label, extent_names, exact) for label in placement.labels]
        if placement.packed_axis is None:
            return Parameter(name, dtype, tuple(shape), placement.axes)
        axis = placement.packed_axis % len(shape)
        if depth is not None:  # Its rows may be longer than K needs.
            shape[axis] = str(placement.shape[axis])
        return Parameter(name, "u8", tuple(shape), placement.axes, axis)

    # A weight is its encoding, followed by its arrays.
    encodings = {
        position + 1: str(argument.value)
        for position, argument in enumerate(arguments)
        if isinstance(argument, Static) and isinstance(argument.value, Encoding)
    }
    results = zip(graph.results, layout.results, strict=True)
    signature = Signature(
        tuple(
            replace(parameter(names[at], dtype, placement), encoding=encodings.get(at, ""))
            for at, dtype, placement in sources
        ),
        tuple(
            parameter(f"result{index}", graph.nodes[node].dtype, placement)
            for index, (node, placement) in enumerate(results)
        ),
    )
    return Binding(tuple(sources), parameter_of, layout.results, signature, extent_names, depth)


def _expression(label: str | None, names: Mapping[str, str], exact: Collection[str]) -> str:
    if label is None:
        return "1"
    base, grain = base_and_grain(label)
    return names.get(label) or grain.spell(names.get(base, base), label in exact)


def _depth_in_bytes(layout: Layout) -> dict[str, str]:
    """Where no array has K for an extent, the bytes of a packed one give it."""
    if any(K in placement.labels for placement in layout.placements):
        return {}
    label = next(p.labels[p.packed_axis] for p in layout.placements if p.packed_axis is not None)
    assert label is not None
    return {label: "k_bytes", K: f"k_bytes * {base_and_grain(label)[1].block}"}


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
