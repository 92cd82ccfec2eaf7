"""Padding, long sums and odd tiles, each of which once gave a wrong result or a crash."""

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
