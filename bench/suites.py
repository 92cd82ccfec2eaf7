"""What is measured: each case's shape, our function and its peer."""

from __future__ import annotations

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

import gemmc


def product(a: Any, b: Any) -> Any:
    return (a @ b).astype(a.dtype)


def linear_gelu(a: Any, b: Any, bias: Any) -> Any:
    return gemmc.gelu(a @ b + bias, approximate="tanh").astype(a.dtype)


def cublas(a: Any, b: Any, *, out: Any) -> None:
    torch.matmul(a, b, out=out)


def cublaslt_gelu(a: Any, b: Any, bias: Any, *, out: Any) -> None:
    torch._addmm_activation(bias, a, b, use_gelu=True, out=out)


@dataclass(frozen=True)
class Case:
    """`order` says whether A and B are row-major ("n") or column-major ("t")."""

    m: int
    n: int
    k: int
    batch: int | None = None
    order: str = "nt"
    dtype: str = "bfloat16"
    gelu: bool = False
    target: str | None = None

    def __str__(self) -> str:
        usual = Case(self.m, self.n, self.k)
        notes = [str(v) for f in ("order", "dtype") if (v := getattr(self, f)) != getattr(usual, f)]
        batch = f"{self.batch} of " if self.batch else ""
        return " ".join([f"{batch}{self.m}x{self.n}x{self.k}", *notes])

    @property
    def flops(self) -> int:
        return 2 * (self.batch or 1) * self.m * self.n * self.k

    @property
    def ours(self) -> Callable[..., Any]:
        return linear_gelu if self.gelu else product

    @property
    def peer(self) -> Callable[..., None]:
        return cublaslt_gelu if self.gelu else cublas

    def arrays(self, device: str = "cuda") -> tuple[list[Any], Any]:
        """Random normal arguments, and an array for the result."""
        batch = (self.batch,) if self.batch else ()
        options = {"dtype": getattr(torch, self.dtype), "device": device}

        def matrix(rows: int, columns: int, order: str) -> Any:
            if order == "t":
                return torch.randn(*batch, columns, rows, **options).mT
            return torch.randn(*batch, rows, columns, **options)

        arguments = [matrix(self.m, self.k, self.order[0]), matrix(self.k, self.n, self.order[1])]
        if self.gelu:
            arguments.append(torch.randn(self.n, **options))
        return arguments, torch.empty(*batch, self.m, self.n, **options)

    def expected(self, arguments: list[Any]) -> Any:
        """In f32, from the same inputs."""
        a, b, *bias = (argument.float() for argument in arguments)
        return torch.nn.functional.gelu(a @ b + bias[0], approximate="tanh") if bias else a @ b


def _random_cases(count: int) -> list[Case]:
    draw = random.Random(0)

    def extent() -> int:
        return 8 * round(math.pow(2, draw.uniform(7, 10.6)))

    return [Case(extent(), extent(), extent()) for _ in range(count)]


_CUBE = (4096, 4096, 4096)
_SKINNY_WEIGHTS = ((4096, 4096), (28672, 4096), (4096, 14336))

SUITES = {
    "dense": [
        Case(2048, 2048, 2048),
        Case(*_CUBE),
        Case(8192, 8192, 8192),
        Case(4096, 14336, 4096),
        Case(4096, 4096, 14336),
        Case(8192, 8192, 1024),
    ],
    "layouts": [
        *(Case(*_CUBE, order=order) for order in ("nn", "tn", "tt")),
        Case(*_CUBE, dtype="float16"),
        Case(1024, 1024, 1024, batch=64),
    ],
    "gelu": [Case(4096, 14336, 4096, gelu=True), Case(8192, 3072, 768, gelu=True)],
    "unaligned": [Case(4096, 50257, 768)],
    "ampere": [Case(*_CUBE, target="sm_80")],
    "skinny": [Case(m, n, k) for n, k in _SKINNY_WEIGHTS for m in (1, 16, 128, 512)],
    "random": _random_cases(12),
}
