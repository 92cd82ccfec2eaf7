"""Large f32 products, which run as products of bf16 terms."""

import numpy as np
import pytest
from support.guarded import Guarded, by_device, to_numpy
from support.traced import array, specialization_of, widened

import gemmc
from gemmc.frontend.specialize import savings
from gemmc.frontend.specialize.sequence import KernelSequence


def linear(x, w):
    return x @ w.T


def takes_terms(function, *arrays):
    form = specialization_of(function, *arrays)
    nodes = form.graph.nodes if isinstance(form, KernelSequence) else ()
    return any(node.options.precision == "promoted" for node in nodes)


def empty(*shape):
    return np.empty(shape, np.float32)


def through_terms(function, *values, target="sm_90a"):
    assert takes_terms(function, *(np.float32(x) for x in values))
    with Guarded() as arrays:
        found = gemmc.jit(function, target=target)(*(arrays.input(x, "f32") for x in values))
        return to_numpy(found)


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(savings, "_LEAST_WORK", 1)
    monkeypatch.setattr(savings, "_TERMS_COST", 0)


def test_only_large_products_that_reuse_both_operands_take_terms():
    square = empty(1024, 1024)
    assert takes_terms(linear, square, square)
    assert not takes_terms(linear, empty(512, 512), empty(512, 512))
    assert not takes_terms(linear, empty(128, 4096), empty(8192, 4096))
    assert not takes_terms(linear, empty(32768, 4096), empty(1024, 4096))
    assert not takes_terms(linear, square, square.astype(np.float16))
    assert not takes_terms(lambda x: gemmc.matmul(x, x, precision="tf32"), square)
    assert not takes_terms(lambda x, e: gemmc.matmul(x, x, ends=e), square, np.int32([9, 1024]))


@pytest.mark.parametrize("signs", [np.positive, np.abs])
def test_terms_are_as_accurate_as_a_sum_in_f32(signs, at_any_size):
    random = np.random.default_rng(0)
    a, b = (signs(random.standard_normal((m, by_device(256, 4096)), np.float32)) for m in (48, 32))
    wanted = np.float64(a) @ np.float64(b).T
    in_order = np.cumsum(a[:, None, :] * b, axis=-1, dtype=np.float32)[..., -1]
    error, peer = (np.linalg.norm(x - wanted) for x in (through_terms(linear, a, b), in_order))
    assert error <= peer


def test_terms_keep_every_bit_and_every_special_value(at_any_size):
    largest = np.finfo(np.float32).max
    values = [np.inf, -np.inf, np.nan, 0, 1, -0.5, 1 + 2.0**-23, 2 - 2.0**-23, 2.0**-100]
    a, b = np.zeros((len(values) + 2, 8)), np.zeros((len(values) - 1, 8))
    a[:, 3], b[:, 3] = [*values, largest, -largest], values[:-1]
    b[-2:, 3] /= 4
    with np.errstate(invalid="ignore"):
        wanted = (a[:, None, :] * b).sum(-1)
    found = through_terms(linear, a, b)
    np.testing.assert_allclose(found, wanted, rtol=2.0**-22)
    np.testing.assert_array_equal(found[:, 4], wanted[:, 4])


def chained(x, w, v):
    return gemmc.relu(x @ w.T) @ v


def gated(x, w, v):
    return (x @ w) * (x @ v)


@pytest.mark.parametrize(
    ("target", "function", "shapes"),
    [
        ("sm_80", lambda x, w: x.mT @ w, [(2, 13, 9), (2, 13, 5)]),
        pytest.param("sm_90a", chained, [(9, 8), (16, 8), (16, 3)], marks=pytest.mark.thorough),
        pytest.param("sm_90a", gated, [(2, 3, 8), (8, 9), (8, 9)], marks=pytest.mark.thorough),
        pytest.param("sm_100a", linear, [(9, 16), (24, 16)], marks=pytest.mark.thorough),
    ],
)
def test_terms_in_other_forms_of_product(target, function, shapes, at_any_size):
    values = [widened(array(*shape)) for shape in shapes]
    wanted = gemmc.jit(function).reference(*values)
    np.testing.assert_array_equal(through_terms(function, *values, target=target), wanted)


@pytest.mark.thorough
def test_terms_over_groups_of_rows_and_in_place(at_any_size):
    def function(x, w, ends, c):
        return gemmc.matmul(x, w, ends=ends) + c

    x, w, c = (array(*shape, dtype=np.float32) for shape in ((9, 8), (2, 8, 16), (9, 16)))
    wanted = np.concatenate([x[:4] @ w[0], x[4:] @ w[1]]) + c
    assert takes_terms(function, x, w, np.int32([4, 9]), c)
    np.testing.assert_array_equal(gemmc.jit(function)(x, w, np.int32([4, 9]), c, out=c), wanted)
