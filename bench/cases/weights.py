"""bf16 activations times a quantised weight, as a checkpoint holds it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

import gemmc
from bench.cases.case import Case, Peer, normal_fp8, normal_integers, packed, scaled, scales_for

_GROUP = 128


@dataclass(frozen=True)
class W4A16(Case):
    """Symmetric 4-bit weights in groups of 128, which all store as the value plus 8."""

    # Whether PyTorch's 4-bit kernel is a peer too. Its time grows in step with M.
    int4pack: bool = False

    def data(self, device: str) -> list[Any]:
        x = torch.randn(self.m, self.k, dtype=torch.bfloat16, device=device)
        values = normal_integers(self.n, self.k, device, bits=4)
        return [x, values, scales_for(values, (1, _GROUP)).bfloat16()]

    def arguments(self, *data: Any) -> list[Any]:
        x, values, scales = data
        words = packed(values + 8, 4).view(torch.int32)
        return [x, _loaded("compressed-tensors", weight_packed=words, weight_scale=scales)]

    def ours(self, *arguments: Any) -> Any:
        x, weight = arguments
        return (x @ weight.T).astype("bf16")

    def peers(self, *data: Any) -> list[Peer]:
        x, values, scales = data
        cublas = _cublas(self, x, scaled(values, scales, (1, _GROUP)))
        return [cublas, _int4pack(*data)] if self.int4pack else [cublas]

    def expected(self, *data: Any) -> Any:
        x, values, scales = data
        return x.double() @ scaled(values, scales, (1, _GROUP)).T


def _int4pack(x: Any, values: Any, scales: Any) -> Peer:
    """It computes `(code - 8) * scale + offset`, and takes the even k in the upper nibble."""
    codes = (values + 8).view(torch.uint8)
    weight = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    scales_and_offsets = torch.stack([scales.T, torch.zeros_like(scales.T)], dim=2).contiguous()
    return Peer(
        "torch._weight_int4pack_mm",
        lambda: torch._weight_int4pack_mm(x, weight, _GROUP, scales_and_offsets),
    )


@dataclass(frozen=True)
class W8A16(Case):
    """An fp8 weight with a scale for each 128x128."""

    def data(self, device: str) -> list[Any]:
        x = torch.randn(self.m, self.k, dtype=torch.bfloat16, device=device)
        values = normal_fp8(self.n, self.k, device)
        return [x, values, scales_for(values, (_GROUP, _GROUP))]

    def arguments(self, *data: Any) -> list[Any]:
        x, values, scales = data
        return [x, _loaded("fp8-block", weight=values, weight_scale_inv=scales)]

    ours = W4A16.ours

    def peers(self, *data: Any) -> list[Peer]:
        x, values, scales = data
        return [_cublas(self, x, scaled(values, scales, (_GROUP, _GROUP)))]

    def expected(self, *data: Any) -> Any:
        x, values, scales = data
        return x.double() @ scaled(values, scales, (_GROUP, _GROUP)).T


def _loaded(format: str, **tensors: Any) -> Any:
    """A loader may read its tensors, so those without data become zeros."""
    real = {n: torch.zeros_like(t, device="cpu") if t.is_meta else t for n, t in tensors.items()}
    return gemmc.load_weight(format, group_size=_GROUP, **real)


def _cublas(case: Case, x: Any, weight: Any) -> Peer:
    widened, out = weight.bfloat16().T, case.output(x.device)
    return Peer("cuBLAS", lambda: torch.matmul(x, widened, out=out))
