"""Times layers with 2:4 sparse weights, beside cuSPARSELt and our dense kernel on the same values.

cuSPARSELt counts at its best: with its default or its searched algorithm, and a result in either
order. Each row compiles in a process of its own, and they then take turns on the GPU.
"""

from __future__ import annotations

import argparse
import itertools
import json
from collections.abc import Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import torch

import gemmc
from bench.processes import prepare_to_fork, run_rows
from bench.suites import UNSEEN
from bench.timing import REGIMES, Call, compare, copies_needed, time_in_turns

# Our kernels for "fp8-fast" have `fast_accum`.
TYPES = {
    "bf16": torch.bfloat16,
    "fp8": torch.float8_e4m3fn,
    "fp8-fast": torch.float8_e4m3fn,
    "int8": torch.int8,
}
LAYERS = {"up": UNSEEN[2], "down": UNSEEN[3]}
_TOLERANCE = 2**-6
# Up to here, reading the weight takes all the time.
_FEW_ROWS = 32


class Row(NamedTuple):
    kind: str
    layer: str
    m: int
    # Further configs to time the sparse kernel with, as JSON.
    configs: tuple[str, ...]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.sparse", description=__doc__)
    parser.add_argument("--types", nargs="+", choices=TYPES, default=["bf16", "fp8", "int8"])
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--rows", nargs="+", type=int, default=[32, 256, 4096])
    parser.add_argument("--configs", nargs="+", default=[], help="as JSON, for more than 32 rows")
    parser.add_argument("--rounds", type=int, default=8, help="replays of each graph under load")
    options = parser.parse_args()
    if min(*options.rows, options.rounds) < 1:
        parser.error("--rows and --rounds must be at least 1")
    prepare_to_fork()
    rows = (
        Row(kind, layer, m, tuple(options.configs) * (m > _FEW_ROWS))
        for kind, layer, m in itertools.product(options.types, options.layers, options.rows)
    )
    names = "".join(f"{name:>11}" for name in ("cusparselt", "dense", "ours"))
    heading = f"{'microseconds':34}{names}  cusparselt/ours  dense/ours  each of --configs"
    times = partial(_times, rounds=options.rounds)
    run_rows(rows, _label, partial(check, device="cuda"), heading, times)


def _label(row: Row) -> str:
    return f"{row.kind:13}{row.layer:5}{row.m:5}"


@cache
def _data(row: Row, device: str) -> tuple[Any, list[Any]]:
    """The activations, and enough copies of the pruned weight for none to stay in L2."""
    (n, k), dtype = LAYERS[row.layer], TYPES[row.kind]
    torch.manual_seed(0)
    with torch.device(device):
        x, w = (torch.randn(rows, k, dtype=torch.bfloat16) for rows in (row.m, n))
        first = torch.randint(4, (n, k // 4, 1), dtype=torch.int8)
        second = (first + torch.randint_like(first, 1, 4)) % 4
        places = torch.arange(4, dtype=torch.int8)
    w = w.where(((places == first) | (places == second)).view(n, k), 0)
    x, w = (((32 * a).clamp(-127, 127) if dtype == torch.int8 else a).to(dtype) for a in (x, w))
    copies = copies_needed(w.nbytes // 2) if w.is_cuda else 1
    return x, [w.clone() for _ in range(copies)]


@cache
def _ours(row: Row, device: str) -> list[list[Call]]:
    """The dense kernel, the sparse one, and that with each further config."""
    (x, dense), fast = _data(row, device), row.kind == "fp8-fast"
    sparse = [gemmc.load_weight("2:4", weight=w) for w in dense]

    def linear(x: Any, w: Any) -> Any:
        return gemmc.matmul(x, w.T, fast_accum=fast).astype("bf16")

    def calls(weights: list[Any], config: Any = None) -> list[Call]:
        kernel = gemmc.jit(linear, config=config).compile(x, weights[0])
        return [partial(kernel, x, w) for w in weights]

    return [calls(dense), calls(sparse), *(calls(sparse, json.loads(each)) for each in row.configs)]


def check(row: Row, device: str) -> str:
    """Compiles our kernels and compares their results with PyTorch's. Gives the sparse config."""
    expected = _expected(row, device)
    for number, calls in enumerate(_ours(row, device)):
        for call in calls:
            compare(f"kernel {number}", call(), expected, _TOLERANCE)
    torch.cuda.empty_cache()
    default: Any = _ours(row, device)[1][0]
    return f"{_label(row)} {' '.join(map(str, default.func.config.values()))}"


def _expected(row: Row, device: str) -> Any:
    x, (w, *_) = _data(row, device)
    return x.float() @ w.float().T


def _cusparselt(row: Row) -> Iterator[list[Call]]:
    """Each of its ways that takes this problem. It searches now, while the GPU is ours alone."""
    (x, dense), expected = _data(row, "cuda"), _expected(row, "cuda")
    weights = [torch._cslt_compress(w) for w in dense]
    result = None if row.kind == "bf16" else torch.bfloat16
    for is_row_major, searches in itertools.product((True, False), (False, True)):
        given = x.T, None, None, result, is_row_major
        try:
            plan = torch._C._cusparselt.mm_search(weights[0], *given)[:3] if searches else ()
            calls: list[Call] = [partial(torch._cslt_sparse_mm, w, *given, *plan) for w in weights]
            found = calls[0]()
        except RuntimeError:
            continue
        compare("cuSPARSELt", found if is_row_major else found.T, expected, _TOLERANCE)
        yield calls


def _times(row: Row, rounds: int) -> str:
    (n, k), ours = LAYERS[row.layer], _ours(row, "cuda")
    rough_seconds = n * k * TYPES[row.kind].itemsize * max(row.m / 8e14, 1 / 4e12)
    seconds = time_in_turns([*ours, *_cusparselt(row)], rough_seconds, rounds)
    torch.cuda.empty_cache()
    lines = []
    for regime in REGIMES:
        dense, sparse, *others = (each * 1e6 for each in seconds[regime][: len(ours)])
        peer = min(seconds[regime][len(ours) :], default=float("nan")) * 1e6
        columns = "".join(f"{each:11.1f}" for each in (peer, dense, sparse))
        ratios = f"{peer / sparse:17.3f}{dense / sparse:12.3f}"
        further = "".join(f"{each:9.1f}" for each in others)
        lines.append(f"{_label(row)} {regime:10}{columns}{ratios}{further}")
    return "\n".join(lines)


if __name__ == "__main__":
    main()
