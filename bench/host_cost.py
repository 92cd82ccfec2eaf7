"""Prints the microseconds that the host takes to queue one product, ours and PyTorch's `a @ b`."""

from __future__ import annotations

import argparse
import importlib.util
import itertools
import os
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

import gemmc
from gemmc.passes.planning import row_class

Matmul = Callable[[Any, Any], Any]

MOST_ROWS, N, K = 4096, 1024, 1024
# Far fewer than the driver's queue holds, so no call waits for the GPU.
CALLS = 100
# Elements between the addresses that are tried. It keeps them aligned.
STEP = 64


class Case(NamedTuple):
    name: str
    operands: Iterator[tuple[Any, Any]]
    on_side_stream: bool = False


@gemmc.jit
def product(a: Any, b: Any) -> Any:
    return (a @ b).astype("bf16")


def theirs(a: Any, b: Any) -> Any:
    return a @ b


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.host_cost", description=__doc__)
    parser.add_argument("--rounds", type=int, default=30, help=f"each times {CALLS} calls")
    parser.add_argument("--libraries", action="store_true", help="on CuPy's and JAX's arrays")
    options = parser.parse_args()
    rounds = options.rounds
    if not 1 <= rounds <= MOST_ROWS // CALLS:
        parser.error(f"--rounds must be 1 to {MOST_ROWS // CALLS}, found {rounds}")
    if not torch.cuda.is_available():
        raise SystemExit("error: the benchmarks need a GPU and a CUDA build of PyTorch")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}", flush=True)
    (report_libraries if options.libraries else report)(rounds, "cuda")


def report(rounds: int, device: str) -> None:
    spare = 2 * rounds * CALLS * STEP
    memory = torch.randn(MOST_ROWS * K + spare, device=device).bfloat16()
    offsets = itertools.count(STEP, STEP)

    def operands(m: int, offset: int) -> tuple[Any, Any]:
        part = memory[offset:]
        return part[: m * K].view(m, K), part[: N * K].view(N, K).T

    _warm_up([operands(m, 0) for m in sorted({1, *map(row_class, range(1, MOST_ROWS + 1))})])
    new_rows = random.Random(0).sample(range(1, MOST_ROWS + 1), rounds * CALLS)
    cases = [
        Case("seen, M = 512", itertools.repeat(operands(512, 0))),
        Case("seen, M = 16", itertools.repeat(operands(16, 0))),
        Case("seen, M = 16, side stream", itertools.repeat(operands(16, 0)), on_side_stream=True),
        Case("new addresses, M = 512", (operands(512, offset) for offset in offsets)),
        Case("new M and addresses", map(operands, new_rows, offsets)),
    ]
    print(f"{'arguments':<28}{'gemmc':>8}{'PyTorch':>9}{'ratio':>7}{'to its first':>14}")
    medians = _median_microseconds(cases, rounds)
    first = medians[0][1]
    for case, (ours, peer) in zip(cases, medians, strict=True):
        print(
            f"{case.name:<28}{ours:>8.1f}{peer:>9.1f}{ours / peer:>7.2f}{ours / first:>14.2f}",
            flush=True,
        )


def report_libraries(rounds: int, device: str) -> None:
    """One product that has been seen before, on the arrays of each library that is installed."""
    a, b = (torch.randn(rows, K, device=device).half() for rows in (512, N))
    linear = gemmc.jit(lambda x, w: (x @ w.T).astype("f16"))
    calls = {"PyTorch's own": partial(theirs, a, b.T), "PyTorch": partial(linear, a, b)}
    if importlib.util.find_spec("cupy"):
        import cupy

        calls["CuPy"] = partial(linear, *map(cupy.from_dlpack, (a, b)))
    if importlib.util.find_spec("jax"):
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        import jax

        arrays = [jax.numpy.asarray(x.cpu().numpy()) for x in (a, b)]
        calls["JAX"] = partial(linear, *arrays)
        calls["JAX, under jax.jit"] = partial(jax.jit(linear), *arrays)
        calls["JAX's own, under jax.jit"] = partial(jax.jit(lambda x, w: x @ w.T), *arrays)
    expected = theirs(a.float(), b.T.float())
    for name, call in [*calls.items()] * 2:
        error = float((torch.from_dlpack(call()) - expected).norm() / expected.norm())
        if not error < 1e-2:
            raise SystemExit(f"error: the product on arrays of {name} is off by {error:.2g}")

    times: dict[str, list[float]] = {name: [] for name in calls}
    for name, call in [*calls.items()] * rounds:
        start = time.perf_counter()
        for _ in range(CALLS):
            result = call()
        times[name].append((time.perf_counter() - start) / CALLS * 1e6)
        torch.from_dlpack(result).cpu()  # It waits, whichever stream the library has used.
    medians = {name: statistics.median(each) for name, each in times.items()}
    first = medians["PyTorch's own"]
    print(f"{'arrays':<28}{'us':>8}{'to the first':>14}")
    for name, median in medians.items():
        print(f"{name:<28}{median:>8.1f}{median / first:>14.2f}")


def _warm_up(examples: Sequence[tuple[Any, Any]]) -> None:
    """Meets every class of M, as a server soon has, and checks the first call and a warm one."""
    product.precompile(*examples[-1], m=range(1, MOST_ROWS + 1))
    for a, b in [*examples, *examples]:
        expected = theirs(a, b).float()
        error = float((product(a, b).float() - expected).norm() / expected.norm())
        if not error < 1e-2:
            raise SystemExit(f"error: our product of {len(a)} rows is off by {error:.2g}")


def _median_microseconds(cases: Sequence[Case], rounds: int) -> list[tuple[float, float]]:
    """Ours and PyTorch's. A host's speed drifts, so every round takes each case in turn."""
    times: list[dict[Matmul, list[float]]] = [{product: [], theirs: []} for _ in cases]
    order, side_stream = list(times[0]), torch.cuda.Stream()
    torch.cuda.synchronize()
    for _ in range(rounds):
        for case, found in zip(cases, times, strict=True):
            batch = list(itertools.islice(case.operands, CALLS))
            with torch.cuda.stream(side_stream if case.on_side_stream else None):
                for function in order:
                    start = time.perf_counter()
                    for a, b in batch:
                        function(a, b)
                    found[function].append((time.perf_counter() - start) / CALLS * 1e6)
                    torch.cuda.synchronize()
        order.reverse()
    return [(statistics.median(each[product]), statistics.median(each[theirs])) for each in times]


if __name__ == "__main__":
    main()
