"""Sweeps that share a launch, against NumPy."""

import numpy as np
import pytest
from support.fuzzing.layers import random_layer
from support.heads import (
    attention_arrays,
    attention_inputs,
    check_heads,
    layer_norm,
    no_norm,
    rms_norm,
)
from support.traced import array, specialization_of, widened

import gemmc
from gemmc.frontend.jit import dispatcher
from gemmc.frontend.specialize.sequence import kernels_of


@pytest.fixture(autouse=True)
def heads_in_sweeps(monkeypatch):
    monkeypatch.setattr(dispatcher, "is_faster", lambda *_: False)


def members(function, *arrays):
    """How many sweeps each kernel after the first has."""
    return [len(each.members) or 1 for each in kernels_of(specialization_of(function, *arrays))][1:]


@pytest.mark.parametrize(
    ("norm", "target"),
    [
        (rms_norm, "sm_90a"),
        pytest.param(no_norm, "sm_80", marks=pytest.mark.thorough),
        pytest.param(layer_norm, "sm_100a", marks=pytest.mark.thorough),
    ],
)
def test_queries_keys_and_values_take_one_launch_after_their_product(norm, target):
    function = attention_inputs(gemmc, norm)
    assert members(function, *attention_arrays(20)) == [3]
    assert specialization_of(function, *attention_arrays(20)).freedom.names == {"m"}
    check_heads(norm, 20, target)


@pytest.mark.gpu
@pytest.mark.parametrize("norm", [no_norm, rms_norm])
@pytest.mark.parametrize("rows", [1, 16, 300, 1000])
def test_heads_at_a_layers_size(norm, rows):
    check_heads(norm, rows, heads=32, groups=8, width=128)


def test_large_sweeps_keep_their_own_launches():
    sizes = {"heads": 32, "groups": 8, "width": 128}
    function = attention_inputs(gemmc, rms_norm, **sizes)
    assert members(function, *attention_arrays(256, **sizes)) == [3]
    assert members(function, *attention_arrays(4096, **sizes)) == [1, 1, 1]


def test_a_sweep_follows_the_one_that_it_reads():
    def f(x, w):
        y = (x @ w).astype("f16")
        doubled = y[:, :8] * 2
        return doubled[:, :4] + 1, y[:, 8:] + 1

    x, w = array(5, 16), array(16, 24)
    assert members(f, x, w) == [2, 1]
    y = (widened(x) @ widened(w)).astype(np.float16).astype(np.float32)
    for found, wanted in zip(gemmc.jit(f)(x, w), (y[:, :4] * 2 + 1, y[:, 8:] + 1), strict=True):
        np.testing.assert_array_equal(found, wanted)


TWO_SWEEPS = """
!b = tensor<?x?x?xf32>
!m = tensor<?x?xf32>
func.func @f(%a: !b, %bias: !m, %c: !m) -> (!b, !m) {
  %0 = "gemm.sweep"(%a) : (!b) -> !b
  %1 = "gemm.broadcast"(%bias, %0) {dims = array<i64: 0, 2>} : (!m, !b) -> !b
  %2 = arith.addf %0, %1 : !b
  %3 = "gemm.sweep"(%c) : (!m) -> !m
  %4 = arith.negf %3 : !m
  return %2, %4 : !b, !m
}
"""


def test_each_sweep_of_a_function_has_its_own_extents():
    kernel = gemmc.compile(TWO_SWEEPS, target="sm_80")
    for first, second in (
        ((3, 5, 8), (2, 4)),
        ((1, 1, 4), (9, 1028)),
        ((0, 2, 4), (2, 4)),
        ((2, 2, 4), (0, 4)),
    ):
        a, bias, c = (array(*shape, dtype=np.float32) for shape in (first, first[::2], second))
        for found, wanted in zip(kernel(a, bias, c), (a + bias[:, None], -c), strict=True):
            np.testing.assert_array_equal(found, wanted)


@pytest.mark.thorough
def test_random_layers_with_bundles():
    def has_bundle(layer):
        form = specialization_of(layer.jitted().__wrapped__, *layer.arguments)
        return any(kernel.members for kernel in kernels_of(form))

    layers = [*filter(has_bundle, (random_layer(seed, 1, ranges=3) for seed in range(12)))]
    assert len(layers) >= 4
    for layer in layers:
        layer.check(layer.jitted()(*layer.arguments))
