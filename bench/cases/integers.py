"""Exact products of integers and of bits, beside `torch._int_mm`. B is stored `[N, K]`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

import gemmc
from bench.cases.case import Case, normal_integers
from bench.peers.peer import Peer
from bench.peers.quantised import packed


def plain_product(a: Any, b: Any) -> Any:
    return a.double() @ b.double().T


def int_mm(case: Case, a: Any, b: Any) -> Peer:
    """The bare int8 product, whatever else the case computes."""
    out, transposed = case.output(a.device, torch.int32), b.T
    return Peer(
        "torch._int_mm", lambda: torch._int_mm(a, transposed, out=out), lambda: plain_product(a, b)
    )


@dataclass(frozen=True)
class Int8(Case):
    @property
    def result_type(self) -> Any:
        return torch.int32

    def data(self, device: str) -> list[Any]:
        return [normal_integers(rows, self.k, device) for rows in (self.m, self.n)]

    def ours(self, *arguments: Any) -> Any:
        a, b = arguments
        return a @ b.T

    def peers(self, *data: Any) -> list[Peer]:
        return [int_mm(self, *data)]

    def expected(self, *data: Any) -> Any:
        return plain_product(*data)


@dataclass(frozen=True)
class Bits(Int8):
    """The peer gets a byte for each bit."""

    op: str

    def data(self, device: str) -> list[Any]:
        shapes = (self.m, self.k), (self.n, self.k)
        return [torch.randint(2, shape, dtype=torch.int8, device=device) for shape in shapes]

    def arguments(self, *data: Any) -> list[Any]:
        return [packed(x, 1) for x in data]

    def ours(self, *arguments: Any) -> Any:
        a, b = (gemmc.unpack(x, "b1") for x in arguments)
        return gemmc.matmul(a, b.T, op=self.op)

    def expected(self, *data: Any) -> Any:
        a, b = data
        both = plain_product(a, b)
        return both if self.op == "and_popc" else a.sum(1)[:, None] + b.sum(1) - 2 * both
