"""Loaded 4-bit weights, whose interleaved values are dequantised two at a time in 16 bits."""

import itertools

import numpy as np
import pytest
from support.arrays.checkpoints import checkpoint
from support.arrays.quantized import as_torch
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
