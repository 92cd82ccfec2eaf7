"""Products of 16-bit and wider floats, beside cuBLAS."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch

import gemmc
from bench.cases.case import Case
from bench.peers import quack
from bench.peers.peer import Peer


@dataclass(frozen=True)
class Dense(Case):
    """`order` says whether A and B are row-major ("n") or column-major ("t")."""

    batch: int | None = field(default=None, repr=False)
    order: str = "nt"
    dtype: str = "bfloat16"

    row_arrays: ClassVar[tuple[int, ...]] = (0,)

    def __str__(self) -> str:
        return (f"{self.batch} of " if self.batch else "") + super().__str__()

    @property
    def flops(self) -> int:
        return (self.batch or 1) * super().flops

    @property
    def result_type(self) -> Any:
        return getattr(torch, self.dtype)

    @property
    def result_shape(self) -> tuple[int, ...]:
        return (self.batch, self.m, self.n) if self.batch else (self.m, self.n)

    def data(self, device: str) -> list[Any]:
        batch = self.result_shape[:-2]

        def matrix(rows: int, columns: int, order: str) -> Any:
            if order == "t":
                return matrix(columns, rows, "n").mT
            return torch.randn(*batch, rows, columns, dtype=self.result_type, device=device)

        return [matrix(self.m, self.k, self.order[0]), matrix(self.k, self.n, self.order[1])]

    def ours(self, *arguments: Any) -> Any:
        a, b = arguments
        return (a @ b).astype(a.dtype)

    def peers(self, *data: Any) -> list[Peer]:
        a, b = data
        out = self.output(a.device)
        return [Peer("cuBLAS", lambda: torch.matmul(a, b, out=out))]

    def expected(self, *data: Any) -> Any:
        a, b = data
        return a.double() @ b.double()


@dataclass(frozen=True)
class DenseBesideQuack(Dense):
    def peers(self, *data: Any) -> list[Peer]:
        return [*super().peers(*data), *quack.dense(*data)]


@dataclass(frozen=True)
class Gelu(Dense):
    def data(self, device: str) -> list[Any]:
        return [*super().data(device), torch.randn(self.n, dtype=self.result_type, device=device)]

    def ours(self, *arguments: Any) -> Any:
        a, b, bias = arguments
        return gemmc.gelu(a @ b + bias, approximate="tanh").astype(a.dtype)

    def peers(self, *data: Any) -> list[Peer]:
        a, b, bias = data
        out = self.output(a.device)
        return [
            Peer("cuBLASLt", lambda: torch._addmm_activation(bias, a, b, use_gelu=True, out=out))
        ]

    def expected(self, *data: Any) -> Any:
        a, b, bias = data
        return torch.nn.functional.gelu(super().expected(a, b) + bias, approximate="tanh")


@dataclass(frozen=True)
class F32(Dense):
    dtype: str = "float32"

    # PyTorch's setting for the peer, which every case of f32 makes anew.
    precision: ClassVar[str] = "highest"

    @property
    def rough_seconds(self) -> float:
        return max(self.flops / 1e14, self.n * self.k / 1e12)

    @property
    def tolerance(self) -> float:
        return 2**-18

    def peers(self, *data: Any) -> list[Peer]:
        torch.set_float32_matmul_precision(self.precision)
        return super().peers(*data)


@dataclass(frozen=True)
class Tf32(F32):
    precision = "high"

    @property
    def tolerance(self) -> float:
        return 2**-9

    def ours(self, *arguments: Any) -> Any:
        a, b = arguments
        return gemmc.matmul(a, b, precision="tf32")


@dataclass(frozen=True)
class F64(Dense):
    dtype: str = "float64"

    @property
    def rough_seconds(self) -> float:
        return self.flops / 6e13

    @property
    def tolerance(self) -> float:
        return 2**-40


@dataclass(frozen=True)
class BatchInvariant(Dense):
    options: ClassVar[dict[str, Any]] = {"batch_invariant": True}
