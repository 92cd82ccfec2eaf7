"""A process that compiles one model with one backend, from empty caches, and then times it.

The models come from `transformers`, with random weights in bf16.
"""

from __future__ import annotations

import importlib
import math
import os
import time
import traceback
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

from bench.decoding import llama_decoding

# Takes what compiles a module, and gives a step that returns the tensors to check.
ModelStep = Callable[[], list[Any]]
Stepper = Callable[[Callable[[Any], Any]], ModelStep]

_SEQUENCES, _TOKENS = 16, 512

BACKENDS = ("gemmc", "inductor", "max-autotune")

_TOLERANCE = 0.05
# A graph is long enough to hide the cost of a replay, and a turn to let the clock settle.
_GRAPH_SECONDS, _TURN_SECONDS = 2e-3, 25e-3
_LISTED_KERNELS = 12


class Entry(NamedTuple):
    """`layers` is for a model whose depth is an option."""

    row: str
    backend: str
    layers: int


def llama_mlp(tokens: int, *, training: bool = False) -> Stepper:
    from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP

    model = LlamaMLP(LlamaConfig(hidden_size=4096, intermediate_size=14336)).bfloat16()
    x, gradient = (torch.randn(tokens, model.hidden_size, dtype=torch.bfloat16) for _ in range(2))
    if not training:
        return lambda compile: partial(_forward, compile(model), x)
    leaves = [x.requires_grad_(), *model.parameters()]

    def train(forward: Any) -> list[Any]:
        return list(torch.autograd.grad(forward(x), leaves, gradient))

    return lambda compile: partial(train, compile(model))


def transformer(name: str) -> Stepper:
    """The default configurations are GPT-2's smallest size and BERT-base."""
    import transformers

    kind = getattr(transformers, name)
    model = kind(kind.config_class(use_cache=False)).bfloat16().eval()
    tokens = torch.randint(model.config.vocab_size, (_SEQUENCES, _TOKENS))
    return lambda compile: partial(_forward, compile(model), tokens)


def _forward(model: Any, x: Any) -> list[Any]:
    with torch.no_grad():
        result = model(x)
    return [result if isinstance(result, torch.Tensor) else result[0]]


ROWS: dict[str, Callable[[Entry], Stepper]] = {
    "mlp-16": lambda _: llama_mlp(16),
    "mlp-4096": lambda _: llama_mlp(4096),
    "gpt2": lambda _: transformer("GPT2Model"),
    "bert": lambda _: transformer("BertModel"),
    "mlp-training": lambda _: llama_mlp(4096, training=True),
    "decoding": lambda entry: llama_decoding(entry.layers, is_quantised=entry.backend == "gemmc"),
}


def serve(pipe: Connection, entry: Entry, folder: str, threads: int) -> None:
    """Answers with the compile's seconds, and then each "time" or "kernels" with its figure."""
    os.setsid()  # So that the parent can end Inductor's workers too.
    for cache in ("TORCHINDUCTOR", "TRITON", "GEMMC"):
        os.environ[f"{cache}_CACHE_DIR"] = os.path.join(folder, cache)
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(threads)
    try:
        subject = Subject(entry)
        pipe.send(subject.compile_seconds)
        while True:
            pipe.send(subject.seconds() if pipe.recv() == "time" else subject.kernels())
    except Exception:
        pipe.send(RuntimeError(traceback.format_exc(limit=-6)))


class Subject:
    def __init__(self, entry: Entry) -> None:
        # Before the clock starts, as every backend needs it.
        importlib.import_module("torch._inductor.compile_fx")
        torch.manual_seed(0)
        # The default stream cannot be captured, and a backward pass uses its forward pass's stream.
        torch.cuda.set_stream(stream := torch.cuda.Stream())
        with torch.device("cuda"):
            stepper = ROWS[entry.row](entry)
        expected = stepper(lambda model: model)()
        torch.cuda.synchronize()

        start = time.perf_counter()
        step = stepper(partial(torch.compile, **_options(entry.backend)))
        step()
        torch.cuda.synchronize()
        self.compile_seconds = time.perf_counter() - start

        step()
        self._graph, self._steps, self._replays = torch.cuda.CUDAGraph(), 1, 1
        with torch.cuda.graph(self._graph, stream=stream):
            self._results = step()
        self._step, self._stream, self._is_sized = step, stream, False
        self._graph.replay()
        for found, wanted in zip(self._results, expected, strict=True):
            error = float((found.float() - wanted.float()).norm() / wanted.float().norm())
            if not error < _TOLERANCE:
                raise ArithmeticError(f"the result differs from eager mode's by {error:.2g}")

    def seconds(self) -> float:
        """For a step. The first answer only sizes the later turns."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._graph.replay()
        start.record()
        for _ in range(self._replays):
            self._graph.replay()
        end.record()
        end.synchronize()
        seconds: float = start.elapsed_time(end) / 1e3 / (self._replays * self._steps)
        if not self._is_sized:
            self._size(seconds)
        return seconds

    def _size(self, seconds: float) -> None:
        self._is_sized, self._steps = True, math.ceil(_GRAPH_SECONDS / seconds)
        self._replays = math.ceil(_TURN_SECONDS / (self._steps * seconds))
        if self._steps > 1:
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, stream=self._stream):
                for _ in range(self._steps):
                    self._results = self._step()

    def kernels(self) -> str:
        """Where the time of a step goes."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self._graph.replay()
            torch.cuda.synchronize()
        kernels = sorted(profile.key_averages(), key=lambda each: -each.device_time_total)
        return "\n".join(
            f"{each.device_time_total / self._steps:12.1f} us {each.count // self._steps:4} x "
            f"{each.key[:100]}"
            for each in kernels[:_LISTED_KERNELS]
            if each.device_time_total
        )


def _options(backend: str) -> dict[str, Any]:
    if backend == "gemmc":
        # By its function, as a checkout that is not installed has no entry point.
        from gemmc.frontend.torch_backend import compile_graph

        return {"backend": compile_graph}
    return {"mode": "max-autotune-no-cudagraphs"} if backend == "max-autotune" else {}
