"""bf16 activations times a quantised weight, as a checkpoint holds it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

import gemmc
from bench.case import Case, Peer
from bench.data import normal_integers, packed, scaled, scales_for

_GROUP = 128
# Its time grows in step with M, and is already twice that of cuBLAS at 16 rows.
_MAX_INT4PACK_ROWS = 32


@dataclass(frozen=True)
class W4A16(Case):
    """Symmetric 4-bit weights in groups of 128, which all store as the value plus 8."""

    def data(self, device: str) -> list[Any]:
        x = torch.randn(self.m, self.k, dtype=torch.bfloat16, device=device)
        values = normal_integers(self.n, self.k, device, bits=4)
        return [x, values, scales_for(values, (1, _GROUP)).bfloat16()]

    def arguments(self, *data: Any) -> list[Any]:
        x, values, scales = data
        tensors = {"weight_packed": packed(values + 8, 4).view(torch.int32), "weight_scale": scales}
        if x.is_meta:
            # A loader may read its tensors.
            tensors = {name: torch.zeros_like(t, device="cpu") for name, t in tensors.items()}
        return [x, gemmc.load_weight("compressed-tensors", **tensors)]

    def ours(self, *arguments: Any) -> Any:
        x, weight = arguments
        return (x @ weight.T).astype("bf16")

    def peers(self, *data: Any) -> list[Peer]:
        x, values, scales = data
        widened = scaled(values, scales, (1, _GROUP)).bfloat16().T
        out = self.output(x.device)
        cublas = Peer("cuBLAS", lambda: torch.matmul(x, widened, out=out))
        return [cublas, _int4pack(*data)] if self.m <= _MAX_INT4PACK_ROWS else [cublas]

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
