"""Each work as PyTorch's users write it, as a jitted function, and as its bare products."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch.nn.functional import cross_entropy, linear, silu

import gemmc
from bench.cases.case import normal_fp8, normal_integers

_EPSILON = 1e-6


@dataclass(frozen=True)
class Work(ABC):
    """`eager` and `jitted` take the arrays of `data`, and give tuples of the same results."""

    name: str

    # For a result, as a share of its norm.
    tolerance: ClassVar[float] = 2**-6

    @abstractmethod
    def data(self, m: int) -> list[Any]:
        """Random arrays on the default device."""

    @abstractmethod
    def eager(self, *data: Any) -> tuple[Any, ...]: ...

    @abstractmethod
    def jitted(self, *data: Any) -> tuple[Any, ...]: ...

    @abstractmethod
    def operands(self, *data: Any) -> list[tuple[Any, Any]]:
        """The input and the `[N, K]` weight of each bare product."""


def _normal(*shape: int) -> Any:
    return torch.randn(shape, dtype=torch.bfloat16)


def _weight(n: int, k: int) -> Any:
    return _normal(n, k).mul_(k**-0.5)


@dataclass(frozen=True)
class Block(Work):
    """A Llama block without its attention. PyTorch's is spelt as in `transformers`."""

    hidden: int
    inner: int
    heads: int
    groups: int
    width: int

    @property
    def _columns(self) -> list[int]:
        return [count * self.width for count in (self.heads, self.groups, self.groups)]

    def data(self, m: int) -> list[Any]:
        hidden, angles = self.hidden, torch.rand(m, self.width // 2).repeat(1, 2) * 6
        shapes = (hidden, hidden), (2 * self.inner, hidden), (hidden, self.inner)
        weights = [_weight(*shape) for shape in (*shapes, (sum(self._columns), hidden))]
        inputs = _normal(m, hidden), _normal(m, hidden), _normal(hidden), _normal(hidden)
        return [*inputs, angles.cos().bfloat16(), angles.sin().bfloat16(), *weights]

    def eager(self, *data: Any) -> tuple[Any, ...]:
        x, attended, mlp_gain, qkv_gain, cos, sin, w_out, w_gate_up, w_down, w_qkv = data

        def normed(x: Any, gain: Any) -> Any:
            wide = x.float()
            wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + _EPSILON)
            return gain * wide.to(x.dtype)

        def rotated(x: Any) -> Any:
            x = x.view(1, len(x), -1, self.width).transpose(1, 2)
            turned = torch.cat((-x[..., self.width // 2 :], x[..., : self.width // 2]), -1)
            return (x * cos[None, None] + turned * sin[None, None])[0].transpose(0, 1)

        x = x + linear(attended, w_out)
        h, (w_gate, w_up) = normed(x, mlp_gain), w_gate_up.chunk(2)
        x = x + linear(silu(linear(h, w_gate)) * linear(h, w_up), w_down)
        h = normed(x, qkv_gain)
        q, k, v = (linear(h, w) for w in w_qkv.split(self._columns))
        return x, rotated(q), rotated(k), v

    def jitted(self, *data: Any) -> tuple[Any, ...]:
        x, attended, mlp_gain, qkv_gain, cos, sin, w_out, w_gate_up, w_down, w_qkv = data

        def normed(x: Any, gain: Any) -> Any:
            factor = gemmc.rsqrt((x * x).mean(-1, keepdims=True) + _EPSILON)
            return (x * factor * gain).astype("bf16")

        def rotated(x: Any) -> Any:
            x, half = x.unflatten(-1, (-1, self.width)), self.width // 2
            turned = gemmc.concatenate([-x[..., half:], x[..., :half]], -1)
            return (x * cos[:, None] + turned * sin[:, None]).astype("bf16")

        x = (x + attended @ w_out.T).astype("bf16")
        gate, up = gemmc.split(normed(x, mlp_gain) @ w_gate_up.T, 2)
        x = (x + (gemmc.silu(gate) * up).astype("bf16") @ w_down.T).astype("bf16")
        ends = [self._columns[0], sum(self._columns[:2])]
        q, k, v = gemmc.split((normed(x, qkv_gain) @ w_qkv.T).astype("bf16"), ends)
        return x, rotated(q), rotated(k), v

    def operands(self, *data: Any) -> list[tuple[Any, Any]]:
        return [(_normal(len(data[0]), w.shape[1]), w) for w in data[-4:]]


@dataclass(frozen=True)
class _Layer(Work):
    """Its first two arrays are the operands of its one large product."""

    n: int
    k: int

    def data(self, m: int) -> list[Any]:
        return [_normal(m, self.k), _weight(self.n, self.k)]

    def operands(self, *data: Any) -> list[tuple[Any, Any]]:
        return [(data[0], data[1])]


@dataclass(frozen=True)
class Lora(_Layer):
    rank: int

    def data(self, m: int) -> list[Any]:
        return [*super().data(m), _weight(self.rank, self.k), _weight(self.n, self.rank)]

    def eager(self, *data: Any) -> tuple[Any, ...]:
        x, w, down, up = data
        return (linear(x, w) + linear(linear(x, down), up) * 2,)

    def jitted(self, *data: Any) -> tuple[Any, ...]:
        x, w, down, up = data
        return ((x @ w.T + (x @ down.T).astype("bf16") @ up.T * 2).astype("bf16"),)


@dataclass(frozen=True)
class PerToken(_Layer):
    """Quantises each row of the input, to "e4m3" or "i8". The weight has a scale a channel."""

    dtype: str

    def _codes(self, rows: int, device: Any) -> Any:
        return (normal_integers if self.dtype == "i8" else normal_fp8)(rows, self.k, device)

    def data(self, m: int) -> list[Any]:
        x = _normal(m, self.k)
        return [x, self._codes(self.n, x.device), torch.rand(1, self.n) + 0.5]

    def eager(self, *data: Any) -> tuple[Any, ...]:
        x, w, scales = data
        limit = 127 if self.dtype == "i8" else 448
        steps = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) / limit
        codes = (x / steps).clamp(-limit, limit)
        if self.dtype == "e4m3":
            return (torch._scaled_mm(codes.to(w.dtype), w.T, steps, scales, out_dtype=x.dtype),)
        return ((torch._int_mm(codes.round().to(w.dtype), w.T) * steps * scales).to(x.dtype),)

    def jitted(self, *data: Any) -> tuple[Any, ...]:
        x, w, scales = data
        codes, steps = gemmc.quantize(x, self.dtype, (1, None))
        return ((codes @ w.T * steps * scales).astype("bf16"),)

    def operands(self, *data: Any) -> list[tuple[Any, Any]]:
        return [(self._codes(len(data[0]), data[0].device), data[1])]


class Logsumexp(_Layer):
    def eager(self, *data: Any) -> tuple[Any, ...]:
        return (linear(*data).float().logsumexp(-1),)

    def jitted(self, *data: Any) -> tuple[Any, ...]:
        x, w = data
        return (gemmc.logsumexp(x @ w.T, -1),)


class Loss(_Layer):
    """The cross-entropy of each row."""

    def data(self, m: int) -> list[Any]:
        return [*super().data(m), torch.randint(self.n, (m,))]

    def eager(self, *data: Any) -> tuple[Any, ...]:
        x, w, labels = data
        return (cross_entropy(linear(x, w).float(), labels, reduction="none")[:, None],)

    def jitted(self, *data: Any) -> tuple[Any, ...]:
        x, w, labels = data
        y = x @ w.T
        return (gemmc.logsumexp(y, -1, keepdims=True) - gemmc.take_along_axis(y, labels[:, None]),)


class Argmax(_Layer):
    def data(self, m: int) -> list[Any]:
        """Each row leans to one column, so that no rounding decides between two."""
        x, w = super().data(m)
        return [x + 16 * w[torch.randint(self.n, (m,))], w]

    def eager(self, *data: Any) -> tuple[Any, ...]:
        return (linear(*data).argmax(-1),)

    def jitted(self, *data: Any) -> tuple[Any, ...]:
        x, w = data
        return ((x @ w.T).argmax(-1),)


def _heads(suffix: str, n: int, k: int) -> list[Work]:
    return [kind(kind.__name__.lower() + suffix, n, k) for kind in (Logsumexp, Loss, Argmax)]


# The cost model was fitted to none of these layers. The first three are Mistral-Nemo's, and the
# head is Qwen2.5-3B's.
UNSEEN_WORKS = (
    Lora("lora", 5120, 4096, rank=64),
    PerToken("fp8", 6144, 5120, "e4m3"),
    PerToken("int8", 6144, 5120, "i8"),
    *_heads("-qwen", 151936, 2048),
    Block("minicpm-2b", hidden=2304, inner=5760, heads=36, groups=36, width=64),
    Block("yi-34b", hidden=7168, inner=20480, heads=56, groups=8, width=128),
)
_LLAMA_WORKS = (
    *_heads("", 128256, 2048),
    Block("llama-1b", hidden=2048, inner=8192, heads=32, groups=8, width=64),
    Block("llama-8b", hidden=4096, inner=14336, heads=32, groups=8, width=128),
)
WORKS = {work.name: work for work in (*UNSEEN_WORKS, *_LLAMA_WORKS)}
