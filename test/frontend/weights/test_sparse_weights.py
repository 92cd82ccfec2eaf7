"""`load_weight("2:4", ...)`: what it stores, and what it refuses."""

import itertools

import numpy as np
import pytest
from support.arrays.pruned import pruned
from support.guarded import converted

import gemmc
from gemmc.frontend.weights.sparse import dense_bytes

PATTERNS = np.array([p for p in itertools.product((0, 1), repeat=4) if sum(p) <= 2])


def decompressed(weight):
    identity = np.eye(weight.shape[-1], dtype=np.float16)
    return gemmc.jit(lambda w, x: w @ x).reference(weight, identity)


@pytest.mark.parametrize("dtype", ["f16", "bf16", "e4m3", "e5m2", "i8", "u8"])
def test_every_pattern_of_at_most_two_is_kept(dtype):
    values = converted(PATTERNS * [-1, 2, -3, -128] if dtype != "u8" else PATTERNS * 128, dtype)
    w = np.stack([np.roll(values.ravel(), 4 * row) for row in range(19)])
    weight = gemmc.load_weight("2:4", weight=w)
    assert [array.shape for array in weight.arrays] == [(19, 22), (2, 32)]
    np.testing.assert_array_equal(decompressed(weight), w.astype(np.float32))
    np.testing.assert_array_equal(dense_bytes(weight), w.view(np.uint8))


def test_a_negative_zero_is_pruned_and_a_nan_is_not():
    w = np.array([[-0.0, np.nan, -0.0, 2.0]], np.float16)
    np.testing.assert_array_equal(gemmc.load_weight("2:4", weight=w).arrays[0], [[np.nan, 2]])


def test_pytorch_compresses_a_strided_stack_as_numpy_does():
    torch = pytest.importorskip("torch")
    w = converted(pruned(2, 20, 72), "f16")
    strided = torch.nn.Parameter(torch.from_numpy(w).mT.contiguous().mT)
    ours, theirs = (gemmc.load_weight("2:4", weight=each) for each in (w, strided))
    for array, tensor in zip(ours.arrays, theirs.arrays, strict=True):
        np.testing.assert_array_equal(array, tensor.numpy())


def too_dense():
    w = converted(pruned(2, 8, 32), "f16")
    w[1, 3, 8:11] = w[1, 5, :4] = 1
    return w


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"weight": too_dense()}, r"weight\[1, 3, 8:12\] has more than two non-zeros"),
        ({"weight": np.zeros((8, 6), "f2")}, "K is 6; pad it with zeros to a multiple of 4"),
        ({"weight": np.zeros((8, 8), "f4")}, "is f32 .* expected f16 or bf16 or e4m3"),
        ({"weight": np.zeros((8, 8), "f2"), "weight_scale": np.ones(8, "f4")}, "expected e4m3"),
        ({"weight": np.zeros((8, 8), "i1"), "group_size": 32}, "there is no 'weight_scale'"),
        (
            {"weight": np.zeros((8, 64), "i1"), "weight_scale": np.ones((8, 4), "f4")},
            "a scale covers 16 of K, but a sparse instruction sums 32",
        ),
        ({"weight": np.zeros((8, 8), "i1"), "weight_zero_point": np.ones(8)}, "no tensor"),
    ],
)
def test_what_is_not_a_pruned_weight_is_refused(given, message):
    with pytest.raises(gemmc.Error, match=message):
        gemmc.load_weight("2:4", **given)
