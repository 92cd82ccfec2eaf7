"""Steps, windows, blocks and splits that combine the rows of a grouped product."""

import numpy as np
import pytest
from support.arrays.quantized import integers, powers_of_two
from support.guarded import COLUMN_MAJOR, Guarded, assert_equal, by_device, small_integers
from support.reshapes import check

import gemmc

SMALL = {"tile": (64, 32, 64), "stages": 3}
SWAPPED = {"tile": (64, 32, 64), "stages": 3, "swap_ab": True}
CONFIGS = {
    "hopper": ("sm_90a", SMALL | {"schedule": "cooperative"}),
    "swapped-cluster": ("sm_90a", SWAPPED | {"cluster": (1, 2)}),
    "ampere-split": ("sm_80", SMALL | {"split_k": 2}),
}
ON_GPU = {
    "chosen": ("sm_90a", {}),
    "pingpong": ("sm_90a", {"schedule": "pingpong"}),
    "wide": ("sm_90a", {"tile": (128, 256, 64), "cluster": (2, 1), "split_k": 2}),
    "multistage": ("sm_90a", {"schedule": "multistage"}),
    "ampere-swapped": ("sm_80", {"swap_ab": True}),
    "ada": ("sm_89", {}),
}
each_config = pytest.mark.parametrize(
    ("target", "config"),
    [
        *(pytest.param(*case, id=name) for name, case in CONFIGS.items()),
        *(
            pytest.param(*case, id=name, marks=pytest.mark.thorough)
            for name, case in ON_GPU.items()
        ),
    ],
)
each_orientation = pytest.mark.parametrize(
    ("target", "config"), [("sm_90a", SWAPPED), ("sm_80", SMALL)], ids=["swapped", "ampere"]
)


def grouped(x, w, ends):
    return gemmc.matmul(x, w.mT, ends=ends)


def operands(m, n, k, groups):
    return small_integers(m, k), small_integers(groups, n, k, seed=1)


@each_config
def test_windows_straddle_groups(target, config):
    def function(x, w, ends, bias):
        y = gemmc.relu(grouped(x, w, ends) + gemmc.per_group(bias, ends)) - 99
        return gemmc.pool(y, (2, 2), "max"), y[1::2] + 1, (y[0::2] * 2 - y[1::2]).astype("f16")

    jitted = gemmc.jit(function, target=target, config=config)
    m, n, k = by_device((88, 24, 72), (2904, 600, 520))
    # Uneven and empty groups; a tail that starts inside a window; ends that must be clamped.
    cases = [[3, 3, m - 21, m], [0, 5, 7, 7], [64, 9, -4, 2**31 - 1]]
    for ends in cases + by_device([], [sorted(integers(0, m, 77)), [m], [0]]):
        values = *operands(m, n, k, len(ends)), ends, small_integers(len(ends), n)
        check(jitted, *values, types=["bf16", "bf16", "i32"])


@each_orientation
def test_a_weight_that_is_not_finite_spoils_only_its_own_rows(target, config):
    (x, w), ends = operands(16, 8, 16, 4), [3, 3, 6, 15]
    w[1], w[2, ::2], w[2, 1::2] = np.nan, np.inf, np.nan
    function = gemmc.jit(lambda *a: grouped(*a)[1::2], target=target, config=config)
    with Guarded() as arrays:
        found = function(arrays.input(x, "f16"), arrays.input(w, "f16"), arrays.input(ends, "i32"))
    with np.errstate(invalid="ignore"):
        rows = [x[:3] @ w[0].T, (x[3:6, None] * w[2]).sum(-1), x[6:15] @ w[3].T, np.zeros((1, 8))]
    assert_equal(found, np.concatenate(rows)[1::2])


@each_orientation
def test_reductions_leave_out_the_rows_past_the_last_group(target, config):
    def function(x, w, ends):
        y = grouped(x, w, ends) + 100
        odd = y[1::2]
        means = gemmc.pool(y, (4, 1), "mean"), gemmc.pool(odd, (2, 2), "mean")
        return *means, odd.min(axis=0), odd.mean(axis=0), odd.sum(axis=1), odd - odd.min()

    jitted = gemmc.jit(function, target=target, config=config)
    check(jitted, *operands(80, 16, 16, 3), [30, 30, 65], types=["f16", "f16", "i32"])


@each_orientation
def test_more_groups_than_a_warp_lists_at_once(target, config):
    def function(x, w, ends, scale):
        return (gemmc.pool(grouped(x, w, ends) * gemmc.per_group(scale, ends), (2, 1)),)

    ends = np.arange(70) // 5 * 3
    values = *operands(40, 8, 16, 70), ends, np.arange(70)
    check(
        gemmc.jit(function, target=target, config=config), *values, types=["i8", "i8", *["i32"] * 2]
    )


@pytest.mark.parametrize(("target", "swap_ab"), [("sm_90a", False), ("sm_89", True)])
def test_blockwise_fp8_quantised_in_square_blocks(target, swap_ab):
    def function(x, w, ends, x_scales, w_scales):
        x, w = gemmc.scale(x, x_scales), gemmc.scale(w, w_scales, (128, 128))
        return gemmc.quantize(grouped(x, w, ends), "e4m3", (128, 128), max=256)

    m, n, k = by_device((140, 24, 144), (900, 400, 900))
    x, w = operands(m, n, k, 4)
    x_scales = powers_of_two(m, -(-k // 128))
    w_scales = powers_of_two(4, -(-n // 128), -(-k // 128))
    # The scales of an empty group must not be used, even times zero.
    w_scales[1] = np.nan
    jitted = gemmc.jit(function, target=target, config={"swap_ab": swap_ab})
    check(jitted, x, w, [5, 5, 77, m - 9], x_scales, w_scales, types=["e4m3", "e4m3", "i32"])


@each_orientation
@pytest.mark.parametrize("rows", [1, pytest.param(16, marks=pytest.mark.thorough), None])
def test_scales_that_follow_the_mainloop_are_each_rows_own(target, config, rows):
    def function(x, w, ends, scales):
        return (grouped(x, gemmc.scale(w, scales, (rows, None)), ends)[0::2],)

    scales = powers_of_two(3, -(-40 // (rows or 40)), 1)
    jitted = gemmc.jit(function, target=target, config=config)
    check(jitted, *operands(24, 40, 32, 3), [7, 9, 21], scales, types=["i8", "i8", "i32"])


def test_bits():
    def function(x, w, ends):
        x, w = gemmc.unpack(x, "b1"), gemmc.unpack(w, "b1")
        return (gemmc.pool(gemmc.matmul(x, w.mT, ends=ends, op="xor_popc"), (2, 1), "min"),)

    values = integers(0, 256, 12, 16), integers(0, 256, 3, 8, 16), [1, 6, 11]
    check(gemmc.jit(function, target="sm_90a"), *values, types=["u8", "u8", "i32"])


@each_orientation
def test_a_gate_and_then_a_window(target, config):
    def function(x, w, ends, before, after):
        gate, up = gemmc.split(grouped(x, w, ends) + gemmc.per_group(before, ends), 2)
        return (gemmc.pool((gate * up)[:, 0::2] + gemmc.per_group(after, ends), (2, 1), "max"),)

    values = *operands(24, 32, 16, 3), [7, 9, 21], small_integers(3, 32), small_integers(3, 8)
    jitted = gemmc.jit(function, target=target, config=config | {"tile": (128, 32, 64)})
    check(jitted, *values, types=["f16", "f16", "i32"], layout=COLUMN_MAJOR)


@pytest.mark.thorough
def test_a_gate_quantised_in_square_blocks():
    def function(x, w, ends):
        gate, up = gemmc.split(grouped(x, w, ends), 2)
        return gemmc.quantize(gate * up, "i8", (128, 128))

    m, n, k = by_device((140, 272, 72), (900, 800, 520))
    values = *operands(m, n, k, 3), [5, 77, m - 9]
    check(gemmc.jit(function, target="sm_90a"), *values, types=["bf16", "bf16", "i32"])


@each_orientation
def test_a_split_of_the_rows(target, config):
    def function(x, w, ends, bias):
        y = grouped(x, w, ends) + gemmc.per_group(bias, ends)
        top, bottom = gemmc.split(y, 2, axis=0)
        return y, top * 2 - bottom, bottom + 1, gemmc.pool(bottom, (2, 1), "max")

    jitted = gemmc.jit(function, target=target, config=config | {"tile": (64, 32, 32)})
    for ends in ([5, 50, 50, 80], [9, 20, 41, 57], [0, 1, 1, 35]):
        values = *operands(80, 8, 16, 4), ends, small_integers(4, 8)
        check(jitted, *values, types=["f16", "f16", "i32"])


def test_a_total_over_no_live_row_is_that_of_nothing():
    @gemmc.jit(target="sm_80", config=SMALL)
    def function(x, w, ends):
        y = gemmc.matmul(x, w, ends=ends)
        return y.max(), gemmc.quantize(y, "e5m2", (None, None))[1]

    x, w = np.ones((4, 16), np.float16), np.ones((1, 16, 8), np.float16)
    largest, scale = function(x, w, np.zeros(1, np.int32))
    assert (largest, scale) == (-np.inf, 2.0**-126)


def test_no_rows_no_groups_and_no_depth():
    def function(x, w, ends, bias):
        return (gemmc.pool(grouped(x, w, ends) + gemmc.per_group(bias, ends), (2, 2)),)

    jitted = gemmc.jit(function, target="sm_80", config=SMALL)
    for m, k, ends in ((0, 16, [0, 0]), (6, 16, []), (6, 0, [1, 5])):
        values = *operands(m, 8, k, len(ends)), ends, small_integers(len(ends), 8)
        check(jitted, *values, types=["f16", "f16", "i32"])
