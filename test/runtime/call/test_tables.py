"""Unrelated problems in one launch, and counters."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.kernels import tiny

from gemmc.runtime import Error, Kernel, SimulatorError
from gemmc.runtime.call.problem_lists import share_workspace

X = np.arange(40, dtype=np.float32).reshape(5, 8)
WIDE = np.ones((2, 33), np.float32)


def test_problems_of_any_size_pitch_and_number():
    problems = [(2, X, X), (1, X[:0], X[:0]), (0.5, X[1:3, 2:], X[3:, :6]), (-1, X[:1], X[4:])]
    kernel = Kernel.from_bytes(Kernel(tiny.axpy_table()).to_bytes())
    for result, (alpha, x, y) in zip(kernel.grouped(problems), problems, strict=True):
        assert_array_equal(result, alpha * x + y, strict=True)
    assert kernel.grouped([]) == []
    assert kernel.grouped(problems[1:2])[0].shape == (0, 8)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ((1, WIDE, WIDE), "problem 1: the kernel assumes that x has at most 32 columns"),
        ((1, X.T, X.T), r"problem 1: x has shape \(8, 5\) and strides \(1, 8\), but"),
        ((1, X, X.astype(float)), "problem 1: y has type f64"),
        ((1, X), "problem 1: takes 3 arguments"),
        (X, "problem 1 must be a tuple of arguments, found ndarray"),
    ],
)
def test_a_bad_problem_is_named(second, message):
    with pytest.raises(Error, match=message):
        Kernel(tiny.axpy_table()).grouped([(1, X, X), second])


def test_each_kind_of_kernel_refuses_the_others_call():
    with pytest.raises(Error, match=r"compiled for a list of problems; call \.grouped"):
        Kernel(tiny.axpy_table())(1, X, X)
    with pytest.raises(Error, match="compiled for one problem"):
        Kernel(tiny.axpy()).grouped([(1, X, X)])


def test_a_table_is_in_every_launch_and_those_name_no_argument():
    (launch,) = tiny.axpy_table().variants[0].launches
    for changes, message in [
        ({"launches": (launch, tiny.axpy_launch())}, "only some of its launches have a table"),
        ({"launches": (replace(launch, blocks="arg1_size0"),)}, "arg1_size0 is not an integer"),
    ]:
        with pytest.raises(Error, match=message):
            Kernel(tiny.axpy_table(**changes))


def test_a_problem_cannot_ask_for_tables_without_bound():
    (launch,) = tiny.axpy_table().variants[0].launches
    kernel = Kernel(tiny.axpy_table(launches=(replace(launch, repeats="arg1_size0 * 4096"),)))
    with pytest.raises(Error, match=r"problem 1: .* repeated 20480 times; the most is 16384"):
        kernel.grouped([(1, X[:0], X[:0]), (1, X, X)])


def test_problems_take_turns_in_a_workspace_that_cannot_hold_them_all():
    mb = 2**20
    assert share_workspace([0, 0]) == ([0, 0], [0], 0)
    assert share_workspace([1, 300, 0]) == ([0, 256, 768], [0], 768)
    sizes = [40 * mb, 40 * mb, 24 * mb, 64 * mb]
    assert share_workspace(sizes) == ([0, 0, 40 * mb, 0], [0, 1, 3], 64 * mb)


def test_counters_start_as_zeros():
    kernel = Kernel(tiny.last_arrival())
    assert [kernel(X[:rows]).item() for rows in (5, 3)] == [5, 3]


def test_the_simulator_catches_a_counter_that_is_left_set(monkeypatch):
    monkeypatch.setenv("GEMMC_DEVICE", "simulator")
    with pytest.raises(SimulatorError, match="left counter 1023 at 7"):
        Kernel(tiny.last_arrival(left=7))(X)
