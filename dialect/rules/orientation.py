"""Follows a tile's axes through transposes, to find the values that cannot meet in it."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence

from gemmc.dialect.plan.workload import WHOLE, swap_last_two
from gemmc.dialect.rules.graph import REDUCE, TRANSPOSE, Node, Nodes, is_elementwise

# For each dimension of a value, the axis of the kernel's root that it runs along, from the last.
Axes = tuple[int, ...]


class Orientation:
    """`crossed` has each (user, operand) in which the operand lies across its user's tile."""

    def __init__(self, nodes: Nodes, roots: Iterable[int]) -> None:
        self._nodes = nodes
        self._axes: dict[int, Axes] = {root: tuple(range(-nodes[root].ndim, 0)) for root in roots}
        self.crossed: set[tuple[int, int]] = set()

    def add(self, number: int, leads: Sequence[int], at_hand: Container[int]) -> bool:
        """Whether a node can lie as one of the `leads` does, with any crossed operand `at_hand`."""
        node = self._nodes[number]
        inside = [x for x in node.operands if x in self._axes] * is_elementwise(node)
        for lead in leads:
            across = [x for x in inside if not _line_up(self._axes[x], self._axes[lead])]
            if all(x in at_hand for x in across):
                self._axes[number] = _axes_after(node, self._axes[lead])
                self.crossed.update((number, x) for x in across)
                return True
        return False


def _line_up(first: Axes, second: Axes) -> bool:
    return all(a == b for a, b in zip(reversed(first), reversed(second), strict=False))


def _axes_after(node: Node, axes: Axes) -> Axes:
    if node.op == TRANSPOSE:
        return swap_last_two(axes)
    if node.op == REDUCE and node.ndim < len(axes):
        sizes = (1,) * (len(axes) - len(node.block)) + node.block
        return tuple(axis for axis, size in zip(axes, sizes, strict=True) if size != WHOLE)
    return (*range(-node.ndim, -len(axes)), *axes)
