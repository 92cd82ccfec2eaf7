"""Whole layers of experts with SwiGLU. Each sorts the choices its own way, untimed."""

from __future__ import annotations

import importlib
import json
import random
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad, silu

from bench.peers import humming as dense_humming
from bench.peers import quack, vllm, vllm_experts
from bench.peers.peer import Call, Peer, is_installed, optional
from bench.peers.quantised import Quantised, Stack
from bench.timing import fastest_first
from gemmc.frontend.nn.routing import Routing
from gemmc.runtime.dtypes import DTYPES

_SONIC_CONFIGS = (
    *(quack.Config(128, 192, m, 1, pingpong=True) for m in (1, 2)),
    *(quack.Config(128, 256, m, 1) for m in (1, 2)),
    *(quack.Config(m, n, 1, 1, pingpong=True) for m, n in ((128, 128), (64, 256), (64, 128))),
)
# The columns, choices and warps of a block of its sum. Its own tuner would compile about thirty
# for each model, and keep for all numbers of tokens what was best for the first.
_SONIC_SUMS = (
    *((columns, top, 4) for columns, top in ((512, 4), (1024, 4), (1024, 8), (2048, 1))),
    *((columns, top, 8) for columns, top in ((2048, 4), (4096, 2), (4096, 8))),
)
# vLLM takes the first of these that an average expert leaves a tenth empty.
_MARLIN_ROWS, _MARLIN_FILL, _MARLIN_CTAS = (8, 16, 32, 48, 64), 0.9, 4
# DeepGEMM's scale blocks, and what it pads each group to.
_BLOCK = 128
# The masked layout is for decoding, as every expert gets room for the largest group.
_MOST_MASKED_TOKENS = 512


class Choices(NamedTuple):
    """A router's `[T, E]` logits, the `[T, top]` ids and weights that follow, and their sorting."""

    logits: Any
    ids: Any
    weights: Any
    routing: Routing


@cache
def _compiled(function: Callable[..., Any]) -> Any:
    torch._dynamo.config.recompile_limit = 256
    return torch.compile(function, dynamic=False, options={"compile_threads": 1})


def _combined(y: Any, places: Sequence[Any], weights: Any) -> Any:
    rows = y[tuple(places)]
    first, *others = (rows[:, i].float() * weights[:, i, None] for i in range(rows.shape[1]))
    return sum(others, first).to(y.dtype)


def stock(x: Any, choices: Choices, up: Any, down: Any) -> Peer:
    return Peer("compiled _grouped_mm", partial(_compiled(_stock), x, choices, up, down))


def _stock(x: Any, choices: Choices, up: Any, down: Any) -> Any:
    ends, _, token, place = choices.routing
    y = torch._grouped_mm(x[token], up.mT, offs=ends)
    y = torch._grouped_mm(silu(y[:, ::2]) * y[:, 1::2], down.mT, offs=ends)
    return _combined(y, [place], choices.weights)


def sonic(x: Any, choices: Choices, up: Any, down: Any, *, seconds: float) -> list[Peer]:
    """The three kernels of SonicMoE 0.1.2's forward pass, each at its fastest config."""

    def prepare() -> Call:
        sums = importlib.import_module("sonicmoe.functional.reduction_over_k_gather")
        ends, _, token, place = (each.int().flatten() for each in choices.routing)
        groups = {"cu_seqlens_m": pad(ends, (1, 0))}
        hidden, y = (x.new_empty(len(token), size) for size in down.shape[:0:-1])
        out, weights = torch.empty_like(x), choices.weights

        def first(interface: Any, config: Any) -> None:
            options = {"postact_out": hidden, "A_idx": token, "store_preact": False, **groups}
            interface.gemm_gated(x, up.mT, activation="swiglu", config=config, **options)

        def second(interface: Any, config: Any) -> None:
            interface.gemm_tuned.fn(hidden, down.mT, y, config=config, **groups)

        def add(columns: int, top: int, warps: int) -> None:
            arrays, (tokens, width) = (y, weights, place, None, out), x.shape
            sizes = tokens, width, weights.shape[1], *y.stride(), *out.stride(), columns, top
            sums.token_gather_sum_kernel.fn[tokens,](
                *arrays, *sizes, w_is_None=False, is_varlen_K=False, num_warps=warps, num_stages=4
            )

        steps = [[each.bound(product) for each in _SONIC_CONFIGS] for product in (first, second)]
        steps.append([partial(add, *each) for each in _SONIC_SUMS])
        kernels = [_fastest(calls, seconds) for calls in steps]

        def run() -> Any:
            for kernel in kernels:
                kernel()
            return out

        return run

    return [optional("SonicMoE", prepare)] if is_installed("sonicmoe") and quack.runs_here() else []


def _fastest(calls: Sequence[Call], seconds: float) -> Call:
    """`seconds` is the rough time of a whole layer."""
    # In a random order, so that workers which need the same kernels compile different ones.
    for call in random.sample(calls, len(calls)):
        call()
    return calls[fastest_first([[call] for call in calls], seconds)[0]]


def matmul_ogs(x: Any, choices: Choices, up: Any, down: Any, *, expected: Call) -> list[Peer]:
    """Triton's own, with the gate of gpt-oss."""

    def prepare() -> Call:
        ogs, routing, gates = (
            importlib.import_module(f"triton_kernels.{name}")
            for name in ("matmul_ogs", "routing", "swiglu")
        )
        # Its `routing` takes only a power of two of choices, and compiles kernels of its own.
        groups, gather, scatter = routing.routing_torch(choices.logits, choices.ids.shape[1])
        function = ogs.FnSpecs("swiglu", gates.swiglu_fn, ("alpha", "limit"))
        gate = ogs.FusedActivation(function, (1.0, None), 2)

        def run() -> Any:
            y = ogs.matmul_ogs(x, up.mT, None, groups, gather_indx=gather, fused_activation=gate)
            scaling = {"scatter_indx": scatter, "gammas": groups.gate_scal}
            return ogs.matmul_ogs(y, down.mT, None, groups, **scaling)

        return run

    peer = optional("matmul_ogs", prepare)._replace(expected=expected)
    return [peer] if is_installed("triton_kernels") else []


def _aligned(choices: Choices, rows: int) -> tuple[Any, Any, Any]:
    """vLLM's sorting into blocks of rows: each row's choice, each block's expert, and the total."""
    ids, count = choices.ids, choices.logits.shape[1]
    most = min(ids.numel() * rows, ids.numel() + count * (rows - 1))
    tables = ids.new_empty(most), ids.new_empty(-(-most // rows)), ids.new_empty(1)
    vllm.ops("_moe_C").moe_align_block_size(ids, count, rows, *tables, None)
    return tables


def _gated(y: Any) -> Any:
    out = y.new_empty(len(y), y.shape[1] // 2)
    vllm.ops().silu_and_mul(out, y)
    return out


def vllm_triton(
    x: Any, choices: Choices, up: Any, down: Any, *, seconds: float, expected: Call
) -> list[Peer]:
    """With vLLM's gate and sum, at its fastest config."""

    def prepare() -> Call:
        (tokens, top), out = choices.ids.shape, torch.empty_like(x)
        first, second = (x.new_empty(tokens, top, stack.shape[1]) for stack in (up, down))

        def run(config: dict[str, int], sorting: Sequence[Any]) -> Any:
            vllm_experts.product(x, up, first, None, sorting, config)
            hidden = _gated(first.flatten(0, 1))
            vllm_experts.product(hidden, down, second, choices.weights, sorting, config)
            vllm.ops("_moe_C").moe_sum(second, out, None, None)
            return out

        configs = vllm_experts.configs(tokens, top, *down.shape)
        calls = [partial(run, each, _aligned(choices, each["BLOCK_SIZE_M"])) for each in configs]
        return _fastest(calls, seconds)

    peer = optional("vLLM's Triton", prepare)._replace(expected=expected)
    return [peer] if is_installed("vllm") else []


def marlin(x: Any, choices: Choices, up: Stack, down: Stack) -> list[Peer]:
    """With vLLM's gate and sum, as that runs it."""

    def prepare() -> Call:
        ops, (tokens, top) = vllm.ops("_moe_C"), choices.ids.shape
        share = tokens * top / up.count / _MARLIN_FILL
        block = next((each for each in _MARLIN_ROWS if share < each), _MARLIN_ROWS[-1])
        sorting = *_aligned(choices, block), choices.weights, block
        sms = torch.cuda.get_device_properties(x.device).multi_processor_count
        locks = choices.ids.new_zeros(_MARLIN_CTAS * sms)

        def repacked(each: Quantised) -> dict[str, Any]:
            return {"tiles": vllm.marlin_tiles(each, locks[:0]), "scales": vllm.marlin_scales(each)}

        def product(stack: Stack, rows: int) -> Callable[[Any], Any]:
            tiles, scales = stack.stacked(repacked).values()
            arrays = None, tiles, None, scales, *[None] * 5
            sizes = vllm.type_id_of(stack[0]), rows, *stack[0].codes.shape
            uses = (1, True) if stack is down else (top, False)
            settings = *vllm.MARLIN_SETTINGS, -1, -1, -1
            return lambda a: ops.moe_wna16_marlin_gemm(
                a, *arrays, locks, *sorting, *uses, *sizes, *settings
            )

        first, second, out = product(up, tokens), product(down, tokens * top), torch.empty_like(x)

        def run() -> Any:
            ops.moe_sum(second(_gated(first(x))).view(tokens, top, -1), out, None, None)
            return out

        return run

    return [optional("Marlin", prepare)]


def humming(x: Any, choices: Choices, up: Stack, down: Stack) -> list[Peer]:
    """Its indexed kernels, with vLLM's gate and a compiled sum."""

    def product(stack: Stack, top: int) -> Callable[[Any], Any]:
        scheme, _ = dense_humming.checkpoint(stack[0])
        tensors = stack.stacked(lambda each: dense_humming.checkpoint(each)[1])
        layer = dense_humming.layer(stack[0], scheme, tensors, num_experts=stack.count)
        config = dense_humming.tuning(layer, choices.ids.numel(), "indexed")
        names = "sorted_ids", "expert_ids", "num_tokens_padded"
        return partial(
            layer,
            **dict(zip(names, _aligned(choices, config["block_shape"][0]), strict=True)),
            top_k=top,
            valid_shape_m=choices.ids.numel(),
            compute_config=json.dumps({"gemm_type": "indexed"}),
            tuning_config=json.dumps(config),
        )

    def prepare() -> Call:
        tokens, top = choices.ids.shape
        first, second = product(up, top), product(down, 1)
        add = partial(_compiled(_combined), places=[], weights=choices.weights)
        return lambda: add(second(_gated(first(x))).view(tokens, top, -1))

    return [optional("Humming", prepare)] if is_installed("humming") else []


def deep_gemm(x: Any, choices: Choices, up: Stack, down: Stack) -> list[Peer]:
    """In each of its layouts that holds the groups. Compiled code touches only rows that exist."""
    ends, _, token, place = choices.routing
    counts = ends.diff(prepend=ends.new_zeros(1))
    expert = torch.repeat_interleave(counts).long()
    rank = torch.arange(len(expert), device=x.device) - (ends - counts)[expert]
    padded = -(-counts // _BLOCK) * _BLOCK

    def blockwise(each: Quantised) -> dict[str, Any]:
        return {"codes": each.codes.view(torch.float8_e4m3fn), "scales": each.scales[::_BLOCK]}

    weights = [tuple(stack.stacked(blockwise).values()) for stack in (up, down)]

    def prepare(name: str, rows: Sequence[int], slots: Sequence[Any], *groups: Any) -> Call:
        product = getattr(importlib.import_module("deep_gemm"), name)

        def buffers(weight: Any) -> tuple[Any, Any, Any]:
            _, n, k = weight.shape
            scales = choices.weights.new_zeros(*rows[:-1], k // _BLOCK, rows[-1]).mT
            return x.new_zeros(*rows, k, dtype=torch.uint8), scales, x.new_zeros(*rows, n)

        steps = [(weight, *buffers(weight[0])) for weight in weights]
        places = [each[place] for each in slots]

        def run() -> Any:
            y, sources = x, [token]
            for weight, codes, scales, out in steps:
                _compiled(_quantise_rows)(y, sources, codes, scales, slots, y is not x)
                a = codes.view(torch.float8_e4m3fn), scales
                product(a, weight, out, *groups, compiled_dims="nk")
                y, sources = out, list(slots)
            return _compiled(_combined)(y, places, choices.weights)

        return run

    slots, groups = (
        [(padded.cumsum(0) - padded)[expert] + rank],
        torch.repeat_interleave(padded).int(),
    )
    contiguous = partial(prepare, "m_grouped_fp8_gemm_nt_contiguous", [len(groups)], slots, groups)
    rows, usual = (up.count, int(padded.max())), max(1, len(expert) // up.count)
    masked = partial(prepare, "fp8_m_grouped_gemm_nt_masked", rows, [expert, rank], counts, usual)
    found = [optional("DeepGEMM", contiguous), optional("masked DeepGEMM", masked)]
    return found if len(x) <= _MOST_MASKED_TOKENS else found[:1]


def _quantise_rows(
    y: Any, sources: Sequence[Any], codes: Any, scales: Any, slots: Sequence[Any], is_gated: bool
) -> None:
    y = y[tuple(sources)].float()
    if is_gated:
        gate, value = y.chunk(2, -1)
        y = silu(gate) * value
    blocks = y.unflatten(-1, (-1, _BLOCK))
    steps = blocks.abs().amax(-1).clamp(min=1e-12) / DTYPES["e4m3"].largest
    narrow = (blocks / steps[..., None]).flatten(-2).to(torch.float8_e4m3fn)
    codes[tuple(slots)], scales[tuple(slots)] = narrow.view(torch.uint8), steps
