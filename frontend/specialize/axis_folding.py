"""Chooses which leading axes fold into the rows and which into the batch, and places every array.

`(B, S, K) @ (K, N)` is best one product of `B * S` rows. Strides, a per-batch vector, an iota, a
window or a reduction can rule that out, so each way to split the leading axes is tried, and the one
that copies least wins.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from gemmc.dialect.plan.workload import BATCH, K, M, N, Sizes
from gemmc.dialect.rules.axes import Label, Labels, Use, count_blocks
from gemmc.dialect.rules.graph import ARGUMENT, IOTA, REDUCE, SWEEP
from gemmc.frontend.errors import error_at
from gemmc.frontend.specialize.axis_labelling import COLUMNS, DEPTH, GROUP, ROWS, Labelling
from gemmc.frontend.specialize.placement import (
    Groups,
    Placement,
    byte_view,
    groups_at,
    place,
    row_major,
)
from gemmc.runtime.arrays import ArrayView
from gemmc.runtime.dtypes import DTYPES

RESULT_DIMS = (BATCH, M, N)

# The granularity of each of the product's dimensions, as a label along that dimension.
Frame = Labels


@dataclass(frozen=True)
class Layout:
    """One way to fold. `iotas` has the dimension that each counts along, or None if it is always 0.

    `frames` goes by node, for the values that take their shape from the product.
    """

    groups: Groups
    arguments: dict[Use, Placement]
    results: tuple[Placement, ...]
    iotas: dict[Use, str | None]
    frames: dict[int, Frame]

    @property
    def result_dims(self) -> tuple[str, ...]:
        return _result_dims(self.groups)

    @property
    def placements(self) -> tuple[Placement, ...]:
        return (*self.arguments.values(), *self.results)

    def sizes(self, extents: Mapping[Label, int]) -> Sizes:
        """The sizes to tune for. An empty problem runs whichever kernel suits a tiny one."""
        products = {
            dim: max(1, math.prod(extents[label] for label in group))
            for dim, group in self.groups.items()
        }
        return Sizes(**products)


def choose_layout(labelling: Labelling, outs: Sequence[ArrayView] | None) -> Layout:
    """The folding that copies least. Without `outs`, results are row-major."""
    if outs is None:
        some = next(iter(labelling.views.values()))
        outs = [
            row_major(some._replace(dtype=labelling.node(x).dtype, shape=labelling.shapes[x.node]))
            for x in labelling.results
        ]
    tried = (_try_groups(labelling, outs, groups) for groups in _foldings(labelling))
    if not (layouts := list(filter(None, tried))):
        causes = (use for use in labelling.uses if labelling.node(use).op in (IOTA, REDUCE))
        shape = tuple(labelling.extents[label] for label in labelling.leading)
        raise error_at(
            labelling.site(next(causes, labelling.product)),
            f"the leading axes {shape} must fold into one batch axis, so none of them can be "
            "counted by iota, reduced or transposed on its own",
        )
    return min(layouts, key=_cost)


def _foldings(labelling: Labelling) -> Iterator[Groups]:
    """The groups of a grouped product are its batch."""
    leading, ends = labelling.leading, labelling.uses[labelling.product][2:]
    rows, columns = (tuple({label} & labelling.extents.keys()) for label in (ROWS, COLUMNS))
    if ends:
        if set(leading).issubset(ends[0].labels):
            yield {BATCH: ends[0].labels, M: rows, N: columns, K: (DEPTH,)}
        return
    for split in range(len(leading) + 1):
        batch = {BATCH: leading[:split]} if split else {}
        yield {**batch, M: leading[split:] + rows, N: columns, K: (DEPTH,)}


def _result_dims(groups: Groups) -> tuple[str, ...]:
    return tuple(dim for dim in RESULT_DIMS if dim in groups and groups[dim] != (GROUP,))


def _cost(layout: Layout) -> tuple[int, int]:
    placements = layout.placements
    limits = sum(len(placement.pinned) + placement.expanded for placement in placements)
    return sum(placement.copied_elements for placement in placements), limits


def _try_groups(labelling: Labelling, outs: Sequence[ArrayView], groups: Groups) -> Layout | None:
    frames = _frames(labelling, groups)
    arguments = _place_operands(labelling, groups)
    iotas = _iota_dims(labelling, groups)
    if frames is None or arguments is None or iotas is None:
        return None

    for use in labelling.uses:
        node = labelling.node(use)
        if node.op == ARGUMENT and int(node.detail) in labelling.views and use not in arguments:
            # Along a reduced dimension it has one element, which the kernel broadcasts.
            reduced = {label.full for label in use.labels if label.is_whole}
            dims = [x for x in RESULT_DIMS if use.labels and reduced.isdisjoint(groups.get(x, ()))]
            if (placement := _place(labelling, use, _only(groups, *dims))) is None:
                return None
            arguments[use] = placement

    results = []
    for view, use in zip(outs, labelling.results, strict=True):
        allowed = {x.axis: () if x.is_whole else groups[x.axis] for x in frames[use.node]}
        if (placement := _place(labelling, use, allowed, RESULT_DIMS, view)) is None:
            return None
        results.append(placement)
    return Layout(groups, arguments, tuple(results), iotas, frames)


def _place(
    labelling: Labelling,
    use: Use,
    groups: Groups,
    required: Collection[str] = (),
    view: ArrayView | None = None,
) -> Placement | None:
    """Places an argument, or the `view` that stands for a use. None if it cannot fold so."""
    view = view or labelling.views[int(labelling.node(use).detail)]
    coarser = groups_at(groups, use.labels)
    # A packed array's rows may be longer than K needs.
    lengths = {x: n for x, n in zip(use.labels, view.shape, strict=True) if x.axis == K}
    if coarser is None or not (
        placement := place(view, use.labels, coarser, labelling.extents | lengths, required)
    ):
        return None
    # A kernel reads each part of a split on its own, and that may start less aligned.
    for axis in placement.axes[-1] if placement.axes else ():
        label = placement.labels[axis]
        if label and label.parts == 1 and (parts := labelling.parts.get(label.axis)):
            start = count_blocks(placement.shape[axis], parts) * DTYPES[view.dtype].bytes
            return placement._replace(align=math.gcd(placement.align, start))
    return placement


def _only(groups: Groups, *dims: str) -> Groups:
    return {dim: groups[dim] for dim in dims if dim in groups}


def _frames(labelling: Labelling, groups: Groups) -> dict[int, Frame] | None:
    """Each node's frame; None unless axes that fold together are all left alone, or all reduced."""
    frames = {}
    for node, along in labelling.along.items():
        frame = []
        for dim in _result_dims(groups):
            folded = {Label(dim, *along.get(label.axis, label)[1:]) for label in groups[dim]}
            label, *others = folded or {Label(dim)}
            if others or (len(groups[dim]) > 1 and not (label.is_full or label.is_whole)):
                return None
            frame.append(label)
        frames[node] = tuple(frame)
    return frames


def _place_operands(labelling: Labelling, groups: Groups) -> dict[Use, Placement] | None:
    if labelling.node(labelling.product).op == SWEEP:
        (array,) = labelling.uses[labelling.product]
        return _place_operand(labelling, array, _only(groups, *RESULT_DIMS), RESULT_DIMS)
    arguments: dict[Use, Placement] = {}
    for product in labelling.products:
        lhs, rhs, *ends = labelling.uses[product]
        rhs_batch = _batch_labels(labelling, rhs)
        if rhs_batch.intersection(groups[M]):
            return None
        # Unless the ends do, one operand has to carry the batch, even if only the epilogue varies.
        lhs_carries = not rhs_batch and not ends
        rhs_carries = bool(rhs_batch) or GROUP in rhs.labels
        for operand, dims, carries in ((lhs, (M, K), lhs_carries), (rhs, (K, N), rhs_carries)):
            required = (BATCH, *dims) if carries else dims
            allowed = _only(groups, BATCH, *dims)
            placements = _place_operand(labelling, operand, allowed, required)
            if placements is None:
                return None
            arguments |= placements
    return arguments


def _place_operand(
    labelling: Labelling, operand: Use, groups: Groups, required: Collection[str]
) -> dict[Use, Placement] | None:
    """Places an operand's elements, scales and zero points. None if one of them cannot fold."""
    stored, *links = labelling.chain(operand)
    if links and (packing := labelling.node(links[0]).packing):
        array = labelling.views[int(labelling.node(stored).detail)]
        view, gathered = byte_view(array, packing.axis)
        elements = _place(labelling, stored, groups, required, view)
        elements = elements and elements._replace(packed_axis=packing.axis, gathered=gathered)
    else:
        elements = _place(labelling, stored, groups, required)
    if elements is None:
        return None
    placements = {stored: elements}
    # Scales have the batch only if the operand has.
    groups = {dim: group for dim, group in groups.items() if dim in elements.dims}
    for factor in (x for link in links for x in labelling.uses[link][1:] if x.labels):
        argument = labelling.chain(factor)[0]
        if (placement := _place(labelling, argument, groups, groups.keys() - {BATCH})) is None:
            return None
        placements[argument] = placement
    return placements


def _iota_dims(labelling: Labelling, groups: Groups) -> dict[Use, str | None] | None:
    """What each iota counts along; None if one's axis folds together with another."""
    iotas: dict[Use, str | None] = {}
    for use in labelling.uses:
        if (node := labelling.node(use)).op != IOTA:
            continue
        label = use.labels[int(node.detail)]
        if label.full == GROUP:
            raise error_at(labelling.site(use), "iota cannot count groups; pass an array of them")
        dim = next((dim for dim, group in groups.items() if group == (label.full,)), None)
        counts = label in _spanned(labelling, use) and not label.is_whole
        if counts and dim is None:
            return None
        iotas[use] = dim if counts else None
    return iotas


def _spanned(labelling: Labelling, use: Use) -> set[Label]:
    axes = zip(use.labels, labelling.shapes[use.node], strict=True)
    return {label for label, extent in axes if extent == labelling.extents[label]}


def _batch_labels(labelling: Labelling, operand: Use) -> set[Label]:
    """The leading axes that an operand varies along; none if the batch shares it."""
    leading = set(labelling.leading)
    labels = _spanned(labelling, operand) & leading
    is_shared = labels != leading and all(labelling.extents[label] == 1 for label in labels)
    return set() if is_shared else labels
