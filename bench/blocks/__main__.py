"""Times work of several kernels: jitted, under torch.compile with our backend, and under Inductor.

"/bare" is a time over that of our own plain products alone. "Inductor/" is Inductor's time over
ours. Each row compiles in a process of its own, all at once, and they then take turns on the GPU.
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch

import gemmc
from bench.blocks.works import UNSEEN_WORKS, WORKS, Work
from bench.processes import prepare_to_fork, run_rows
from bench.timing import REGIMES, Call, compare, copies_needed, time_in_turns

_BARE, _INDUCTOR, _OURS = "bare", "inductor", ("jitted", "backend")
# On a GPU, `torch._int_mm` refuses fewer rows.
_LEAST_INT_ROWS = 17


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.blocks", description=__doc__)
    unseen = [work.name for work in UNSEEN_WORKS]
    parser.add_argument(
        "--works", nargs="+", choices=WORKS, default=unseen, help="by default, all but Llama's"
    )
    parser.add_argument("--m", nargs="+", type=int, default=[16, 4096], help="numbers of rows")
    parser.add_argument("--rounds", type=int, default=8, help="replays of each graph under load")
    parser.add_argument("--kernels", action="store_true", help="list each one's launches")
    options = parser.parse_args()
    if min(*options.m, options.rounds) < 1:
        parser.error("--m and --rounds must be at least 1")
    prepare_to_fork()
    rows = [
        (WORKS[name], max(m, _LEAST_INT_ROWS) if name == "int8" else m)
        for name in options.works
        for m in options.m
    ]
    names = "".join(f"{name:>10}" for name in (_BARE, _INDUCTOR, *_OURS))
    heading = f"{'microseconds':30}{names}   /bare: {', '.join(_OURS)}   Inductor/"
    questions: list[Callable[[Row], str]] = [partial(Row.times, rounds=options.rounds)]
    questions += [Row.launches] * options.kernels
    run_rows(
        rows, _label, partial(_ask, Row.check), heading, *(partial(_ask, x) for x in questions)
    )


def _label(row: tuple[Work, int]) -> str:
    work, m = row
    return f"{work.name:14}{m:5}"


def _ask(question: Callable[[Row], str], row: tuple[Work, int]) -> str:
    return "\n".join(f"{_label(row)} {line}" for line in question(_row(*row)).splitlines())


@cache
def _row(work: Work, m: int) -> Row:
    return Row(work, m, "cuda")


@gemmc.jit
def _product(x: Any, w: Any) -> Any:
    return (x @ w.T).astype("bf16")


def _products(operands: Sequence[tuple[Any, Any]]) -> list[Any]:
    return [_product(*pair) for pair in operands]


class Row:
    """A work at one number of rows. Each contender has a call for each draw of the data."""

    def __init__(self, work: Work, m: int, device: str) -> None:
        # The parent must fork, so it imports nothing that could start CUDA.
        from gemmc.frontend.torch_backend import compile_graph

        self._work = work
        with torch.device(device):
            self._draws = [work.data(m)]
            count = copies_needed(sum(array.nbytes for array in self._draws[0]))
            self._draws += [work.data(m) for _ in range(count - 1)]
            operands = [work.operands(*data) for data in self._draws]
        self._rough_seconds = sum(w.numel() * max(m / 3e14, 1e-12) for _, w in operands[0])
        options = {"compile_threads": 1}
        compiled = partial(torch.compile, dynamic=False, fullgraph=True, options=options)
        functions = {
            _INDUCTOR: compiled(work.eager),
            "jitted": gemmc.jit(work.jitted),
            "backend": compiled(work.eager, backend=compile_graph),
        }
        self._calls: dict[str, list[Call]] = {
            _BARE: [partial(_products, pairs) for pairs in operands],
            **{name: [partial(f, *data) for data in self._draws] for name, f in functions.items()},
        }

    def check(self) -> str:
        """Compiles each contender, and compares its results with eager mode's."""
        expected = self._work.eager(*self._draws[0])
        self._calls[_BARE][0]()
        for name in (_INDUCTOR, *_OURS):
            for found, wanted in zip(self._calls[name][0](), expected, strict=True):
                compare(name, found, wanted.double(), self._work.tolerance)
        torch.cuda.empty_cache()
        return ""

    def times(self, rounds: int) -> str:
        seconds = time_in_turns(list(self._calls.values()), self._rough_seconds, rounds)
        torch.cuda.empty_cache()
        lines = []
        for regime in REGIMES:
            own = dict(zip(self._calls, seconds[regime], strict=True))
            ratios = [own[name] / own[_BARE] for name in _OURS]
            ratios += [own[_INDUCTOR] / own[name] for name in _OURS]
            columns = [f"{each * 1e6:10.1f}" for each in own.values()]
            lines.append("".join([f"{regime:10}", *columns, *(f"{x:9.3f}" for x in ratios)]))
        return "\n".join(lines)

    def launches(self) -> str:
        """The microseconds from each launch's end to the next one's, as they may overlap."""
        lines = []
        for name, calls in self._calls.items():
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                calls[0]()
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as seen:
                graph.replay()
                torch.cuda.synchronize()
            events = (x for x in seen.events() if x.device_type == torch.autograd.DeviceType.CUDA)
            last, parts = -math.inf, []
            for event in sorted(events, key=lambda event: event.time_range.end):
                start, last = max(event.time_range.start, last), event.time_range.end
                parts.append(f"{event.name[:16]} {last - start:.1f}")
            lines.append(f"{name:10}{', '.join(parts)}")
        return "\n".join(lines)


if __name__ == "__main__":
    main()
