"""What is measured. Shapes are M, N, K."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Sequence
from functools import partial

from bench.cases import epilogues
from bench.cases.case import Case
from bench.cases.experts import MIXTURES, Experts, Fp8Experts, Int4Experts
from bench.cases.floats import F32, F64, BatchInvariant, Dense, DenseBesideQuack, Gelu, Tf32
from bench.cases.groups import Grouped, GroupedFp8
from bench.cases.integers import Bits, Int8
from bench.cases.scaled import W8A8, Fp8Block, Fp8Gradient, Fp8Row, Int4Row, Int8Block
from bench.cases.weights import Fp8Activations, Weighted, ZeroPoints
from gemmc.tools.calibrate.layers import DENSE


def _random_cases(count: int) -> list[Case]:
    draw = random.Random(0)

    def extent() -> int:
        return 8 * round(math.pow(2, draw.uniform(7, 10.6)))

    return [Dense(extent(), extent(), extent()) for _ in range(count)]


def _held_out(name: str, case: Callable[[int, int, int], Case], k_unit: int = 16) -> list[Case]:
    """Points on layers that the cost model was not fitted to. M is log-uniform up to 16384."""
    draw = random.Random(name)
    layers = [layer for layer in DENSE if layer.is_held_out and layer.k % k_unit == 0]
    points = ((round(2 ** draw.uniform(0, 14)), n, k) for n, k, _ in draw.choices(layers, k=150))
    # No result is larger than 1 GiB.
    return [case(min(m, 2**29 // n), n, k) for m, n, k in points]


def _mixtures(case: type[Experts], tokens: Sequence[int], unit: int = 1) -> list[Case]:
    """On each model whose widths are multiples of `unit`. One token has no skew.

    The skewed cases come last, when most of their kernels are in the caches.
    """
    return [
        case(m, n, k, count, top, skewed)
        for skewed in (False, True)
        for m in tokens
        for count, top, n, k in MIXTURES.values()
        if n % unit == k % unit == 0 and (m > 1 or not skewed)
    ]


_CUBE = (4096, 4096, 4096)
_LARGE_CUBE = (8192, 8192, 8192)
_SKINNY_WEIGHTS = ((4096, 4096), (28672, 4096), (4096, 14336))
# Few tiles and a long K, where cutting K helps most.
_DEEP_WEIGHTS = ((1280, 8192), (768, 3072), (4096, 14336))
_GRADIENTS = ((576, 576, 65536), (3072, 2048, 16384), (1024, 1024, 32768), (576, 1536, 16384))
_DECODING = ((1, 28672, 4096), (16, 28672, 4096), (16, 8192, 8192))
_BLOCKWISE = (
    (4096, 7168, 16384),
    (4096, 4096, 7168),
    (4096, 7168, 2048),
    (128, 7168, 16384),
    (64, 2112, 7168),
)
_EXPERTS = ((8192, 14336, 4096, 8), (32768, 1536, 2048, 128), (1024, 4096, 7168, 32))
_SWEEP = sorted([*(2**power for power in range(15)), 77, 300, 1500, 5000])
# As N and K.
LAYERS = {
    "Llama-3-8B": ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (128256, 4096)),
    "Llama-3-70B on eight GPUs": (
        (1280, 8192),
        (8192, 1024),
        (7168, 8192),
        (8192, 3584),
        (16032, 8192),
    ),
    "DeepSeek-V3": (
        (2112, 7168),
        (24576, 1536),
        (32768, 512),
        (7168, 16384),
        (4096, 7168),
        (7168, 2048),
    ),
    "GPT-2": ((2304, 768), (3072, 768), (768, 3072), (50257, 768)),
}
# Held out: the QKV and output layers of Mistral-Nemo, Llama-2-7B's gated one and Phi-4's last.
UNSEEN = ((6144, 5120), (5120, 4096), (22016, 4096), (5120, 17920))
_BESIDE_QUACK = (
    (2048, 3072, 2048),
    (512, 4608, 4096),
    (4096, 5120, 4096),
    (8192, 9216, 7168),
    (4096, 14336, 4096),
    (4096, 4096, 14336),
    (8192, 6144, 1024),
    (5000, 6144, 5120),
)
_GATED_BESIDE_QUACK = (
    (512, 22016, 4096),
    (4096, 22016, 4096),
    (8192, 3072, 2048),
    (16384, 6144, 1024),
)
_FORMATS = ("gptq4-reordered", "gptq8", "int8", "fp8", "fp8-block", "mxfp8", "nvfp4")
# Each three in turn have every M, so that the first few are a fair sample.
_FEW_ROWS = [
    (m, *UNSEEN[(turn + i + 1) % 4]) for turn in range(4) for i, m in enumerate((1, 16, 64))
]

SUITES: dict[str, Sequence[Case]] = {
    "held_out": _held_out("bf16", Dense),
    "held_out_nn": _held_out("nn", partial(Dense, order="nn")),
    "held_out_gelu": _held_out("gelu", Gelu),
    "held_out_fp8_block": _held_out("fp8", Fp8Block, k_unit=128),
    "dense": [
        Dense(2048, 2048, 2048),
        Dense(*_CUBE),
        Dense(*_LARGE_CUBE),
        Dense(4096, 14336, 4096),
        Dense(4096, 4096, 14336),
        Dense(8192, 8192, 1024),
    ],
    "layouts": [
        *(Dense(*_CUBE, order=order) for order in ("nn", "tn", "tt")),
        Dense(*_CUBE, dtype="float16"),
        Dense(1024, 1024, 1024, batch=64),
    ],
    "gelu": [Gelu(4096, 14336, 4096), Gelu(8192, 3072, 768)],
    "unaligned": [Dense(4096, 50257, 768), Dense(4096, 4096, 4095)],
    "gradient": [Dense(*shape, order="tn") for shape in _GRADIENTS],
    "fp8_gradient": [Fp8Gradient(4096, 4096, 8192)],
    "ampere": [Dense(*_CUBE, target="sm_80")],
    "skinny": [Dense(m, n, k) for n, k in _SKINNY_WEIGHTS for m in (1, 16, 128, 512)],
    "batch_invariant": [BatchInvariant(m, n, k) for n, k in _DEEP_WEIGHTS for m in (16, 128, 512)],
    "deep": [Dense(m, n, k) for n, k in _DEEP_WEIGHTS for m in (16, 128, 512)],
    "random": _random_cases(12),
    "fp8_row": [
        Fp8Row(*_CUBE),
        Fp8Row(*_LARGE_CUBE),
        Fp8Row(4096, 14336, 4096),
        Fp8Row(16, 28672, 4096),
    ],
    "fp8_block": [Fp8Block(*shape) for shape in _BLOCKWISE],
    "fp8_block_columns": [Fp8Block(*shape, column_scales=True) for shape in _BLOCKWISE],
    "int8": [Int8(*_CUBE), Int8(*_LARGE_CUBE)],
    "int4": [Int4Row(*_LARGE_CUBE)],
    "b1": [Bits(8192, 8192, 32768, op) for op in ("and_popc", "xor_popc")],
    "f32": [
        F32(*_CUBE),
        F32(*_CUBE, order="nn"),
        *(F32(m, 4096, 4096) for m in (16, 256, 512)),
        *(F32(side, side, side) for side in (512, 1024)),
    ],
    "tf32": [Tf32(*_CUBE)],
    "f64": [F64(*_CUBE)],
    "ampere_int8": [Int8(*_CUBE, target="sm_80")],
    "ampere_int8_block": [Int8Block(*_CUBE, target="sm_80")],
    "w4a16": [Weighted(*shape) for shape in _DECODING],
    "w4a16_int4pack": [Weighted(*shape, against="int4pack") for shape in _DECODING],
    "w4a16_prefill": [Weighted(128, 28672, 4096), Weighted(4096, 28672, 4096)],
    "w8a16": [Weighted(*shape, "fp8-block") for shape in _DECODING],
    "strongest_dense": [
        *(DenseBesideQuack(*shape) for shape in _BESIDE_QUACK),
        *(epilogues.SwigluBesideQuack(*shape) for shape in _GATED_BESIDE_QUACK),
    ],
    "strongest_w8a8": [
        W8A8(m, n, k, element)
        for n, k in UNSEEN[1:]
        for m in (16, 256, 4096)
        for element in ("int8", "fp8")
    ],
    "strongest_w4a16": [
        Weighted(m, n, k, against="strongest") for n, k in UNSEEN for m in (1, 16, 64, 256, 4096)
    ],
    "formats": [Weighted(*shape, name, "strongest") for shape in _FEW_ROWS for name in _FORMATS],
    "nf4": [Weighted(m, n, k, "nf4") for n, k in UNSEEN[1:] for m in (1, 16)],
    "w4a8": [Fp8Activations(2048, *UNSEEN[3]), Fp8Activations(4096, *UNSEEN[2])],
    "zero_points": [
        ZeroPoints(m, *UNSEEN[0], static) for static in (False, True) for m in (16, 256, 4096)
    ],
    "grouped": [Grouped(*shape) for shape in _EXPERTS],
    "grouped_fp8": [GroupedFp8(*shape) for shape in _EXPERTS],
    "grouped_fp8_columns": [GroupedFp8(*shape, column_scales=True) for shape in _EXPERTS],
    "experts": _mixtures(Experts, (1, 16, 512)),
    "experts_prefill": _mixtures(Experts, (8192,)),
    "experts_fp8": _mixtures(Fp8Experts, (16, 512, 8192), unit=128),
    "experts_int4": _mixtures(Int4Experts, (1, 16, 512), unit=128),
    "layers": [Dense(m, n, k) for layers in LAYERS.values() for n, k in layers for m in _SWEEP],
    **epilogues.SUITES,
}
