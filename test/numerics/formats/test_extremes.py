"""Scales, zero points and integer sums so large or small that a step on the way could overflow."""

import numpy as np
import pytest
from support.arrays.checkpoints import checkpoint
from support.arrays.quantized import as_torch, dequantized, integers, pack
from support.guarded import Guarded, assert_equal, converted, on_gpu, small_integers, to_numpy

import gemmc

both_paths = pytest.mark.parametrize(
    "target", ["sm_80", pytest.param("sm_90a", marks=pytest.mark.thorough)]
)


def run(function, target, *arguments, **options):
    """Each argument is its values and their type."""
    with Guarded() as arrays:
        jitted = gemmc.jit(function, target=target, **options)
        return to_numpy(jitted(*(arrays.input(*each) for each in arguments)))


def both_scaled(block):
    return lambda a, s, b, t: gemmc.scale(a, s, block) @ gemmc.scale(b, t, block).T


def assert_is_in_f32(found, a, b):
    """Exactly, wherever the true product is zero or a normal f32."""
    wanted = a @ b.T
    is_held = (wanted == 0) | ((np.abs(wanted) >= 2.0**-126) & (np.abs(wanted) < 2.0**128))
    np.testing.assert_array_equal(found[is_held], wanted[is_held])


@both_paths
@pytest.mark.parametrize(("dtype", "scale_type"), [("i8", "f32"), ("e4m3", "e8m0")])
def test_row_scales_of_any_size_meet(target, dtype, scale_type):
    scales = 2.0 ** np.repeat([-127, -100, -70, -64, 0, 64, 70, 100, 127], 3)[:, None]
    a = np.resize([0, 1, 96] if dtype == "i8" else [0, 2**-9, 448], (32, 27)).T
    found = run(both_scaled((1, None)), target, *[(a, dtype), (scales, scale_type)] * 2)
    assert_is_in_f32(found, a * scales, a * scales)


def test_row_scales_of_any_size_meet_a_sum_of_any_size():
    scales = 2.0 ** np.repeat([-127, -60, 0, 60, 127], 4)[:, None]
    a = np.resize([0, 2.0**-50, 1, 2.0**40], (32, 20)).T
    found = run(both_scaled((1, None)), "sm_80", *[(a, "bf16"), (scales, "f32")] * 2)
    assert_is_in_f32(found, a * scales, a * scales)


def test_three_scales_meet_before_their_sum():
    def function(a, s, t, u):
        return (
            gemmc.scale(gemmc.scale(a, s, (1, None)), t, (1, None)) @ gemmc.scale(a, u, (1, None)).T
        )

    scales = [(np.full((8, 1), 2.0**power), "f32") for power in (63, 63, -126)]
    assert (run(function, "sm_80", (np.ones((8, 32)), "e4m3"), *scales) == 32).all()


@both_paths
@pytest.mark.parametrize("dtype", ["bf16", "f32"])
def test_block_scales_whose_product_is_out_of_range(target, dtype):
    scales = 2.0 ** np.repeat([-90, 0, 90], 4)[:, None]
    a = np.resize([0, 2.0**-50, 1, 2.0**30], (32, 12)).T
    found = run(both_scaled((1, 32)), target, *[(a, dtype), (scales, "f32")] * 2)
    assert_is_in_f32(found, a * scales, a * scales)


@pytest.mark.parametrize(
    ("target", "config", "dtype", "scale_type", "depth"),
    [
        ("sm_90a", {}, "e4m3", "f32", 128),
        ("sm_90a", {"swap_ab": True}, "e5m2", "e8m0", 32),
        ("sm_80", {}, "i8", "bf16", 32),
        pytest.param("sm_100a", {}, "e4m3", "f32", 128, marks=pytest.mark.thorough),
    ],
)
def test_narrow_operands_whose_scales_overflow_together(target, config, dtype, scale_type, depth):
    """Only the second block of K has such scales. A product that f32 cannot hold is infinite."""
    scales = np.ones((24, 2))
    scales[:, 1] = 2.0 ** np.repeat([-60, 0, 63, 64, 66, 70, 100, 127], 3)
    a = np.zeros((24, 2 * depth))
    a[:, depth] = np.resize([0, 1, 96] if dtype == "i8" else [0, 2**-9, 448], 24)
    arguments = [(a, dtype), (scales, scale_type)] * 2
    found = run(both_scaled((1, depth)), target, *arguments, config=config)
    wanted = np.outer(*[a[:, depth] * scales[:, 1]] * 2)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(found, wanted.astype(np.float32))


def test_a_huge_scale_changes_no_bit_of_other_rows():
    a, scales = small_integers(8, 256), np.random.default_rng(0).uniform(-2, 2, (8, 2))
    huge = np.where(np.arange(8)[:, None] == 0, -(2.0**70), scales)
    usual, other = (
        run(both_scaled((1, 128)), "sm_90a", (a, "e4m3"), (s, "f32"), (a, "e4m3"), (scales, "f32"))
        for s in (scales, huge)
    )
    np.testing.assert_array_equal(other[1:], usual[1:])
    wanted = dequantized(a, huge, (1, 128)) @ dequantized(a, scales, (1, 128)).T
    np.testing.assert_allclose(other[0], wanted[0], rtol=1e-4)


@pytest.mark.parametrize("depth", [None, 32])
def test_an_e4m3_scale_keeps_its_sign_outside_nvfp4s_blocks(depth):
    a, scales = small_integers(8, 32), np.resize([-2, 0.5], (8, 1))
    function = gemmc.jit(both_scaled((1, depth)), target="sm_80")
    arguments = [converted(a, "i8"), converted(scales, "e4m3")] * 2
    for way in (function, function.reference):
        np.testing.assert_array_equal(way(*arguments), (a * scales) @ (a * scales).T)


@both_paths
def test_the_ends_of_e8m0_cancel(target):
    a, least = small_integers(8, 64), np.full((8, 2), 2.0**-127)
    arguments = (a, "e4m3"), (least, "e8m0"), (a, "e4m3"), (1 / least, "e8m0")
    assert_equal(run(both_scaled((1, 32)), target, *arguments), a @ a.T, "f32")


@both_paths
@pytest.mark.parametrize(
    ("dtype", "value", "scale"), [("i8", 127, 2.0**15), ("e4m3", 7 * 2.0**-9, 2.0**-20)]
)
def test_scaled_elements_need_not_fit_in_f16(target, dtype, value, scale):
    x, w, scales = small_integers(8, 64), np.full((64, 64), value), np.full((64, 2), scale)
    found = run(
        lambda x, w, s: x @ gemmc.scale(w, s, (1, 32)).T,
        target,
        *[(x, "f16"), (w, dtype), (scales, "f16")],
        config={"tile": (64, 64, 64)},
    )
    assert_equal(found, x @ w.T * scale, "f32")


@both_paths
def test_a_loaded_weight_need_not_fit_in_f16(target):
    (tensors, w), x = checkpoint("gptq", (64, 64), 32), small_integers(8, 64)
    tensors["scales"] *= 2**13
    if on_gpu():
        tensors = {name: as_torch(tensor, "cuda") for name, tensor in tensors.items()}
    function = gemmc.jit(lambda x, w: x @ w.T, target=target, config={"tile": (64, 64, 64)})
    found = function(Guarded().input(x, "f16"), gemmc.load_weight("gptq", **tensors))
    assert_equal(found, x @ w.T * 2**13, "f32")


@both_paths
@pytest.mark.parametrize(("other", "zero_type"), [("f16", "f32"), ("i8", "i32")])
def test_a_zero_point_need_not_fit_in_f16(target, other, zero_type):
    x, q = integers(0, 4, 8, 40), integers(0, 256, 5, 40)
    zeros, scales = np.array([[0, 255, -1700, -255_000, 16_000_000]]).T, np.full((5, 1), 0.25)
    found = run(
        lambda x, q, s, z: x @ gemmc.scale(q, s, (1, None), zero=z).T,
        target,
        *[(x, other), (q, "u8"), (scales, "f32"), (zeros, zero_type)],
    )
    wanted = x @ dequantized(q, scales, (1, None), zeros).T
    assert_equal(found[:, :3], wanted[:, :3], "f32")
    np.testing.assert_allclose(found, wanted, rtol=2.0**-11)


# Just past the K up to which a product of u8 fits in i32.
LONG = 33_104
# Few steps make a long K quick to simulate.
DEEP = {"tile": (16, 8, 256), "warps": (1, 1), "atom": "mma"}


def bytes_and_their_sums(rows=3, depth=LONG):
    a = np.full((rows, depth), 255, np.uint8)
    a[1:, :50] = integers(0, 256, rows - 1, 50)
    a[-1] //= 2
    return a, a.astype(np.int64) @ a.T


@pytest.mark.parametrize(
    "epilogue",
    [
        lambda y, bias: y.astype(np.float32),
        lambda y, bias: (y + bias).astype(np.float64) * 0.5,
        lambda y, bias: (y.T >> 3).astype(np.float64),
        lambda y, bias: y.astype(np.int64),
        lambda y, bias: y.sum(0),
        lambda y, bias: y.max(1).astype(np.float64),
        lambda y, bias: y[::2, 1::2].astype(np.float64),
        lambda y, bias: y > bias,
    ],
)
def test_a_long_integer_product_reaches_other_types_whole(epilogue):
    (a, sums), bias = bytes_and_their_sums(4), np.int32([7, -9, 0, 2**31 - 1])
    function = gemmc.jit(lambda a, bias: epilogue(a @ a.T, bias))
    np.testing.assert_array_equal(function.reference(a, bias), epilogue(sums, bias), strict=True)


def test_searches_of_a_long_integer_product_are_exact_or_refused():
    (a, sums), labels = bytes_and_their_sums(4), np.int32([[1], [0], [3], [2]])
    taken = gemmc.jit(lambda a, at: gemmc.take_along_axis(a @ a.T, at).astype("f64"))
    np.testing.assert_array_equal(taken.reference(a, labels), np.take_along_axis(sums, labels, 1))
    found = gemmc.jit(lambda a: (a @ a.T).astype("i64").argmax(-1)).reference(a)
    np.testing.assert_array_equal(found, sums.argmax(-1))
    with pytest.raises(gemmc.Error, match=r'search its \.astype\("i64"\)'):
        gemmc.jit(lambda a: (a @ a.T).argmax(-1)).reference(a)


@both_paths
@pytest.mark.parametrize("split_k", [1, pytest.param(3, marks=pytest.mark.thorough)])
def test_a_kernel_sums_a_long_k_in_i64(target, split_k):
    def function(a, bias):
        y = a @ a.T + bias
        return y.astype("f64"), y, y.sum(0)

    (a, sums), bias = bytes_and_their_sums(), np.int32([7, -9, 0])
    config = (DEEP if target == "sm_80" else {}) | {"split_k": split_k}
    found = gemmc.jit(function, target=target, config=config)(a, bias)
    wanted = sums + bias
    for each in zip(found, (wanted, wanted.astype(np.int32), wanted.sum(0)), strict=True):
        np.testing.assert_array_equal(*each)


@pytest.mark.parametrize("dtype", [np.int64, np.uint32])
def test_widened_operands_give_a_product_of_their_type(dtype):
    def product(a):
        return a.astype(dtype) @ a.astype(dtype).T

    a, _ = bytes_and_their_sums()
    np.testing.assert_array_equal(gemmc.jit(product).reference(a), product(a), strict=True)


def test_a_kernel_for_a_short_k_refuses_one_that_could_wrap():
    (a, _), function = bytes_and_their_sums(), gemmc.jit(lambda a: (a @ a.T) * 0.5)
    short = function.compile(a[:, :64], target="sm_80")
    assert short.config["atom"].endswith("int8")
    with pytest.raises(gemmc.Error, match="at most 33025"):
        short(a)


def test_a_product_that_stays_i32_wraps_as_numpys_does():
    a, sums = bytes_and_their_sums()
    for function in (lambda a: a @ a.T, lambda a: gemmc.matmul(a, a.T, acc="i32").astype("f64")):
        np.testing.assert_array_equal(gemmc.jit(function).reference(a), sums.astype(np.int32))


def test_long_sums_of_nibbles_gates_and_groups():
    def function(a, words, others, ends):
        gates = (gemmc.unpack(w, "u4").mT for w in (words, others))
        return tuple(gemmc.matmul(a, w, ends=ends).astype("f64") for w in gates)

    a, words = np.full((2, 561_440), 255, np.uint8), pack(np.full((2, 1, 561_440), 15))
    found = gemmc.jit(function).reference(a, words, words >> 4, np.int32([1, 2]))
    assert [each.tolist() for each in found] == [[[255 * 15 * 561_440 / n]] * 2 for n in (1, 2)]


@pytest.mark.thorough
@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_long_sums_in_gates_groups_and_lists(target):
    def gated(a, w, v, ends):
        y, z = (gemmc.matmul(a, each.mT, ends=ends) for each in (w, v))
        return gemmc.pool(y + z, (2, 1)).astype("f64")

    a, sums = bytes_and_their_sums(4)
    w = np.stack([a, a[::-1]])
    found = gemmc.jit(gated, target=target)(a, w, w.copy(), np.int32([1, 4]))
    rows = 2 * np.concatenate([sums[:1], sums[1:, ::-1]])
    np.testing.assert_array_equal(found, rows[::2] + rows[1::2])

    along_k = gemmc.jit(lambda a, ends: gemmc.matmul(a, a.T, ends=ends) * 1.0, target=target)
    np.testing.assert_array_equal(along_k(a, np.int32([0, LONG]))[1], sums.astype(np.float32))

    listed = gemmc.jit(lambda a: (a @ a.T).astype("f64"), target=target)
    np.testing.assert_array_equal(listed.grouped([(a[:, :64].copy(),), (a,)])[1], sums)


@pytest.mark.parametrize(
    "dtype", ["f32", *(pytest.param(t, marks=pytest.mark.thorough) for t in ("i32", "i64"))]
)
def test_gemm_of_a_long_k(dtype):
    a, sums = bytes_and_their_sums()
    assert_equal(gemmc.gemm(a, a.T, out_dtype=dtype), converted(sums, dtype), dtype)
