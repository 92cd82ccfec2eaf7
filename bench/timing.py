"""Times candidates side by side. A GPU's clock follows its power, so only their ratio is stable."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from bench.cases.case import Case

Call = Callable[[], Any]

# Long enough to hide a replay's own cost, and short enough for the candidates to alternate often.
_GRAPH_SECONDS = 2e-3
_MAX_CALLS = 128
# A burst follows a rest, and is over before the power limit lowers the clock as load does.
_REST_SECONDS, _BURST_ROUNDS, _LOAD_SECONDS = 0.15, 3, 0.35
REGIMES = ("burst", "sustained")


class WrongResultError(Exception):
    pass


class Times(NamedTuple):
    """Median seconds for a call: of the fastest peer, and of each of our kernels."""

    peer: float
    ours: list[float]


class Buffers:
    """One draw of a case's data, with every candidate's own arrays and its call on them."""

    def __init__(self, case: Case, kernels: Sequence[Callable[..., Any]], device: str) -> None:
        self._case = case
        self._data = case.data(device)
        self._peers = case.peers(*self._data)
        arguments, self._out = case.arguments(*self._data), case.output(device)
        self._ours = [partial(kernel, *arguments, out=self._out) for kernel in kernels]
        self.calls: list[Call] = [*(peer.run for peer in self._peers), *self._ours]
        # No peer's arrays are smaller than ours. A weight holds several.
        arrays = [array for each in arguments for array in getattr(each, "arrays", [each])]
        self.fewest_bytes: int = sum(array.nbytes for array in (*arrays, self._out))

    def check(self) -> None:
        case = self._case
        expected = case.expected(*self._data)
        for peer in self._peers:
            own = peer.expected() if peer.expected else expected
            compare(peer.name, peer.run(), own, case.tolerance)
        for index, call in enumerate(self._ours):
            self._out.copy_(case.output(self._out.device))
            call()
            name = f"our kernel {index}" if len(self._ours) > 1 else "our kernel"
            compare(name, self._out, expected, case.tolerance)


def time_side_by_side(
    case: Case, kernels: Sequence[Callable[..., Any]], rounds: int
) -> dict[str, Times]:
    """Checks the result of each of the case's peers and of each kernel, then times both regimes."""
    first = Buffers(case, kernels, "cuda")
    first.check()
    more = copies_needed(first.fewest_bytes) - 1
    buffers = [first, *(Buffers(case, kernels, "cuda") for _ in range(more))]
    candidates = list(zip(*(each.calls for each in buffers), strict=True))
    peers = len(candidates) - len(kernels)
    return {
        regime: Times(min(seconds[:peers]), seconds[peers:])
        for regime, seconds in time_in_turns(candidates, case.rough_seconds, rounds).items()
    }


def copies_needed(size: int) -> int:
    """Of data of so many bytes, to pass three times L2, so that no call finds its inputs cached."""
    cache: int = torch.cuda.get_device_properties("cuda").L2_cache_size
    return 1 + max(1, 3 * cache // size)


def time_in_turns(
    candidates: Sequence[Sequence[Call]], rough_seconds: float, rounds: int
) -> dict[str, list[float]]:
    """Each candidate's seconds in each regime. It has a call for each copy of the data."""
    copies = len(candidates[0])
    repeats = math.ceil(min(_MAX_CALLS, _GRAPH_SECONDS / rough_seconds) / copies)
    graphs = [_capture(calls, repeats) for calls in candidates]

    def times(warm_up: int, timed: int) -> list[float]:
        return [total / (repeats * copies) for total in _median_seconds(graphs, warm_up, timed)]

    one_round = sum(_median_seconds(graphs, 1, 1))
    time.sleep(_REST_SECONDS)
    burst = times(1, _BURST_ROUNDS)
    return dict(
        zip(REGIMES, (burst, times(math.ceil(_LOAD_SECONDS / one_round), rounds)), strict=True)
    )


def compare(name: str, result: Any, expected: Any, tolerance: float) -> None:
    difference = result.double() - expected
    if result.is_floating_point():
        error = float(difference.norm() / expected.norm())
        if not error < tolerance:
            raise WrongResultError(f"{name} is wrong, with relative error {error:.2g}")
    elif count := int(difference.count_nonzero()):
        raise WrongResultError(f"{name} is wrong in {count} of {result.numel()} elements")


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
