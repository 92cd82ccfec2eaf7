"""A bad call is refused before anything runs, with what was found and what is allowed."""

from dataclasses import replace

import numpy as np
import pytest
from support.kernels import tiny

from gemmc.runtime import Error, Kernel
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.format.description import Definition, Parameter, Scalar
from gemmc.runtime.format.scalars import checked_number, packer
from gemmc.runtime.support.bounded_cache import BoundedCache

BUFFER = np.zeros((8, 8), np.float32)
X, Y = np.zeros((3, 4), np.float32), BUFFER[:3, :4]


def test_arguments_go_by_position():
    with pytest.raises(Error, match=r"\(alpha, x, y\) by position.* found y="):
        Kernel(tiny.axpy())(1, X, y=Y)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((1, X), "takes 3 arguments (alpha, x, y), but 2 were given"),
        ((X, X, Y), "alpha: expected a number (f32), found ndarray"),
        ((1e39, X, Y), "alpha: 1e+39 is beyond f32's largest finite value"),
        ((1, [[1.0]], Y), "x: expected a PyTorch tensor or a NumPy array, found list"),
        ((1, X.astype(np.float64), Y), "x has type f64, but the kernel takes f32"),
        ((1, X.astype(np.complex64), Y), "x: unknown element type 'complex64'"),
        ((1, X[0], Y), "x has shape (4,), but the kernel takes rank 2: (M, N)"),
        (
            (1, X, BUFFER[:3]),
            "y has shape (3, 8), but its axis 1 must be N = 4; "
            "N is axis 1 of x, which has shape (3, 4)",
        ),
        ((1, np.asfortranarray(X), Y), "(1, 3), but the kernel takes the stride order (0, 1)"),
        ((1, X[::-1], Y), "no negative stride"),
    ],
)
def test_bad_arguments(args, message):
    with pytest.raises(Error, match=r"^axpy: ") as error:
        Kernel(tiny.axpy())(*args)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ((X.copy(), X.copy()), "out= needs 1 arrays, one for each result, but has 2"),
        ("y", "out: expected a PyTorch tensor or a NumPy array"),
        (X.astype(np.float16), "out has type f16"),
        (np.zeros((4, 4), np.float32), "out has shape (4, 4), but its axis 0 must be M = 3"),
        (np.broadcast_to(X.copy(), X.shape), "read-only"),
        (np.lib.stride_tricks.as_strided(X.copy(), strides=(8, 4)), "its elements overlap"),
        (np.lib.stride_tricks.as_strided(X.copy(), strides=(0, 4)), "its elements overlap"),
        (X, "out overlaps x; it may share memory only with an epilogue input"),
        (BUFFER[1:4, 3:7], "out overlaps y; to work in place they must be the very same view"),
        (BUFFER[:6:2, :4], "the very same view"),
    ],
)
def test_bad_outputs(out, message):
    with pytest.raises(Error) as error:
        Kernel(tiny.axpy())(1, X, Y, out=out)
    assert message in str(error.value)


def test_a_derived_extent_names_its_source():
    program = tiny.axpy()
    *others, y = program.signature.arguments
    arguments = (*others, replace(y, shape=("M", "ceildiv(N, 3)")))
    with pytest.raises(Error, match=r"must be ceildiv\(N, 3\) = 2; N is axis 1 of x"):
        Kernel(replace(program, signature=replace(program.signature, arguments=arguments)))(1, X, Y)


@pytest.mark.parametrize("stream", ["default", -1, 1.0, True])
def test_bad_streams(stream):
    with pytest.raises(Error, match="stream= must be a CUDA stream"):
        Kernel(tiny.axpy())(1, X, Y, stream=stream)


@pytest.mark.parametrize("max_sms", [1, 0, 2.0, "8"])
def test_max_sms_must_hold_a_cluster(max_sms):
    with pytest.raises(Error, match="an integer of at least 2"):
        Kernel(tiny.tma_copy(), max_sms=max_sms)


@pytest.mark.parametrize(
    ("dtype", "value", "packed"),
    [
        ("i8", -128, b"\x80"),
        ("u8", np.int64(255), b"\xff"),
        ("bool", np.True_, b"\x01"),
        ("f16", 1, b"\x00\x3c"),
        ("bf16", -2.0, b"\x00\xc0"),
        ("e4m3", 448, b"\x7e"),
        ("f32", float("-inf"), b"\x00\x00\x80\xff"),
    ],
)
def test_numbers_in_range(dtype, value, packed):
    assert packer(dtype)(checked_number(value, DTYPES[dtype])) == packed


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("i8", 128), ("u8", -1), ("i32", 1.0), ("bool", 2), ("f16", 7e4), ("e4m3", 449), ("f32", 1j)],
)
def test_numbers_out_of_range(dtype, value):
    with pytest.raises(Error, match=dtype):
        checked_number(value, DTYPES[dtype])


def test_a_vast_integer_is_described_not_printed():
    with pytest.raises(Error, match="an integer of 20001 bits"):
        checked_number(2**20000, DTYPES["f64"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"threads": 2048}, "2048 threads"),
        ({"blocks": "arg1_size2"}, "arg1_size2 is not an integer that it may name"),
        ({"repeats": "repeat"}, "repeat is not an integer that it may name"),
        ({"blocks": "arg0"}, "arg0 is not an integer"),
        ({"parameters": (Scalar("i32", "arg0"),)}, "arg0 is not an integer"),
        ({"parameters": (Scalar("i4", "0"),)}, "'i4' is not a scalar type"),
    ],
)
def test_a_bad_launch_is_refused_when_the_kernel_is_made(change, message):
    with pytest.raises(Error, match=f"description of 'axpy' is invalid: .*{message}"):
        Kernel(tiny.axpy(tiny.axpy_variant(launches=(replace(tiny.axpy_launch(), **change),))))


@pytest.mark.parametrize(
    ("definitions", "message"),
    [
        *(([(name, "1")], "cannot be defined") for name in ("arg0", "min", "if", "repeat", "a b")),
        ([("a", "1"), ("a", "2")], "'a' cannot be defined"),
        ([("a", "b"), ("b", "2")], "b is not an integer that it may name"),
        ([(f"a{i}", "1") for i in range(257)], "over 256 definitions"),
    ],
)
def test_a_bad_definition_is_refused_when_the_kernel_is_made(definitions, message):
    variant = tiny.axpy_variant(definitions=tuple(Definition(*each) for each in definitions))
    with pytest.raises(Error, match=message):
        Kernel(tiny.axpy(variant))


def test_a_results_extents_must_come_from_the_arguments():
    program = tiny.axpy()
    results = (Parameter("result", "f32", ("M", "K"), tiny.ROW_MAJOR),)
    with pytest.raises(Error, match="bad expression 'K'"):
        Kernel(replace(program, signature=replace(program.signature, results=results)))


def test_caches_forget_their_oldest_entry():
    cache = BoundedCache(2)
    for key in "abc":
        cache.put(key, key.upper())
    assert [cache.get(key) for key in "abc"] == [None, "B", "C"]
