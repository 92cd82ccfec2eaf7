"""Padding, long sums and odd tiles, each of which once gave a wrong result or a crash."""

import re
from statistics import NormalDist

import ml_dtypes
import numpy as np
import pytest

import gemmc

TARGETS = pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
random = np.random.default_rng(0)


@TARGETS
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_spare_nibble_does_not_meet_the_other_operands_zero_point(target, mirrored):
    def product(x, scales, w):
        a, b = gemmc.scale(x, scales, block=(1, None), zero=5), gemmc.unpack(w, "i4", count=33)
        return b @ a.T if mirrored else a @ b.T

    x, w = random.integers(-3, 4, (20, 33), np.int8), np.full((24, 17), 0x71, np.uint8)
    wanted = (x - 5.0) @ np.resize([1, 7], (24, 34))[:, :33].T
    found = gemmc.jit(product, target=target)(x, np.ones((20, 1), np.float32), w)
    np.testing.assert_array_equal(found, wanted.T if mirrored else wanted)


@TARGETS
def test_padding_does_not_overflow_under_a_zero_point_and_a_large_scale(target):
    def product(a, q, scales):
        return a @ gemmc.scale(q, scales, block=(1, 32), zero=128).T

    a, q = np.ones((16, 40), np.float16), np.full((16, 40), 130, np.uint8)
    found = gemmc.jit(product, target=target)(a, q, np.full((16, 2), 600, np.float16))
    np.testing.assert_array_equal(found, np.full((16, 16), 40 * 2 * 600))


@TARGETS
def test_a_result_may_use_only_the_products_shape(target):
    a = np.ones((20, 16), np.float16)
    found = gemmc.jit(lambda a: gemmc.iota(a @ a.T, 0), target=target)(a)
    np.testing.assert_array_equal(found, np.indices((20, 20))[0])


def test_a_warp_may_hold_an_odd_number_of_eight_row_atoms():
    a = random.integers(-3, 4, (50, 12)).astype(np.float64)
    config = {"tile": (24, 16, 8), "warps": (1, 1)}
    found = gemmc.jit(lambda a: a @ a.T, target="sm_80", config=config)(a)
    np.testing.assert_array_equal(found, a @ a.T)


def test_a_float_product_of_integers_never_wraps():
    product = gemmc.jit(lambda a, b: a.astype("f32") @ b.astype("f32").T, target="sm_90a")
    a = np.full((2, 33280), 255, np.uint8)
    np.testing.assert_allclose(product(a, a), 33280 * 255.0**2, rtol=1e-3)
    short = product.compile(a[:, :64], a[:, :64])
    assert short.config["atom"].endswith("int8")
    with pytest.raises(gemmc.Error, match="at most 33025"):
        short(a, a)


def test_acc_names_the_instructions_sum():
    def atom_for(acc):
        def product(a, scales):
            return gemmc.matmul(gemmc.scale(a, scales, block=(1, None)), a.T, acc=acc)

        a, scales = np.ones((16, 64), np.int8), np.ones((16, 1), np.float32)
        return gemmc.jit(product).compile(a, scales, target="sm_80").config["atom"]

    assert (atom_for("i32"), atom_for("f32")) == ("mma.m16n8k32.int8", "mma.m16n8k16")


@pytest.mark.parametrize(
    ("dtype", "sizes", "function", "oracle"),
    [
        (np.float16, (8, 16, 32), lambda y: y**1.5, lambda y: y**1.5),
        (np.float64, (3, 7, 32), gemmc.gelu, np.vectorize(lambda y: y * NormalDist().cdf(y))),
        (np.float64, (3, 7, 32), lambda y: 9 / gemmc.sqrt(y) % 2, lambda y: 9 / np.sqrt(y) % 2),
    ],
    ids=["power", "gelu", "remainder"],
)
def test_rows_past_the_edge_may_reach_functions_that_branch(dtype, sizes, function, oracle):
    m, n, k = sizes
    x, w = ((random.integers(1, 4, shape) / 8).astype(dtype) for shape in [(m, k), (k, n)])
    found = gemmc.jit(lambda x, w: function(x @ w), target="sm_90a")(x, w)
    np.testing.assert_allclose(found, oracle(x.astype(np.float64) @ w), rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float64, np.float16])
def test_tma_refills_a_stage_that_threads_have_read(dtype):
    a = random.integers(-3, 4, (32, 256)).astype(dtype)
    config = {"atom": "mma", "tile": (32, 32, 32), "stages": 2}
    found = gemmc.jit(lambda a: a @ a.T, target="sm_90a", config=config)(a)
    np.testing.assert_array_equal(found, a.astype(np.float64) @ a.T)


def test_warps_rest_in_a_groups_last_tile_under_pingpong():
    x, w = (random.integers(-3, 4, shape).astype(np.float32) for shape in [(90, 4), (2, 16, 4)])
    config = {"schedule": "pingpong", "tile": (64, 16, 16), "warps": (4, 1)}
    f = gemmc.jit(
        lambda x, w, ends: gemmc.matmul(x, w.mT, ends=ends), target="sm_90a", config=config
    )
    found = f(x, w, np.array([70, 90], np.int32))
    np.testing.assert_array_equal(found, np.vstack([x[:70] @ w[0].T, x[70:] @ w[1].T]))


def test_tma_overwrites_an_input_only_after_its_loads():
    both = gemmc.jit(lambda a, c: ((y := a @ a.T), y + c), target="sm_90a")
    a, c = np.ones((16, 16), np.float16), np.ones((16, 16), np.float32)
    assert "fence.proxy.async.global" in both.compile(a, c).ptx
    _, total = both(a, c, out=(c, np.empty_like(c)))
    assert (c == 16).all() and (total == 17).all()


@pytest.mark.parametrize("wide", ["f32", "bf16"])
def test_widened_fp8_operands_sum_in_f32(wide):
    a, b = np.ones((2, 16, 32))
    a[:, 0], a[:, 1:], b[:, 0] = 128, 2**-4, 128
    product = gemmc.jit(lambda a, b: a.astype(wide) @ b.T, target="sm_90a")
    found = product(a.astype(ml_dtypes.float8_e4m3fn), b.astype(ml_dtypes.float8_e5m2))
    np.testing.assert_array_equal(found, a @ b.T)


def test_parts_may_start_inside_a_block_whose_scales_are_contiguous_along_them():
    def product(x, w, scales):
        first, second, third = gemmc.split(x @ gemmc.scale(w, scales, (128, 32)).T, 3)
        return first - second + 2 * third

    x, w = (random.integers(-3, 4, (rows, 64)).astype(np.float16) for rows in (8, 129))
    scales = np.arange(1, 9, dtype=np.float32).reshape(2, 4)[:, :2].T
    parts = np.split(x @ (w * np.kron(scales, np.ones((128, 32)))[:129]).T, 3, axis=1)
    found = gemmc.jit(product, target="sm_80")(x, w, scales)
    np.testing.assert_array_equal(found, parts[0] - parts[1] + 2 * parts[2])


@pytest.mark.parametrize("k", [77, 256])
def test_gates_of_one_k_tile_have_partial_sums_of_their_own(k):
    """Outside a loop, ptxas took one gate's sum for the other's if they shared registers."""

    def gated(q, scales, v, w):
        x = gemmc.scale(gemmc.unpack(q, "i4", count=k), scales, block=(1, 128))
        return x @ v.T - x @ w.T

    q, scales = np.full((70, -(-k // 2)), 0x11, np.uint8), np.ones((70, -(-k // 128)), np.float16)
    v, w = (np.full((32, 256), value, np.float16)[:, :k] for value in (3, 1))
    config = {"tile": (64, 64, 256), "warps": (4, 2), "schedule": "multistage", "split_k": 1}
    kernel = gemmc.jit(gated, target="sm_90a", config=config).compile(q, scales, v, w)
    np.testing.assert_array_equal(kernel(q, scales, v, w), np.full((70, 32), 2 * k))
    starts = re.findall(r"wgmma\.mma_async\S+ \{(%r\d+).*, 0, 1, 1, 0;", kernel.ptx)
    assert len(set(starts)) == len(starts) > 1


def test_many_descriptors_in_a_loop_of_a_fixed_length():
    """From 64-bit sums, ptxas 13.0 made descriptors without their upper word."""
    k = 909

    def gated(x, q, scales):
        y = x @ gemmc.scale(gemmc.unpack(q, "u4", count=k), scales, (1, None)).T
        first, *others = gemmc.split(y, 4, axis=0)
        return sum(others, first)

    x = (np.arange(12 * 960).reshape(12, -1) % 7 - 3).astype(ml_dtypes.float8_e4m3fn)[:, :k]
    q, scales = np.full((70, 512), 0x22, np.uint8)[:, : -(-k // 2)], np.ones((70, 1), np.float32)
    config = {"tile": (192, 32, 256), "swap_ab": True, "stages": 4, "split_k": 1}
    kernel = gemmc.jit(gated, target="sm_90a", config=config).compile(x, q, scales)
    wanted = 2 * x.astype(np.float32).reshape(4, 3, k).sum((0, 2))
    np.testing.assert_array_equal(kernel(x, q, scales), np.tile(wanted[:, None], 70))
    descriptors = set(re.findall(r"wgmma\.mma_async.*, (%rd\d+),", kernel.ptx))
    assert set() < descriptors <= set(re.findall(r"mov\.b64 (%rd\d+), \{%r\d+, 0x", kernel.ptx))


@pytest.mark.parametrize("target", ["sm_90a", pytest.param("sm_80", marks=pytest.mark.thorough)])
def test_bytes_of_a_relu(target):
    """ptxas folds the relu and the rounding into the cast."""

    def narrowed(a, b):
        y = a @ b.T * 0.75
        values = gemmc.relu(y), gemmc.round(gemmc.relu(y + 1)), gemmc.relu(gemmc.round(y - 1))
        return *(x.astype("i8") for x in values), gemmc.relu(y + 2).astype("u8")

    a, b = (random.integers(-9, 10, (rows, 64)).astype(np.float16) for rows in (24, 32))
    y = a.astype(np.float64) @ b.T * 0.75
    wanted = y, np.round(y + 1), np.round(y - 1), y + 2
    for found, exact in zip(gemmc.jit(narrowed, target=target)(a, b), wanted, strict=True):
        np.testing.assert_array_equal(found, np.trunc(exact.clip(0, np.iinfo(found.dtype).max)))


def test_a_batch_of_no_matrices():
    a, b = np.zeros((0, 4, 16), np.float16), np.zeros((0, 16, 8), np.float16)
    assert gemmc.jit(lambda a, b: a @ b)(a, b).shape == (0, 4, 8)


SHARED_PRODUCTS = {
    "its maximum": lambda x, w, s: (y := (x @ w) * s) - y.max(-1, keepdims=True),
    "across a transpose": lambda x, w, s: (y := (x @ w) * s).T - y.max(-1, keepdims=True).T,
    "negated": lambda x, w, s: -(y := (x @ w) * s) + y.max(-1, keepdims=True),
    "itself": lambda x, w, s: (x @ w) * s - (x @ w) * s,
    "scales": lambda x, w, s: (y := gemmc.scale(x, s, (1, None)) @ w) - y.max(-1, keepdims=True),
}


@pytest.mark.parametrize("function", SHARED_PRODUCTS.values(), ids=SHARED_PRODUCTS)
def test_all_readers_of_a_product_see_it_rounded(function):
    """An FMA would leave the rounding error, whose `exp` overflows on a row that is all masked."""
    x, w = np.full((8, 16), 3, np.float16), np.full((16, 8), 7, np.float16)
    found = gemmc.jit(function)(x, w, np.full((8, 1), -1e35, np.float32))
    np.testing.assert_array_equal(found, np.zeros((8, 8)))
