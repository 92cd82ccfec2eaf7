"""Ranges, reshapes and concatenations. No kernel computes one: it shares memory with its sources.

A view lies in its source, unless it must have memory elsewhere, as a result and a concatenation
must. Then the kernels that make its sources write them into it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gemmc.dialect.rules.graph import ARGUMENT, Node, Nodes, ancestors
from gemmc.runtime.errors import Error
from gemmc.runtime.format.aliases import CONCAT, RANGE, REFOLD, VIEWS, Alias, Aliases, View
from gemmc.runtime.format.expressions import evaluate

Shape = tuple[int, ...]


class Copy(NamedTuple):
    """An operand of a `user`, or with None a result, that can share no memory for some `reason`."""

    user: int | None
    position: int
    reason: str


def view_in(node: Node) -> View:
    """A node has the axis as its `detail`, the sizes as its `block`, and any count in `start`."""
    return View(node.op, int(node.detail), node.block, *node.start)


def view_shape(view: View, sources: Sequence[Shape]) -> Shape:
    """A size is negative if it is not known. It may also be a framework's symbol."""
    symbols: dict[str, int] = {}

    def spelt(size: int) -> str:
        if isinstance(size, int):
            return str(size) if size >= 0 else "unknown"
        symbols[name := f"symbol{len(symbols)}"] = size
        return name

    def size_of(text: str) -> int:
        return -1 if "unknown" in text else int(text) if text.isdigit() else evaluate(text, symbols)

    texts = [list(map(spelt, source)) for source in sources]
    for need in (need for need in view.needs(texts) if need.condition == "0"):
        shapes = " and ".join(f"[{', '.join(text)}]".replace("unknown", "?") for text in texts)
        raise Error(f"needs that {need.message}, which is not so for {shapes}")
    return tuple(map(size_of, view.shape(texts)))


def share_memory(
    nodes: Nodes, results: Sequence[int], also_read: Sequence[int] = ()
) -> tuple[Aliases, list[Copy]]:
    """The aliases between nodes. They hold only if no copy is missing."""
    views = [n for n in ancestors(nodes, [*results, *also_read]) if nodes[n].op in VIEWS]
    copies = [
        Copy(None, position, "is part of an array, or returned twice")
        for position, result in enumerate(results)
        if nodes[result].op == RANGE or (result in views and result in results[:position])
    ]
    # The values whose place is settled, and those with gaps between their elements.
    settled = {result for result in results if nodes[result].op != RANGE}
    sparse: set[int] = set()
    holders = set()
    for number in reversed(views):
        node = nodes[number]
        if node.op != CONCAT and number not in settled:
            continue
        holders.add(number)
        is_sparse = node.op == CONCAT or number in sparse
        for position, source in enumerate(node.operands):
            own = nodes[source]
            would_join = is_sparse and own.op == REFOLD and len(own.block) > 1
            if own.op in (ARGUMENT, RANGE) or source in settled or would_join:
                copies.append(Copy(number, position, "cannot be written into it"))
            else:
                settled.add(source)
                sparse.update([source] * is_sparse)
    for number in (number for number in views if number not in holders):
        node = nodes[number]
        if node.operands[0] in sparse and view_in(node).axes > 1:
            copies.append(Copy(number, 0, "has gaps between the axes that are joined"))
        elif node.op == RANGE or node.operands[0] in sparse:
            sparse.add(number)
    aliases = (Alias(view_in(nodes[n]), nodes[n].operands, n, n in holders) for n in views)
    return Aliases(aliases), copies


def sharing(aliases: Aliases) -> set[int]:
    """Every value that is a view or the source of one."""
    return {value for alias in aliases.all for value in (alias.value, *alias.sources)}
