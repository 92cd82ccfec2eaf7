"""`f.grouped`: unrelated problems in one launch."""

import numpy as np
import pytest
from support.traced import array

import gemmc
from gemmc.runtime.devices import simulated

X, W, BIAS = array(5, 16), array(24, 16), array(24)


def linear(x, w, bias, alpha=1.0):
    return alpha * (x @ w.T) + bias


def problem(m, n, k, alpha):
    return array(m, k), array(n, k), array(n), alpha


def assert_each_is_right(f, problems):
    for result, args in zip(f.grouped(problems), problems, strict=True):
        np.testing.assert_array_equal(result, f.reference(*args), strict=True)


@pytest.mark.parametrize("target", ["sm_80", None])
def test_problems_of_any_size_share_one_launch(monkeypatch, target):
    sizes = [(1, 8, 16), (0, 8, 16), (150, 24, 80), (3, 136, 8), (4, 8, 0), (2, 0, 8)]
    runs, run = [], simulated._SimulatedCall.run
    monkeypatch.setattr(
        simulated._SimulatedCall, "run", lambda s, x: runs.append(len(y := [*x])) or run(s, y)
    )
    f = gemmc.jit(linear, target=target)
    assert_each_is_right(f, [problem(*each, index + 0.5) for index, each in enumerate(sizes)])
    assert runs in ([1], [])  # With --gpu, the simulator sees nothing.
    assert f.grouped([]) == []


def test_the_weakest_alignment_decides():
    f = gemmc.jit(lambda x, w, bias: (linear(x, w, bias),))
    problems = [(X, W, BIAS), (array(7, 13), array(9, 14)[:, 1:], BIAS[1:10]), (X[1:], W, BIAS)]
    for (result,), args in zip(f.grouped(problems), problems, strict=True):
        np.testing.assert_array_equal(result, *f.reference(*args), strict=True)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ((X.astype("f4"), W, BIAS), "'x' is f32 of rank 2 in problem 1, but f16 of rank 2 in"),
        ((X, W, BIAS, 2), "'alpha' is a Python int in problem 1, but a Python float in"),
        ((X, array(16, 24).T, BIAS), r"problem 1: w has shape \(24, 16\) and strides \(1, 24\)"),
        ((X, W, BIAS[:5]), r"problem 1: bias has shape \(5,\), but its axis 0 must be n = 24"),
        ((X, W), "problem 1: .*missing a required argument: 'bias'"),
        (X, "problem 1 must be a tuple of arguments"),
    ],
)
def test_problems_that_one_kernel_cannot_serve(second, message):
    with pytest.raises(gemmc.Error, match=message):
        gemmc.jit(linear).grouped([(X, W, BIAS), second])


def test_a_group_copies_no_array():
    with pytest.raises(gemmc.Error, match=r"a group reads .* 'x' must be made contiguous"):
        gemmc.jit(linear).grouped([(X[::-1], W, BIAS)])


@pytest.mark.parametrize(
    ("f", "arguments", "message"),
    [
        (gemmc.jit(lambda x, w: x @ w.T, config={"split_k": 2}), (X, W), "split_k is 1; got 2"),
        (
            gemmc.jit(lambda x, w, ends: gemmc.matmul(x, w.mT, ends=ends)),
            (X, W[None], np.array([5], "i4")),
            r"needs one ahead of it, as groups \(ends=\)",
        ),
    ],
)
def test_a_kernel_with_counters_or_a_launch_ahead_cannot_be_grouped(f, arguments, message):
    with pytest.raises(gemmc.Error, match=message):
        f.grouped([arguments, arguments])


@pytest.mark.parametrize("index", [0, 1])
def test_a_split_that_does_not_divide_names_its_problem(index):
    problems = [(X, W), (X, W)]
    problems[index] = X, W[:23]
    with pytest.raises(gemmc.Error, match=f"problem {index}: .*23"):
        gemmc.jit(lambda x, w: gemmc.split(x @ w.T, 2)[0]).grouped(problems)
