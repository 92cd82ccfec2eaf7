"""Integer weights, whose values are decoded two at a time in 16 bits."""

import itertools

import numpy as np
import pytest
from support.arrays.checkpoints import checkpoint
from support.arrays.quantized import as_torch, dequantized, integers, pack, powers_of_two
from support.guarded import Guarded, assert_equal, by_device, converted, on_gpu, small_integers

import gemmc

# A narrow tile scales its sums, and a wide one its weights.
TILES = {
    "narrow": {"tile": (64, 16, 128), "swap_ab": True},
    "wide": {"tile": (64, 128, 64), "swap_ab": True},
    "plain": {"tile": (32, 64, 32), "swap_ab": False},
}
# The activations' type, and the scales'.
TYPES = [("f16", "f16"), ("bf16", "f16"), ("bf16", "bf16"), ("f16", "bf16")]
GROUPS = (16, 32, 128)


def cases():
    """Each target and tile meets each group with one of the types, and on a GPU with two."""
    settings = itertools.product(("sm_80", "sm_90a"), TILES, GROUPS)
    for index, (target, tile, group) in enumerate(settings):
        for turn in range(2 - (tile == "plain")):
            types = TYPES[(index + turn) % len(TYPES)]
            marks = [pytest.mark.thorough] * (turn > 0 or tile == "plain")
            yield pytest.param(target, tile, group, *types, marks=marks)


@pytest.mark.parametrize(("target", "tile", "group", "dtype", "scale_type"), list(cases()))
def test_every_group_type_and_tile_is_exact(target, tile, group, dtype, scale_type):
    m, n, k = by_device((19, 72, 384), (300, 520, 1408))
    (tensors, w), x = checkpoint("gptq", (n, k), group), small_integers(m, k)
    tensors["scales"] = converted(tensors["scales"].astype(np.float32), scale_type)
    if on_gpu():
        tensors = {name: as_torch(tensor, "cuda") for name, tensor in tensors.items()}
    weight = gemmc.load_weight("gptq", **tensors)
    assert weight.encoding.interleaved
    function = gemmc.jit(lambda x, w: x @ w.T, target=target, config=TILES[tile])
    with Guarded() as arrays:
        out = function(arrays.input(x, dtype), weight, out=arrays.output((m, n), "f32"))
    assert_equal(out, x @ w.T)


@pytest.mark.parametrize(
    ("target", "dtype", "element", "tile"),
    [
        ("sm_90a", "bf16", "i8", "wide"),
        pytest.param("sm_80", "bf16", "u8", "narrow", marks=pytest.mark.thorough),
        pytest.param("sm_80", "f16", "i8", "plain", marks=pytest.mark.thorough),
    ],
)
def test_any_byte_less_any_other_is_exact(target, dtype, element, tile):
    """An identity picks the elements out. K ends inside a k-tile, past which they are not 0."""
    least = -128 * (element == "i8")
    codes, zeros = integers(least, least + 256, 256, 80), np.arange(256)[:, None] + least
    codes[:, :2] = least, least + 255
    function = gemmc.jit(
        lambda x, q, s, z: x @ gemmc.scale(q, s, (1, 128), z).T, target=target, config=TILES[tile]
    )
    given = (np.eye(80), dtype), (codes, element), (np.ones((256, 1)), dtype), (zeros, element)
    with Guarded() as arrays:
        inputs = (arrays.input(*each) for each in given)
        out = function(*inputs, out=arrays.output((80, 256), "f32"))
    assert_equal(out, (codes - zeros).T)


def fp8_case(target, dtype, symmetric, group, tile, default=False, **config):
    config |= {"tile": tile, "swap_ab": tile[0] >= 64}
    if target == "sm_90a":
        config.setdefault("schedule", "cooperative")
    marks = [pytest.mark.thorough] * (not default)
    return pytest.param(target, dtype, symmetric, group, config, marks=marks)


@pytest.mark.parametrize(
    ("target", "dtype", "symmetric", "group", "config"),
    [
        fp8_case("sm_90a", "e4m3", True, 128, (64, 256, 128), default=True, warps=(4, 1)),
        fp8_case("sm_90a", "e4m3", False, 128, (64, 16, 256), default=True, schedule="pingpong"),
        fp8_case("sm_90a", "e4m3", True, 128, (128, 256, 128), cluster=(2, 1)),
        fp8_case("sm_90a", "e5m2", False, 32, (128, 32, 128), split_k=2),
        fp8_case("sm_90a", "e4m3", False, 64, (128, 48, 128), warps=(4, 1), split_k="stream"),
        fp8_case("sm_90a", "e5m2", True, 128, (64, 64, 64), stages=2),
        fp8_case("sm_90a", "e4m3", True, 128, (64, 64, 128), schedule="multistage"),
        fp8_case("sm_89", "e4m3", False, 128, (32, 64, 64)),
        fp8_case("sm_120a", "e4m3", True, 32, (64, 16, 128)),
    ],
)
def test_beside_fp8_they_run_on_its_instruction(target, dtype, symmetric, group, config):
    m, n, k = by_device((19, 136, 640), (300, 520, 1408))
    codes, scales = integers(0, 16, n, k), powers_of_two(n, k // group)
    zeros = np.full(scales.shape, 8) if symmetric else integers(0, 16, *scales.shape)
    tensors = {"weight_packed": pack(codes, dtype=np.int32), "weight_scale": scales}
    if not symmetric:
        tensors["weight_zero_point"] = pack(zeros, axis=0, dtype=np.int32)
    if on_gpu():
        tensors = {name: as_torch(tensor, "cuda") for name, tensor in tensors.items()}
    weight = gemmc.load_weight("compressed-tensors", **tensors, group_size=group)
    x = small_integers(m, k)
    function = gemmc.jit(lambda x, w: x @ w.T, target=target, config=config)
    with Guarded() as arrays:
        arguments = arrays.input(x, dtype), weight
        assert function.compile(*arguments).config["atom"].endswith(".fp8")
        out = function(*arguments, out=arrays.output((m, n), "f32"))
    assert_equal(out, x @ dequantized(codes, scales, (1, group), zeros).T)
