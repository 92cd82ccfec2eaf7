"""NVFP4: e2m1 values, e4m3 scales in blocks of 16, and an f32 scale for the tensor."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, float4_e2m1fn, float8_e4m3fn
from support.arrays.quantized import as_torch, integers, pack
from support.guarded import Guarded, on_gpu, to_numpy

import gemmc

BLOCK = 16
CONFIG = {"tile": (64, 32, 64)}


def nvfp4(rows, depth, factor):
    """Its three arguments, each with its type, and the values that ml_dtypes reads in them."""
    codes = integers(0, 16, rows, depth, dtype=np.uint8)
    scales = integers(0, 0x7F, rows, depth // BLOCK, dtype=np.uint8).view(float8_e4m3fn)
    scales = scales.astype(np.float64)
    values = codes.view(float4_e2m1fn).astype(np.float64) * scales.repeat(BLOCK, 1) * factor
    return [(pack(codes), "u8"), (scales, "e4m3"), factor], values


def decoded(codes, scales, factor):
    blocks = gemmc.scale(gemmc.unpack(codes, "e2m1"), scales, (1, BLOCK))
    return gemmc.scale(blocks, factor, (None, None))


def run(kernel, *arguments):
    with Guarded() as arrays:
        given = (arrays.input(*each) if isinstance(each, tuple) else each for each in arguments)
        return to_numpy(kernel(*given))


def assert_is_product(found, a, b):
    """Each term is exact, so the only error is that of adding them in f32."""
    assert (np.abs(found - a @ b) <= 2.0**-20 * (np.abs(a) @ np.abs(b))).all()


@pytest.mark.parametrize(
    ("target", "dtype"),
    [("sm_90a", "bf16"), pytest.param("sm_80", "f16", marks=pytest.mark.thorough)],
)
def test_a_weight_beside_16_bits(target, dtype):
    x = np.random.default_rng(0).normal(size=(9, 160)).astype(bfloat16).astype(np.float64)
    weight, w = nvfp4(40, 160, 1 / 2688)
    layer = gemmc.jit(lambda x, q, s, g: x @ decoded(q, s, g).T, target=target, config=CONFIG)
    assert_is_product(run(layer, (x, dtype), *weight), x, w.T)


@pytest.mark.parametrize(
    ("target", "dtype", "config"),
    [
        ("sm_90a", "bf16", {"atom": "wgmma", "tile": (64, 64, 64), "swap_ab": True}),
        ("sm_80", "f16", {"tile": (64, 16, 32), "swap_ab": True}),
        *(
            pytest.param(*case, marks=pytest.mark.thorough)
            for case in [
                ("sm_90a", "f16", {"atom": "wgmma", "tile": (64, 8, 128), "swap_ab": True}),
                ("sm_90a", "bf16", {"atom": "mma", "tile": (128, 16, 256), "swap_ab": True}),
                ("sm_80", "bf16", {"tile": (32, 64, 64), "swap_ab": False, "split_k": 2}),
                ("sm_90a", "e4m3", {}),
            ]
        ),
    ],
)
def test_a_loaded_weight_has_each_code_under_each_scale_exactly(target, dtype, config):
    """An identity picks the elements out. Row 127 and the last have a scale of NaN."""
    codes = np.argsort(integers(0, 1000, 256, 4, BLOCK), -1).reshape(256, -1).astype(np.uint8)
    scales = np.arange(256, dtype=np.uint8)[:, None].repeat(4, 1).view(float8_e4m3fn)
    tensors = {"weight": pack(codes), "weight_scale": scales, "weight_scale_2": np.float32([0.25])}
    if on_gpu():
        tensors = {name: as_torch(tensor, "cuda") for name, tensor in tensors.items()}
    weight = gemmc.load_weight("modelopt", **tensors)
    assert weight.encoding.interleaved
    layer = gemmc.jit(lambda x, w: x @ w.T, target=target, config=config)
    wanted = codes.view(float4_e2m1fn).astype(np.float64) * abs(scales[:, :1].astype(np.float64))
    np.testing.assert_array_equal(run(layer, (np.eye(64), dtype), weight), wanted.T / 4)


@pytest.mark.thorough
def test_both_operands():
    (left, a), (right, b) = nvfp4(9, 96, 0.3), nvfp4(40, 96, 1 / 2688)
    function = gemmc.jit(
        lambda p, r, f, q, s, g: decoded(p, r, f) @ decoded(q, s, g).T,
        target="sm_89",
        config=CONFIG,
    )
    assert_is_product(run(function, *left, *right), a, b.T)


@pytest.mark.parametrize(
    "target",
    ["sm_100a", *(pytest.param(x, marks=pytest.mark.thorough) for x in ("sm_90a", "sm_120a"))],
)
def test_every_target_ignores_the_sign_of_an_e4m3_scale(target):
    (left, a), (right, b) = nvfp4(9, 64, -0.5), nvfp4(24, 64, 0.25)
    for _, (scales, _), _ in (left, right):
        scales *= 1 - 2 * integers(0, 2, *scales.shape)
    function = gemmc.jit(
        lambda p, r, f, q, s, g: decoded(p, r, f) @ decoded(q, s, g).T, target=target
    )
    for way in (function, function.reference):
        assert_is_product(run(way, *left, *right), a, b.T)


TEXT = """
!x = tensor<?x?xbf16>
!q = tensor<?x?xf4E2M1FN>
!s = tensor<?x?xf8E4M3FN>
!f = tensor<?x?xf32>
func.func @nvfp4(%x: !x, %q: !q, %s: !s, %g: f32) -> !f {
  %blocks = "gemm.scale"(%q, %s) {block = array<i64: 1, 16>} : (!q, !s) -> !f
  %w = "gemm.scale"(%blocks, %g) {block = array<i64: -1, -1>} : (!f, f32) -> !f
  %wt = "gemm.transpose"(%w) : (!f) -> !f
  %y = "gemm.matmul"(%x, %wt) : (!x, !f) -> !f
  return %y : !f
}
"""


def test_from_mlir_at_every_code_of_a_scale():
    """Row i of the weight has code i for its scale, and the identity picks out each element."""
    codes = integers(0, 16, 256, BLOCK, dtype=np.uint8)
    scales = np.arange(256, dtype=np.uint8).view(float8_e4m3fn).astype(np.float64)[:, None]
    kernel = gemmc.compile(TEXT, target="sm_80", config=CONFIG)
    found = run(kernel, (np.eye(BLOCK), "bf16"), (pack(codes), "u8"), (scales, "e4m3"), 0.25)
    wanted = codes.view(float4_e2m1fn).astype(np.float64) * np.abs(scales) * 0.25
    np.testing.assert_array_equal(found, wanted.T)
