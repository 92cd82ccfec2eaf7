"""What every kind of work states: its data, our function, its peers and the right answer.

The data is random and normal in each type, as a GPU's power, and so its speed, depends on it.
"""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

import torch

import gemmc
from bench.peers.peer import Peer


@dataclass(frozen=True)
class Case(ABC):
    """One row of a suite."""

    m: int
    n: int
    k: int
    target: str | None = field(default=None, kw_only=True)

    # Further arguments for `gemmc.jit`.
    options: ClassVar[dict[str, Any]] = {}
    # A package that the peer needs, besides PyTorch.
    requires: ClassVar[str | None] = None
    # Which of the data have a row for each row of the result. With these, a sample is checked.
    row_arrays: ClassVar[tuple[int, ...]] = ()

    def __str__(self) -> str:
        """The shape, and each further field that is not as usual."""
        notes = [
            each.name if value is True else str(value)
            for each in fields(self)
            if each.repr and each.name not in ("m", "n", "k", "target")
            if (value := getattr(self, each.name)) != each.default
        ]
        return " ".join([f"{self.m}x{self.n}x{self.k}", *notes])

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    @property
    def rough_seconds(self) -> float:
        """It only decides how many calls make one graph."""
        return max(self.flops / 6e14, self.n * self.k / 2e12)

    @property
    def rough_bytes(self) -> int:
        """Of the GPU's memory, if the case may need more than a worker's even share."""
        return 0

    @property
    def share_read(self) -> float:
        """Of its arrays' bytes, by one call."""
        return 1

    @property
    def tolerance(self) -> float:
        """For a float result, as a share of its norm: twice the rounding error of bf16."""
        return 2**-8

    @property
    def result_type(self) -> Any:
        return torch.bfloat16

    @property
    def result_shape(self) -> tuple[int, ...]:
        return self.m, self.n

    @abstractmethod
    def data(self, device: str) -> list[Any]:
        """Random arrays, none of them packed."""

    @abstractmethod
    def ours(self, *arguments: Any) -> Any:
        """The function for `gemmc.jit`."""

    @abstractmethod
    def peers(self, *data: Any) -> list[Peer]:
        """Prepares each peer's own arrays. The fastest peer counts."""

    @abstractmethod
    def expected(self, *data: Any) -> Any:
        """In f64, which is exact for the integers."""

    def jitted(self, target: str | None = None, config: dict[str, Any] | None = None) -> Any:
        return gemmc.jit(self.ours, target=self.target or target, config=config, **self.options)

    def arguments(self, *data: Any) -> list[Any]:
        """The data as our function takes it."""
        return list(data)

    def call(self, kernel: Callable[..., Any], *arguments: Any, out: Any) -> Any:
        """All of ours that is timed."""
        return kernel(*arguments, out=out)

    def output(self, device: Any, dtype: Any = None) -> Any:
        """An array for the result, holding nothing that could pass for it."""
        dtype = dtype or self.result_type
        filler = math.nan if dtype.is_floating_point else torch.iinfo(dtype).min
        return torch.full(self.result_shape, filler, dtype=dtype, device=device)


@functools.cache
def shared_function(case: Case) -> Any:
    """One for the process, so that it chooses a config once."""
    return case.jitted()


def normal_fp8(rows: int, columns: int, device: str) -> Any:
    return torch.randn(rows, columns, device=device).to(torch.float8_e4m3fn)


def normal_integers(rows: int, columns: int, device: str, bits: int = 8) -> Any:
    """As int8, with three deviations inside the range of `bits`."""
    limit = 2 ** (bits - 1)
    values = torch.randn(rows, columns, device=device).mul_(limit / 3)
    return values.round_().clamp_(-limit, limit - 1).to(torch.int8)


def scales_for(x: Any, block: tuple[int, int]) -> Any:
    """One f32 per block. They differ enough for a misplaced one to fail the check."""
    shape = [-(-size // step) for size, step in zip(x.shape, block, strict=True)]
    return torch.rand(shape, device=x.device) + 0.5


def scaled(x: Any, scales: Any, block: tuple[int, int]) -> Any:
    """In f64."""
    spread = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return x.double() * spread[: x.shape[0], : x.shape[1]]


def column_major(scales: Any) -> Any:
    """A copy whose columns start on 16 bytes."""
    rows, columns = scales.shape
    return scales.new_zeros(columns, -(-rows // 4) * 4).T[:rows].copy_(scales)
