"""Prints each case's ratio, the peer's time over ours, in a burst and under sustained load."""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import json
import statistics
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import torch

import gemmc
from bench.cases.case import Case
from bench.processes import JobError, Worker, fill_caches
from bench.suites import SUITES
from bench.timing import REGIMES, Times, time_side_by_side
from gemmc.dialect.plan.config import cross

# Few enough that a long suite's cases share their process's plans and kernels.
_JOBS = 15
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
    # Unlike `is_available`, this does not start CUDA.
    if not torch.cuda.device_count():
        raise SystemExit("error: the benchmarks need a GPU and a CUDA build of PyTorch")

    suites = _select(
        list(SUITES) if "all" in options.suites else options.suites, options.min_m, options.first
    )
    with closing(Worker()) as worker:
        device = worker.run(torch.cuda.get_device_name)
        print(f"{device}, PyTorch {torch.__version__}", flush=True)
        _compile_ahead([case for cases in suites.values() for case in cases], worker)
        rows: list[dict[str, object]] = []
        for name, cases in suites.items():
            for row in _report(name, cases, options.rounds, worker):
                rows.append(row)
                if options.json:
                    options.json.write_text(json.dumps(rows, indent=1))
    if failures := sum(map(len, suites.values())) - len(rows):
        raise SystemExit(f"error: {failures} of the cases failed")


def _select(names: Sequence[str], min_m: int, first: int | None) -> dict[str, list[Case]]:
    suites = {}
    for name in names:
        cases = [case for case in SUITES[name] if case.m >= min_m][:first]
        needed = {case.requires for case in cases if case.requires}
        if missing := [each for each in needed if not importlib.util.find_spec(each)]:
            print(f"skipping {name}: its peer needs {', '.join(missing)}, which is not installed")
        elif not cases:
            print(f"skipping {name}: no case has {min_m} rows")
        else:
            suites[name] = cases
    return suites


def _compile_ahead(cases: Sequence[Case], worker: Worker) -> None:
    """Ours and the peers, all at once. Nothing is timed until they have finished."""
    worker.submit(partial(_call_peers, *(case for case in cases if case.peer_cache == "process")))
    peers = [partial(_call_peers, case) for case in cases if case.peer_cache == "disk"]
    importlib.import_module("gemmc.passes.pipeline")  # Once, rather than in every child.
    fill_caches([*peers, *(partial(_compile, cases[i::_JOBS]) for i in range(_JOBS))])
    with suppress(JobError):
        worker.result()


def _compile(cases: Sequence[Case]) -> None:
    for case in cases:
        with suppress(gemmc.Error):
            case.compile()


def _call_peers(*cases: Case) -> None:
    for case in cases:
        for peer in case.peers(*case.data("cuda")):
            peer.run()
    torch.cuda.synchronize()


def _report(
    name: str, cases: Sequence[Case], rounds: int, worker: Worker
) -> Iterator[dict[str, object]]:
    """Gives a row for each case that did not fail. The times printed are those under load."""
    print(f"\n{name:28} {'peer us':>9} {'ours us':>9} {'TFLOP/s':>8}  burst loaded  config")
    ratios: dict[str, list[float]] = {regime: [] for regime in REGIMES}
    for case in cases:
        try:
            times, config = worker.run(partial(_measure, case, rounds))
        except JobError as error:
            print(f"{case!s:28} failed: {error}", flush=True)
            continue
        row = {"suite": name, "name": str(case), "m": case.m, "n": case.n, "k": case.k}
        for regime, (peer, [ours]) in times.items():
            ratios[regime].append(peer / ours)
            row[regime] = {"ours_us": ours * 1e6, "peer_us": peer * 1e6}
        columns = " ".join(f"{each[-1]:6.3f}" for each in ratios.values())
        print(
            f"{case!s:28} {peer * 1e6:9.1f} {ours * 1e6:9.1f} "
            f"{case.flops / ours / 1e12:8.0f} {columns}  {config}",
            flush=True,
        )
        yield row | {"config": config}
    for regime, found in ratios.items():
        if found:
            print(
                f"{regime}: geometric mean {statistics.geometric_mean(found):.3f}, lowest "
                f"{min(found):.3f}, {sum(x < _LEVEL for x in found)} of {len(found)} under {_LEVEL}"
            )


def _measure(case: Case, rounds: int) -> tuple[dict[str, Times], str]:
    """The times in each regime, and the config that the compiler chose."""
    function = case.jitted()
    config = function.compile(*case.arguments(*case.data("cuda")), out=case.output("cuda")).config
    times = time_side_by_side(case, [function], rounds)
    summary = f"{config['schedule']} {cross(config['tile'])} in {cross(config['cluster'])}"
    if config["swap_ab"]:
        summary += " swapped"
    if config["split_k"] != 1:
        summary += f" split {config['split_k']}"
    return times, summary


if __name__ == "__main__":
    main()
