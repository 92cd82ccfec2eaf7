"""Decides how one of the caller's arrays becomes a kernel's tensor."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from gemmc.dialect.plan.workload import swap_last_two
from gemmc.dialect.rules.axes import Label, Labels
from gemmc.frontend.specialize.shape_inference import Shape
from gemmc.runtime.arrays import ArrayView, library_of, view_of
from gemmc.runtime.arrays.layout import Axes, alignment, as_bytes, dense_strides, fold
from gemmc.runtime.dtypes import DTYPES

# For each of the kernel's dimensions (batch, m, n, k), the labelled axes that fold into it.
Groups = Mapping[str, Labels]


class Placement(NamedTuple):
    """The array is broadcast to `shape`, then copied if need be, then viewed through `axes`.

    A packed array is first taken as its bytes, and everything here counts those.
    """

    shape: Shape
    # The label of each axis, or None where it has extent 1 and the kernel broadcasts it.
    labels: tuple[Label | None, ...]
    # The kernel's dimension that each of the tensor's dimensions runs along.
    dims: tuple[str, ...]
    axes: Axes
    align: int
    expanded: bool
    copied: bool
    # Labels that the array lacks. It fits only for as long as their extent stays 1.
    pinned: Labels
    # Counted from the end, so that it holds before and after broadcasting.
    packed_axis: int | None = None
    # Whether its bytes take a copy to lie along that axis.
    gathered: bool = False

    @property
    def is_direct(self) -> bool:
        return not (self.copied or self.expanded or self.gathered)

    @property
    def copied_elements(self) -> int:
        return math.prod(self.shape) if self.copied else 0


def row_major(view: ArrayView) -> ArrayView:
    """What a fresh dense array of the same type and shape looks like."""
    shape = view.shape
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return view._replace(strides=strides, address=0)


def place(
    view: ArrayView,
    labels: Labels,
    groups: Groups,
    extents: Mapping[Label, int],
    required: Collection[str] = (),
    may_turn: bool = True,
) -> Placement | None:
    """Folds an array into `groups`, broadcasting no `required` one. None if no copy would fold.

    Unless it `may_turn`, its dimensions keep the order of the groups.
    """
    # An axis of extent 1 where the product has extent 1 counts as spanning it, so that a kernel
    # compiled for one row also takes the same arrays with more rows.
    own = dict(zip(labels, view.shape, strict=True))
    spanned = {label for label, extent in own.items() if extent == extents[label]}
    dims = tuple(
        dim
        for dim, group in groups.items()
        if dim in required
        or spanned.issuperset(group)
        or any(own.get(label, 1) != 1 for label in group)
    )
    needed = [label for dim in dims for label in groups[dim]]
    pinned = tuple(label for label in needed if label not in spanned and extents[label] == 1)
    expanded = [label for label in needed if label not in spanned and extents[label] != 1]
    if expanded:
        view, labels = _expand(view, labels, {label: extents[label] for label in expanded})
    kept = tuple(label if label in needed and label not in pinned else None for label in labels)

    def axes_of(order: tuple[str, ...]) -> Axes:
        return tuple(tuple(kept.index(x) for x in groups[dim] if x in kept) for dim in order)

    def likelihood(order: tuple[str, ...]) -> tuple[bool, Axes]:
        last = axes_of(order)[-1:]
        return any(view.strides[group[-1]] == 1 for group in last if group), last

    # Where extents of 1 let both orders fit, the one that the strides name is the likelier at
    # other sizes, and then the caller's own.
    orders = [dims] if len(dims) < 2 or not may_turn else [dims, swap_last_two(dims)]
    orders.sort(key=likelihood, reverse=True)
    for copied in (False, True):
        source = row_major(view) if copied else view
        for order in orders:
            axes = axes_of(order)
            if fold(source, axes) is not None:
                align = _alignment(source, axes)
                return Placement(
                    view.shape, kept, order, axes, align, bool(expanded), copied, pinned
                )
    return None


def groups_at(groups: Groups, labels: Labels) -> Groups | None:
    """`groups` for an array whose labels may count blocks or parts. A whole axis leaves its group.

    None if leading axes fold into rows that come in blocks: a block would straddle matrices.
    """
    coarser = dict(groups)
    for label in labels:
        for dim, group in groups.items():
            if label.full not in group or label.is_full:
                continue
            if not label.is_whole and len(group) > 1:
                return None
            coarser[dim] = () if label.is_whole else (label,)
    return coarser


def _expand(
    view: ArrayView, labels: Labels, extents: Mapping[Label, int]
) -> tuple[ArrayView, Labels]:
    """Repeats the array along some labels with stride 0. Those that it lacks go in front."""
    shape = dict(zip(labels, view.shape, strict=True)) | dict(extents)
    strides = dict(zip(labels, view.strides, strict=True)) | dict.fromkeys(extents, 0)
    labels = (*(label for label in extents if label not in labels), *labels)
    return view._replace(
        shape=tuple(shape[label] for label in labels),
        strides=tuple(strides[label] for label in labels),
    ), labels


def _alignment(view: ArrayView, axes: Axes) -> int:
    align = alignment(view, axes)
    sizes = [math.prod(view.shape[axis] for axis in group) for group in axes]
    if len(axes) > 1 and axes[-2] and sizes[-2] == 1 and 0 not in sizes:
        # A single row needs no pitch. Allow for the one that more rows would have: the array's
        # own if it is cut from a wider one, else the row's length.
        pitch = max(sizes[-1], *(view.strides[group[-1]] for group in axes[-2:] if group))
        return math.gcd(align, pitch * DTYPES[view.dtype].bytes)
    return align


def byte_view(view: ArrayView, axis: int) -> tuple[ArrayView, bool]:
    """What `bytes_along` gives, and whether that takes a copy."""
    in_place = as_bytes(view, axis)
    seen = in_place or as_bytes(_innermost(view, axis), axis)
    assert seen is not None, "the copy is contiguous along the axis"
    return seen, in_place is None


def bytes_along(array: Any, axis: int, stream: int | None = None) -> Any:
    """An integer array as its bytes, laid along `axis`. Only wide, strided ones are copied."""
    view, library = view_of(array), library_of(array)
    if as_bytes(view, axis) is None:
        dense = _innermost(view, axis)
        copy, _ = library.empty(dense.dtype, dense.shape, dense.strides, dense.device, stream)
        library.assign(copy, array, stream)
        view = view_of(copy)
    return library.restrided(byte_view(view, axis)[0])


def _innermost(view: ArrayView, axis: int) -> ArrayView:
    strides = dense_strides(view.shape, ((axis % len(view.shape),),))
    return view._replace(strides=strides, address=0)
