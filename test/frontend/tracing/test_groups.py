"""Grouped products, as the evaluator computes them."""

from itertools import pairwise

import numpy as np
import pytest
from support.swapping import assert_swap_keeps_results
from support.traced import array, assert_like_numpy, specialization_of

import gemmc

ENDS = np.array([3, 3, 8], np.int32)
# Each row's group. Two rows lie past the last.
GROUP = np.array([0, 0, 0, 2, 2, 2, 2, 2])
X, W = array(10, 32), array(3, 32, 12)


def by_rows(x, w):
    return np.einsum("mk,mkn->mn", x[:8], w[GROUP])


def padded(y):
    return np.concatenate([y, np.zeros((2, *y.shape[1:]))])


def check(function, *args, expected):
    assert_like_numpy(function, *args, expected=expected, tolerance=1e-5)
    assert_swap_keeps_results(function, *args)


@pytest.mark.parametrize("w", [W, array(3, 12, 32).mT], ids=["row-major", "column-major"])
@pytest.mark.parametrize("bias", [array(3, 12), array(12, 3).T, array(3, 1)])
def test_rows_past_the_last_group_are_zero_after_the_epilogue(w, bias):
    def f(x, w, ends, bias, scale):
        factor = gemmc.per_group(scale * 2, ends)
        return gemmc.matmul(x, w, ends=ends) * factor + gemmc.per_group(bias, ends) + 1

    def expected(x, w, ends, bias, scale):
        return padded(by_rows(x, w) * 2 * scale[GROUP, None] + bias[GROUP] + 1)

    check(f, X, w, ENDS, bias, array(3), expected=expected)


def test_rows_past_the_last_group_count_in_no_reduction():
    def statistics(y):
        return y.mean(0), y.min(0), y.mean(), y.sum(1), y - y.mean(0)

    def expected(x, w, ends):
        *reduced, rows, centred = statistics(by_rows(x, w) + 100)
        return *reduced, padded(rows), padded(centred.astype(np.float32))

    def f(x, w, ends):
        return statistics(gemmc.matmul(x, w, ends=ends) + 100)

    assert_like_numpy(f, X, W, ENDS, expected=expected, tolerance=1e-4)
    assert_swap_keeps_results(f, X, W, ENDS)


def _first(count, rows, length):
    return np.concatenate([rows[:count], np.zeros((length - count, *rows.shape[1:]))])


# Five rows lie in groups, so the third pair is half past the end. Each entry has the epilogue, and
# what it gives for those rows.
WINDOWS = {
    "even": (lambda y: y[0::2] + 1, lambda y: _first(3, y[0::2] + 1, 4)),
    "odd": (lambda y: y[1::2] + 1, lambda y: _first(2, y[1::2] + 1, 4)),
    "both": (lambda y: y[0::2] - y[1::2], lambda y: _first(3, y[0::2], 4) - _first(2, y[1::2], 4)),
    "step of a step": (lambda y: y[1::2][1::2] + 1, lambda y: _first(1, y[3::4] + 1, 2)),
    "transposed": (lambda y: y.T[:, 1::2] + 1, lambda y: _first(2, y[1::2] + 1, 4).T),
    "least of a slice": (lambda y: y[1::2].min(0), lambda y: y[1::2].min(0)),
    "mean of a slice": (lambda y: y[1::2].mean(0), lambda y: y[1::2].mean(0)),
    "least of a window": (
        lambda y: gemmc.pool(y, (2, 1), "min"),
        lambda y: _first(3, np.minimum.reduceat(y, [0, 2, 4]), 4),
    ),
    "mean of a window": (
        lambda y: gemmc.pool(y, (4, 1), "mean"),
        lambda y: np.stack([y[:4].mean(0), y[4]]),
    ),
    "mean of a slice's window": (
        lambda y: gemmc.pool(y[1::2], (4, 1), "mean"),
        lambda y: y[1::2].mean(0, keepdims=True),
    ),
    "scales": (
        lambda y: gemmc.quantize(y, "i8", (2, None), max=1)[1],
        lambda y: _first(3, np.maximum.reduceat(y.max(1, keepdims=True), [0, 2, 4]), 4),
    ),
    "second half": (lambda y: gemmc.split(y, 2, 0)[1] + 1, lambda y: _first(1, y[4:] + 1, 4)),
    "halves": (
        lambda y: gemmc.split(y, 2, 0)[0] - gemmc.split(y, 2, 0)[1],
        lambda y: y[:4] - _first(1, y[4:], 4),
    ),
}


@pytest.mark.parametrize("name", WINDOWS)
def test_a_window_that_is_partly_past_the_last_group(name):
    epilogue, of_rows = WINDOWS[name]
    check(
        lambda x, w, ends: epilogue(gemmc.matmul(x, w, ends=ends) + 100),
        *(X[:8], W, np.array([3, 3, 5], np.int32)),
        expected=lambda x, w, ends: of_rows(by_rows(x, w)[:5] + 100),
    )


def test_gates_take_a_bias_of_each_group():
    def f(x, w, ends, before, after):
        gate, up = gemmc.split(gemmc.matmul(x, w, ends=ends) + gemmc.per_group(before, ends), 2)
        return gate * up + gemmc.per_group(after, ends)

    def expected(x, w, ends, before, after):
        gate, up = np.split(by_rows(x, w) + before[GROUP], 2, axis=1)
        return padded(gate * up + after[GROUP])

    check(f, X, W, ENDS, array(3, 12), array(3, 6), expected=expected)
    check(
        lambda x, a, b, ends: gemmc.matmul(x, a, ends=ends) * gemmc.matmul(x, b, ends=ends),
        *(X, W, array(3, 32, 12, seed=1), ENDS),
        expected=lambda x, a, b, ends: padded(by_rows(x, a) * by_rows(x, b)),
    )


@pytest.mark.parametrize("scales", [array(3, 2, 3), array(2, 3)], ids=["own", "shared"])
def test_scales_of_a_grouped_weight(scales):
    def expected(x, w, s, ends):
        return padded(by_rows(x, w * s.repeat(16, -2).repeat(4, -1)))

    check(
        lambda x, w, s, ends: gemmc.matmul(x, gemmc.scale(w, s, (16, 4)), ends=ends),
        *(X, W, scales, ENDS),
        expected=expected,
    )


def test_stacked_experts_of_a_checkpoint():
    blocks = np.random.default_rng(0).integers(0, 256, (3, 12, 1, 16), np.uint8)
    w = gemmc.load_weight("mxfp4", blocks=blocks, scales=np.full((3, 12, 1), 128, np.uint8))
    every = gemmc.jit(lambda x, w: x @ w.mT).reference(X, w)
    found = gemmc.jit(lambda x, w, e: gemmc.matmul(x, w.mT, ends=e)).reference(X, w, ENDS)
    np.testing.assert_array_equal(found, padded(every[GROUP, np.arange(8)]))


def test_groups_along_k():
    def expected(x, dy, ends, bias):
        grads = [x[a:b].T @ dy[a:b] for a, b in pairwise([0, *ends])]
        return np.stack(grads) + bias, np.sum(grads, 0)

    def f(x, dy, ends, bias):
        grads = gemmc.matmul(x.T, dy, ends=ends)
        return grads + bias, grads.sum(0)

    check(f, X, array(10, 12), ENDS, array(3, 1, 12), expected=expected)


@pytest.mark.parametrize(
    ("ends", "clamped"),
    [([5, 2, 7], [5, 5, 7]), ([-4, 99, 3], [0, 10, 10]), ([-1, -1, -1], [0, 0, 0])],
)
@pytest.mark.parametrize("operands", [(X, W), (X.T, array(10, 12))], ids=["rows", "k"])
def test_ends_are_clamped(ends, clamped, operands):
    f = gemmc.jit(lambda a, b, ends: gemmc.matmul(a, b, ends=ends) + 1)
    found, wanted = (f.reference(*operands, np.array(each, np.int32)) for each in (ends, clamped))
    np.testing.assert_array_equal(found, wanted)


def test_no_rows_or_no_groups():
    f = gemmc.jit(lambda x, w, ends: gemmc.matmul(x, w, ends=ends) + 1)
    assert f.reference(X[:0], W, ENDS).shape == (0, 12)
    np.testing.assert_array_equal(f.reference(X, W[:0], ENDS[:0]), np.zeros((10, 12)))


def test_the_groups_are_the_batch():
    found = specialization_of(lambda x, w, e: gemmc.matmul(x, w, ends=e), X, W, ENDS)
    shapes = [parameter.shape for parameter in found.binding.signature.arguments]
    assert shapes == [("m", "k"), ("g", "k", "n"), ("g",)]
    assert (found.sizes.batch, found.sizes.m) == (3, 10)


def grouped(x, w, e):
    return gemmc.matmul(x, w, ends=e)


@pytest.mark.parametrize(
    ("function", "args", "message"),
    [
        (grouped, (X, W, ENDS[:2]), r"shape \(3, 32, 12\), but there are 2 ends"),
        (grouped, (X, W, ENDS.astype(np.int16)), "vector of i32 or i64, found i16"),
        (grouped, (W.mT, W, ENDS), "found ranks 3 and 3"),
        (lambda x, w, e: grouped(x, w, e + 1), (X, W, ENDS), "must be an argument"),
        (lambda c, *a: grouped(*a) + c, (array(3, 1, 12), X, W, ENDS), "use gemmc.per_group"),
        (lambda x, w, e: x @ w + gemmc.per_group(e, e), (X, W[0], ENDS), "grouped by the same"),
        (
            lambda v, x, w, e: grouped(x, w, e) + gemmc.per_group(v, e),
            (array(4), X, W, ENDS),
            "an entry for each group",
        ),
    ],
)
def test_errors(function, args, message):
    with pytest.raises(gemmc.Error, match=message):
        gemmc.jit(function).reference(*args)


def test_an_expert_layers_kernel_writes_into_out():
    @gemmc.jit
    def f(x, w, bias, ends):
        gate, up = gemmc.split(gemmc.matmul(x, w, ends=ends) + gemmc.per_group(bias, ends), 2)
        return gate * up, (gate * up).max(1)

    args = X, W, array(3, 12), ENDS
    out = np.full((6, 10), np.nan, np.float32).T, np.full(10, np.nan, np.float32)
    f(*args, out=out)
    for found, wanted in zip(out, f.reference(*args), strict=True):
        np.testing.assert_array_equal(found, wanted)
