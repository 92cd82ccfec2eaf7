"""The cheapest set of values through which all that some values give can reach some others."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping

_SOURCE, _SINK = "source", "sink"


def min_cut(
    costs: Mapping[int, int],
    edges: Iterable[tuple[int, int]],
    sources: Iterable[int],
    sinks: Iterable[int],
) -> set[int]:
    """The vertices of least total cost that lie on every path from a source to a sink.

    Of equal cuts it gives the one nearest the sinks. This is Edmonds and Karp's maximum flow, with
    each vertex as an edge from `(v, 0)` to `(v, 1)`.
    """
    room: defaultdict[Hashable, dict[Hashable, float]] = defaultdict(dict)
    links: list[tuple[Hashable, Hashable, float]] = [((v, 0), (v, 1), n) for v, n in costs.items()]
    links += [((start, 1), (end, 0), math.inf) for start, end in edges]
    links += [(_SOURCE, (v, 0), math.inf) for v in sources]
    links += [((v, 1), _SINK, math.inf) for v in sinks]
    for start, end, capacity in links:
        room[start][end], room[end][start] = capacity, 0

    while _SOURCE in (onward := _search(_SINK, lambda to: [x for x in room[to] if room[x][to]])):
        path, at = [], _SOURCE
        while at != _SINK:
            path.append((at, at := onward[at]))  # type: ignore[assignment]
        flow = min(room[start][end] for start, end in path)
        for start, end in path:
            room[start][end] -= flow
            room[end][start] += flow
    return {v for v in costs if (v, 1) in onward and (v, 0) not in onward}


def _search(
    root: Hashable, neighbours: Callable[[Hashable], Iterable[Hashable]]
) -> dict[Hashable, Hashable]:
    """Each vertex that a breadth-first search finds, with the one that it was found from."""
    found, pending = {root: root}, deque([root])
    while pending:
        vertex = pending.popleft()
        for neighbour in neighbours(vertex):
            if neighbour not in found:
                found[neighbour] = vertex
                pending.append(neighbour)
    return found
