"""Where functions are cut. None of this compiles a kernel."""

import numpy as np
import pytest

import gemmc
from gemmc.dialect.rules.min_cut import min_cut
from gemmc.frontend.specialize.sequence import KernelSequence

X, W = np.empty((6, 32), np.float16), np.empty((32, 32), np.float16)


def kernels(function, *arguments):
    """For each kernel: its products, or 0 for a sweep, and the types that it stores."""
    form = gemmc.jit(function).specialize(*arguments or (X, W, W.copy()))
    if not isinstance(form, KernelSequence):
        return "one"
    return [
        (
            sum(step.op == "gemm.matmul" for step in kernel.specialization.problem.steps),
            *(form.arrays[place].dtype for place in kernel.outputs),
        )
        for kernel in form.kernels
    ]


def half(x):
    return x.astype("f16")


def normed(y):
    return half(y * gemmc.rsqrt((y * y).mean(-1, keepdims=True)))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, v, w: gemmc.relu(x @ v) * (x @ w), "one"),
        (lambda x, v, w: normed(x @ v), "one"),
        (lambda x, v, w: (x @ v)[:, ::2] + x[:, 1::2], "one"),
        (lambda x, v, w: half(gemmc.relu(x @ v)) @ w, [(1, "f16"), (1, "f32")]),
        (lambda x, v, w: normed(x) @ w, [(0, "f16"), (1, "f32")]),
        (lambda x, v, w: x @ w * (x * x).sum(-1, keepdims=True), [(0, "f32"), (1, "f32")]),
        # Gates share a mainloop, and other products do not.
        (lambda x, v, w: half(gemmc.relu(x @ v) * (x @ w)) @ w, [(2, "f16"), (1, "f32")]),
        (lambda x, v, w: (x @ v) * (x @ w.T), [(1, "f32"), (1, "f32")]),
        # Two that never meet share a launch too.
        (lambda x, v, w: ((y := normed(x)) @ v, half(y @ w)), [(0, "f16"), (2, "f32", "f16")]),
        # The narrow value is stored, and widened again by the kernel that adds it.
        (lambda x, v, w: half(x @ v) * 2 + x @ w.T, [(1, "f16"), (1, "f32")]),
        (lambda x, v, w: gemmc.where(x @ v > 0, x @ w.T, 0), [(1, "bool"), (1, "f32")]),
        # A total that is spread back goes to a sweep, which reads the residual as it was rounded.
        (lambda x, v, w: normed(half(x + x @ v)) @ w, [(1, "f16"), (0, "f16"), (1, "f32")]),
        (
            lambda x, v, w: gemmc.scale(*gemmc.quantize(x @ v, "i8")) @ w,
            [(1, "f32", "i8"), (1, "f32")],
        ),
        (lambda x, v, w: (half(x @ v) @ w)[:, ::2] + x[:, 1::2], [(1, "f16"), (1, "f32")]),
        (lambda x, v, w: x[:, ::2] @ w[::2], [(0, "f16"), (0, "f16"), (1, "f32")]),
    ],
)
def test_cuts(function, expected):
    assert kernels(function) == expected


def test_a_product_does_not_part_a_gate_to_share_a_launch():
    def f(x, u, v, w):
        return (y := normed(x)) @ u, half(y @ v * (y @ w))

    assert kernels(f, X, W, W.copy(), W.copy()) == [(0, "f16"), (1, "f32"), (2, "f16")]


def test_an_integer_sum_is_not_stored_where_it_could_wrap():
    def f(a, b, c):
        return (a @ b).astype("i64") + a @ c

    a, b, c = np.empty((4, 16), np.int8), np.empty((16, 8), np.int8), np.empty((16, 8), np.uint8)
    assert kernels(f, a, b, c) == [(1, "i64"), (1, "i64")]


def test_an_intermediate_of_bytes_is_stored_with_k_contiguous_and_its_rows_padded():
    f = gemmc.jit(lambda x, w, q: q @ (x @ w).astype("i8"))
    form = f.specialize(X, W, np.empty((4, 6), np.int8))
    (stored,) = (form.arrays[place] for place in form.kernels[0].outputs)
    assert (stored.shape, stored.strides) == ((6, 32), (1, 16))


def test_the_number_of_kernels_is_limited():
    def deep(x, w):
        for _ in range(33):
            x = half(x @ w)
        return x

    with pytest.raises(gemmc.Error, match="would start kernel 33; the limit for a function is 32"):
        kernels(deep, X, W)


def test_a_minimum_cut_is_the_cheapest_and_then_the_latest():
    edges = [(0, 1), (0, 2), (1, 3), (2, 3), (3, 4)]
    assert min_cut({0: 4, 1: 1, 2: 2, 3: 4, 4: 4}, edges, [0], [4]) == {1, 2}
    assert min_cut({0: 4, 1: 2, 2: 2, 3: 4, 4: 4}, edges, [0], [4]) == {4}


def test_an_adapter_is_stored_and_not_the_product_beside_it():
    found = kernels(lambda x, v, w: x @ w + half(half(x @ v) @ v))
    assert found == [(1, "f16"), (1, "f16"), (1, "f32")]
