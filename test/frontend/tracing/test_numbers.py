"""Wide and unsigned integers, and Python's own numbers, against NumPy."""

import re

import numpy as np
import pytest
from support.kernels.c_programs import compile_c
from support.traced import array, mlir_of

import gemmc
from gemmc.runtime.c_header import c_header

# Every element of their product is 16.
A, B = np.ones((8, 16), np.int8), np.ones((16, 8), np.int8)
Y = np.full((8, 8), 16, np.int32)


def of_product(function):
    return lambda x, w, *rest: function(x @ w, *rest)


def assert_same(found, wanted):
    for one, other in zip(found, wanted, strict=True):
        np.testing.assert_array_equal(one, other, strict=True)


def assert_both_give(wanted, function, *args):
    jitted = gemmc.jit(of_product(function))
    assert_same(jitted.reference(*args), wanted)
    assert_same(jitted(*args), wanted)


def test_u32():
    def function(y, u, scalar):
        own = y.astype(np.uint32)
        mixed = (y + u).astype(np.uint32), y + scalar, y - 17 < u
        return *mixed, own - u, u // own, u > own, (u + own) >> 1, ~own, (own + u).max(0)

    rest = np.full(8, 3_000_000_000, np.uint32), np.uint32(3_000_000_000)
    assert function(Y, *rest)[0][0, 0] == 3_000_000_016
    assert_both_give(function(Y, *rest), function, A, B, *rest)


def test_i64_arrays_and_numbers():
    def function(y, labels, big, typed):
        wide = y.astype(np.int64)
        ranges = y < big, y >= big, y != big, y > -big, y == 2**32 + 16
        return *ranges, y + labels, wide * big, y * typed, (labels - y).min(1), labels // wide

    rest = np.arange(8) + 2**62 + 1, 2**32 + 16, np.int64(2**30)
    assert_both_give(function(Y, *rest), function, A, B, *rest)


def test_i64_ends_and_values_for_each_group():
    def function(x, w, ends, offsets):
        return gemmc.matmul(x, w, ends=ends) + gemmc.per_group(offsets, ends)

    ends, offsets = np.array([-(2**32) + 4, 3, 2**32 + 5]), np.array([1, 2**40, -(2**41)])
    wanted = Y + np.repeat(offsets, [0, 3, 5])[:, None]
    f, args = gemmc.jit(function), (A, np.stack([B] * 3), ends, offsets)
    assert_same([f(*args), f.reference(*args)], [wanted] * 2)


def test_integers_that_are_made_from_python_floats_stay_exact():
    f = gemmc.jit(of_product(lambda y, a, n: (y + round(a), y + (a > 0) * n * n)))
    found = f.reference(A, B, 2**24 + 0.75, 2**16 + 1)
    assert [each[0, 0] for each in found] == [2**24 + 17, (2**16 + 1) ** 2 + 16]


def test_a_c_header_takes_i64_and_holds_the_guard(tmp_path):
    f = gemmc.jit(of_product(lambda y, m, n: y + (m**n >> n ^ m // n)))
    header = c_header(f.compile(A, B, 2, 3))
    assert re.search(r"int64_t arg2\w*, int64_t arg3", header)
    assert "a Python integer fits in i32" in header
    (tmp_path / "wide.c").write_text(header)
    compile_c(tmp_path, "-fsyntax-only", "wide.c")


def test_python_numbers_among_themselves():
    def function(y, m, n, d):
        double = y.astype(np.float64)
        single = y.astype(np.float32) * (1 / (m * n)), y + m * n // 2**20, y < m * n
        return *single, double * (1 / d), double / (m * n), double * 2**-d, double * m**4

    assert_both_give(function(Y, 65536, 50000, 3), function, A, B, 65536, 50000, 3)


def test_a_float_that_no_array_made_narrow_keeps_its_digits_beside_f64():
    def function(y, where):
        double = y.astype(np.float64)
        return (
            double * (y / 3),
            double * where(double, 0.1, 0.2),
            double - (y / 3).astype("float32"),
        )

    found = gemmc.jit(of_product(function)).reference(A, B, gemmc.where)
    assert_same(found, function(Y, np.where))


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_sums_of_integers_do_not_wrap(target):
    def function(y):
        y = y * 2**16
        return y.sum(), y.sum(0), y.sum(1), (y > 0).sum(1), y.mean(0).astype(np.float32)

    a, b = np.full((128, 16), 127, np.int8), np.full((16, 128), 8, np.int8)
    wanted = function(a.astype(np.int32) @ b)
    assert wanted[1][0] > 2**31
    jitted = gemmc.jit(of_product(function), target=target)
    assert_same(jitted(a, b), wanted)
    assert_same(jitted.reference(a, b), wanted)
    assert gemmc.jit(of_product(lambda y: gemmc.pool(y, (2, 2)))).reference(a, b).dtype == np.int32


@pytest.mark.parametrize("beta", [1, -1, 3])
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_gemm_with_an_i64_addend_is_exact_and_saturates(beta, dtype):
    c = np.array([2**63 - 1, 2**63 - 16, 2**63 - 18, -(2**63), 17 - 2**63, 2**61 + 1, -5, 0])
    limits = np.iinfo(dtype)
    wanted = [min(max(16 + beta * x, limits.min), limits.max) for x in c.tolist()]
    assert gemmc.gemm(A, B, c, beta=beta, out_dtype=dtype)[0].tolist() == wanted


def test_a_product_beyond_i32_compares_and_shifts_by_its_value():
    def function(y, big, near, far):
        constants = y > 3_000_000_000, y == 2_152_327_500, -y >= -(2**32), y < 2**70
        return *constants, y > big, big != y, (y >> near) > 0, (y >> far) > 0, (-y >> 32) == -1

    a, b = np.full((1, 33_100), 255, np.uint8), np.full((33_100, 2), 255, np.uint8)
    rest = 3_000_000_000, 31, 33
    found = gemmc.jit(of_product(function)).reference(a, b, *rest)
    assert_same(found, function(a.astype(np.int64) @ b, *rest))


@pytest.mark.parametrize("number", [np.uint32(2**31), np.int64(2**40)])
def test_numpys_wide_integers_serve_as_a_scale_and_a_zero_point(number):
    f = gemmc.jit(lambda x, w, s, z: x @ gemmc.scale(w, s, (None, None), z))
    found = f.reference(A.astype(np.float16), 0 * B, number, number)
    np.testing.assert_array_equal(found, Y * -(float(number) ** 2))


@pytest.mark.parametrize(
    ("m", "n"), [(72, 88), pytest.param(3000, 4100, marks=pytest.mark.gpu)], ids=["small", "waves"]
)
def test_whole_tiles_of_i64(m, n):
    def function(y, residual, factor):
        wide = y * factor + residual
        return wide, wide.sum(0), wide.max(1), y.sum()

    random = np.random.default_rng(0)
    a, b = (random.integers(-128, 128, shape, np.int8) for shape in [(m, 64), (64, n)])
    rest = random.integers(-(2**50), 2**50, (m, n)), np.int64(2**30 + 1)
    y = (a.astype(np.float64) @ b.astype(np.float64)).astype(np.int32)
    assert_same(gemmc.jit(of_product(function))(a, b, *rest), function(y, *rest))


@pytest.mark.parametrize(
    ("function", "numbers", "message"),
    [
        (lambda y: y * 1e40, (), "beyond f32's largest"),
        (lambda y, a: y * a, (1e40,), "beyond f32's largest"),
        (lambda y: y + 2**31, (), "outside i32's range"),
        (lambda y: y.astype("u32") + -1, (), "outside u32's range"),
        (lambda y: y.astype("i64") + 2**63, (), "outside i64's range"),
        (lambda y, n: y + n, (2**31,), "outside i32's range"),
        (lambda y, n: (y + n) / n, (2**31,), "fits in i32.* = 2147483648"),
        (lambda y, m, n: y // (m * n), (65536, 50000), "fits in i32.* = 65536, .* = 50000"),
        (lambda y, n: y + (1 << n | 1), (31,), "fits in i32"),
        (lambda y, n: y / (n * n * n), (2**21,), "fits in i64"),
        (lambda y, n: y + 2**n, (-1,), "is not negative"),
        (lambda y, n: y**n, (-1,), "is not negative"),
        (lambda y, n: y + 3**n, (1000,), "fits in i64"),
    ],
)
def test_numbers_out_of_range_are_refused(function, numbers, message):
    with pytest.raises(gemmc.Error, match=message):
        gemmc.jit(of_product(function)).reference(A, B, *numbers)


def test_every_way_to_call_checks_python_integers(tmp_path):
    f = gemmc.jit(lambda x, w, unused, m, n: x @ w + m * n)
    f.compile(A, B, None, 1, 1).save(tmp_path / "f.gemm")
    for call in (
        lambda m, n: f(A, B, None, m, n),
        lambda m, n: f.grouped([(A, B, None, 1, 1), (A, B, None, m, n)])[1],
        lambda m, n: gemmc.runtime.load(tmp_path / "f.gemm")(A, B, m, n),
    ):
        np.testing.assert_array_equal(call(-65536, 32768), Y - 2**30 - 2**30)
        with pytest.raises(gemmc.Error, match=r"fits in i32.*m = 65536, n = 32768"):
            call(65536, 32768)


def test_the_largest_f32_may_be_written_as_it_prints():
    f = gemmc.jit(of_product(lambda y, a: gemmc.where(y > 0, y * 0 + a, -3.4028235e38)))
    assert f.reference(A, B, 3.4028235e38)[0, 0] == np.finfo(np.float32).max


def test_zero_keeps_its_sign_through_floor_division_and_remainder():
    def function(y):
        y = y.astype(np.float32)
        return 1 / (y % -2), 1 / (-y % 2), 1 / (-0.0 // y), 1 / (-1 // -y)

    with np.errstate(divide="ignore"):
        assert_both_give(function(Y), function, A, B)


def test_no_element_is_64_bits_wide_without_need():
    def function(y, alpha, m, n):
        masked = gemmc.where(gemmc.iota(y, 1) < n, y + m * n, 0)
        return masked, y * alpha / (m * n) * (1 - alpha)

    assert not re.search(r"x[if]64>", mlir_of(of_product(function), A, B, 0.5, 2, 3))
    text = mlir_of(of_product(lambda y, alpha, n: (y + n) * alpha), A, B, 0.5, 3)
    assert "%arg2: f32, %arg3: i32" in text


def test_reductions_take_the_spellings_of_pytorch():
    torch = pytest.importorskip("torch")

    def function(y):
        return y.sum(dim=1, keepdim=True), y.mean(dim=[0]), y.amax(1, True), y.amin(dim=(0, 1))

    x, w = (torch.from_numpy(array(*shape, dtype=np.float32)) for shape in [(8, 16), (16, 4)])
    torch.testing.assert_close(gemmc.jit(of_product(function)).reference(x, w), function(x @ w))


def test_the_types_of_jax_name_types():
    jnp = pytest.importorskip("jax.numpy")

    def function(x, w, dtype):
        y = gemmc.matmul(x, w, acc=jnp.int32)
        return y.astype(dtype), y.astype(jnp.bool_), gemmc.quantize(y, jnp.float8_e4m3fn)[0]

    found = gemmc.jit(function).reference(A, B, jnp.bfloat16)
    assert [each.dtype for each in found] == [jnp.bfloat16, jnp.bool_, jnp.float8_e4m3fn]
