"""Times a forward and a backward pass beside Inductor's, and measures their memory.

"Inductor/" is Inductor's time over ours. The memory is the most that a step holds beside its inputs
and the gradients that it returns. Under --kernels, a launch that starts early includes its wait for
the one before.
"""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.functional import cross_entropy, gelu, linear, silu

import gemmc
from bench.cases.experts import MIXTURES
from bench.timing import Call, compare
from gemmc.frontend.nn.routing import route

_TOLERANCE = 2**-5
# A turn is long enough for the clock to settle, and for the host to run ahead.
_TURN_SECONDS = 0.1
_LISTED_KERNELS = 32


class Layer(NamedTuple):
    """`data` takes a number of tokens."""

    data: Callable[[int], list[Any]]
    eager: Callable[..., Any]
    ours: Callable[..., Any]


def _normal(*shape: int, scale: float = 1) -> Any:
    return torch.randn(shape, dtype=torch.bfloat16).mul_(scale).requires_grad_()


def _weight(n: int, k: int) -> Any:
    return _normal(n, k, scale=k**-0.5)


def _swiglu_data(width: int, inner: int, tokens: int) -> list[Any]:
    return [_normal(tokens, width), *(_weight(inner, width) for _ in "gu"), _weight(width, inner)]


@gemmc.jit
def _swiglu(x: Any, gate: Any, up: Any, down: Any) -> Any:
    hidden = gemmc.silu(x @ gate.T) * (x @ up.T)
    return (hidden.astype("bf16") @ down.T).astype("bf16")


def _gelu_data(width: int, inner: int, tokens: int) -> list[Any]:
    up, down = _weight(inner, width), _weight(width, inner)
    return [_normal(tokens, width), up, _normal(inner), down, _normal(width)]


@gemmc.jit
def _gelu(x: Any, up: Any, up_bias: Any, down: Any, down_bias: Any) -> Any:
    hidden = gemmc.gelu(x @ up.T + up_bias, approximate="tanh")
    return (hidden.astype("bf16") @ down.T + down_bias).astype("bf16")


def _head_data(width: int, classes: int, tokens: int) -> list[Any]:
    return [_normal(tokens, width), _weight(classes, width), torch.randint(classes, (tokens,))]


def _cross_entropy(x: Any, w: Any, labels: Any) -> Any:
    return cross_entropy(linear(x, w).float(), labels)


def _experts_data(count: int, top: int, inner: int, width: int, tokens: int) -> list[Any]:
    up = _normal(count, 2 * inner, width, scale=width**-0.5)
    down = _normal(count, width, inner, scale=inner**-0.5)
    scores, ids = torch.randn(tokens, count).topk(top)
    return [_normal(tokens, width), up, down, ids, scores.softmax(-1).requires_grad_()]


def _experts(x: Any, up: Any, down: Any, ids: Any, weights: Any) -> Any:
    ends, _, token, place = route(ids, down.shape[0])
    gate, value = torch._grouped_mm(x[token], up.mT, offs=ends).chunk(2, -1)
    y = torch._grouped_mm(silu(gate) * value, down.mT, offs=ends)
    return (y[place] * weights[..., None]).sum(1).to(x.dtype)


# Of these, the cost model was fitted only to the head of "cross-entropy", which is Llama-3.2-1B's.
# The other head is Qwen2.5-3B's, and the MLP with GELU is SigLIP-400M's.
LAYERS = {
    "swiglu": Layer(
        partial(_swiglu_data, 2048, 4096),
        lambda x, gate, up, down: linear(silu(linear(x, gate)) * linear(x, up), down),
        _swiglu,
    ),
    "gelu": Layer(
        partial(_gelu_data, 1152, 4304),
        lambda x, up, a, down, b: linear(gelu(linear(x, up, a), approximate="tanh"), down, b),
        _gelu,
    ),
    **{
        name: Layer(partial(_head_data, 2048, n), _cross_entropy, gemmc.nn.linear_cross_entropy)
        for name, n in (("cross-entropy", 128256), ("cross-entropy-qwen", 151936))
    },
    "experts": Layer(
        partial(_experts_data, *MIXTURES["ERNIE-4.5-21B"]), _experts, gemmc.nn.experts
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.blocks.training", description=__doc__)
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--rounds", type=int, default=6, help="turns of each contender")
    parser.add_argument("--kernels", action="store_true", help="list where the time goes")
    options = parser.parse_args()
    if min(options.tokens, options.rounds) < 1:
        parser.error("--tokens and --rounds must be at least 1")
    if not torch.cuda.device_count():
        raise SystemExit("error: the benchmarks need a GPU and a CUDA build of PyTorch")

    # Autograd runs a backward pass on its forward pass's stream, and the default one cannot be
    # captured.
    torch.cuda.set_stream(torch.cuda.Stream())
    print(f"{'':30}{'us':>10}{'MB':>8}{'Inductor/':>11}")
    for name in options.layers:
        with torch.device("cuda"):
            data = LAYERS[name].data(options.tokens)
        steps = checked_steps(LAYERS[name], data)
        sizes = [_extra_bytes(step) for step in steps.values()]
        graphs = [_captured(step) for step in steps.values()]
        times = _seconds(graphs, options.rounds)
        for contender, graph, seconds, size in zip(steps, graphs, times, sizes, strict=True):
            figures = f"{seconds * 1e6:10.1f}{size / 1e6:8.0f}{times[0] / seconds:11.3f}"
            print(f"{name:20}{contender:10}{figures}", flush=True)
            if options.kernels:
                print(_kernels(graph), flush=True)


def checked_steps(layer: Layer, data: list[Any]) -> dict[str, Call]:
    """Each contender's step, which gives the gradients that eager mode does."""
    leaves = [tensor for tensor in data if tensor.requires_grad]
    with torch.no_grad():
        y = layer.eager(*data)
    cotangent = torch.randn_like(y) if y.ndim else torch.ones_like(y)

    def step_of(function: Callable[..., Any]) -> Call:
        return lambda: torch.autograd.grad(function(*data), leaves, cotangent)

    expected = step_of(layer.eager)()
    compiled = torch.compile(layer.eager, dynamic=False, fullgraph=True)
    steps = {"inductor": step_of(compiled), "gemmc": step_of(layer.ours)}
    for name, step in steps.items():
        for found, wanted in zip(step(), expected, strict=True):
            compare(name, found, wanted.double(), _TOLERANCE)
    return steps


def _extra_bytes(step: Call) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    returned = sum(gradient.nbytes for gradient in step())
    return int(torch.cuda.max_memory_allocated() - before - returned)


def _captured(step: Call) -> Any:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.current_stream()):
        step()
    return graph


def _seconds(graphs: list[Any], rounds: int) -> list[float]:
    """For a step of each. They take turns, since the clock follows the power that they draw."""

    def turn(graph: Any, replays: int) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(replays):
            graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / replays

    replays = 1 + int(_TURN_SECONDS / turn(graphs[0], 2))
    turns = [[turn(graph, replays) for graph in graphs] for _ in range(rounds + 1)]
    return [statistics.median(own) for own in zip(*turns[1:], strict=True)]


def _kernels(graph: Any) -> str:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        graph.replay()
        torch.cuda.synchronize()
    events = (x for x in profile.events() if x.device_type == torch.autograd.DeviceType.CUDA)
    longest = sorted(events, key=lambda event: -event.time_range.elapsed_us())
    listed = sorted(longest[:_LISTED_KERNELS], key=lambda event: event.time_range.end)
    return "\n".join(f"{x.time_range.elapsed_us():40.1f}  {x.name[:60]}" for x in listed)


if __name__ == "__main__":
    main()
