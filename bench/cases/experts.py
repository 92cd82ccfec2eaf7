"""A whole layer of experts with SwiGLU, given its routing. M counts tokens, K is their width."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import torch

import gemmc
from bench.cases.case import Case
from bench.cases.formats import FORMATS, GROUP
from bench.peers import experts as peers
from bench.peers.experts import Choices
from bench.peers.peer import Peer
from bench.peers.quantised import Stack
from gemmc.frontend.nn.routing import by_sorting

# A skewed router adds this much times -log(r) to the score of the expert of rank r.
_SKEW = 1.5
_TOKEN_BLOCK = 1, GROUP
# Of a quantised stack. A prime, so that a kernel which reads the wrong expert is seldom right.
_DISTINCT_MATRICES = 7
# The experts, how many a token takes, their inner width and the model's. Only ERNIE's layers
# are all unseen by the cost model.
MIXTURES = {
    "Qwen3-30B": (128, 8, 768, 2048),
    "gpt-oss-20b": (32, 4, 2880, 2880),
    "ERNIE-4.5-21B": (64, 6, 1536, 2560),
    "Mixtral": (8, 2, 14336, 4096),
    "DeepSeek-V3": (256, 8, 2048, 7168),
}


@dataclass(frozen=True)
class Experts(Case):
    """In bf16, with the gate's rows and the value's in turn. N is an expert's inner width."""

    count: int = field(default=0, repr=False)
    top: int = field(default=0, repr=False)
    skewed: bool = False

    @property
    def flops(self) -> int:
        return 3 * self.top * super().flops

    @property
    def rough_seconds(self) -> float:
        return max(self.flops / 6e14, 3 * self.share_read * self.count * self.n * self.k / 2e12)

    @property
    def rough_bytes(self) -> int:
        """The weights in bf16 or in several narrow layouts, an expert in f64, and all the rows."""
        return (6 * self.count + 32) * self.n * self.k + 12 * self.m * self.top * (self.n + self.k)

    @property
    def share_read(self) -> float:
        return min(self.m * self.top / self.count, 1)

    @property
    def tolerance(self) -> float:
        return 2**-6

    @property
    def result_shape(self) -> tuple[int, ...]:
        return self.m, self.k

    def data(self, device: str) -> list[Any]:
        # The groups' sizes decide some peers' shapes, so another routing would compile again.
        fixed = torch.Generator(device).manual_seed(0)
        with torch.device(device):
            x = torch.randn(self.m, self.k, dtype=torch.bfloat16)
            liking = -_SKEW * self.skewed * (torch.randperm(self.count, generator=fixed) + 1).log()
            logits = torch.randn(self.m, self.count, generator=fixed) + liking
        scores, ids = logits.topk(self.top)
        choices = Choices(logits, ids.int(), scores.softmax(-1), by_sorting(ids, self.count))
        shapes = (2 * self.n, self.k), (self.k, self.n)
        return [x, choices, *(self._stack(*shape, device) for shape in shapes)]

    def arguments(self, *data: Any) -> list[Any]:
        x, choices, *stacks = data
        return [x, choices.weights, *choices.routing, *map(self._loaded, stacks)]

    def ours(self, *arguments: Any) -> Any:
        x, weights, ends, choice, token, place, up, down = arguments
        gate, value = self._parted(gemmc.matmul(self._operand(x)[token], up.mT, ends=ends))
        y = gemmc.matmul(self._operand(gemmc.silu(gate) * value), down.mT, ends=ends)
        return (y * weights.flatten()[choice, None]).astype("bf16")[place].sum(1).astype("bf16")

    def peers(self, *data: Any) -> list[Peer]:
        expected, seconds = partial(self.expected, *data), self.rough_seconds
        return [
            *peers.sonic(*data, seconds=seconds),
            *peers.matmul_ogs(*data, expected=partial(expected, shift=1)),
            *peers.vllm_triton(*data, seconds=seconds, expected=partial(expected, in_halves=True)),
        ] or [peers.stock(*data)]

    def expected(self, *data: Any, shift: float = 0, in_halves: bool = False) -> Any:
        """gpt-oss shifts the value by one, and vLLM takes the gate from the first half."""
        x, choices, up, down = data
        total, ids = torch.zeros_like(x, dtype=torch.float64), choices.ids.flatten()
        for expert, chosen in enumerate(ids.argsort().split(ids.bincount().tolist())):
            if len(rows := chosen // self.top):
                y = x[rows].double() @ up[expert].double().T
                gate, value = y.chunk(2, -1) if in_halves else self._parted(y)
                y = torch.nn.functional.silu(gate) * (value + shift) @ down[expert].double().T
                total[rows] += y * choices.weights.flatten()[chosen, None]
        return total

    def _stack(self, n: int, k: int, device: str) -> Any:
        return torch.randn(self.count, n, k, dtype=torch.bfloat16, device=device).mul_(k**-0.5)

    def _loaded(self, stack: Any) -> Any:
        return stack

    def _operand(self, x: Any) -> Any:
        return x.astype("bf16")

    def _parted(self, y: Any) -> tuple[Any, Any]:
        return y[:, ::2], y[:, 1::2]


@dataclass(frozen=True)
class _QuantisedExperts(Experts):
    """All of the gate's rows come first."""

    format: ClassVar[str]
    deviation_of_codes: ClassVar[float]

    def _stack(self, n: int, k: int, device: str) -> Stack:
        matrices = [FORMATS[self.format].draw(n, k, device) for _ in range(_DISTINCT_MATRICES)]
        for each in matrices:
            each.scales.mul_(k**-0.5 / self.deviation_of_codes)
        return Stack(matrices, self.count)

    def _loaded(self, stack: Stack) -> Any:
        format = FORMATS[self.format]
        return gemmc.load_weight(format.name, **stack.stacked(format.tensors))

    def _parted(self, y: Any) -> tuple[Any, Any]:
        gate, value = y.chunk(2, -1) if torch.is_tensor(y) else gemmc.split(y, 2)
        return gate, value


@dataclass(frozen=True)
class Int4Experts(_QuantisedExperts):
    format = "int4"
    deviation_of_codes = 8 / 3
    requires = "vllm"

    def peers(self, *data: Any) -> list[Peer]:
        return [*peers.marlin(*data), *peers.humming(*data)]


@dataclass(frozen=True)
class Fp8Experts(_QuantisedExperts):
    """Both products quantise their rows, and that is timed too."""

    format = "fp8-block"
    deviation_of_codes = 1
    requires = "deep_gemm"

    @property
    def tolerance(self) -> float:
        return 2**-3

    def peers(self, *data: Any) -> list[Peer]:
        return peers.deep_gemm(*data)

    def _operand(self, x: Any) -> Any:
        return gemmc.scale(*gemmc.quantize(x, "e4m3", _TOKEN_BLOCK), _TOKEN_BLOCK)
