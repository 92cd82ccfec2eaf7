"""Times a linear layer with bias and GELU under `jax.jit`, ours beside XLA's own.

The clock is the host's, so a time includes JAX's dispatch wherever the GPU cannot hide it.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import gemmc

Layer = Callable[[Any, Any, Any], Any]

# The first layer of an MLP. The cost model was fitted to BERT's, but not to SigLIP's.
SHAPES = {"BERT-base": (8192, 3072, 768), "SigLIP-400M": (8192, 4304, 1152)}
# Their inputs together are more than three times L2.
LAYERS = 12
# Of the layers, for each time that is taken.
PASSES = 8
WARM_UP_ROUNDS = 3


@gemmc.jit
def ours(x: Any, w: Any, bias: Any) -> Any:
    return gemmc.gelu(x @ w.T + bias, approximate="tanh").astype("bf16")


def in_bf16(x: Any, w: Any, bias: Any) -> Any:
    return jax.nn.gelu(x @ w.T + bias)


def in_f32(x: Any, w: Any, bias: Any) -> Any:
    total = jnp.matmul(x, w.T, preferred_element_type="float32")
    return jax.nn.gelu(total + bias).astype("bfloat16")


# XLA fuses the two spellings differently, and the faster counts.
CANDIDATES: dict[str, Layer] = {"gemmc": ours, "XLA, bf16": in_bf16, "XLA, f32": in_f32}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.blocks.xla", description=__doc__)
    parser.add_argument("--rounds", type=int, default=25, help="of which the median counts")
    rounds = parser.parse_args().rounds
    if rounds < 1:
        parser.error(f"--rounds must be 1 or more, found {rounds}")
    if jax.default_backend() != "gpu":
        raise SystemExit("error: this benchmark needs a GPU and a CUDA build of JAX")
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}", flush=True)
    for shape in SHAPES.values():
        report(*shape, rounds)


def report(m: int, n: int, k: int, rounds: int) -> None:
    keys = iter(jax.random.split(jax.random.key(0), 3 * LAYERS))
    layers = [
        [jax.random.normal(next(keys), shape, "bfloat16") for shape in [(m, k), (n, k), (n,)]]
        for _ in range(LAYERS)
    ]
    _check(layers[0])
    print(f"{f'{m}x{n}x{k}, us':<26}{''.join(f'{name:>11}' for name in CANDIDATES)}{'ratio':>7}")
    for count in (LAYERS, 1):
        own, *peers = _median_microseconds(layers, count, rounds)
        times = "".join(f"{each:>11.1f}" for each in (own, *peers))
        print(f"{f'{count} in one jax.jit':<26}{times}{min(peers) / own:>7.2f}", flush=True)


def _check(arrays: Sequence[Any]) -> None:
    x, w, bias = (array.astype("float32") for array in arrays)
    expected = jax.nn.gelu(jnp.matmul(x, w.T, precision="highest") + bias)
    for name, layer in CANDIDATES.items():
        error = float(jnp.linalg.norm(jax.jit(layer)(*arrays) - expected))
        # In bf16, XLA rounds after each op.
        if not error < 2**-7 * float(jnp.linalg.norm(expected)):
            raise SystemExit(f"error: the result of {name} is off by {error:.2g}")


def _median_microseconds(layers: Sequence[Any], count: int, rounds: int) -> list[float]:
    """For one layer of each candidate, with `count` of them in an executable. They take turns."""
    programs = [
        jax.jit(lambda group, layer=layer: [layer(*arrays) for arrays in group])
        for layer in CANDIDATES.values()
    ]
    groups = [layers[start : start + count] for start in range(0, LAYERS, count)] * PASSES
    times: list[list[float]] = [[] for _ in programs]
    order = list(range(len(programs)))
    for _ in range(WARM_UP_ROUNDS + rounds):
        for index in order:
            start = time.perf_counter()
            for group in groups:
                results = programs[index](group)
            jax.block_until_ready(results)
            times[index].append((time.perf_counter() - start) / (LAYERS * PASSES) * 1e6)
        order.reverse()
    return [statistics.median(each[WARM_UP_ROUNDS:]) for each in times]


if __name__ == "__main__":
    main()
