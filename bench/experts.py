"""Times a whole layer of experts in bf16, beside compiled PyTorch with `_grouped_mm`.

All but "sorting" are given their routing. "bare" is our two products alone, on rows that are
gathered already. Each row compiles in a process of its own, and they then take turns on the GPU.
"""

from __future__ import annotations

import argparse
import itertools
from functools import cache, partial
from typing import Any, NamedTuple

import torch

import gemmc
from bench.processes import prepare_to_fork, run_rows
from bench.timing import REGIMES, Call, compare, time_in_turns
from gemmc.frontend.nn.mixture import experts
from gemmc.frontend.nn.routing import route


class Model(NamedTuple):
    experts: int
    top: int
    hidden: int
    inner: int


MODELS = {
    "qwen3-30b": Model(128, 8, 2048, 768),
    "gpt-oss-20b": Model(32, 4, 2880, 2880),
    "mixtral": Model(8, 2, 4096, 14336),
    # Its weights take 23 GB in each row's process.
    "deepseek-v3": Model(256, 8, 7168, 2048),
}
# What the router adds to the score of the expert of rank r is this much times -log(r).
SKEWS = {"uniform": 0.0, "skewed": 1.5}
_CONTENDERS = ("pytorch", "ours", "bare", "sorting")


class Row(NamedTuple):
    model: str
    tokens: int
    skew: str


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.experts", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS)[:3])
    parser.add_argument("--tokens", nargs="+", type=int, default=[16, 8192])
    parser.add_argument("--skews", nargs="+", choices=SKEWS, default=list(SKEWS))
    parser.add_argument("--rounds", type=int, default=8, help="replays of each graph under load")
    options = parser.parse_args()
    if min(*options.tokens, options.rounds) < 1:
        parser.error("--tokens and --rounds must be at least 1")
    prepare_to_fork()
    rows = itertools.starmap(Row, itertools.product(options.models, options.tokens, options.skews))
    names = "".join(f"{name:>10}" for name in _CONTENDERS)
    heading = f"{'microseconds':37}{names}  pytorch/ours  ours/bare"
    times = partial(_times, rounds=options.rounds)
    run_rows(rows, str, partial(check, device="cuda"), heading, times)


def _in_pytorch(x: Any, up: Any, down: Any, p: Any, *routing: Any) -> Any:
    ends, _, token, place = routing
    gate, value = torch._grouped_mm(x[token], up.mT, offs=ends).chunk(2, -1)
    y = torch._grouped_mm(torch.nn.functional.silu(gate) * value, down.mT, offs=ends)
    return (y[place] * p[..., None]).sum(1).to(x.dtype)


def _products(rows: Any, up: Any, down: Any, ends: Any) -> Any:
    gate, value = gemmc.split(gemmc.matmul(rows, up.mT, ends=ends), 2)
    return gemmc.matmul((gemmc.silu(gate) * value).astype("bf16"), down.mT, ends=ends)


@gemmc.jit
def _ours(x: Any, up: Any, down: Any, p: Any, *routing: Any) -> Any:
    ends, choice, token, place = routing
    y = _products(x[token], up, down, ends) * p.flatten()[choice, None]
    return y.astype("bf16")[place].sum(1).astype("bf16")


@gemmc.jit
def _bare(rows: Any, up: Any, down: Any, ends: Any) -> Any:
    return _products(rows, up, down, ends).astype("bf16")


@cache
def _calls(row: Row, device: str) -> dict[str, Call]:
    """A call reads more weights than L2 holds, so one draw of the data suffices."""
    count, top, hidden, inner = MODELS[row.model]
    torch.manual_seed(0)
    with torch.device(device):
        x, up, down = (
            torch.randn(shape, dtype=torch.bfloat16)
            for shape in ((row.tokens, hidden), (count, 2 * inner, hidden), (count, hidden, inner))
        )
        liking = -SKEWS[row.skew] * (torch.randperm(count) + 1).log()
        scores, ids = (torch.randn(row.tokens, count) + liking).topk(top)
    p, routing = scores.softmax(-1), route(ids, count)
    arrays = x, up.mul_(hidden**-0.5), down.mul_(inner**-0.5), p, *routing
    compiled = torch.compile(_in_pytorch, dynamic=False, options={"compile_threads": 1})
    return {
        "eager": partial(_in_pytorch, *arrays),
        "pytorch": partial(compiled, *arrays),
        "ours": partial(_ours, *arrays),
        "bare": partial(_bare, x[routing.token], up, down, routing.ends),
        "sorting": partial(experts, x, up, down, ids, p),
    }


def check(row: Row, device: str) -> None:
    """Compiles each contender, and compares the layers' results with eager mode's."""
    calls = _calls(row, device)
    expected = calls["eager"]().double()
    for name in _CONTENDERS:
        found = calls[name]()
        if name != "bare":
            compare(name, found, expected, 2**-6)
    torch.cuda.empty_cache()


def _times(row: Row, rounds: int) -> str:
    count, top, hidden, inner = MODELS[row.model]
    calls, rows = _calls(row, "cuda"), row.tokens * top
    rough_seconds = 6 * hidden * inner * max(rows / 6e14, min(rows, count) / 3e12)
    seconds = time_in_turns([[calls[name]] for name in _CONTENDERS], rough_seconds, rounds)
    torch.cuda.empty_cache()
    lines = []
    for regime in REGIMES:
        peer, ours, bare, _ = seconds[regime]
        columns = "".join(f"{each * 1e6:10.1f}" for each in seconds[regime])
        label = f"{row.model:12}{row.tokens:5} {row.skew:9}{regime:10}"
        lines.append(f"{label}{columns}{peer / ours:14.3f}{ours / bare:11.3f}")
    return "\n".join(lines)


if __name__ == "__main__":
    main()
