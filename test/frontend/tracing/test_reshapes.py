"""Windows, gates, reductions and quantised outputs, as the evaluator computes them."""

import types

import ml_dtypes
import numpy as np
import pytest
from support.swapping import assert_swap_keeps_results
from support.traced import array, assert_like_numpy, specialization_of

import gemmc


def pool(x, window, kind="sum"):
    *leading, rows, columns = x.shape
    windows = x.reshape(*leading, rows // window[0], window[0], columns // window[1], window[1])
    return getattr(windows, kind)(axis=(-3, -1))


def iota(x, axis):
    return np.indices(x.shape)[axis]


NUMPY = types.SimpleNamespace(
    pool=pool, iota=iota, split=lambda x, n, axis=-1: np.split(x, n, axis), exp=np.exp
)


def check(epilogue, x, w, *more):
    """`epilogue` takes gemmc or NumPy, the product, and the other arguments."""

    def traced(x, w, *more):
        return epilogue(gemmc, x @ w, *more)

    def expected(x, w, *more):
        return epilogue(NUMPY, x.astype(float) @ w, *more)

    assert_like_numpy(traced, x, w, *more, expected=expected, tolerance=1e-5)
    assert_swap_keeps_results(traced, x, w, *more)


def softmax(g, y):
    e = g.exp(y - y.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def gated(g, y, bias):
    gate, up = g.split(y + bias, 2)
    return gate * up + g.iota(up, -1), y


def gated_and_normed(g, y):
    a, b, c = g.split(y, 3)
    z = a * b - c
    return z - z.mean(-1, keepdims=True), z[..., 1::2].max(-2)


# Each with the shapes of its further arguments, for a product of 8 x 12.
EPILOGUES = {
    "window": (lambda g, y, c: y[..., ::2, 1::2] * y[..., 1::2, ::2] + c, (4, 6)),
    "steps of steps": (lambda g, y: y[..., 1::2, :][..., 1::4, 3::4],),
    "transposed slice": (lambda g, y, v: y.mT[..., 1::4, :] + v, (8,)),
    "pools": (lambda g, y: tuple(g.pool(y, (2, 4), k) for k in ("sum", "mean", "max", "min")),),
    "pool and slice": (lambda g, y, v: g.pool(y, (8, 2), "max") - y[..., 3::8, ::2] * v, (6,)),
    "split": (gated, (12,)),
    "cut arguments": (
        lambda g, y, c, v: g.pool(y, (2, 2)) + g.pool(c * 2, (2, 1), "max")[:, 1::2] * v[::2],
        *((8, 12), (12,)),
    ),
    "split argument": (lambda g, y, v: g.split(y, 2)[0] + g.split(v, 2)[1], (1, 12)),
    "split rows": (lambda g, y, v: g.split(y, 4, axis=-2)[3] + v, (2, 1)),
    "split, then reduce": (gated_and_normed,),
    "rows": (lambda g, y, v: (y, (y * y).mean(-1) + v), (8,)),
    "columns": (lambda g, y, v: y.min(-2, keepdims=True) * v, (12,)),
    "everything": (lambda g, y: (y.sum(), y.mean(keepdims=True), y.max((-1, -2))),),
    "twice": (lambda g, y: y.sum(-1).max(-1),),
    "first axis": (lambda g, y: y - y.mean(0),),
    "softmax": (softmax,),
    "spread by an argument": (lambda g, y, c: c * y.sum(-1, keepdims=True), (8, 12)),
    "outer": (lambda g, y: y.max(-1, keepdims=True) + y[..., ::2].min(-2, keepdims=True),),
    "total, transposed": (lambda g, y: y.mT - y.sum(keepdims=True),),
    "iota": (lambda g, y: g.iota(y[..., ::2], -1).sum(-1) + y.sum(-1),),
    "count": (lambda g, y: (y > 0).sum(-2),),
}


@pytest.mark.parametrize("leading", [(), (3,)], ids=["matrix", "leading axis"])
@pytest.mark.parametrize("name", EPILOGUES)
def test_as_numpy(name, leading):
    epilogue, *shapes = EPILOGUES[name]
    check(epilogue, array(*leading, 8, 16), array(16, 12), *(array(*shape) for shape in shapes))


@pytest.mark.parametrize("axis", [0, 2, 3, (0, 1), (0, 3), (1, 2), (0, 1, 2), None])
@pytest.mark.parametrize("keepdims", [False, True])
def test_leading_axes_fold_around_a_reduction(axis, keepdims):
    check(lambda g, y: y.mean(axis, keepdims=keepdims), array(2, 3, 4, 8), array(8, 5))


def test_a_batched_weight_and_column_major_arrays():
    x, w, c = array(2, 16, 8).mT, array(2, 12, 16).mT, array(2, 6, 4).mT
    check(lambda g, y, c: (g.pool(y, (2, 2)) + c, y.sum(0), y.sum()), x, w, c)


def test_a_vector_product():
    check(lambda g, y: (y[::2] * y[1::2], softmax(g, y), y.sum()), array(16), array(16, 12))
    check(lambda g, y: g.split(y, 2)[1], array(8, 16), array(16))


def test_a_reduced_value_gains_a_batch():
    check(lambda g, y, c: y.sum(-1) + c, array(8, 16), array(16, 12), array(3, 8))


def test_integers_stay_exact():
    x, w = array(8, 16, dtype=np.int8), array(16, 12, dtype=np.int8)
    check(lambda g, y: (g.pool(y, (2, 2), "max"), y.min(), y.mean(0)), x, w)
    assert gemmc.jit(lambda x, w: (x @ w).sum(1)).reference(x, w).dtype == np.int64


def test_reductions_of_nothing():
    f = gemmc.jit(lambda x, w: ((y := x @ w).sum(0), y.max(0), y.mean(0), gemmc.pool(y, (2, 2))))
    total, largest, mean, pooled = f.reference(array(0, 8), array(8, 2))
    assert (total.tolist(), largest.tolist(), pooled.shape) == ([0, 0], [-np.inf] * 2, (0, 1))
    assert np.isnan(mean).all()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, a, b: (x @ a.T) * (x @ b.T),
        lambda x, a, b: ((a @ x.T) - (b @ x.T)).sum(0),
        lambda x, a, b: (x @ a.T, x @ b.T),
        lambda x, a, b: [x @ a.T, x @ b.T][1],
    ],
)
def test_two_weights(function):
    args = array(5, 16), array(12, 16), array(12, 16, seed=1)
    assert_like_numpy(function, *args)
    assert_swap_keeps_results(function, *args)


@pytest.mark.parametrize(
    ("dtype", "block", "limit", "error"),
    [
        ("e4m3", (1, 128), None, 2**-4),
        ("e5m2", (1, 32), None, 2**-3),
        ("i8", (128, 128), None, 0.5 / 127),
        ("e4m3", (1, None), 22, 2**-4),
    ],
)
def test_quantize_gives_what_scale_takes(dtype, block, limit, error):
    x, w = array(130, 16), array(16, 160)
    x[:128:3] = 0
    y = x.astype(np.float32) @ w.astype(np.float32)

    def quantized(x, w):
        return gemmc.quantize(x @ w, dtype, block, max=limit)

    values, scales = gemmc.jit(quantized).reference(x, w)
    assert_swap_keeps_results(quantized, x, w)
    assert scales.dtype == np.float32
    assert np.isfinite(scales).all()
    assert not values[:128:3].astype(np.float32).any()
    largest = limit or (127 if dtype == "i8" else float(ml_dtypes.finfo(values.dtype).max))
    assert np.abs(values.astype(np.float32)).max() == largest

    restore = gemmc.jit(lambda q, s, eye: gemmc.scale(q, s, block) @ eye)
    restored = restore.reference(values, scales, np.eye(160, dtype=np.float16))
    assert np.abs(restored - y).max() <= 1.001 * error * np.abs(y).max()


def test_the_signature_spells_shares_and_blocks():
    def f(x, w):
        y = x @ w
        return y[:, ::2], gemmc.quantize(y[:, ::2], "i8", (1, 32))[1], y.sum(0, keepdims=True)

    results = specialization_of(f, array(8, 16), array(16, 128)).binding.signature.results
    assert [r.shape for r in results] == [("m", "n // 2"), ("m", "ceildiv(n, 64)"), ("1", "n")]


def test_windows_of_rows_never_straddle_matrices():
    x, w = array(2, 6, 16), array(16, 8)
    by_columns = specialization_of(lambda x, w: gemmc.pool(x @ w, (1, 2)), x, w)
    by_rows = specialization_of(lambda x, w: gemmc.pool(x @ w, (2, 1)), x, w)
    assert (by_columns.sizes.m, by_rows.sizes.m, by_rows.sizes.batch) == (12, 6, 2)


def test_a_part_that_starts_unaligned_lowers_its_arrays_alignment():
    def f(x, w, bias):
        return gemmc.split(x @ w + bias, 2)[1]

    x, bias = array(8, 16), array(24)
    assert specialization_of(f, x, array(16, 24), bias).problem.alignments == (16, 8, 8, 16)
    assert specialization_of(f, x, array(24, 16).T, bias).problem.alignments == (16, 16, 8, 16)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, w: gemmc.pool(x @ w, (2, 8)), r"window of 8 .* \(6, 12\).* such as 8 or 16"),
        (lambda x, w: gemmc.pool(x @ w, (3, 1)), "one of 1, 2, 4, 8; found 3"),
        (lambda x, w: gemmc.pool(x @ w, 2), "a pair"),
        (lambda x, w: gemmc.pool(x @ w, (2, 2), "avg"), "found 'avg'"),
        (lambda x, w: (x @ w)[::4], "step of 4 does not divide axis 0"),
        (lambda x, w: (x @ w)[::3], "one of 1, 2, 4, 8; found 3"),
        (lambda x, w: (x @ w)[:, :0.5], "the end of a range is an integer"),
        (lambda x, w: (x @ w)[0], "found 0"),
        (lambda x, w: (x @ w)[:, :, ::2], "3 indices for a value of rank 2"),
        (lambda x, w: (x @ w)[::2] + (x @ w)[:, ::2], r"\(3, 12\) and \(6, 6\) do not broadcast"),
        (lambda x, w: (x @ w)[:, ::2] + gemmc.split(x @ w, 2)[0], "cut .* in the same way"),
        (lambda x, w: w.T @ w + gemmc.split(w, 4, 0)[0].T[:, ::4], "not cut in the same way"),
        (lambda x, w: gemmc.split(x @ w, 4, axis=0), "split into 4 does not divide"),
        (lambda x, w: gemmc.split(x @ w, 6), "from 1 to 4, found 6"),
        (lambda x, w: gemmc.split((x @ w)[::2], 2), "before a split .* only be elementwise"),
        (lambda x, w: (x @ w).sum(2), "from -2 to 1, found 2"),
        (lambda x, w: (x @ w).sum((0, -2)), "must all differ"),
        (lambda x, w: (x @ w).sum(1, keepdims=True) * x, "broadcast to 16 .* 1 or 12"),
        (lambda x, w: gemmc.quantize(x @ w, "f16"), "e4m3, e5m2, i8, e2m1; found f16"),
        (lambda x, w: gemmc.quantize(x @ w, "i8", (1, 48)), "64, 128; found 48"),
        (lambda x, w: gemmc.quantize(x @ w, "i8", max=200), "at most 127"),
        (lambda x, w: (x.sum(1, keepdims=True) * w.sum(0)) @ w.T, "broadcast one of them"),
        (lambda x, w: list(x @ w), "gemmc.split"),
    ],
)
def test_errors_name_the_line(function, message):
    with pytest.raises(gemmc.Error, match=message) as raised:
        gemmc.jit(function).reference(array(6, 16), array(16, 12))
    assert str(raised.value).startswith(f"{__file__}:{function.__code__.co_firstlineno}: ")


def test_errors_about_the_arguments():
    def refused(message, function, *args):
        with pytest.raises(gemmc.Error, match=message):
            gemmc.jit(function).reference(*args)

    w = array(16, 12)
    refused("leading axis", lambda x, w: (x @ w)[::2], array(2, 4, 16), w)
    refused(
        "broadcast to 4 elsewhere",
        lambda x, w, c: (x @ w).sum(0) + x @ w + c,
        *(array(1, 16), w, array(4, 12)),
    )


def test_a_kernel_takes_other_sizes_only_if_its_steps_divide_them():
    f = gemmc.jit(lambda x, w, bias: (x @ w.T)[:, 1::2] + bias[1::2])
    x, w, bias = array(8, 16), array(16, 16), array(16)
    kernel = f.compile(x, w, bias)
    fewer = x[:3], w[:8], bias[:8]
    np.testing.assert_array_equal(kernel(*fewer), f.reference(*fewer))
    with pytest.raises(gemmc.Error, match=r"n is a multiple of 2, as a step of 2 needs .* = 9"):
        kernel(x, w[:9], bias[:9])


@pytest.mark.parametrize(
    ("cut", "reason"),
    [
        (lambda y: y[:, ::2], "a step of 2"),
        (lambda y: y[:, 1::2].sum(0), "a step of 2"),
        (lambda y: gemmc.pool(y, (1, 2)), "a window of 2"),
    ],
)
def test_a_cut_that_only_lends_its_shape_must_divide_the_sizes_too(cut, reason):
    f = gemmc.jit(lambda x, w: gemmc.iota(cut(x @ w.T), -1))
    x, w = array(8, 16), array(16, 16)
    kernel = f.compile(x, w)
    np.testing.assert_array_equal(kernel(x, w[:8]), f.reference(x, w[:8]))
    with pytest.raises(gemmc.Error, match=rf"n is a multiple of 2, as {reason} needs .* = 9"):
        kernel(x, w[:9])
