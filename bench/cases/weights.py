"""bf16 activations times a quantised weight, as a checkpoint holds it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch

import gemmc
from bench.cases.case import Case, shared_function
from bench.cases.formats import FORMATS, GROUP
from bench.peers import humming, quack, vllm
from bench.peers.peer import Peer
from bench.peers.quantised import Quantised
from gemmc.frontend.nn.linear import Linear
from gemmc.frontend.weights.layer import Activations, Form, layer
from gemmc.runtime.weights import Encoding


@dataclass(frozen=True)
class Weighted(Case):
    """The peer is cuBLAS on a bf16 copy of the weight, unless one that it is `against` is there.

    "int4pack" is PyTorch's 4-bit kernel, whose time grows in step with M, beside cuBLAS.
    """

    format: str = "int4"
    against: Literal["cuBLAS", "int4pack", "strongest"] = field(default="cuBLAS", repr=False)

    row_arrays = (0,)

    def data(self, device: str) -> list[Any]:
        x = torch.randn(self.m, self.k, dtype=torch.bfloat16, device=device)
        return [x, FORMATS[self.format].draw(self.n, self.k, device)]

    def arguments(self, *data: Any) -> list[Any]:
        (x, weight), format = data, FORMATS[self.format]
        loaded = gemmc.load_weight(format.name, **format.tensors(weight))
        return [x, loaded] if loaded.order is None else [x, loaded, loaded.order]

    def ours(self, *arguments: Any) -> Any:
        """Under activation reordering it gathers first, as `gemmc.nn.Linear` does."""
        x, weight, *order = arguments
        return ((x[:, order[0]] if order else x) @ weight.T).astype("bf16")

    def peers(self, *data: Any) -> list[Peer]:
        x, weight = data
        if self.against == "strongest" and (found := self._strongest(x, weight)):
            return found
        widened, out = weight.double().bfloat16().T, self.output(x.device)
        cublas = Peer("cuBLAS", lambda: torch.matmul(x, widened, out=out))
        return [cublas, _int4pack(x, weight)] if self.against == "int4pack" else [cublas]

    def _strongest(self, x: Any, weight: Quantised) -> list[Peer]:
        found = [*vllm.marlin(x, weight), *humming.humming(x, weight)]
        if self.format == "int4":
            found += [*vllm.machete(x, weight), *quack.w4a16(x, weight)]
        return found

    def expected(self, *data: Any) -> Any:
        x, weight = data
        return x.double() @ weight.double().T


def _int4pack(x: Any, weight: Quantised) -> Peer:
    """It computes `(code - 8) * scale + offset`, and takes the even k in the upper nibble."""
    codes, scales = weight.codes, weight.scales.T
    tiles = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    scales_and_offsets = torch.stack([scales, torch.zeros_like(scales)], dim=2).contiguous()
    return Peer("int4pack", lambda: torch._weight_int4pack_mm(x, tiles, GROUP, scales_and_offsets))


@dataclass(frozen=True)
class Fp8Activations(Weighted):
    """Each token is quantised to e4m3 first, and that is timed too."""

    @property
    def tolerance(self) -> float:
        return 2**-4

    def ours(self, *arguments: Any) -> Any:
        (x, weight), token = arguments, (1, None)
        return super().ours(gemmc.scale(*gemmc.quantize(x, "e4m3", token), token), weight)


@dataclass(frozen=True)
class ZeroPoints(Case):
    """What `gemmc.nn.Linear` runs for int8 activations, beside the same without zero points."""

    static: bool = False
    symmetric: bool = False

    row_arrays = (0,)

    @property
    def tolerance(self) -> float:
        return 2**-5

    @property
    def _form(self) -> Form:
        activations = Activations("i8", self.static, symmetric=self.symmetric)
        return Form(Encoding("i8", (1, None), 0), activations, has_bias=False)

    def data(self, device: str) -> list[Any]:
        """The activations are off centre, so that a lost zero point fails the check."""
        x = torch.randn(self.m, self.k, dtype=torch.bfloat16, device=device) + 1
        return [x, FORMATS["int8"].draw(self.n, self.k, device)]

    def arguments(self, *data: Any) -> list[Any]:
        (x, weight), format, form = data, FORMATS["int8"], self._form
        # A static range reaches four deviations or more to either side of the mean.
        static = {"input_scale": 0.04, "input_zero_point": -25.0}
        tensors = {name: torch.tensor(static[name]) for name in static.keys() & form.parts}
        tensors |= format.tensors(weight)
        linear = Linear(format.name, activations=form.activations, **tensors)
        return [x, *(getattr(linear, name) for name in form.parts)]

    def ours(self, *arguments: Any) -> Any:
        return layer(self._form, *arguments).astype("bf16")

    def peers(self, *data: Any) -> list[Peer]:
        peer = replace(self, symmetric=True)
        arguments, out = peer.arguments(*data), self.output(data[0].device)
        return [Peer("symmetric", lambda: shared_function(peer)(*arguments, out=out))]

    expected = Weighted.expected
