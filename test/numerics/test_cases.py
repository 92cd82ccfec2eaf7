"""Kinds of fault that GEMM libraries have shipped: sizes, views, broadcasting and epilogues."""

import functools
import itertools

import numpy as np
import pytest
from support.guarded import (
    COLUMN_MAJOR,
    ROW_MAJOR,
    Guarded,
    Layout,
    Pitched,
    assert_equal,
    by_device,
    on_gpu,
    small_integers,
)

import gemmc

# One target for each family of instructions.
pytestmark = pytest.mark.parametrize("target", ["sm_80", "sm_90a"])

either_way = pytest.mark.parametrize("swap", [False, True], ids=["plain", "swapped"])


@functools.cache
def jitted(function, target, swap=False):
    """The simulator gets one small tile, so that sizes share kernels and span several tiles."""
    tile = {} if on_gpu() else {"tile": (64, 32, 32), "warps": (4, 1), "cluster": (1, 1)}
    return gemmc.jit(function, target=target, config={"swap_ab": swap, **tile})


def ragged_sizes():
    return by_device((70, 43, 37), (2309, 1931, 523))


def linear(x, w):
    return x @ w.mT


def linear_relu(x, w, bias):
    return gemmc.relu(x @ w.mT + bias)


def check_linear(run, x, w, layouts=(ROW_MAJOR,) * 3):
    wanted = x @ np.swapaxes(w, -1, -2)
    with Guarded() as arrays:
        out = arrays.output(wanted.shape, "f32", layouts[2])
        run(arrays.input(x, "f16", layouts[0]), arrays.input(w, "f16", layouts[1]), out=out)
        assert_equal(out, wanted, "f32")


def compiled_linear(target, swap=False):
    arrays = Guarded()
    x, w = (arrays.input(np.ones((512, 512)), "f16") for _ in range(2))
    return jitted(linear, target, swap).compile(x, w, out=arrays.output((512, 512), "f32"))


@either_way
def test_one_kernel_takes_empty_small_and_odd_sizes(target, swap):
    kernel = compiled_linear(target, swap)
    sizes = [(0, 8, 16), (8, 0, 16), (0, 0, 0), (9, 7, 0), (1, 1, 1), (1, 33, 64), (8, 1, 15)]
    sizes += [(16, 8, 16), (17, 9, 17), (64, 32, 32), (65, 33, 33)]
    if on_gpu():
        sizes += itertools.product((1, 8, 17, 127, 257), (1, 7, 129, 256), (1, 63, 65, 1031))
    for m, n, k in sizes:
        check_linear(kernel, small_integers(m, k), small_integers(n, k, seed=1))


def test_ones_of_odd_sizes(target):
    check_linear(jitted(linear, target), np.ones((65, 1029)), np.ones((by_device(37, 253), 1029)))


@pytest.mark.parametrize("shape", [(0, 16), (0, 5, 16), (3, 0, 16)], ids=str)
def test_no_rows_give_an_empty_result(target, shape):
    arrays = Guarded()
    x, w = arrays.input(np.ones(shape), "f16"), arrays.input(np.ones((8, 16)), "f16")
    assert_equal(jitted(linear, target)(x, w), np.ones((*shape[:-1], 8)), "f32")


def test_k_of_zero_still_runs_the_epilogue(target):
    m, n, _ = ragged_sizes()
    bias = small_integers(n)
    with Guarded() as arrays:
        x, w = arrays.input(np.ones((m, 0)), "f16"), arrays.input(np.ones((n, 0)), "f16")
        out = arrays.output((m, n), "f32")
        jitted(linear_relu, target)(x, w, arrays.input(bias, "f32"), out=out)
        assert_equal(out, np.broadcast_to(np.maximum(bias, 0), (m, n)), "f32")


@pytest.mark.parametrize(
    "layouts",
    [
        pytest.param((Pitched(65), Pitched(64), Pitched(64)), id="pitch-65"),
        pytest.param((Pitched(64, 1), Pitched(64), Pitched(64)), id="a-offset"),
        pytest.param((Pitched(64), Pitched(64, 1), Pitched(64)), id="b-offset"),
        pytest.param((Pitched(64), Pitched(64), Pitched(64, 1)), id="out-offset"),
    ],
)
def test_unaligned_views(target, layouts):
    x, w = small_integers(64, 64), small_integers(64, 64, seed=1)
    check_linear(jitted(linear, target), x, w, layouts)


def test_windows_of_wider_buffers(target):
    size = by_device(64, 512)
    window = Pitched(2 * size, offset=size * size + size // 2)
    x, w = small_integers(size, size), small_integers(size, size, seed=1)
    check_linear(jitted(linear, target), x, w, [window] * 3)


@either_way
@pytest.mark.parametrize("axis", ["row", "column"])
def test_a_bias_lies_along_its_own_axis(target, axis, swap):
    m, n, k = ragged_sizes()
    for rows, columns in [(m, n), (n, n)]:
        x, w = small_integers(rows, k), small_integers(columns, k, seed=1)
        bias = np.arange(rows if axis == "row" else columns) % 251
        index = np.s_[:, None] if axis == "row" else np.s_[:]
        with Guarded() as arrays:
            operands = arrays.input(x, "f16"), arrays.input(w, "f16")
            out = arrays.output((rows, columns), "f32")
            jitted(linear_relu, target, swap)(*operands, arrays.input(bias, "f32")[index], out=out)
            assert_equal(out, np.maximum(x @ w.T + bias[index], 0), "f32")


def expanded(array, shape):
    return np.broadcast_to(array, shape) if isinstance(array, np.ndarray) else array.expand(shape)


@pytest.mark.parametrize(
    ("x_stored", "w_stored"),
    [("11k", "bnk"), ("bmk", "1nk"), ("1mk", "b1k"), ("bm1", "bnk")],
)
def test_operands_expanded_with_stride_zero(target, x_stored, w_stored):
    m, n, k = by_device((33, 20, 40), (520, 392, 264))
    extents = {"1": 1, "b": 3, "m": m, "n": n, "k": k}
    x = small_integers(*map(extents.get, x_stored))
    w = small_integers(*map(extents.get, w_stored), seed=1)
    with Guarded() as arrays:
        out = jitted(linear, target)(
            expanded(arrays.input(x, "f16"), (3, m, k)),
            expanded(arrays.input(w, "f16"), (3, n, k)),
            out=arrays.output((3, m, n), "f32"),
        )
        assert_equal(out, expanded(x, (3, m, k)) @ expanded(w, (3, n, k)).swapaxes(1, 2), "f32")


@pytest.mark.parametrize("shared", ["neither", "x", "w"])
def test_batches(target, shared):
    batch, m, n, k = by_device((3, 66, 19, 37), (37, 261, 300, 203))
    x = small_integers(*[batch] * (shared != "x"), m, k)
    w = small_integers(*[batch] * (shared != "w"), n, k, seed=1)
    check_linear(jitted(linear, target), x, w)


def per_batch(x, w, scale, per_row, per_column):
    return x @ w.mT * scale + per_row + per_column


@either_way
def test_per_batch_vectors(target, swap):
    batch, m, n, k = by_device((3, 35, 41, 20), (37, 261, 300, 203))
    x, w = small_integers(batch, m, k), small_integers(n, k)
    scale, per_row, per_column = (small_integers(batch, *rest) for rest in ([], [m], [n]))
    indices = np.s_[:, None, None], np.s_[:, :, None], np.s_[:, None, :]
    vectors = list(zip((scale, per_row * 8, per_column / 2), indices, strict=True))
    with Guarded() as arrays:
        out = jitted(per_batch, target, swap)(
            arrays.input(x, "bf16"),
            arrays.input(w, "bf16"),
            *(arrays.input(vector, "f32")[index] for vector, index in vectors),
            out=arrays.output((batch, m, n), "f32"),
        )
        assert_equal(out, x @ w.T * scale[indices[0]] + sum(v[i] for v, i in vectors[1:]), "f32")


RESULT_TYPES = ("f16", "bf16", "f32", "i32", "i16", "i8", "u8", "bool")


def in_every_type(x, w, bias):
    shared = x @ w.mT * 7.25 + bias
    return *(shared.astype(dtype) for dtype in RESULT_TYPES[:-1]), shared > 0


@either_way
@pytest.mark.parametrize("order", ["row", "column"])
def test_results_of_every_type_share_a_value_and_clip_exactly(target, order, swap):
    """The pitches are aligned and the extents are not, so a store of whole chunks hits a guard."""
    m, n, k = by_device((37, 43, 24), (1157, 1003, 136))
    x, w, bias = small_integers(m, k), small_integers(n, k), small_integers(n)
    wanted = x @ w.T * 7.25 + bias
    with Guarded() as arrays:
        outs = jitted(in_every_type, target, swap)(
            arrays.input(x, "f16"),
            arrays.input(w, "f16"),
            arrays.input(bias, "f32"),
            out=tuple(arrays.output((m, n), dtype, Layout(order)) for dtype in RESULT_TYPES),
        )
        for out, dtype in zip(outs, RESULT_TYPES, strict=True):
            assert_equal(out, wanted > 0 if dtype == "bool" else wanted, dtype)


def halved(x, w):
    return (x @ w.mT).astype("f16")


@pytest.mark.parametrize("order", ["row", "column"])
def test_stores_stop_at_every_remainder_of_a_chunk(target, order):
    arrays = Guarded()
    x, w = (arrays.input(np.ones((512, 16)), "f16") for _ in range(2))
    out = arrays.output((512, 512), "f16", Layout(order))
    kernel = jitted(halved, target).compile(x, w, out=out)
    for extent in range(17, 25):
        x, w = small_integers(extent, 16), small_integers(extent, 16, seed=1)
        with Guarded() as arrays:
            out = arrays.output((extent, extent), "f16", Layout(order))
            kernel(arrays.input(x, "f16"), arrays.input(w, "f16"), out=out)
            assert_equal(out, x @ w.T, "f16")


def causal(x, w):
    scores = x @ w.mT
    batch, row, column = (gemmc.iota(scores, axis) for axis in range(3))
    return gemmc.where(column <= row, scores, -np.inf), (batch * 1000 + row) * 1000 + column


@either_way
def test_iota(target, swap):
    batch, m, n, k = by_device((2, 70, 43, 16), (5, 777, 523, 72))
    x, w = small_integers(batch, m, k), small_integers(batch, n, k)
    batches, rows, columns = np.indices((batch, m, n))
    with Guarded() as arrays:
        scores, places = jitted(causal, target, swap)(
            arrays.input(x, "f16"),
            arrays.input(w, "f16"),
            out=(arrays.output(rows.shape, "f32"), arrays.output(rows.shape, "i32")),
        )
        assert_equal(scores, np.where(columns <= rows, x @ w.swapaxes(1, 2), -np.inf), "f32")
        assert_equal(places, (batches * 1000 + rows) * 1000 + columns, "i32")


def gated_residual(x, w, gate, residual, mask):
    y = gemmc.where(mask, x @ w.mT * gate, 0) + residual
    return y.astype("bf16"), y


@either_way
@pytest.mark.parametrize(
    "layouts", [(ROW_MAJOR, COLUMN_MAJOR), (COLUMN_MAJOR, ROW_MAJOR)], ids=["row", "column"]
)
def test_auxiliary_matrices_and_results_in_mixed_orders(target, layouts, swap):
    m, n, k = by_device((70, 43, 24), (1157, 1003, 136))
    x, w = small_integers(m, k), small_integers(n, k)
    gate, residual, signs = (small_integers(m, n, seed=seed) for seed in range(3))
    wanted = np.where(signs > 0, x @ w.T * gate, 0) + residual
    one, other = layouts
    with Guarded() as arrays:
        narrow, wide = jitted(gated_residual, target, swap)(
            arrays.input(x, "f16"),
            arrays.input(w, "f16"),
            arrays.input(gate, "bf16", one),
            arrays.input(residual, "f32", other),
            arrays.input(signs > 0, "bool", one),
            out=(arrays.output((m, n), "bf16", one), arrays.output((m, n), "f32", other)),
        )
        assert_equal(narrow, wanted, "bf16")
        assert_equal(wide, wanted, "f32")


def accumulate(x, w, c):
    return (x @ w.mT + c).astype("f16")


@pytest.mark.parametrize("order", ["row", "column"])
def test_in_place(target, order):
    m, n, k = ragged_sizes()
    x, w, c = small_integers(m, k), small_integers(n, k), small_integers(m, n)
    with Guarded() as arrays:
        out = arrays.output((m, n), "f16", Layout(order), values=c)
        jitted(accumulate, target)(arrays.input(x, "f16"), arrays.input(w, "f16"), out, out=out)
        assert_equal(out, x @ w.T + c, "f16")
