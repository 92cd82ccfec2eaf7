"""Ranks, broadcasting and strides: the numbers, and which view or copy each array gets."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.traced import array, assert_like_numpy, mlir_of, specialization_of

import gemmc
from gemmc.dialect.plan.workload import Sizes


def product(x, w):
    return x @ w


def biased(x, w, bias):
    return x @ w + bias


def axes_of(function, *args, out=None):
    signature = specialization_of(function, *args, out=out).binding.signature
    return [parameter.axes for parameter in signature.arguments + signature.results]


def copies_of(function, *args, out=None):
    binding = specialization_of(function, *args, out=out).binding
    placements = [source.placement for source in binding.sources] + list(binding.results)
    return [placement.copied for placement in placements]


ROW_MAJOR, COLUMN_MAJOR, FOLDED = ((0,), (1,)), ((1,), (0,)), ((0, 1), (2,))
BATCHED = ((0,), (1,), (2,))


@pytest.mark.parametrize(
    ("x", "w", "bias"),
    [
        *(((5, 8), (8, 7), bias) for bias in [(), (1,), (7,), (1, 7), (5, 1), (1, 1), (5, 7)]),
        *(((5, 8), (8, 5), bias) for bias in [(5,), (5, 1)]),
        *(((3, 5, 8), (8, 7), bias) for bias in [(7,), (3, 1, 7), (3, 5, 1), (3, 1, 1), (5, 7)]),
        ((5, 8), (3, 8, 7), (5, 1)),
        ((1, 5, 8), (3, 8, 7), (3, 5, 7)),
        ((2, 3, 5, 8), (2, 1, 8, 7), (3, 1, 7)),
        ((2, 1, 5, 8), (3, 8, 7), (2, 1, 5, 7)),
        ((8,), (8, 7), (7,)),
        ((5, 8), (8,), (5,)),
        ((8,), (8,), ()),
        ((8,), (3, 8, 7), (3, 1)),
        ((3, 5, 8), (8,), (5,)),
        ((5, 8), (8, 7), (1, 1, 7)),
        ((5, 8), (8, 7), (3, 1, 7)),
        ((1, 8), (8, 1), (5, 7)),
        ((0, 8), (8, 7), (7,)),
        ((5, 0), (0, 7), (7,)),
        ((0, 5, 8), (8, 7), (5, 1)),
    ],
)
def test_broadcasting_is_numpys(x, w, bias):
    assert_like_numpy(biased, array(*x), array(*w, seed=1), array(*bias, seed=2))


@st.composite
def strided(draw, shape):
    """An array of that shape with its axes in any order in memory, with gaps or reversed."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, 1, 2, -1])) for _ in shape]
    padding = draw(st.sampled_from([0, 0, 3]))
    stored = array(*(shape[axis] * abs(steps[axis]) + padding for axis in order))
    view = stored.transpose(np.argsort(order).astype(int))[
        (*(slice(None, None, s) for s in steps), ...)
    ]
    return view[(*map(slice, shape), ...)]


@st.composite
def problems(draw):
    *leading, m, n, k = draw(st.lists(st.sampled_from([1, 2, 3]), min_size=3, max_size=6))

    def broadcastable(shape):
        kept = shape[draw(st.integers(0, len(shape))) :]
        return [draw(st.sampled_from([extent, extent, 1])) for extent in kept]

    shapes = (
        [*broadcastable(leading), m, k],
        [*broadcastable(leading), k, n],
        broadcastable([*leading, m, n]),
        broadcastable([*leading, m, n]),
    )
    return [draw(strided(shape)) for shape in shapes]


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(problems())
def test_any_shapes_and_strides(arrays):
    assert_like_numpy(lambda x, w, u, v: x @ w * u + (u + 1) * v, *arrays)


def test_transposes_after_the_product():
    def function(x, w, row, matrix):
        y = (x @ w).mT * row + matrix
        return y, (y.mT - 1).mT.mT

    def in_numpy(x, w, row, matrix):
        y = (x @ w).swapaxes(-1, -2) * row + matrix
        return y, y.swapaxes(-1, -2) - 1

    for batch in [(), (3,)]:
        args = array(*batch, 5, 8), array(8, 7), array(5), array(7, 5)
        assert_like_numpy(function, *args, expected=in_numpy)


def test_one_array_in_several_roles():
    square = array(8, 8)
    assert_like_numpy(lambda x: x @ x.T, array(5, 8))
    assert_like_numpy(lambda x: x @ x + x - x.T, square)
    assert_like_numpy(lambda x: x @ x, array(8))
    assert_like_numpy(lambda x, w: x @ w + x, array(8), square)
    assert_like_numpy(lambda x, w, v: x @ w * v * v.T, square, square, array(8, 1))
    assert_like_numpy(biased, square, square, square)


def test_a_gram_matrix_is_one_argument_and_square():
    signature = specialization_of(lambda x: x @ x.T, array(5, 8)).binding.signature
    assert [p.shape for p in signature.arguments + signature.results] == [("m", "k"), ("m", "m")]


@pytest.mark.parametrize("axis", [0, 1, 2, -1])
def test_iota_counts_the_callers_axes(axis):
    assert_like_numpy(
        lambda x, w: (x @ w + gemmc.iota(x @ w, axis), gemmc.iota((x @ w).mT, axis)),
        array(3, 5, 8),
        array(8, 7),
        expected=lambda x, w: (x @ w + np.indices((3, 5, 7))[axis], np.indices((3, 7, 5))[axis]),
    )


def test_iota_of_an_argument():
    assert_like_numpy(
        lambda x, w, v: x @ w + gemmc.iota(v, 0) + gemmc.iota(v, 1),
        array(5, 8),
        array(8, 7),
        array(5, 1),
        expected=lambda x, w, v: x @ w + np.arange(5)[:, None],
    )


def test_iota_along_one_of_several_batch_axes():
    assert_like_numpy(
        lambda x, w: x @ w + gemmc.iota(x @ w, 1),
        array(2, 3, 5, 8),
        array(2, 3, 8, 7),
        expected=lambda x, w: x @ w + np.arange(3)[:, None, None],
    )


def test_column_major_arrays_are_transposes_not_copies():
    x, w, out = array(8, 5).T, array(7, 8).T, array(7, 5, dtype=np.float32).T
    assert axes_of(product, x, w, out=out) == [COLUMN_MAJOR] * 3
    assert not any(copies_of(product, x, w, out=out))
    assert mlir_of(product, x, w, out=out).count("gemm.transpose") == 3


def test_two_transposes_cancel():
    assert "gemm.transpose" not in mlir_of(lambda x, w: x @ w.T, array(5, 8), array(8, 7).T)


def test_a_vector_is_cast_before_it_is_broadcast():
    text = mlir_of(biased, array(5, 8), array(8, 7), array(5, 1))
    assert "tensor<?xf16> to tensor<?xf32>" in text
    assert "dims = array<i64: 0>" in text


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("bias", [(7,), (1, 7), (1, 1, 7)])
def test_leading_axes_fold_into_the_rows(rows, bias):
    specialization = specialization_of(biased, array(3, rows, 8), array(8, 7), array(*bias))
    assert specialization.sizes == Sizes(m=3 * rows, n=7, k=8)
    assert specialization.binding.signature.arguments[0].axes == FOLDED


def test_what_cannot_fold_is_a_batch_with_a_shared_operand():
    w = array(8, 7)
    assert axes_of(product, array(3, 6, 8)[:, :5], w) == [BATCHED, ROW_MAJOR, BATCHED]
    assert axes_of(biased, array(3, 5, 8), w, array(3, 1, 7))[:3] == [
        BATCHED,
        ROW_MAJOR,
        ((0,), (2,)),
    ]


def test_leading_axes_split_between_the_batch_and_the_rows():
    sizes = specialization_of(product, array(2, 3, 5, 8), array(2, 1, 8, 7)).sizes
    assert sizes == Sizes(m=15, n=7, k=8, batch=2)


@pytest.mark.parametrize(
    ("x", "copied"),
    [
        (array(5, 11)[:, 1:9], False),
        (array(10, 8)[::2], False),
        (np.broadcast_to(array(8), (5, 8)), False),
        (array(5, 16)[:, ::2], True),
        (array(5, 8)[::-1], True),
        (array(3, 3, 6, 8)[:, :2, :5], True),
    ],
)
def test_only_an_array_that_no_view_serves_is_copied(x, copied):
    assert copies_of(product, x, array(8, 7)) == [copied, False, False]


def test_alignment_follows_the_address_and_the_pitch():
    args = array(5, 12)[:, :8], array(8, 7), array(8, dtype=np.float32)[1:]
    assert specialization_of(biased, *args).problem.alignments == (8, 2, 4, 4)


@pytest.mark.parametrize("k", [8, 7])
def test_the_problem_does_not_depend_on_sizes(k):
    def of(m):
        args = array(m, k), array(k, 12), array(12), array(m, 1), array(m, 12)
        found = specialization_of(lambda x, w, b, s, r: (x @ w + b) * s + r, *args)
        return repr(found.problem), found.binding.signature

    assert of(1) == of(2) == of(300)
