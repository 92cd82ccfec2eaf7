"""Marlin, Machete and the CUTLASS kernels of vLLM 0.26. Activations are bf16 unless scaled."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from functools import partial
from typing import Any

import torch

from bench.peers.peer import Call, Peer, is_installed, optional
from bench.peers.quantised import Quantised

_TYPES = {"u4": "uint4b8", "u8": "uint8b128", "e4m3": "float8_e4m3fn", "e2m1": "float4_e2m1f"}
# Marlin widens a float by shifting its bits into a bf16, and leaves the bias to the scale.
_E4M3_BIAS, _E2M1_BIAS = 2.0**120, 2.0**126
# NVFP4's scales become the top byte of an f16 without its sign, and this keeps them normal.
_NVFP4_BOOST = 2.0**7
_MACHETE_TILE_ROWS = 16, 256
# vLLM's defaults: all of K is here, and split sums meet in f32 and without atomics.
MARLIN_SETTINGS = True, False, True, False


@functools.cache
def ops(name: str = "_C") -> Any:
    """The kernels alone, as the engine takes long to import."""
    library = importlib.util.find_spec(f"vllm.{name}_stable_libtorch")
    if library is None:
        raise ImportError(f"this vLLM has no {name}_stable_libtorch; install vllm==0.26.0")
    torch.ops.load_library(library.origin)
    return getattr(torch.ops, name)


def type_id_of(weight: Quantised) -> int:
    types = importlib.import_module("vllm.scalar_type").scalar_types
    return int(getattr(types, _TYPES[weight.element]).id)


def cutlass(a: Any, b: Any, a_scales: Any, b_scales: Any) -> list[Peer]:
    """For int8 or fp8, with a scale for each row of A and of B. Sums of fp8 stay narrow."""

    def prepare() -> Call:
        out = a.new_empty(len(a), len(b), dtype=torch.bfloat16)

        def run() -> Any:
            ops().cutlass_scaled_mm(out, a, b.T, a_scales, b_scales.view(1, -1), None)
            return out

        return run

    return [optional("vLLM's CUTLASS", prepare)] if is_installed("vllm") else []


def marlin(x: Any, weight: Quantised) -> list[Peer]:
    if not is_installed("vllm") or weight.element not in _TYPES:
        return []
    return [optional("Marlin", partial(_marlin, x, weight))]


def _marlin(x: Any, weight: Quantised) -> Call:
    (n, k), nothing = weight.codes.shape, x.new_empty(0, dtype=torch.int32)
    groups = order = nothing
    if weight.groups is not None:
        groups, order = (each.int() for each in weight.groups.sort())
    tiles = marlin_tiles(weight, order)
    global_scale = weight.global_scale
    if global_scale is not None:
        global_scale = global_scale * (_E2M1_BIAS / _NVFP4_BOOST)
    sms = torch.cuda.get_device_properties(x.device).multi_processor_count
    locks = nothing.new_zeros(sms)
    # The gaps are for a result, a bias, the activations' scales and zero points.
    arrays = x, None, tiles, None, marlin_scales(weight), None, global_scale, nothing
    sizes = type_id_of(weight), len(x), n, k
    return partial(ops().marlin_gemm, *arrays, groups, order, locks, *sizes, *MARLIN_SETTINGS)


def marlin_tiles(weight: Quantised, order: Any) -> Any:
    (n, k), words = weight.codes.shape, weight.words().T.contiguous()
    return ops().gptq_marlin_repack(words, order, k, n, weight.bits, False)


def marlin_scales(weight: Quantised) -> Any:
    """`[K/g, N]`, with the columns that one thread scales side by side."""
    scales, (n, count) = weight.scales, weight.scales.shape
    if scales.dtype == torch.float8_e4m3fn:
        scales = ((scales.half() * _NVFP4_BOOST).view(torch.int16) >> 7).to(torch.uint8)
    elif scales.dtype != torch.uint8:
        scales = scales.bfloat16() * (_E4M3_BIAS if weight.element == "e4m3" else 1)
    blocks = scales.T.reshape((-1, 8, 8) if count > 1 else (-1, 4, 4, 2)).transpose(1, 2)
    if scales.dtype != torch.uint8:
        return blocks.reshape(count, n)
    # It widens the even bytes of a word together, and then the odd ones.
    dtype = torch.float8_e8m0fnu if weight.scales.dtype == torch.uint8 else torch.float8_e4m3fn
    return blocks.reshape(-1, 2, 2).mT.reshape(count, n).view(dtype)


def machete(x: Any, weight: Quantised) -> list[Peer]:
    """Its own choice, and each schedule whose tile suits the rows. It runs on Hopper only."""
    is_taken = weight.element in ("u4", "u8") and weight.groups is None
    if not is_installed("vllm") or not is_taken or torch.cuda.get_device_capability()[0] != 9:
        return []
    type_id = type_id_of(weight)

    @functools.cache
    def arrays() -> tuple[Any, Any]:
        tiles = ops().machete_prepack_B(weight.words().T, x.dtype, type_id, x.dtype)
        return tiles, weight.scales.T.contiguous()

    def prepare(schedule: str | None) -> Call:
        tiles, scales = arrays()
        scaling = scales, None, weight.group_size, None, None
        return partial(ops().machete_mm, x, tiles, type_id, None, *scaling, schedule)

    def suits(schedule: str) -> bool:
        """A name starts with its tile, as N by M."""
        rows, (least, most) = int(schedule.split("_")[0].split("x")[1]), _MACHETE_TILE_ROWS
        return min(len(x), most) // 2 <= rows <= max(len(x), least)

    schedules = ops().machete_supported_schedules(x.dtype, type_id, x.dtype, *[None] * 4)
    return [
        optional("Machete", partial(prepare, None)),
        *(
            optional(f"Machete {'_'.join(each.split('_')[:2])}", partial(prepare, each))
            for each in filter(suits, schedules)
        ),
    ]
