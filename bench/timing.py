"""Times candidates side by side. A GPU's clock follows its power, so only their ratio is stable."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

Call = Callable[[], Any]

# Long enough to hide a replay's own cost, and short enough for the candidates to alternate often.
GRAPH_SECONDS = 2e-3
_MAX_CALLS = 128
# A burst follows a rest, and is over before the power limit lowers the clock as load does.
_REST_SECONDS, _BURST_ROUNDS, _LOAD_SECONDS = 0.15, 3, 0.35
_HEAT_ROUNDS = 4
REGIMES = ("burst", "sustained")


class WrongResultError(Exception):
    pass


def copies_needed(size: int, least: int = 2) -> int:
    """Of data of so many bytes, to pass three times L2, so that no call finds its inputs cached."""
    cache: int = torch.cuda.get_device_properties("cuda").L2_cache_size
    return max(least, 1 + 3 * cache // size)


def time_in_turns(
    candidates: Sequence[Sequence[Call]], rough_seconds: float, rounds: int
) -> dict[str, list[float]]:
    """Each candidate's seconds in each regime. It has a call for each copy of the data."""
    torch.cuda.synchronize()
    # A capture runs nothing, so it is part of the rest.
    rested = time.monotonic() + _REST_SECONDS
    graphs, calls = _graphs(candidates, rough_seconds)
    time.sleep(max(0, rested - time.monotonic()))
    burst = _median_seconds(graphs, 1, _BURST_ROUNDS)
    sustained = _median_seconds(graphs, math.ceil(_LOAD_SECONDS / sum(burst)), rounds)
    return {
        regime: [total / calls for total in totals]
        for regime, totals in zip(REGIMES, (burst, sustained), strict=True)
    }


def fastest_first(candidates: Sequence[Sequence[Call]], rough_seconds: float) -> list[int]:
    """The candidates' indices, by a heat that is too short for its times to be reported."""
    seconds = _median_seconds(_graphs(candidates, rough_seconds)[0], 1, _HEAT_ROUNDS)
    return sorted(range(len(candidates)), key=seconds.__getitem__)


def compare(name: str, result: Any, expected: Any, tolerance: float) -> None:
    difference = result.double() - expected
    if result.is_floating_point():
        error = float(difference.norm() / expected.norm())
        if not error < tolerance:
            raise WrongResultError(f"{name} is wrong, with relative error {error:.2g}")
    elif count := int(difference.count_nonzero()):
        raise WrongResultError(f"{name} is wrong in {count} of {result.numel()} elements")


def _graphs(candidates: Sequence[Sequence[Call]], rough_seconds: float) -> tuple[list[Any], int]:
    """A graph for each candidate, and the number of calls in one."""
    copies = len(candidates[0])
    repeats = math.ceil(min(_MAX_CALLS, GRAPH_SECONDS / rough_seconds) / copies)
    return [_capture(calls, repeats) for calls in candidates], repeats * copies


def _capture(calls: Sequence[Call], repeats: int) -> Any:
    graph = torch.cuda.CUDAGraph()
    # Results stay alive for a turn, so that a peer that allocates its own rotates them too.
    results = {}
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            for index, call in enumerate(calls):
                results[index] = call()
    return graph


def _median_seconds(graphs: Sequence[Any], warm_up: int, rounds: int) -> list[float]:
    events: list[list[tuple[Any, Any]]] = [[] for _ in graphs]
    order = list(range(len(graphs)))
    for _ in range(warm_up + rounds):
        for index in order:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            graphs[index].replay()
            end.record()
            events[index].append((start, end))
        order.reverse()
    torch.cuda.synchronize()
    return [
        statistics.median(start.elapsed_time(end) for start, end in pairs[warm_up:]) / 1e3
        for pairs in events
    ]
