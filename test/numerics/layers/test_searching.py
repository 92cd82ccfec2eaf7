"""Reductions that take one pass, though NumPy's take two."""

import numpy as np
import pytest
from support.traced import array, assert_like_numpy, mlir_of, widened

import gemmc


def logsumexp(y, axis):
    return np.logaddexp.reduce(y, axis)


def loss(x, w, c, labels):
    y = x @ w.T + c
    chosen = gemmc.take_along_axis(y, labels)
    return y.argmax(-1), y.argmin(dim=-1), gemmc.logsumexp(y, -1, keepdims=True), chosen


@pytest.mark.parametrize("target", ["sm_90a", "sm_80"])
def test_the_product_is_computed_once(target):
    x, w, c = array(8, 16), array(300, 16), np.zeros((8, 300), np.float32)
    x[0], x[5] = 0, 0
    c[1, [170, 40]], c[2], c[3, [7, 290]], c[4], c[5, :9] = np.nan, -np.inf, np.inf, 3e4, -0.0
    c[6, :-1], labels = -np.inf, np.array([[0], [1], [2], [3], [299], [300], [-1], [77]])
    f, y = gemmc.jit(loss, target=target), widened(x) @ widened(w).T + c
    taken = np.take_along_axis(y, labels % 300, -1)
    taken[5:7] = 0
    for run in (f, f.reference):
        best, worst, total, chosen = run(x, w, c, labels)
        np.testing.assert_array_equal(best, y.argmax(-1), strict=True)
        np.testing.assert_array_equal(worst, y.argmin(-1), strict=True)
        with np.errstate(invalid="ignore"):
            np.testing.assert_allclose(total[:, 0], logsumexp(y, -1), rtol=1e-6)
        np.testing.assert_array_equal(chosen, taken)
    assert len(f.compile(x, w, c, labels).program.variants[0].launches) == 2


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.float64, np.bool_])
def test_positions_of_every_type(dtype):
    def positions(x, w):
        y = ((x @ w) % 5 * 2**29 - 2**30 * (dtype != np.uint32)).astype(dtype)
        return y.argmax(0), y.argmin(0)

    assert_like_numpy(positions, array(20, 8), array(8, 6))


def test_logsumexp_by_hand_takes_one_pass_too():
    def by_hand(library):
        def function(x, w):
            top = (y := x @ w).max(0)
            return library.log(library.exp(y - top[None]).sum(0)) + top

        return function

    x, w = array(20, 8), array(8, 6)
    assert_like_numpy(by_hand(gemmc), x, w, expected=by_hand(np))
    assert "math.exp" not in mlir_of(by_hand(gemmc), x, w)


def test_a_log_softmax_by_hand_is_exact_on_a_masked_row():
    def log_softmax(x, w, mask):
        shifted = (y := x @ w + mask) - y.max(-1, keepdims=True)
        return shifted - gemmc.log(gemmc.exp(shifted).sum(-1, keepdims=True))

    mask = np.full((4, 1), -1e30, np.float32)
    found = gemmc.jit(log_softmax).reference(array(4, 8), array(8, 6), mask)
    np.testing.assert_allclose(found, -np.log(6), rtol=1e-6)


@pytest.mark.parametrize("other", [3, 99])
def test_an_argmax_by_hand_too(other):
    def by_hand(x, w):
        y = gemmc.log(x @ w + 4)
        return gemmc.where(y == y.max(-1, keepdims=True), gemmc.iota(y, -1), other).min(-1)

    def expected(x, w):
        y = np.log(x @ w + 4)
        return np.where(y == y.max(-1, keepdims=True), np.arange(6), other).min(-1)

    assert_like_numpy(by_hand, array(20, 8), array(8, 6), expected=expected)
    assert "arith.bitcast" in mlir_of(by_hand, array(20, 8), array(8, 6))


@pytest.mark.thorough
def test_logsumexp_in_f64_with_sines():
    x, w = array(20, 8, dtype=np.float64), array(8, 6, dtype=np.float64)
    f = gemmc.jit(lambda x, w: gemmc.logsumexp(gemmc.sin(x @ w) + gemmc.cos(x @ w)), target="sm_80")
    np.testing.assert_allclose(f(x, w), logsumexp(np.sin(x @ w) + np.cos(x @ w), None), rtol=1e-14)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda y, at: y.argmax(), r"\.argmax of a value of rank 2 needs an axis"),
        (lambda y, at: gemmc.take_along_axis(y, y), "indices that are integers of rank 2"),
        (lambda y, at: gemmc.take_along_axis(y, at), r"shape \(8, 8\); give axis 1 extent 1"),
    ],
)
def test_what_is_refused(function, message):
    with pytest.raises(gemmc.Error, match=message):
        gemmc.jit(lambda x, at: function(x @ x, at))(array(8, 8), array(8, 8, dtype=np.int32))


def test_more_partials_than_a_thread_loads_at_once():
    """There are 161 tiles, which is one large batch and two small ones."""
    x, w = array(3, 16), array(161 * 8 - 3, 16)
    f = gemmc.jit(lambda x, w: gemmc.logsumexp(x @ w.T, -1), config={"tile": (64, 8, 16)})
    np.testing.assert_allclose(f(x, w), logsumexp(widened(x) @ widened(w).T, -1), rtol=1e-5)
