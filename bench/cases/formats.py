"""Random weights in each format, and the tensors in which a checkpoint would hold them."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from bench.cases.case import normal_fp8, normal_integers, scales_for
from bench.peers.quantised import E2M1_MAGNITUDES, Quantised, packed
from gemmc.runtime.dtypes import DTYPES

GROUP = 128
_MX_GROUP, _NVFP4_GROUP, _NF4_GROUP = 32, 16, 64
# NVFP4's global scale puts the others near the top of e4m3.
_NVFP4_RANGE = 256


class Format(NamedTuple):
    """`draw` takes N, K and a device. `tensors` gives the rest of `load_weight`'s arguments."""

    draw: Callable[[int, int, str], Quantised]
    name: str
    tensors: Callable[[Quantised], dict[str, Any]]


def _integers(n: int, k: int, device: str, *, bits: int, group: int | None) -> Quantised:
    codes = normal_integers(n, k, device, bits).view(torch.uint8) + 2 ** (bits - 1)
    return Quantised(f"u{bits}", codes, scales_for(codes, (1, group or k)).bfloat16())


def _reordered(n: int, k: int, device: str) -> Quantised:
    groups = torch.randperm(k, dtype=torch.int32, device=device) // GROUP
    return _integers(n, k, device, bits=4, group=GROUP)._replace(groups=groups)


def _fp8(n: int, k: int, device: str) -> Quantised:
    codes = normal_fp8(n, k, device).view(torch.uint8)
    return Quantised("e4m3", codes, scales_for(codes, (1, k)).bfloat16())


def _fp8_blocks(n: int, k: int, device: str) -> Quantised:
    weight = _fp8(n, k, device)
    scales = scales_for(weight.codes, (GROUP, GROUP))
    return weight._replace(scales=scales.repeat_interleave(GROUP, 0)[:n])


def _mxfp8(n: int, k: int, device: str) -> Quantised:
    exponents = torch.randint(126, 129, (n, k // _MX_GROUP), dtype=torch.uint8, device=device)
    return _fp8(n, k, device)._replace(scales=exponents)


def _nvfp4(n: int, k: int, device: str) -> Quantised:
    steps = torch.tensor(E2M1_MAGNITUDES, device=device)
    values = torch.randn(n, k, device=device).mul_(E2M1_MAGNITUDES[-1] / 3)
    nearest = torch.bucketize(values.abs(), (steps[:-1] + steps[1:]) / 2, out_int32=True)
    codes = nearest.byte() | values.signbit().byte() << 3
    scales = (scales_for(codes, (1, _NVFP4_GROUP)) * _NVFP4_RANGE).to(torch.float8_e4m3fn)
    return Quantised("e2m1", codes, scales, torch.full((1,), 1 / _NVFP4_RANGE, device=device))


def _nf4(n: int, k: int, device: str) -> Quantised:
    """Its table makes uniform codes normal."""
    codes = torch.randint(16, (n, k), dtype=torch.uint8, device=device)
    return Quantised("nf4", codes, scales_for(codes, (1, _NF4_GROUP)))


def _as_words(weight: Quantised) -> dict[str, Any]:
    return {"weight_packed": weight.words(), "weight_scale": weight.scales, "group_size": GROUP}


def _as_bytes(weight: Quantised) -> dict[str, Any]:
    is_float = weight.element == "e4m3"
    values = weight.codes.view(torch.float8_e4m3fn) if is_float else (weight.codes ^ 128).char()
    return {"weight": values, "weight_scale": weight.scales}


def _as_blocks(weight: Quantised) -> dict[str, Any]:
    values = weight.codes.view(torch.float8_e4m3fn)
    return {"weight": values, "weight_scale_inv": weight.scales[::GROUP]}


def _as_gptq(weight: Quantised) -> dict[str, Any]:
    scales = weight.scales.T.contiguous()
    zeros = torch.full_like(scales, 2 ** (weight.bits - 1), dtype=torch.uint8)
    order = {} if weight.groups is None else {"g_idx": weight.groups, "reorder": True}
    return {
        "qweight": weight.words().T.contiguous(),
        "qzeros": packed(zeros, weight.bits).view(torch.int32),
        "scales": scales,
        "group_size": GROUP,
        **order,
    }


def _as_nvfp4(weight: Quantised) -> dict[str, Any]:
    scales = {"weight_scale": weight.scales, "weight_scale_2": weight.global_scale}
    return {"weight": packed(weight.codes, 4), **scales}


def _as_bitsandbytes(weight: Quantised) -> dict[str, Any]:
    codes = weight.codes
    state = json.dumps({"quant_type": "nf4", "blocksize": _NF4_GROUP, "shape": codes.shape})
    return {
        "weight": (codes[:, 0::2] << 4 | codes[:, 1::2]).view(-1, 1),
        "weight.absmax": weight.scales.flatten(),
        "weight.quant_map": torch.tensor(DTYPES["nf4"].table, device=codes.device),
        "weight.quant_state.bitsandbytes__nf4": codes.new_tensor(list(state.encode())),
    }


# Integers are symmetric. "int8" and "fp8" have a scale for each channel.
FORMATS = {
    "int4": Format(partial(_integers, bits=4, group=GROUP), "compressed-tensors", _as_words),
    "gptq4-reordered": Format(_reordered, "gptq_v2", _as_gptq),
    "gptq8": Format(partial(_integers, bits=8, group=GROUP), "gptq_v2", _as_gptq),
    "int8": Format(partial(_integers, bits=8, group=None), "compressed-tensors", _as_bytes),
    "fp8": Format(_fp8, "compressed-tensors", _as_bytes),
    "fp8-block": Format(_fp8_blocks, "fp8-block", _as_blocks),
    "mxfp8": Format(_mxfp8, "modelopt", _as_bytes),
    "nvfp4": Format(_nvfp4, "modelopt", _as_nvfp4),
    "nf4": Format(_nf4, "nf4", _as_bitsandbytes),
}
