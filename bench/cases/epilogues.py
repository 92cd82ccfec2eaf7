"""Epilogues that change the shape. B is stored `[N, K]`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

import gemmc
from bench.cases.case import Case, scaled, shared_function
from bench.cases.floats import Dense
from bench.cases.integers import Int8, plain_product
from bench.peers import quack
from bench.peers.peer import Peer

_SCALE_BLOCK = 128


@functools.cache
def _compiled(function: Callable[..., Any]) -> Any:
    return torch.compile(function, dynamic=False, fullgraph=True, options={"compile_threads": 1})


def _torch_pool(a: Any, b: Any, c: Any) -> Any:
    product = torch._int_mm(a, b.T)
    return product.view(len(c), 2, -1, 2).sum((1, 3), dtype=torch.int32) + c


@dataclass(frozen=True)
class Pool(Int8):
    """The sum of each 2x2 window, plus C."""

    @property
    def result_shape(self) -> tuple[int, ...]:
        return self.m // 2, self.n // 2

    def data(self, device: str) -> list[Any]:
        c = torch.randint(-1000, 1000, self.result_shape, dtype=torch.int32, device=device)
        return [*super().data(device), c]

    def ours(self, *arguments: Any) -> Any:
        a, b, c = arguments
        return gemmc.pool(a @ b.T, (2, 2), "sum") + c

    def peers(self, *data: Any) -> list[Peer]:
        return [Peer("torch.compile", lambda: _compiled(_torch_pool)(*data))]

    def expected(self, *data: Any) -> Any:
        a, b, c = data
        return plain_product(a, b).view(len(c), 2, -1, 2).sum((1, 3)) + c


def _gated_pairs(a: Any, b: Any) -> Any:
    h = a @ b
    return torch.nn.functional.silu(h[:, 0::2]) * h[:, 1::2]


def _gated_halves(a: Any, b: Any) -> Any:
    gate, up = (a @ b).chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


@dataclass(frozen=True)
class Swiglu(Dense):
    """The gates and their partners alternate, or else each fill one half of the weight."""

    split: bool = False

    @property
    def tolerance(self) -> float:
        """The peer rounds both factors to bf16."""
        return 2**-7

    @property
    def result_shape(self) -> tuple[int, ...]:
        return self.m, self.n // 2

    def ours(self, *arguments: Any) -> Any:
        a, b = arguments
        h = a @ b
        gate, up = gemmc.split(h, 2) if self.split else (h[:, 0::2], h[:, 1::2])
        return (gemmc.silu(gate) * up).astype(a.dtype)

    def peers(self, *data: Any) -> list[Peer]:
        function = _compiled(_gated_halves if self.split else _gated_pairs)
        return [Peer("torch.compile", lambda: function(*data))]

    def expected(self, *data: Any) -> Any:
        return (_gated_halves if self.split else _gated_pairs)(*(x.double() for x in data))


@dataclass(frozen=True)
class SwigluBesideQuack(Swiglu):
    def __str__(self) -> str:
        return f"{super().__str__()} SwiGLU"

    def peers(self, *data: Any) -> list[Peer]:
        return quack.swiglu(*data) or super().peers(*data)


class _Results(tuple[Any, ...]):
    """Several arrays, which the harness fills and checks as the one matrix that they stand for."""

    join: Callable[..., Any]

    @property
    def device(self) -> Any:
        return self[0].device

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self)

    def copy_(self, others: Sequence[Any]) -> None:
        for array, other in zip(self, others, strict=True):
            array.copy_(other)

    def double(self) -> Any:
        return self.join(*self).double()

    def is_floating_point(self) -> bool:
        return True


@dataclass(frozen=True)
class _BesideThePlainProduct(Dense):
    """The peer is our own product to bf16, so a ratio of 0.97 means 3% more time."""

    row_arrays = ()

    def peers(self, *data: Any) -> list[Peer]:
        plain = Dense(self.m, self.n, self.k)
        function, out = shared_function(plain), plain.output(data[0].device)
        return [Peer("plain", lambda: function(*data, out=out), lambda: plain.expected(*data))]

    def _outputs(self, join: Callable[..., Any], first: Any, shape: tuple[int, ...]) -> _Results:
        results = _Results([first, torch.full(shape, math.nan, device=first.device)])
        results.join = join
        return results


def _over_its_norms(product: Any, squares: Any) -> Any:
    return product.double() * squares.double().rsqrt()[:, None]


@dataclass(frozen=True)
class RowReduce(_BesideThePlainProduct):
    """The product, and each row's sum of squares."""

    def ours(self, *arguments: Any) -> Any:
        a, b = arguments
        y = a @ b
        return y.astype(a.dtype), (y * y).sum(axis=1)

    def output(self, device: Any, dtype: Any = None) -> Any:
        return self._outputs(_over_its_norms, super().output(device, dtype), (self.m,))

    def expected(self, *data: Any) -> Any:
        y = super().expected(*data)
        return _over_its_norms(y, (y * y).sum(1))


@dataclass(frozen=True)
class Quantize(_BesideThePlainProduct):
    """To e4m3, with a scale for so many `rows` and 128 columns."""

    rows: int = 1

    @property
    def tolerance(self) -> float:
        return 2**-4

    def ours(self, *arguments: Any) -> Any:
        a, b = arguments
        return gemmc.quantize(a @ b, "e4m3", block=(self.rows, _SCALE_BLOCK))

    def output(self, device: Any, dtype: Any = None) -> Any:
        values = super().output(device).to(torch.float8_e4m3fn)
        join = functools.partial(scaled, block=(self.rows, _SCALE_BLOCK))
        return self._outputs(join, values, (-(-self.m // self.rows), -(-self.n // _SCALE_BLOCK)))


_CUBE = (4096, 4096, 4096)
_GATED = ((4096, 28672, 4096), (8192, 1536, 2048))

SUITES: dict[str, Sequence[Case]] = {
    "pool": [Pool(8192, 8192, 1024)],
    "swiglu": [Swiglu(*shape, split=split) for split in (False, True) for shape in _GATED],
    "row_reduce": [RowReduce(*_CUBE)],
    "quantize": [Quantize(*_CUBE), Quantize(*_CUBE, rows=_SCALE_BLOCK)],
}
