"""Times symmetric products in bf16, beside `torch.mm` and our own kernel for the whole square.

"gram" is `x @ x.T`, and "muon" is `b * s + c * (s @ s)`, whose peer is `torch.addmm`. Each row
compiles in a process of its own, and they then take turns on the GPU.
"""

from __future__ import annotations

import argparse
from functools import cache, partial
from typing import Any, NamedTuple

import torch

import gemmc
from bench.processes import prepare_to_fork, run_rows
from bench.timing import (
    REGIMES,
    Call,
    WrongResultError,
    compare,
    copies_needed,
    time_in_turns,
)

_B, _C = -4.775, 2.0315
_MOST_COPIES = 16


class Row(NamedTuple):
    work: str
    size: int
    depth: int
    batch: int = 1


ROWS = (
    *(Row("gram", size, depth) for size in (4096, 8192) for depth in (4096, 8192)),
    Row("gram", 4096, 16384),
    Row("gram", 2048, 8192),
    Row("gram", 1024, 4096, 16),
    Row("gram", 1024, 1024),
    Row("muon", 4096, 4096),
    Row("muon", 1024, 1024, 16),
)
# Hopper's likeliest rivals of the cost model's choice.
PRESETS: dict[str, dict[str, Any]] = {
    "128x256 pair": {"tile": (128, 256, 64), "cluster": (2, 1), "split_k": "stream"},
    "128x256": {"tile": (128, 256, 64), "cluster": (1, 1), "split_k": "stream"},
    "192x192": {"tile": (192, 192, 64), "cluster": (1, 1), "split_k": 1},
    "128x128": {"tile": (128, 128, 64), "cluster": (1, 1), "schedule": "pingpong", "split_k": 1},
    "128x128 pair": {"tile": (128, 128, 64), "cluster": (2, 1), "split_k": "stream"},
    "128x192 pair": {"tile": (128, 192, 64), "cluster": (1, 2), "schedule": "pingpong"},
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.symmetric", description=__doc__)
    parser.add_argument("--presets", action="store_true", help="also time some tiles of Hopper's")
    parser.add_argument("--rounds", type=int, default=8, help="replays of each graph under load")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    prepare_to_fork()
    presets = tuple(PRESETS) if options.presets else ()
    names = "".join(f"{name:>13}" for name in ("ours", "square", *presets))
    heading = f"{'PyTorch in microseconds, then speed-ups':42}{names}"
    times = partial(_times, presets=presets, rounds=options.rounds)
    run_rows(ROWS, str, partial(check, presets=presets, device="cuda"), heading, times)


def _gram(x: Any) -> Any:
    return (x @ x.mT).astype("bf16")


def _muon(s: Any) -> Any:
    return (_B * s + _C * gemmc.matmul(s, s, symmetric=True)).astype("bf16")


def _in_pytorch(work: str, x: Any) -> Any:
    if work == "gram":
        return x @ x.mT
    return (torch.addmm if x.ndim == 2 else torch.baddbmm)(x, x, x, beta=_B, alpha=_C)


@cache
def _calls(row: Row, presets: tuple[str, ...], device: str) -> dict[str, list[Any]]:
    """Each contender's call for each copy of the data."""
    shape = (*[row.batch] * (row.batch > 1), row.size, row.depth)
    size = 2 * row.batch * row.size * row.depth
    copies = min(copies_needed(size), _MOST_COPIES) if device == "cuda" else 1
    torch.manual_seed(0)
    data = [torch.randn(shape, dtype=torch.bfloat16, device=device) for _ in range(copies)]
    if row.work == "muon":
        data = [x + x.mT for x in data]
    configs: dict[str, dict[str, Any]] = {"ours": {}, "square": {"triangle": False}}
    configs |= {name: PRESETS[name] | {"triangle": True} for name in presets}
    ours = {"gram": _gram, "muon": _muon}[row.work]
    functions: dict[str, Any] = {"pytorch": partial(_in_pytorch, row.work)}
    functions |= {name: gemmc.jit(ours, config=config) for name, config in configs.items()}
    return {name: [partial(function, x) for x in data] for name, function in functions.items()}


def check(row: Row, presets: tuple[str, ...], device: str) -> None:
    """Compiles each contender, and compares its result with PyTorch's."""
    (_, (peer, *_)), *others = _calls(row, presets, device).items()
    expected = peer().double()
    for name, (call, *_) in others:
        compare(name, found := call(), expected, 2**-7)
        if name != "square" and not torch.equal(found, found.mT):
            raise WrongResultError(f"{name} is not exactly symmetric")


def _times(row: Row, presets: tuple[str, ...], rounds: int) -> str:
    candidates: list[list[Call]] = list(_calls(row, presets, "cuda").values())
    rough_seconds = row.batch * row.size**2 * row.depth / 6e14
    seconds = time_in_turns(candidates, rough_seconds, rounds)
    torch.cuda.empty_cache()
    label, lines = f"{row.work} {row.batch}x{row.size}x{row.depth}", []
    for regime in REGIMES:
        peer, *ours = seconds[regime]
        ratios = "".join(f"{peer / each:13.3f}" for each in ours)
        lines.append(f"{label:21}{regime:10}{peer * 1e6:11.1f}{ratios}")
    call = _calls(row, presets, "cuda")["ours"][0]
    config = " ".join(f"{k}={v}" for k, v in call.func.compile(*call.args).config.items())
    return "\n".join([*lines, f"    {config}"])


if __name__ == "__main__":
    main()
