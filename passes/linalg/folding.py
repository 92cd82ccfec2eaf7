"""Folds a tensor of any rank into a kernel's parameter, which has one dimension for each axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gemmc.dialect.plan.workload import BATCH
from gemmc.passes.linalg.labels import Frame, Labels, axis_name, extent_of, outermost_first
from gemmc.passes.linalg.remarks import Declined
from gemmc.passes.linalg.size import ONE, Shape, product

Groups = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Folding:
    """`groups` lists, for each dimension of the parameter, those of `shape` that it holds.

    A dimension of extent 1 is in no group, and an empty group has extent 1.
    """

    shape: Shape
    groups: Groups

    @property
    def folded(self) -> Shape:
        return tuple(product(self.shape[dim] for dim in group) for group in self.groups)

    @property
    def order(self) -> list[int]:
        return [dim for group in self.groups for dim in group]

    @property
    def changes_nothing(self) -> bool:
        return self.folded == self.shape and self.order == sorted(self.order)

    @property
    def is_view(self) -> bool:
        """Whether a kernel can take a dense array of `shape` where it lies."""
        dims = [dim for dim, size in enumerate(self.shape) if size != ONE]
        groups = [[dims.index(dim) for dim in group] for group in self.groups if group]
        is_contiguous = not groups or groups[-1][-1] == len(dims) - 1
        return is_contiguous and all(g == list(range(g[0], g[-1] + 1)) for g in groups)


def fold(
    labels: Labels, frame: Frame, axes: Sequence[str], *, as_row: bool = False
) -> tuple[Folding, tuple[str, ...]]:
    """Also gives the axis of each group: `axes`, with the last two in their order in memory.

    A vector that has to be a matrix is one row `as_row`, which is the faster to load.
    """
    if mixed := next((label for label in labels if len(label) > 1), None):
        names = " and the ".join(dict.fromkeys(axis_name(digit.axis) for digit in mixed))
        raise Declined(f"it has a tensor with a dimension that mixes parts of the {names}")
    groups = {
        axis: tuple(labels.index((digit,)) for digit in outermost_first(labels, axis, frame))
        for axis in axes
    }
    order = list(axes)
    if len(order) >= 2 and BATCH not in order[-2:]:
        rows, columns = groups[order[-2]], groups[order[-1]]
        if rows and (rows[-1] > columns[-1] if columns else as_row):
            order[-2:] = order[-1], order[-2]
    folding = Folding(tuple(map(extent_of, labels)), tuple(groups[axis] for axis in order))
    return folding, tuple(order)
