"""How a rule states a change to a function, for a front end to make in a trace or in IR."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gemmc.dialect.rules.graph import Node, Nodes


class Added(NamedTuple):
    """A node that follows the function's own. It does the work of its `origin`, or helps to."""

    node: Node
    origin: int


def add_node(nodes: Nodes, added: list[Added], node: Node, origin: int) -> int:
    """Appends it to `added`, and gives its number."""
    added.append(Added(node, origin))
    return len(nodes) + len(added) - 1


class Rewrite(NamedTuple):
    """The readers of each key of `moved` are to read its value instead."""

    added: Sequence[Added]
    moved: Mapping[int, int]
