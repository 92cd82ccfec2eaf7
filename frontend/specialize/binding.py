"""Ties a call's arguments to a kernel's parameters, and labels the signature that callers see."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gemmc.dialect.plan.workload import M
from gemmc.dialect.rules.axes import Label, Use
from gemmc.dialect.rules.graph import ARGUMENT
from gemmc.dialect.rules.signature import LabelledParameter, build_signature, divisions_of, merged
from gemmc.frontend.specialize.axis_folding import Layout
from gemmc.frontend.specialize.axis_labelling import COLUMNS, DEPTH, GROUP, ROWS, Labelling
from gemmc.frontend.specialize.placement import Placement, place
from gemmc.frontend.tracing.arguments import Argument, Number, Static
from gemmc.runtime.arrays import ArrayView
from gemmc.runtime.format.description import Signature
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
    extent_names: dict[Label, str]
    # K, if an unpack's count fixes it.
    depth: int | None

    def row_extents(self, rows: str = M) -> dict[str, int]:
        """The signature's extents that fold into the kernel's `rows` and into nothing else."""
        along: dict[bool, dict[str, int]] = {True: {}, False: {}}
        for source, parameter in zip(self.sources, self.signature.arguments, strict=True):
            if (placement := source.placement) and (shape := parameter.shape):
                for dim, axes in zip(placement.dims, placement.axes, strict=True):
                    along[dim == rows] |= {shape[axis]: placement.shape[axis] for axis in axes}
        return {
            name: extent
            for name, extent in along[True].items()
            if name.isidentifier() and name not in along[False]
        }


def bind_parameters(
    labelling: Labelling, layout: Layout, names: Sequence[str], arguments: Sequence[Argument]
) -> Binding:
    graph = labelling.graph
    uses: list[list[Use]] = [[] for _ in arguments]
    for use in labelling.uses:
        if labelling.node(use).op == ARGUMENT:
            uses[int(labelling.node(use).detail)].append(use)

    # A packed argument goes by the type of its elements, not that of the array which holds them.
    # It lies under its unpack, or under a take there.
    packed = {
        (labelling.uses[operands[0]] or operands)[0]: labelling.node(use).dtype
        for use, operands in labelling.uses.items()
        if labelling.node(use).packing
    }
    sources: list[Source] = []
    parameter_of: dict[Use, int] = {}
    ties = [(label, Label("1")) for placement in layout.placements for label in placement.pinned]
    if labelling.node(labelling.product).options.is_square:
        ties.append((ROWS, COLUMNS))
    for position, argument in enumerate(arguments):
        if isinstance(argument, Number):
            types = {labelling.node(use).dtype for use in uses[position]}
            parameter_of.update(dict.fromkeys(uses[position], len(sources)))
            sources.append(
                Source(position, types.pop() if len(types) == 1 else argument.dtype, None)
            )
        elif isinstance(argument, ArrayView):
            if not uses[position]:
                sources.append(Source(position, argument.dtype, place_alone(argument, position)))
            firsts: dict[object, tuple[int, Placement]] = {}
            for use in uses[position]:
                placement = layout.arguments[use]
                # Equal numbers of blocks do not make extents equal, so such uses stay apart.
                blocks = tuple(None if not x or x.is_full else x for x in placement.labels)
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

    packings = [labelling.node(use).packing for use in labelling.uses]
    is_fixed = any(packing and packing.length is not None for packing in packings)
    depth = labelling.extents[DEPTH] if is_fixed else None
    # A number sorts before every name, and so becomes the name of all that equal it.
    least = merged(ties if depth is None else [*ties, (DEPTH, Label(str(depth)))], tuple)
    extent_names = {
        x: "g" if to == GROUP else to.axis for x, to in ({GROUP: GROUP} | least).items()
    }

    def parameter(name: str, dtype: str, placement: Placement | None) -> LabelledParameter:
        if placement is None:
            return LabelledParameter(name, dtype, None)
        shape: list[Label | int] = [label or 1 for label in placement.labels]
        axis = None if placement.packed_axis is None else placement.packed_axis % len(shape)
        if axis is not None and depth is not None:  # Its rows may be longer than K needs.
            shape[axis] = placement.shape[axis]
        return LabelledParameter(name, dtype, shape, placement.axes, axis)

    encodings = encodings_of(arguments)
    results = zip(graph.results, layout.results, strict=True)
    signature = build_signature(
        [
            parameter(names[at], dtype, placement)._replace(encoding=encodings.get(at, ""))
            for at, dtype, placement in sources
        ],
        [
            parameter(f"result{index}", graph.nodes[node].dtype, placement)
            for index, (node, placement) in enumerate(results)
        ],
        extent_names,
        [division for division, _ in divisions_of(graph.nodes, labelling.uses)],
    )
    return Binding(tuple(sources), parameter_of, layout.results, signature, extent_names, depth)


def encodings_of(arguments: Sequence[Argument]) -> dict[int, str]:
    """By the position of a weight's values. A weight is its encoding, followed by its arrays."""
    return {
        position + 1: str(argument.value)
        for position, argument in enumerate(arguments)
        if isinstance(argument, Static) and isinstance(argument.value, Encoding)
    }


def place_alone(view: ArrayView, position: int) -> Placement:
    """Places an array that a function takes or gives, but no kernel reads or writes as such."""
    labels = tuple(Label(f"unused{position}_{axis}") for axis in range(len(view.shape)))
    parts = {"leading": labels[:-2], "rows": labels[-2:-1], "columns": labels[-1:]}
    groups = {dim: group for dim, group in parts.items() if group}
    placement = place(view, labels, groups, dict(zip(labels, view.shape, strict=True)))
    assert placement is not None, "a row-major copy folds"
    return placement
