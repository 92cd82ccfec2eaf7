"""Prints each case's ratio: the peer's time over ours."""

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
from bench.case import Case
from bench.processes import JobError, Worker, fill_caches
from bench.suites import SUITES
from bench.timing import time_side_by_side
from gemmc.dialect.hardware.targets import DEFAULT_TARGET
from gemmc.dialect.plan.config import cross

# Few enough that a long suite's cases share their process's plans and kernels.
_JOBS = 45


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("suites", nargs="+", choices=[*SUITES, "all"])
    parser.add_argument("--rounds", type=int, default=60, help="replays of each graph")
    parser.add_argument("--min-m", type=int, default=0, help="leave out cases with fewer rows")
    parser.add_argument("--json", type=Path, help="also write each row to this file")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error(f"--rounds must be at least 1, found {options.rounds}")
    # Unlike `is_available`, this does not start CUDA.
    if not torch.cuda.device_count():
        raise SystemExit("error: the benchmarks need a GPU and a CUDA build of PyTorch")

    suites = _select(list(SUITES) if "all" in options.suites else options.suites, options.min_m)
    with closing(Worker()) as worker:
        device, target = worker.run(_describe_gpu)
        print(f"{device}, PyTorch {torch.__version__}", flush=True)
        _compile_ahead([case for cases in suites.values() for case in cases], target, worker)
        rows: list[dict[str, object]] = []
        for name, cases in suites.items():
            for row in _report(name, cases, options.rounds, worker):
                rows.append(row)
                if options.json:
                    options.json.write_text(json.dumps(rows, indent=1))
    if failures := sum(map(len, suites.values())) - len(rows):
        raise SystemExit(f"error: {failures} of the cases failed")


def _select(names: Sequence[str], min_m: int) -> dict[str, list[Case]]:
    suites = {}
    for name in names:
        cases = [case for case in SUITES[name] if case.m >= min_m]
        needed = {case.requires for case in cases if case.requires}
        if missing := [each for each in needed if not importlib.util.find_spec(each)]:
            print(f"skipping {name}: its peer needs {', '.join(missing)}, which is not installed")
        elif not cases:
            print(f"skipping {name}: no case has {min_m} rows")
        else:
            suites[name] = cases
    return suites


def _describe_gpu() -> tuple[str, str]:
    return torch.cuda.get_device_name(), gemmc.runtime.device_for([]).target or DEFAULT_TARGET


def _compile_ahead(cases: Sequence[Case], target: str, worker: Worker) -> None:
    """Ours and the peers, all at once. Nothing is timed until they have finished."""
    worker.submit(partial(_call_peers, *(case for case in cases if case.peer_cache == "process")))
    peers = [partial(_call_peers, case) for case in cases if case.peer_cache == "disk"]
    importlib.import_module("gemmc.passes.pipeline")  # Once, rather than in every child.
    fill_caches([*peers, *(partial(_compile, cases[i::_JOBS], target) for i in range(_JOBS))])
    with suppress(JobError):
        worker.result()


def _compile(cases: Sequence[Case], target: str) -> None:
    for case in cases:
        with suppress(gemmc.Error):
            case.compile(target)


def _call_peers(*cases: Case) -> None:
    for case in cases:
        for peer in case.peers(*case.data("cuda")):
            peer.run()
    torch.cuda.synchronize()


def _report(
    name: str, cases: Sequence[Case], rounds: int, worker: Worker
) -> Iterator[dict[str, object]]:
    """Gives a row for each case that did not fail."""
    print(f"\n{name:28} {'peer us':>9} {'ours us':>9} {'TFLOP/s':>8} {'ratio':>6}  config")
    ratios = []
    for case in cases:
        try:
            peer, ours, config = worker.run(partial(_measure, case, rounds))
        except JobError as error:
            print(f"{case!s:28} failed: {error}", flush=True)
            continue
        ratios.append(peer / ours)
        print(
            f"{case!s:28} {peer * 1e6:9.1f} {ours * 1e6:9.1f} "
            f"{case.flops / ours / 1e12:8.0f} {ratios[-1]:6.3f}  {config}",
            flush=True,
        )
        sizes = {"m": case.m, "n": case.n, "k": case.k}
        times = {"ours_us": ours * 1e6, "peer_us": peer * 1e6}
        yield {"suite": name, "name": str(case), **sizes, **times, "config": config}
    if ratios:
        print(f"geometric mean {statistics.geometric_mean(ratios):.3f}, lowest {min(ratios):.3f}")


def _measure(case: Case, rounds: int) -> tuple[float, float, str]:
    """The peer's time, ours, and the config that the compiler chose."""
    function = case.jitted()
    config = function.compile(*case.arguments(*case.data("cuda")), out=case.output("cuda")).config
    peer, [ours] = time_side_by_side(case, [function], rounds)
    summary = f"{config['schedule']} {cross(config['tile'])} in {cross(config['cluster'])}"
    if config["swap_ab"]:
        summary += " swapped"
    if config["split_k"] != 1:
        summary += f" split {config['split_k']}"
    return peer, ours, summary


if __name__ == "__main__":
    main()
