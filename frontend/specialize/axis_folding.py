"""Chooses which leading axes fold into the rows and which into the batch, and places every array.

`(B, S, K) @ (K, N)` is best one product of `B * S` rows. Strides, a per-batch vector, an iota, a
window or a reduction can rule that out, so each way to split the leading axes is tried, and the one
that copies least wins.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from gemmc.dialect.plan.workload import BATCH, K, M, N, Sizes
from gemmc.dialect.rules.axes import Label, Labels, Use, axes_of, count_blocks
from gemmc.dialect.rules.graph import APPEND, ARGUMENT, IOTA, REDUCE, SWEEP, TAKE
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
from gemmc.frontend.specialize.problem import Dims
from gemmc.runtime.arrays import ArrayView
from gemmc.runtime.dtypes import DTYPES

RESULT_DIMS = (BATCH, M, N)
# The dimension of a take's source that its index picks from.
INDEXED = "indexed"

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

    @property
    def is_direct(self) -> bool:
        return all(placement.is_direct for placement in self.placements)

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

    def tried(foldings: Iterator[Groups]) -> list[Layout]:
        return list(filter(None, (_try_groups(labelling, outs, groups) for groups in foldings)))

    layouts = tried(_foldings(labelling))
    if not any(layout.is_direct for layout in layouts):
        layouts += [layout for layout in tried(_wide_foldings(labelling)) if layout.is_direct]
    if not layouts:
        causes = (use for use in labelling.uses if labelling.node(use).op in (IOTA, REDUCE, TAKE))
        shape = tuple(labelling.extents[label] for label in labelling.leading)
        raise error_at(
            labelling.site(next(causes, labelling.product)),
            f"the leading axes {shape} must fold into one batch axis, so none of them can be "
            "indexed, counted by iota, reduced or transposed on its own",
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
    # A symmetric product must stay square, so its rows take no leading axis.
    is_square = labelling.node(labelling.product).options.is_square
    for split in range(len(leading) * is_square, len(leading) + 1):
        batch = {BATCH: leading[:split]} if split else {}
        yield {**batch, M: leading[split:] + rows, N: columns, K: (DEPTH,)}


def _wide_foldings(labelling: Labelling) -> Iterator[Groups]:
    """A sweep has no matrices to keep, so it may take leading axes as rows and all else as columns.

    It can then reduce, count or broadcast along any run of axes.
    """
    leading = labelling.leading if labelling.node(labelling.product).op == SWEEP else ()
    for start, stop in itertools.combinations(range(len(leading) + 1), 2):
        batch = {BATCH: leading[:start]} if start else {}
        yield {**batch, M: leading[start:stop], N: (*leading[stop:], ROWS, COLUMNS), K: (DEPTH,)}


def _result_dims(groups: Groups) -> tuple[str, ...]:
    return tuple(dim for dim in RESULT_DIMS if dim in groups and groups[dim] != (GROUP,))


def _cost(layout: Layout) -> tuple[int, int, bool]:
    placements = layout.placements
    limits = sum(len(placement.pinned) + placement.expanded for placement in placements)
    return sum(placement.copied_elements for placement in placements), limits, not layout.is_direct


def _try_groups(labelling: Labelling, outs: Sequence[ArrayView], groups: Groups) -> Layout | None:
    frames = _frames(labelling, groups)
    arguments = _place_operands(labelling, groups)
    iotas = _iota_dims(labelling, groups)
    if frames is None or arguments is None or iotas is None:
        return None

    # Takes come first, since they decide how their arrays lie.
    for use in sorted(labelling.uses, key=lambda use: labelling.node(use).op != TAKE):
        node = labelling.node(use)
        is_array = node.op == ARGUMENT and int(node.detail) in labelling.views
        is_take = node.op == TAKE and K not in axes_of(use.labels)
        if is_take or (is_array and use not in arguments):
            # Along a reduced dimension it has one element, which the kernel broadcasts.
            reduced = {label.full for label in use.labels if label.is_whole}
            dims = [x for x in RESULT_DIMS if use.labels and reduced.isdisjoint(groups.get(x, ()))]
            if (placements := _place_loaded(labelling, use, _only(groups, *dims))) is None:
                return None
            arguments = placements | arguments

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
    may_turn: bool = True,
) -> Placement | None:
    """Places an argument, or the `view` that stands for a use. None if it cannot fold so."""
    view = view or labelling.views[int(labelling.node(use).detail)]
    coarser = groups_at(groups, use.labels)
    # A packed array's rows may be longer than K needs.
    lengths = {x: n for x, n in zip(use.labels, view.shape, strict=True) if x.axis == K}
    extents = labelling.extents | lengths
    if coarser is None or not (
        placement := place(view, use.labels, coarser, extents, required, may_turn)
    ):
        return None
    # A kernel reads each part of a split on its own, and that may start less aligned.
    for axis in placement.axes[-1] if placement.axes else ():
        label = placement.labels[axis]
        if label and label.parts == 1 and (parts := labelling.parts.get(label.axis)):
            start = count_blocks(placement.shape[axis], parts) * DTYPES[view.dtype].bytes
            return placement._replace(align=math.gcd(placement.align, start))
    return placement


def _place_loaded(
    labelling: Labelling,
    use: Use,
    groups: Groups,
    required: Collection[str] = (),
    packed_axis: int | None = None,
) -> dict[Use, Placement] | None:
    """Places an argument, or the index and the source of a take. None if they cannot fold so."""
    placements: dict[Use, Placement] = {}
    may_turn = True
    if labelling.node(use).op == TAKE:
        take, (use, index) = use, labelling.uses[use]
        if any(label.is_whole for label in index.labels):
            raise error_at(
                labelling.site(take),
                "this index stands where an axis is reduced, or has one scale; "
                "index the array before the call",
            )
        picked, others = ({label.full for label in each.labels} for each in (index, use))
        dims = [dim for dim, group in groups.items() if not picked.isdisjoint(group)]
        placed = _place(labelling, index, _only(groups, *dims), dims, may_turn=False)
        if placed is None or not dims or any(others.intersection(groups[dim]) for dim in dims):
            return None
        placements[index], may_turn = placed, len(dims) == 1
        indexed = tuple(label for label in use.labels if label.is_indexed)
        pairs = ((INDEXED, indexed) if dim in dims else (dim, groups[dim]) for dim in groups)
        groups, required = dict(pairs), (*required, INDEXED)
        if packed_axis is not None:
            packed_axis = axes_of(use.labels).index(K) - len(use.labels)
    view, is_gathered = labelling.views[int(labelling.node(use).detail)], False
    if packed_axis is not None:
        view, is_gathered = byte_view(view, packed_axis)
    if (placement := _place(labelling, use, groups, required, view, may_turn)) is None:
        return None
    return placements | {use: placement._replace(packed_axis=packed_axis, gathered=is_gathered)}


def loaded_dims(labelling: Labelling, placements: Mapping[Use, Placement], use: Use) -> Dims:
    """The kernel's dimensions of an argument, or of a take."""
    if labelling.node(use).op != TAKE:
        return placements[use].dims
    source, index = (placements[operand].dims for operand in labelling.uses[use])
    return tuple(dim for own in source for dim in (index if own == INDEXED else [own]))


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
    """Places all the arrays that an operand is made of. None if one of them cannot fold."""
    stored, *links = labelling.chain(operand)
    packing = labelling.node(links[0]).packing if links else None
    placements = _place_loaded(labelling, stored, groups, required, packing and packing.axis)
    if placements is None:
        return None
    # Scales have the batch only if the operand has.
    dims = loaded_dims(labelling, placements, stored)
    groups = {dim: group for dim, group in groups.items() if dim in dims}
    others = ((link, x) for link in links for x in labelling.uses[link][1:] if x.labels)
    for link, other in others:
        loaded = labelling.chain(other)[0]
        if labelling.node(link).op == APPEND:
            own = _place_appended(labelling, loaded, _only(groups, *dims))
        else:
            own = _place_loaded(labelling, loaded, groups, groups.keys() - {BATCH})
        if own is None:
            return None
        placements |= own
    return placements


def _place_appended(labelling: Labelling, use: Use, groups: Groups) -> dict[Use, Placement] | None:
    """It lies as the array before it does, whose `groups` come in their stored order."""
    own = {**groups, K: tuple(label for label in use.labels if label.is_appended) or groups[K]}
    placement = _place(labelling, use, own, own, may_turn=False)
    return {use: placement} if placement else None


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
