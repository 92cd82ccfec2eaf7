"""Times candidates side by side. A GPU's clock follows its power, so only their ratio is stable."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch

from bench.suites import Case

Candidate = Callable[..., Any]

# Long enough to hide a replay's own cost, and short enough for the candidates to alternate often.
_GRAPH_SECONDS = 2e-3
_ASSUMED_FLOPS = 6e14
_MAX_CALLS = 128
# Twice the rounding error of bf16, as a share of the result's norm.
_TOLERANCE = 2**-8


def time_side_by_side(case: Case, candidates: Sequence[Candidate], rounds: int) -> list[float]:
    """Checks each candidate's result, and gives its median time for a call in seconds."""
    buffers = _rotating_buffers(case)
    _check(case, candidates, *buffers[0])
    wanted = min(_MAX_CALLS, _GRAPH_SECONDS * _ASSUMED_FLOPS / case.flops)
    calls = buffers * math.ceil(wanted / len(buffers))
    graphs = [_capture(candidate, calls) for candidate in candidates]

    events: list[list[tuple[Any, Any]]] = [[] for _ in graphs]
    order = list(range(len(graphs)))
    for _ in range(rounds + 2):
        for index in order:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            graphs[index].replay()
            end.record()
            events[index].append((start, end))
        order.reverse()
    torch.cuda.synchronize()
    return [
        statistics.median(start.elapsed_time(end) for start, end in pairs[2:]) / 1e3 / len(calls)
        for pairs in events
    ]


def _rotating_buffers(case: Case) -> list[tuple[list[Any], Any]]:
    """More than three times L2, so that no call finds its inputs cached."""
    arguments, out = first = case.arrays()
    size = sum(array.nbytes for array in (*arguments, out))
    cache = torch.cuda.get_device_properties(out.device).L2_cache_size
    return [first, *(case.arrays() for _ in range(max(1, 3 * cache // size)))]


def _check(case: Case, candidates: Sequence[Candidate], arguments: list[Any], out: Any) -> None:
    expected = case.expected(arguments)
    for index, candidate in enumerate(candidates):
        candidate(*arguments, out=out.fill_(math.nan))
        error = float((out.float() - expected).norm() / expected.norm())
        if not error < _TOLERANCE:
            raise SystemExit(f"{case}: candidate {index} is wrong, with relative error {error:.2g}")


def _capture(candidate: Candidate, calls: list[tuple[list[Any], Any]]) -> Any:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for arguments, out in calls:
            candidate(*arguments, out=out)
    return graph
