"""Parameters that are packed or are the arrays of a weight, and calls with views."""

from dataclasses import replace

import numpy as np
import pytest
from support.kernels import tiny

from gemmc.runtime import Error, Kernel
from gemmc.runtime.arrays import view_of
from gemmc.runtime.call.argument_checks import Checker
from gemmc.runtime.format.description import Parameter, Signature
from gemmc.runtime.weights import Encoding, Weight

X = np.ones((4, 5), np.float32)


def geometry(array, axes=((0,), (1,)), packed_axis=1):
    packed = Parameter("q", "u8", ("rows", "columns"), axes, packed_axis)
    checker = Checker(Signature((packed,), (Parameter("result", "f32", ()),)))
    return list(checker.plan([view_of(array)]).geometry.values())


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16, np.uint32, np.int64])
def test_sizes_and_strides_count_bytes(dtype):
    array = np.zeros((3, 32), np.uint8).view(dtype)
    assert geometry(array[:, : array.shape[1] // 2]) == [3, 16, 32, 1]
    assert geometry(array.T, axes=((1,), (0,)), packed_axis=0) == [3, 32, 32, 1]


def test_only_bytes_may_be_packed_along_a_strided_axis():
    assert geometry(np.zeros((3, 8), np.int8), packed_axis=0) == [3, 8, 8, 1]
    with pytest.raises(Error, match="need stride 1 on their packed axis, 0"):
        geometry(np.zeros((3, 8), np.int32), packed_axis=0)
    with pytest.raises(Error, match="q has type f32, but the kernel takes packed integers"):
        geometry(X)


def test_a_weight_fills_several_parameters():
    weight = Weight(X.shape, Encoding("u4", (1, 32), 8), (X, X))
    program = tiny.axpy()
    with pytest.raises(Error, match=r"found a weight of u4 in blocks of 1x32 .* no weight there"):
        Kernel(program)(2, weight)
    alpha, x, y = program.signature.arguments
    arguments = alpha, replace(x, encoding=str(weight.encoding)), y
    kernel = Kernel(replace(program, signature=replace(program.signature, arguments=arguments)))
    np.testing.assert_array_equal(Kernel.from_bytes(kernel.to_bytes())(2, weight), 3 * X)


def test_run_takes_views():
    out = np.empty_like(X)
    assert Kernel(tiny.axpy()).run([2, view_of(X), X], [view_of(out)], None) is out
    np.testing.assert_array_equal(out, 3 * X)
