"""Products of narrow operands with scales, to bf16. B is stored `[N, K]`."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

import gemmc
from bench.cases.case import (
    Case,
    column_major,
    normal_fp8,
    normal_integers,
    scaled,
    scales_for,
    shared_function,
)
from bench.cases.integers import int_mm, plain_product
from bench.peers import humming, vllm
from bench.peers.peer import Peer
from bench.peers.quantised import Quantised, packed

_A_BLOCK, _B_BLOCK = (1, 128), (128, 128)


@dataclass(frozen=True)
class Fp8Row(Case):
    """A scale for each row and each column of the result."""

    row_arrays = (0, 2)

    def operand(self, rows: int, device: str) -> Any:
        return normal_fp8(rows, self.k, device)

    def data(self, device: str) -> list[Any]:
        a, b = self.operand(self.m, device), self.operand(self.n, device)
        return [a, b, scales_for(a, (1, self.k)), scales_for(b, (1, self.k))]

    def ours(self, *arguments: Any) -> Any:
        a, b, a_scales, b_scales = arguments
        a, b = gemmc.scale(a, a_scales, block=(1, None)), gemmc.scale(b, b_scales, block=(1, None))
        return (a @ b.T).astype("bf16")

    def peers(self, *data: Any) -> list[Peer]:
        return [_scaled_mm(self, data, fast_accum=False)]

    def expected(self, *data: Any) -> Any:
        a, b, a_scales, b_scales = data
        return plain_product(a, b) * a_scales * b_scales.T


def _scaled_mm(case: Case, data: Sequence[Any], *, fast_accum: bool) -> Peer:
    a, b, a_scales, b_scales = data
    operands, out = (a, b.T, a_scales, b_scales.view(1, case.n)), case.output(a.device)

    def run() -> Any:
        return torch._scaled_mm(*operands, out_dtype=out.dtype, use_fast_accum=fast_accum, out=out)

    return Peer("torch._scaled_mm", run)


@dataclass(frozen=True)
class W8A8(Fp8Row):
    """Beside the strongest peers. vLLM's sums of fp8 are narrow, so ours and PyTorch's are too."""

    element: Literal["int8", "fp8"]

    @property
    def tolerance(self) -> float:
        return 2**-6 if self.element == "fp8" else super().tolerance

    def operand(self, rows: int, device: str) -> Any:
        return (normal_fp8 if self.element == "fp8" else normal_integers)(rows, self.k, device)

    def ours(self, *arguments: Any) -> Any:
        a, b, a_scales, b_scales = arguments
        product = gemmc.matmul(a, b.T, fast_accum=self.element == "fp8")
        return (product * a_scales * b_scales.T).astype("bf16")

    def peers(self, *data: Any) -> list[Peer]:
        a, b, a_scales, b_scales = data
        is_float, codes = self.element == "fp8", b.view(torch.uint8)
        weight = Quantised(*(("e4m3", codes) if is_float else ("u8", codes ^ 128)), b_scales)
        found = [*vllm.cutlass(*data), *humming.humming(a, weight, a_scales)]
        if is_float:
            return [*found, _scaled_mm(self, data, fast_accum=True)]
        return found or [Peer("torch.compile", lambda: _compiled_scaled_int_mm()(*data))]


@dataclass(frozen=True)
class Fp8Gradient(Fp8Row):
    """Neither operand is K-major, as in `dy.T @ x`. The peer is our kernel on copies that are."""

    def operand(self, rows: int, device: str) -> Any:
        return normal_fp8(self.k, rows, device).T

    def peers(self, *data: Any) -> list[Peer]:
        arguments, out = [each.contiguous() for each in data], self.output(data[0].device)
        return [Peer("K-major", functools.partial(shared_function(self), *arguments, out=out))]


@dataclass(frozen=True)
class Int4Row(Fp8Row):
    """The peer gets a byte for each element."""

    def operand(self, rows: int, device: str) -> Any:
        return normal_integers(rows, self.k, device, bits=4)

    def arguments(self, *data: Any) -> list[Any]:
        a, b, *scales = data
        return [packed(a, 4), packed(b, 4), *scales]

    def ours(self, *arguments: Any) -> Any:
        a, b, *scales = arguments
        return super().ours(gemmc.unpack(a, "i4"), gemmc.unpack(b, "i4"), *scales)

    def peers(self, *data: Any) -> list[Peer]:
        return [Peer("torch.compile", lambda: _compiled_scaled_int_mm()(*data))]


@functools.cache
def _compiled_scaled_int_mm() -> Any:
    def scaled_int_mm(a: Any, b: Any, a_scales: Any, b_scales: Any) -> Any:
        return (torch._int_mm(a, b.T) * a_scales * b_scales.T).to(torch.bfloat16)

    # For one small kernel, a pool of compilers would take longer to start than it saves.
    return torch.compile(
        scaled_int_mm, dynamic=False, fullgraph=True, options={"compile_threads": 1}
    )


@dataclass(frozen=True)
class Blockwise(Case):
    """A scale for each 1x128 of A and each 128x128 of B."""

    row_arrays = (0, 2)

    def ours(self, *arguments: Any) -> Any:
        a, b, a_scales, b_scales = arguments
        a, b = gemmc.scale(a, a_scales, block=_A_BLOCK), gemmc.scale(b, b_scales, block=_B_BLOCK)
        return (a @ b.T).astype("bf16")

    def expected(self, *data: Any) -> Any:
        a, b, a_scales, b_scales = data
        return scaled(a, a_scales, _A_BLOCK) @ scaled(b, b_scales, _B_BLOCK).T


def _with_block_scales(a: Any, b: Any) -> list[Any]:
    return [a, b, scales_for(a, _A_BLOCK), scales_for(b, _B_BLOCK)]


@dataclass(frozen=True)
class Fp8Block(Blockwise):
    # Whether we too get A's scales as DeepGEMM does.
    column_scales: bool = False

    requires = "deep_gemm"

    def data(self, device: str) -> list[Any]:
        return _with_block_scales(*(normal_fp8(rows, self.k, device) for rows in (self.m, self.n)))

    def arguments(self, *data: Any) -> list[Any]:
        a, b, a_scales, b_scales = data
        return [a, b, column_major(a_scales) if self.column_scales else a_scales, b_scales]

    def peers(self, *data: Any) -> list[Peer]:
        deep_gemm = importlib.import_module("deep_gemm")
        a, b, a_scales, b_scales = data
        # In any other layout, it launches a transposition.
        a_scales, out = column_major(a_scales), self.output(a.device)

        def run() -> Any:
            deep_gemm.fp8_gemm_nt((a, a_scales), (b, b_scales), out, compiled_dims="nk")
            return out

        return [Peer("DeepGEMM", run)]


@dataclass(frozen=True)
class Int8Block(Blockwise):
    """The peer does not scale."""

    def data(self, device: str) -> list[Any]:
        a, b = (normal_integers(rows, self.k, device) for rows in (self.m, self.n))
        return _with_block_scales(a, b)

    def peers(self, *data: Any) -> list[Peer]:
        return [int_mm(self, *data[:2])]
