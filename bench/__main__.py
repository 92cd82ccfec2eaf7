"""Prints each case's ratio: the peer's time over ours."""

from __future__ import annotations

import argparse
import statistics

import torch

import gemmc
from bench.suites import SUITES
from bench.timing import time_side_by_side


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("suites", nargs="+", choices=[*SUITES, "all"])
    parser.add_argument("--rounds", type=int, default=60, help="replays of each graph")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("error: the benchmarks need a GPU and a CUDA build of PyTorch")

    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    for name in SUITES if "all" in options.suites else options.suites:
        print(f"\n{name:28} {'peer us':>9} {'ours us':>9} {'TFLOP/s':>8} {'ratio':>6}  config")
        ratios = []
        for case in SUITES[name]:
            ours = gemmc.jit(case.ours, target=case.target)
            peer_time, our_time = time_side_by_side(case, [case.peer, ours], options.rounds)
            ratios.append(peer_time / our_time)
            config = ours.compile(*case.arrays()[0]).config
            shapes = ("x".join(map(str, config[field])) for field in ("tile", "cluster"))
            print(
                f"{case!s:28} {peer_time * 1e6:9.1f} {our_time * 1e6:9.1f} "
                f"{case.flops / our_time / 1e12:8.0f} {ratios[-1]:6.3f}  "
                f"{config['schedule']} {' in '.join(shapes)}{' swapped' * config['swap_ab']}"
            )
        print(f"geometric mean {statistics.geometric_mean(ratios):.3f}, lowest {min(ratios):.3f}")


if __name__ == "__main__":
    main()
