"""Operators, functions, promotion and casts, through `.reference` against plain NumPy."""

import math
import operator

import ml_dtypes
import numpy as np
import pytest
from support.traced import array, assert_like_numpy, mlir_of

import gemmc

X, W = array(5, 8), array(8, 7)
FLOATS = array(5, 7, dtype=np.float32)
INTEGERS = array(5, 7, dtype=np.int32)
erf = np.vectorize(math.erf)


def of_product(function):
    return lambda x, w, *rest: function(x @ w, *rest)


ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod"]
COMPARISONS = ["lt", "le", "gt", "ge", "eq", "ne"]


@pytest.mark.parametrize("name", ARITHMETIC + COMPARISONS)
def test_float_operators(name):
    op = getattr(operator, name)
    both_ways = of_product(lambda y, v: (op(y, v), op(v, y), op(y, -0.75), op(np.float32(3), y)))
    assert_like_numpy(both_ways, X, W, FLOATS)


@pytest.mark.parametrize(
    "name", ARITHMETIC + COMPARISONS + ["and_", "or_", "xor", "lshift", "rshift"]
)
def test_integer_operators(name):
    op = getattr(operator, name)

    def function(y, v):
        y = y.astype(np.int32)
        return op(y, v), op(v, y), op(y, 3), op(-7, y), op(y, 40)

    assert_like_numpy(of_product(function), X, W, INTEGERS)


def test_unary_operators():
    def function(y):
        whole = y.astype(np.int32)
        return (
            -y,
            +y,
            abs(y),
            -whole,
            abs(whole),
            ~whole,
            ~(y > 0),
            (y > 0) ^ (y > 1) | True & (y < 0),
        )

    assert_like_numpy(of_product(function), X, W)


def test_powers():
    def function(y, v):
        whole = y.astype(np.int32)
        return y**2, y**5, y**-1, y**0, abs(y) ** 0.5, abs(y) ** v, 2**y, whole**3, whole**0

    assert_like_numpy(of_product(function), X, W, FLOATS)


def test_floor_division_is_exact_where_the_quotient_rounds_up():
    ones = np.ones((1, 1), np.float16)
    f = gemmc.jit(lambda x, w, d: (x @ w) // d)
    assert f.reference(ones, ones, 0.1).item() == np.float32(1) // np.float32(0.1) == 9


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (gemmc.abs, np.abs),
        (gemmc.round, np.rint),
        (round, np.rint),
        (gemmc.relu, lambda y: np.maximum(y, 0)),
        (gemmc.gelu, lambda y: y * (1 + erf(y / 2**0.5)) / 2),
        (
            lambda y: gemmc.gelu(y, approximate="tanh"),
            lambda y: y * (1 + np.tanh((2 / np.pi) ** 0.5 * (y + 0.044715 * y**3))) / 2,
        ),
        (gemmc.silu, lambda y: y / (1 + np.exp(-y))),
        (gemmc.sigmoid, lambda y: 1 / (1 + np.exp(-y))),
        (gemmc.tanh, np.tanh),
        (gemmc.erf, erf),
        (gemmc.exp, np.exp),
        (gemmc.log, np.log),
        (gemmc.sqrt, np.sqrt),
        (gemmc.rsqrt, lambda y: y**-0.5),
        (lambda y: y / gemmc.sqrt(2), lambda y: y / 2**0.5),
        (lambda y: gemmc.minimum(1, y), lambda y: np.minimum(1, y)),
        (lambda y: gemmc.clip(y, -1, 2), lambda y: np.clip(y, -1, 2)),
        (lambda y: gemmc.clip(y, None, 2), lambda y: np.clip(y, None, 2)),
        (lambda y: gemmc.where(y > 0, y, -math.inf), lambda y: np.where(y > 0, y, -np.inf)),
        (lambda y: gemmc.where(y, 1, 2), lambda y: np.where(y, 1, 2)),
    ],
)
def test_functions(function, expected):
    assert_like_numpy(of_product(function), X, W, expected=of_product(expected), tolerance=3e-6)


def test_nan_passes_through_relu_maximum_minimum_and_clip():
    def function(y):
        return gemmc.relu(y), gemmc.maximum(0, y), gemmc.minimum(y, 0), gemmc.clip(y, 0, 1)

    results = gemmc.jit(of_product(function)).reference(np.full_like(X, np.nan), W)
    assert np.isnan(results).all()


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (lambda y, v: y, np.float32),
        (lambda y, v: y.astype("bf16"), ml_dtypes.bfloat16),
        (lambda y, v: y.astype("bf16") + 1, np.float32),
        (lambda y, v: y.astype("bf16").astype(np.float16), np.float16),
        (lambda y, v: gemmc.relu(y.astype("f16")), np.float32),
        (lambda y, v: y.astype("f64") * 2, np.float64),
        (lambda y, v: y.astype("i8") + v, np.int32),
        (lambda y, v: y.astype("i8") / v, np.float32),
        (lambda y, v: y.astype("i8") * 0.5, np.float32),
        (lambda y, v: y.astype(v.dtype), np.uint8),
        (lambda y, v: y > v, np.bool_),
        (lambda y, v: (y > 0) + (y > 1), np.int32),
        (lambda y, v: gemmc.where(y > 0, y > 1, False), np.bool_),
    ],
)
def test_result_types(function, dtype):
    assert gemmc.jit(of_product(function)).reference(X, W, np.ones(7, np.uint8)).dtype == dtype


def test_a_cast_in_the_middle_takes_effect():
    assert_like_numpy(
        of_product(lambda y: (y / 3).astype(ml_dtypes.bfloat16).astype(np.float32)), X, W
    )


def test_casts_to_integers_truncate_and_saturate():
    assert_like_numpy(
        of_product(lambda y: ((y * 50).astype("i8"), (y * 50).astype("u8"), y.astype(bool))),
        X,
        W,
        expected=of_product(
            lambda y: (np.trunc(y * 50).clip(-128, 127), np.trunc(y * 50).clip(0, 255), y != 0)
        ),
    )


@pytest.mark.parametrize(
    "dtype", [bool, np.int8, np.uint8, np.int16, ml_dtypes.bfloat16, np.float64]
)
def test_auxiliary_types(dtype):
    assert_like_numpy(lambda x, w, v: x @ w * v, X, W, array(7, dtype=dtype))


def test_a_number_keeps_its_digits_beside_f64():
    f = gemmc.jit(lambda x, w, scale: ((x @ w).astype("f64") * scale * 0.3, x @ w * scale))
    double, single = f.reference(X, W, 0.1)
    product = X.astype(np.float64) @ W.astype(np.float64)
    np.testing.assert_array_equal(double, product * 0.1 * 0.3)
    np.testing.assert_array_equal(single, product.astype(np.float32) * np.float32(0.1))


def test_activations_are_written_for_the_approximate_instructions():
    text = mlir_of(of_product(lambda y: gemmc.gelu(y, "tanh")), X, W)
    assert text.count("fastmath<arcp,contract,afn>") == 2
    assert text.count("arith.mulf") + text.count("arith.addf") == text.count("<contract>") == 5
    assert "math.exp2" in text
