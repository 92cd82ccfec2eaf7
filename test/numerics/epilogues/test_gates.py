"""Gates whose halves are the parts of one weight, or weights of their own."""

import numpy as np
import pytest
from support.arrays.quantized import dequantized, powers_of_two
from support.guarded import (
    COLUMN_MAJOR,
    ROW_MAJOR,
    Guarded,
    assert_equal,
    by_device,
    small_integers,
)

import gemmc

CONFIGS = [
    pytest.param("sm_90a", {"tile": (64, 64, 64)}, id="hopper"),
    pytest.param("sm_90a", {"tile": (128, 16, 64), "swap_ab": True, "split_k": 2}, id="swapped"),
    pytest.param("sm_80", {"tile": (32, 64, 32)}, id="ampere"),
    *(
        pytest.param(target, config, marks=pytest.mark.thorough)
        for target, config in [
            ("sm_90a", {}),
            ("sm_90a", {"tile": (128, 256, 64), "cluster": (2, 1), "split_k": "stream"}),
            ("sm_90a", {"schedule": "pingpong"}),
            ("sm_89", {}),
        ]
    ),
]


def sizes():
    return by_device((21, 40, 136), (700, 1000, 1100))


@pytest.mark.parametrize(("target", "config"), CONFIGS)
def test_two_weights_share_their_left_operand(target, config):
    m, n, k = sizes()
    x, gate, up = small_integers(m, k), small_integers(n, k, seed=1), small_integers(n, k, seed=2)
    function = gemmc.jit(
        lambda x, gate, up: gemmc.relu(x @ gate.T) * (x @ up.T), target=target, config=config
    )
    with Guarded() as arrays:
        out = arrays.output((m, n), "f32")
        function(*(arrays.input(each, "bf16") for each in (x, gate, up)), out=out)
    assert_equal(out, np.maximum(x @ gate.T, 0) * (x @ up.T), "f32")


def split_gate(x, w, bias, c):
    h = x @ w.T + bias
    h = h + gemmc.iota(h, -1)
    gate, up = gemmc.split(h, 2)
    return gemmc.relu(gate) - up + c, h


@pytest.mark.parametrize(("target", "config"), CONFIGS)
def test_a_split_product_is_also_returned_whole(target, config):
    m, n, k = sizes()
    function = gemmc.jit(split_gate, target=target, config=config)
    # An odd half leaves the second part unaligned, in whatever is contiguous along it.
    for half, layout in [(n, ROW_MAJOR), *[(n + 1, COLUMN_MAJOR)] * (not config)]:
        x, w = small_integers(m, k), small_integers(2 * half, k, seed=1)
        bias, c = small_integers(2 * half) * 8, small_integers(m, half)
        with Guarded() as arrays:
            outs = arrays.output((m, half), "f32"), arrays.output((m, 2 * half), "f32")
            operands = arrays.input(x, "f16"), arrays.input(w, "f16", layout)
            function(*operands, arrays.input(bias, "f32"), arrays.input(c, "f16"), out=outs)
        h = x @ w.T + bias + np.arange(2 * half)
        assert_equal(outs[0], np.maximum(h[:, :half], 0) - h[:, half:] + c)
        assert_equal(outs[1], h)


def test_three_parts_of_an_odd_width():
    x, w = small_integers(10, 24), small_integers(24, 3 * 7)
    with Guarded() as arrays:
        function = gemmc.jit(lambda x, w: tuple(gemmc.split(x @ w, 3)))
        found = function(arrays.input(x, "f16"), arrays.input(w, "f16"))
    for part, wanted in zip(found, np.split(x @ w, 3, axis=1), strict=True):
        assert_equal(part, wanted)


def test_each_part_has_its_own_scales():
    def function(x, w, x_scales, w_scales):
        h = gemmc.scale(x, x_scales) @ gemmc.scale(w, w_scales, (128, 128)).T
        gate, up = gemmc.split(h, 2)
        return gate - up

    m, n, k = by_device((9, 256, 200), (500, 1024, 1000))
    x, w = small_integers(m, k), small_integers(n, k, seed=1)
    x_scales, w_scales = powers_of_two(m, -(-k // 128)), powers_of_two(n // 128, -(-k // 128))
    with Guarded() as arrays:
        values = zip((x, w, x_scales, w_scales), ("e4m3", "e4m3", "f32", "f32"), strict=True)
        found = gemmc.jit(function)(*(arrays.input(*each) for each in values))
    h = dequantized(x, x_scales, (1, 128)) @ dequantized(w, w_scales, (128, 128)).T
    assert_equal(found, h[:, : n // 2] - h[:, n // 2 :])


@pytest.mark.parametrize(
    ("target", "config", "dtype", "block"),
    [
        ("sm_90a", {"tile": (64, 64, 128)}, "e4m3", (128, 128)),
        ("sm_90a", {"tile": (128, 16, 128), "swap_ab": True}, "e4m3", (32, None)),
        ("sm_80", {"tile": (32, 64, 32)}, "i8", (16, 32)),
        *(
            pytest.param(target, {}, "e4m3", (128, 128), marks=pytest.mark.thorough)
            for target in ("sm_90a", "sm_89")
        ),
    ],
)
def test_a_part_may_start_inside_a_block_of_scales(target, config, dtype, block):
    def function(x, w, scales):
        gate, up = gemmc.split(x @ gemmc.scale(w, scales, block).T, 2)
        return gate - up

    jitted, (m, k) = (
        gemmc.jit(function, target=target, config=config),
        by_device((9, 144), (500, 1008)),
    )
    # The second is no multiple of 8 either, and the last needs no such kernel.
    for half in by_device((72, 35, 128), (704, 1003, 1024)):
        x, w = small_integers(m, k), small_integers(2 * half, k, seed=1)
        steps = block[0], block[1] or k
        scales = powers_of_two(-(-2 * half // steps[0]), -(-k // steps[1]))
        with Guarded() as arrays:
            found = jitted(*map(arrays.input, (x, w, scales), (dtype, dtype, "f32")))
        h = x @ dequantized(w, scales, steps).T
        assert_equal(found, h[:, :half] - h[:, half:])


@pytest.mark.parametrize("halves", [(32, 24), (24, 32), (32, 19)], ids=str)
def test_the_parts_of_grouped_problems_may_start_anywhere(halves):
    def function(x, w, scales, bias):
        gate, up = gemmc.split(x @ gemmc.scale(w, scales, (16, 32)).T + bias, 2)
        return gate - up

    def problem(half):
        x, w = (small_integers(rows, 64, seed=rows).astype(np.int8) for rows in (9, 2 * half))
        scales = powers_of_two(-(-2 * half // 16), 2).astype(np.float32)
        return x, w, scales, np.arange(2 * half, dtype=np.float32)

    jitted = gemmc.jit(function, target="sm_80", config={"tile": (32, 64, 32)})
    problems = list(map(problem, halves))
    for arguments, found in zip(problems, jitted.grouped(problems), strict=True):
        assert_equal(found, jitted.reference(*arguments))
