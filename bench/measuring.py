"""Takes one case from its data to its times. All of this runs in a worker."""

from __future__ import annotations

import gc
import random
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch

from bench.cases.case import Case, shared_function
from bench.peers.peer import Call, Peer
from bench.timing import (
    GRAPH_SECONDS,
    WrongResultError,
    compare,
    copies_needed,
    fastest_first,
    time_in_turns,
)
from gemmc.dialect.plan.config import SWEEPS, Config, cross
from gemmc.frontend.jit.calls import listed

# Of a result with more rows, every seventh is checked: that meets each tile, at varying places.
_MOST_CHECKED_ROWS, _ROW_STEP = 512, 7
# Some of them round scales and partial sums to bf16.
_OPTIONAL_TOLERANCE = 2**-6
# More peers would draw a burst out, and the fastest of many has luck on its side.
_FINALISTS = 3
# A worker that holds less than this is not worth a search for cycles.
_IDLE_BYTES = 2**28


class Times(NamedTuple):
    """Median seconds for a call."""

    ours: float
    peers: dict[str, float]


class Measurement(NamedTuple):
    regimes: dict[str, Times]
    config: str
    failures: dict[str, str]
    """Why each optional peer was left out."""


class Buffers:
    """One draw of a case's data, with every candidate's own arrays and its call on them."""

    def __init__(self, case: Case, device: str) -> None:
        self._case, self._function = case, shared_function(case)
        self._data = case.data(device)
        self._arguments, self._out = case.arguments(*self._data), case.output(device)
        self.ours: Call = partial(case.call, self._function, *self._arguments, out=self._out)
        self.peers = case.peers(*self._data)

    @property
    def fewest_bytes(self) -> int:
        """That a call touches. No peer's arrays are smaller than ours. A weight holds several."""
        arrays = [array for each in self._arguments for array in getattr(each, "arrays", [each])]
        return int(self._case.share_read * sum(array.nbytes for array in (*arrays, self._out)))

    def check(self) -> dict[int, str]:
        """Raises if a result is wrong, but returns the errors of optional peers by their index."""
        case, failures = self._case, {}
        is_sampled = case.m > _MOST_CHECKED_ROWS and bool(case.row_arrays)

        def sample(x: Any) -> Any:
            return x[..., (case.m - 1) % _ROW_STEP :: _ROW_STEP, :] if is_sampled else x

        expected = case.expected(
            *(sample(x) if index in case.row_arrays else x for index, x in enumerate(self._data))
        )
        self.ours()
        if is_sampled and self._out.isnan().any():
            raise WrongResultError("our kernel left some of its result unwritten, or NaN")
        compare("our kernel", sample(self._out), expected, case.tolerance)
        for index, peer in enumerate(self.peers):
            tolerance = max(case.tolerance, _OPTIONAL_TOLERANCE * peer.is_optional)
            try:
                if peer.expected:
                    compare(peer.name, peer.run(), peer.expected(), tolerance)
                else:
                    compare(peer.name, sample(peer.run()), expected, tolerance)
            except Exception as error:
                failures[index] = f"{type(error).__name__}: {error}"
                if not peer.is_optional or len(failures) == len(self.peers):
                    raise
        return failures

    def config(self) -> str:
        """Of each kernel that the call runs, which may be more than `compile` would give."""
        function = self._function
        call = function._trace(
            *function._binder.bind(tuple(self._arguments), {}), listed(self._out)
        )
        configs = function._configs_for(call, function._specialize(call), None, None)
        return " + ".join(map(_summary, configs))


def rehearse(case: Case, share_of_memory: float) -> None:
    """Does all that is slow only the first time in a process: plans, compiles and loads kernels."""
    torch.cuda.set_per_process_memory_fraction(min(share_of_memory, 1.0))
    try:
        with _leaving_memory_free():
            _rehearse(case)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def _rehearse(case: Case) -> None:
    buffers = Buffers(case, "cuda")
    buffers.ours()
    # In a random order, so that workers which need the same kernels compile different ones.
    for peer in random.sample(buffers.peers, len(buffers.peers)):
        with suppress(Exception):
            peer.run()
    buffers.check()


def measure(case: Case, rounds: int) -> Measurement:
    """Checks every result, and then times ours and the fastest peers in both regimes."""
    with _leaving_memory_free():
        return _measure(case, rounds)


def _measure(case: Case, rounds: int) -> Measurement:
    first = Buffers(case, "cuda")
    failures, names = first.check(), [peer.name for peer in first.peers]
    # A call that fills a graph is bound by arithmetic, and a second copy would double the graph.
    copies = copies_needed(first.fewest_bytes, 1 if case.rough_seconds > GRAPH_SECONDS else 2)
    buffers = [first, *(Buffers(case, "cuda") for _ in range(copies - 1))]
    entrants = [
        (name, [_prepared(each.peers[index]) for each in buffers])
        for index, name in enumerate(names)
        if index not in failures
    ]
    if len(entrants) > _FINALISTS:
        ranking = fastest_first([calls for _, calls in entrants], case.rough_seconds)
        entrants = [entrants[index] for index in ranking[:_FINALISTS]]
    finalists = dict(entrants)
    candidates = [*finalists.values(), [each.ours for each in buffers]]
    regimes = {
        regime: Times(ours, dict(zip(finalists, peers, strict=True)))
        for regime, (*peers, ours) in time_in_turns(candidates, case.rough_seconds, rounds).items()
    }
    return Measurement(regimes, first.config(), {names[i]: why for i, why in failures.items()})


def _prepared(peer: Peer) -> Call:
    """An optional peer's first call repacks its arrays, which a graph must not hold."""
    if peer.is_optional:
        peer.run()
    return peer.run


@contextmanager
def _leaving_memory_free() -> Iterator[None]:
    """For the other workers."""
    try:
        yield
    except Exception as error:
        traceback.clear_frames(error.__traceback__)
        raise
    finally:
        if torch.cuda.memory_allocated() > _IDLE_BYTES:
            gc.collect()
        torch.cuda.empty_cache()


def _summary(config: Config) -> str:
    if config.atom in SWEEPS:
        return "sweep"
    summary = f"{config.schedule} {cross(config.tile)} in {cross(config.cluster)}"
    return (
        summary + " swapped" * config.swap_ab + f" split {config.split_k}" * (config.split_k != 1)
    )
