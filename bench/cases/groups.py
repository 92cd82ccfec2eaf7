"""Mixtures of experts: uneven groups of rows, each with its own weight. M is the total."""

from __future__ import annotations

import importlib
import itertools
import random
from dataclasses import dataclass
from typing import Any

import torch

import gemmc
from bench.cases.case import Case, column_major, normal_fp8, scaled, scales_for
from bench.peers.peer import Peer

_A_BLOCK, _B_BLOCK = (1, 128), (128, 128)
# DeepGEMM's contiguous kernel needs each group padded to this many rows.
_PADDED_ROWS = 128


@dataclass(frozen=True)
class Grouped(Case):
    groups: int = 0

    @property
    def spans(self) -> list[slice]:
        """Each group has from half to one and a half times its share of the rows."""
        draw = random.Random(self.groups)
        shares = list(itertools.accumulate(draw.uniform(0.5, 1.5) for _ in range(self.groups)))
        ends = [round(self.m * share / shares[-1]) for share in shares]
        return [slice(*pair) for pair in itertools.pairwise([0, *ends])]

    @property
    def rough_seconds(self) -> float:
        return max(super().rough_seconds, self.groups * self.n * self.k / 2e12)

    def ends(self, device: str) -> Any:
        return torch.tensor([span.stop for span in self.spans], dtype=torch.int32, device=device)

    def data(self, device: str) -> list[Any]:
        shapes = (self.m, self.k), (self.groups, self.n, self.k)
        x, w = (torch.randn(shape, dtype=torch.bfloat16, device=device) for shape in shapes)
        return [x, w, self.ends(device)]

    def ours(self, *arguments: Any) -> Any:
        x, w, ends = arguments
        return gemmc.matmul(x, w.mT, ends=ends).astype("bf16")

    def peers(self, *data: Any) -> list[Peer]:
        x, w, ends = data
        return [Peer("torch._grouped_mm", lambda: torch._grouped_mm(x, w.mT, offs=ends))]

    def expected(self, *data: Any) -> Any:
        x, w, _ = data
        return torch.cat([x[rows].double() @ w[g].double().T for g, rows in enumerate(self.spans)])


@dataclass(frozen=True)
class GroupedFp8(Grouped):
    """DeepGEMM gets its rows padded, in both of its forms, and that is not timed."""

    # Whether we too get the rows' scales column-major.
    column_scales: bool = False

    requires = "deep_gemm"

    def data(self, device: str) -> list[Any]:
        x, w = normal_fp8(self.m, self.k, device), normal_fp8(self.groups * self.n, self.k, device)
        stacked = (each.unflatten(0, (self.groups, -1)) for each in (w, scales_for(w, _B_BLOCK)))
        return [x, scales_for(x, _A_BLOCK), *stacked, self.ends(device)]

    def arguments(self, *data: Any) -> list[Any]:
        x, x_scales, *others = data
        return [x, column_major(x_scales) if self.column_scales else x_scales, *others]

    def ours(self, *arguments: Any) -> Any:
        x, x_scales, w, w_scales, ends = arguments
        x, w = gemmc.scale(x, x_scales, _A_BLOCK), gemmc.scale(w, w_scales, _B_BLOCK)
        return super().ours(x, w, ends)

    def expected(self, *data: Any) -> Any:
        x, x_scales, w, w_scales, _ = data
        return torch.cat([
            scaled(x[rows], x_scales[rows], _A_BLOCK) @ scaled(w[g], w_scales[g], _B_BLOCK).T
            for g, rows in enumerate(self.spans)
        ])  # fmt: skip

    def peers(self, *data: Any) -> list[Peer]:
        deep_gemm = importlib.import_module("deep_gemm")
        x, x_scales, w, w_scales, _ = data
        counts = [span.stop - span.start for span in self.spans]
        padded = [-(-count // _PADDED_ROWS) * _PADDED_ROWS for count in counts]
        is_masked = max(counts) <= _PADDED_ROWS

        def spread(rows: Any) -> Any:
            parts = zip(self.spans, padded, strict=True)
            wide = torch.cat([_padded(rows[span], size) for span, size in parts])
            return wide.unflatten(0, (self.groups, -1)) if is_masked else wide

        a = spread(x.view(torch.uint8)).view(x.dtype), spread(x_scales).mT.contiguous().mT
        out = spread(x_scales.new_zeros(self.m, self.n, dtype=torch.bfloat16))
        sizes = torch.tensor(counts if is_masked else padded, dtype=torch.int32, device=x.device)
        groups = torch.repeat_interleave(sizes).int()

        def run() -> Any:
            if is_masked:
                usual = self.m // self.groups
                deep_gemm.fp8_m_grouped_gemm_nt_masked(a, (w, w_scales), out, sizes, usual)
            else:
                deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, (w, w_scales), out, groups)
            return out

        return [Peer("DeepGEMM", run, lambda: spread(self.expected(*data)))]


def _padded(rows: Any, count: int) -> Any:
    return torch.nn.functional.pad(rows, (0, 0, 0, count - len(rows)))
