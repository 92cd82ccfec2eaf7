"""Prints each case's ratio, the peer's time over ours, in a burst and under sustained load."""

from __future__ import annotations

import argparse
import json
import os
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bench.cases.case import Case
from bench.measuring import measure, rehearse
from bench.peers.peer import is_installed
from bench.processes import JobError, Worker, prepare_to_fork, share_out
from bench.suites import SUITES
from bench.timing import REGIMES

# While they compile, the workers share most of the GPU's memory. Their contexts take the rest.
_BYTES_PER_WORKER, _SHARED_MEMORY = 5 * 2**30, 0.8
# Cases are timed a batch at a time, so that a run that is cut short has results.
_CASES_PER_WORKER = 3
_MESSAGE_LENGTH = 200
# A ratio under this is more than noise.
_LEVEL = 0.97


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("suites", nargs="+", choices=[*SUITES, "all"])
    parser.add_argument("--rounds", type=int, default=15, help="replays of each graph under load")
    parser.add_argument("--min-m", type=int, default=0, help="leave out cases with fewer rows")
    parser.add_argument("--first", type=int, help="run only so many cases of each suite")
    parser.add_argument("--json", type=Path, help="also write each row to this file")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error(f"--rounds must be at least 1, found {options.rounds}")
    prepare_to_fork()

    suites = _select(
        list(SUITES) if "all" in options.suites else options.suites, options.min_m, options.first
    )
    cases = [case for cases in suites.values() for case in cases]
    rows: list[dict[str, Any]] = []
    with ExitStack() as stack:
        owners = _rehearse(cases, stack)
        for name, chosen in suites.items():
            for row in _report(name, chosen, options.rounds, owners):
                rows.append(row)
                if options.json:
                    options.json.write_text(json.dumps(rows, indent=1))
    if failures := len(cases) - len(rows):
        raise SystemExit(f"error: {failures} of the cases failed")
    if failures := sum(bool(row["failed_peers"]) for row in rows):
        raise SystemExit(f"error: a peer failed in {failures} of the cases")


def _select(names: Sequence[str], min_m: int, first: int | None) -> dict[str, list[Case]]:
    suites = {}
    for name in names:
        cases = [case for case in SUITES[name] if case.m >= min_m][:first]
        needed = {case.requires for case in cases if case.requires}
        if missing := [each for each in needed if not is_installed(each)]:
            print(f"skipping {name}: its peer needs {', '.join(missing)}, which is not installed")
        elif not cases:
            print(f"skipping {name}: no case has {min_m} rows")
        else:
            suites[name] = cases
    return suites


def _rehearse(cases: Sequence[Case], stack: ExitStack) -> Iterator[Worker]:
    """Plans and compiles on all cores. The worker that did so for a case will also time it."""
    first = stack.enter_context(closing(Worker()))
    device, memory = first.run(_device)
    print(f"{device}, PyTorch {torch.__version__}", flush=True)
    count = min(len(cases), len(os.sched_getaffinity(0)) - 1, memory // _BYTES_PER_WORKER)
    workers = [first, *(stack.enter_context(closing(Worker())) for _ in range(count - 1))]
    size, even_share = _CASES_PER_WORKER * len(workers), _SHARED_MEMORY / len(workers)

    def owners(batch: Sequence[Case]) -> list[Worker]:
        start, shares = time.monotonic(), [case.rough_bytes / memory for case in batch]
        jobs = [partial(rehearse, case, even_share + case.rough_bytes / memory) for case in batch]
        found = share_out(jobs, [share / _SHARED_MEMORY for share in shares], workers)
        print(f"(compiled {len(batch)} cases in {time.monotonic() - start:.0f} s)", flush=True)
        return found

    return (worker for at in range(0, len(cases), size) for worker in owners(cases[at : at + size]))


def _device() -> tuple[str, int]:
    properties = torch.cuda.get_device_properties("cuda")
    return properties.name, properties.total_memory


def _report(
    name: str, cases: Sequence[Case], rounds: int, owners: Iterator[Worker]
) -> Iterator[dict[str, Any]]:
    """Gives a row for each case that did not fail. The times printed are those under load."""
    print(f"\n{name:32} {'peer us':>9} {'ours us':>9} {'TFLOP/s':>8}  burst loaded  peer | config")
    ratios: dict[str, list[float]] = {regime: [] for regime in REGIMES}
    for case in cases:
        try:
            times, config, failures = next(owners).run(partial(measure, case, rounds))
        except JobError as error:
            print(f"{case!s:32} failed: {error}", flush=True)
            continue
        row = {"suite": name, "name": str(case), "m": case.m, "n": case.n, "k": case.k}
        winners = []
        for regime, (ours, peers) in times.items():
            winners.append(winner := min(peers, key=peers.__getitem__))
            ratios[regime].append(peers[winner] / ours)
            row[regime] = {
                "ours_us": ours * 1e6,
                "peer_us": peers[winner] * 1e6,
                "peer": winner,
                "finalists_us": {peer: seconds * 1e6 for peer, seconds in peers.items()},
            }
        columns = " ".join(f"{each[-1]:6.3f}" for each in ratios.values())
        print(
            f"{case!s:32} {peers[winner] * 1e6:9.1f} {ours * 1e6:9.1f} "
            f"{case.flops / ours / 1e12:8.0f} {columns}  "
            f"{', then '.join(dict.fromkeys(winners))} | {config}",
            flush=True,
        )
        for peer, failure in failures.items():
            print(f"    {peer} is left out: {failure[:_MESSAGE_LENGTH]}", flush=True)
        yield row | {"config": config, "failed_peers": failures}
    for regime, found in ratios.items():
        if found:
            mean, under = statistics.geometric_mean(found), sum(x < _LEVEL for x in found)
            print(
                f"{regime}: geometric mean {mean:.3f}, lowest {min(found):.3f}, "
                f"{under} of {len(found)} under {_LEVEL}",
                flush=True,
            )


if __name__ == "__main__":
    main()
