"""Times whole models under torch.compile, as CUDA graphs, and their compiles from empty caches.

Each model and backend has a process of its own, and all compile at once. They then take turns on
the GPU. A ratio is the peer's time over ours.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import signal
import statistics
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from multiprocessing.connection import wait
from typing import Any

from bench.decoding import LAYERS
from bench.model_worker import BACKENDS, ROWS, Entry, serve

_SPAWN = multiprocessing.get_context("spawn")
_ANSWER_SECONDS = 20
_LEAST_TURNS = 3


class Competitor:
    def __init__(self, entry: Entry, folder: str, threads: int) -> None:
        self.row, self.backend = entry.row, entry.backend
        self.pipe, far_end = _SPAWN.Pipe()
        caches = os.path.join(folder, f"{self.row}-{self.backend}")
        self._child = _SPAWN.Process(target=serve, args=(far_end, entry, caches, threads))
        self._child.start()
        far_end.close()

    def __str__(self) -> str:
        return f"{self.row:13}{self.backend:13}"

    def ask(self, question: str | None) -> Any:
        """None if it fails, which is printed and ends it."""
        try:
            if question:
                self.pipe.send(question)
            answer = self.pipe.recv() if self.pipe.poll(_ANSWER_SECONDS) else TimeoutError("hung")
        except (EOFError, OSError):
            answer = RuntimeError("its process crashed")
        if not isinstance(answer, Exception):
            return answer
        print(f"{self}failed: {answer}", flush=True)
        self.close()
        return None

    def close(self) -> None:
        if self._child.pid and not self.pipe.closed:
            with suppress(ProcessLookupError):
                os.killpg(self._child.pid, signal.SIGKILL)
            self._child.kill()
            self._child.join()
            self.pipe.close()


def main() -> None:
    options = _parse_options()
    entries = [
        Entry(row, backend, options.layers) for row in options.rows for backend in options.backends
    ]
    threads = max(1, len(os.sched_getaffinity(0)) // len(entries))
    print(f"{len(entries)} processes; Inductor's compile threads in each: {threads}", flush=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, ExitStack() as stack:
        started = [stack.enter_context(closing(Competitor(x, folder, threads))) for x in entries]
        ready = _await_compiles(started, options.compile_seconds)
        for row in options.rows:
            _time([each for each in ready if each.row == row], options.seconds)
        if options.kernels:
            for each in ready:
                if not each.pipe.closed and (kernels := each.ask("kernels")):
                    print(f"{each}\n{kernels}", flush=True)
        if failures := sum(each.pipe.closed for each in started):
            raise SystemExit(f"error: {failures} of the {len(entries)} did not finish")


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.models", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--layers", type=int, default=LAYERS, help="of the model that decodes")
    parser.add_argument("--seconds", type=float, default=3, help="for timing each row")
    parser.add_argument("--compile-seconds", type=float, default=600, help="for all the compiles")
    parser.add_argument("--kernels", action="store_true", help="list each one's slowest kernels")
    options = parser.parse_args()
    if options.layers < 1:
        parser.error(f"--layers must be at least 1, found {options.layers}")
    options.rows, options.backends = (
        list(dict.fromkeys(names)) for names in (options.rows, options.backends)
    )
    return options


def _await_compiles(competitors: Sequence[Competitor], seconds: float) -> list[Competitor]:
    """Ends those that take longer, as their tuning would disturb the timing."""
    deadline = time.monotonic() + seconds
    pending = {each.pipe: each for each in competitors}
    while pending and (answered := wait(list(pending), max(0, deadline - time.monotonic()))):
        for each in [pending.pop(pipe) for pipe in answered]:  # type: ignore[call-overload]
            if (took := each.ask(None)) is not None:
                print(f"{each}compiled in {took:.1f} s", flush=True)
    for each in pending.values():
        print(f"{each}was still starting or compiling after {seconds:g} s", flush=True)
        each.close()
    return [each for each in competitors if not each.pipe.closed]


def _time(competitors: Sequence[Competitor], seconds: float) -> None:
    """A GPU's clock follows its power, so the turns are short and their order alternates."""
    times: dict[Competitor, list[float]] = {each: [] for each in competitors if each.ask("time")}
    order, deadline = list(times), time.monotonic() + seconds
    while order and (time.monotonic() < deadline or len(times[order[0]]) < _LEAST_TURNS):
        for each in order:
            times[each].append(each.ask("time"))
        order = [each for each in reversed(order) if not each.pipe.closed]
    medians = {each: statistics.median(times[each]) for each in competitors if each in order}
    ours = next((median for each, median in medians.items() if each.backend == "gemmc"), None)
    for each, median in medians.items():
        ratio = f"  ratio {median / ours:.3f}" if ours and each.backend != "gemmc" else ""
        print(f"{each}{median * 1e6:10.1f} us in {len(times[each])} turns{ratio}", flush=True)


if __name__ == "__main__":
    main()
