"""`load_weight`, on checkpoints that are written here."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.arrays.checkpoints import FORMATS, checkpoint
from support.arrays.quantized import E2M1, as_torch, integers, pack
from support.traced import specialization_of

import gemmc

N, K, GROUP = 32, 192, 64
# Enough rows for a second block of scales.
FP8_N = 136


def linear(x, w):
    return x @ w.mT


def shape_for(format, *leading):
    return *leading, FP8_N if format == "fp8-block" else N, K


def loaded(format, tensors, library=np.asarray):
    group = {"fp8-block": 128, "mxfp4": 32}.get(format, GROUP)
    arrays = {name: library(tensor) for name, tensor in tensors.items()}
    return gemmc.load_weight(format, group_size=group, **arrays)


def value_of(weight):
    """The matrix that a weight stands for."""
    identity = np.eye(weight.shape[-1], dtype=bfloat16)
    return gemmc.jit(linear).reference(identity, weight).swapaxes(-1, -2)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("leading", [(), (3,)])
@pytest.mark.parametrize("library", [np.asarray, as_torch])
def test_every_format_has_its_value_and_needs_no_copy(format, leading, library):
    tensors, value = checkpoint(format, shape_for(format, *leading), GROUP)
    weight = loaded(format, tensors, library)
    assert weight.shape == value.shape
    np.testing.assert_array_equal(value_of(weight), value)
    opened = np.zeros((4, K), bfloat16), weight.encoding, *weight.arrays
    _, *placements = (s.placement for s in specialization_of(linear, *opened).binding.sources)
    assert [p.dims[-1] for p in placements] == ["k"] + ["n"] * (len(placements) - 1)
    assert all(placement.is_direct for placement in placements[1:])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_kernel_takes_the_weight(format, device):
    tensors, value = checkpoint(format, shape_for(format), GROUP)
    weight = loaded(format, tensors, lambda tensor: as_torch(tensor, device))
    x = integers(-2, 3, 5, K, dtype=bfloat16)
    found = gemmc.jit(linear)(w=weight, x=as_torch(x, device))
    np.testing.assert_array_equal(found.cpu(), x.astype(np.float64) @ value.T)


def test_a_saved_kernel_takes_only_weights_of_its_encoding(tmp_path):
    x = integers(-2, 3, 5, K, dtype=np.float16)
    example = gemmc.load_weight("gptq", **checkpoint("gptq", (N, K), group=128)[0])
    gemmc.jit(linear).compile(x, example).save(tmp_path / "linear.gemm")
    kernel = gemmc.runtime.load(tmp_path / "linear.gemm")
    tensors, value = checkpoint("gptq_v2", (N, K), group=128)
    np.testing.assert_array_equal(kernel(x, gemmc.load_weight("gptq_v2", **tensors)), x @ value.T)
    # Groups of 96 and of 128 give arrays of the same shapes.
    with pytest.raises(
        gemmc.Error, match=r"blocks of 1x96 .* takes one of interleaved u4 in blocks of 1x128"
    ):
        kernel(x, gemmc.load_weight("awq", group_size=96, **checkpoint("awq", (N, K), 96)[0]))


@pytest.mark.parametrize("group", [128, K])
def test_a_short_last_group_and_a_single_one(group):
    tensors, value = checkpoint("gptq", (N, K), group)
    np.testing.assert_array_equal(value_of(gemmc.load_weight(format="gptq", **tensors)), value)


@pytest.mark.parametrize("format", ["gptq", "gptq_v2", "awq", "compressed-tensors"])
@pytest.mark.parametrize(
    ("k", "group", "is_settled"),
    [(192, 128, False), (192, 96, False), (320, 128, False), (256, 32, True), (48, 32, False)],
)
def test_a_group_size_is_inferred_only_where_no_other_fits(format, k, group, is_settled):
    tensors, value = checkpoint(format, (N, k), group)
    tensors.pop("g_idx", None)
    stated = gemmc.load_weight(format, group_size=group, **tensors)
    np.testing.assert_array_equal(value_of(stated), value)
    if is_settled:
        assert gemmc.load_weight(format, **tensors).encoding == stated.encoding
    else:
        with pytest.raises(gemmc.Error, match=r"does not settle their size.* pass group_size="):
            gemmc.load_weight(format, **tensors)


@pytest.mark.parametrize("group_size", [None, -1, K, 256])
def test_one_group_covers_all_of_k(group_size):
    tensors, value = checkpoint("gptq", (N, K), K)
    weight = gemmc.load_weight("gptq", group_size=group_size, **tensors)
    np.testing.assert_array_equal(value_of(weight), value)


@pytest.mark.parametrize("library", [np.asarray, as_torch])
def test_a_gptq_zero_point_of_0_is_read_as_its_packer_wrote_it(library):
    tensors, value = checkpoint("gptq_v2", (N, K), GROUP)
    words = tensors["qzeros"]
    zeros = (words[..., None] >> 4 * np.arange(8) & 15).reshape(-1, N)
    stored = {True: words - 0x11111111, False: pack(zeros - 1, dtype=np.int32)}
    for borrows, qzeros in stored.items():
        given = {name: library(t) for name, t in (tensors | {"qzeros": qzeros}).items()}
        weight = gemmc.load_weight("gptq", zero_borrows=borrows, **given)
        np.testing.assert_array_equal(value_of(weight), value)
        with pytest.raises(gemmc.Error, match=r"a zero point of 0.* zero_borrows=True"):
            gemmc.load_weight("gptq", **given)
    # The last of a word has no neighbour to borrow from.
    tensors["qzeros"] = np.full_like(words, 0x08888888)
    last = gemmc.load_weight("gptq", **tensors | {"qzeros": tensors["qzeros"] - 0x11111111})
    np.testing.assert_array_equal(value_of(last), value_of(gemmc.load_weight("gptq_v2", **tensors)))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("k", [64, 80])
def test_a_weight_follows_none_of_its_tensors(format, k):
    """With one row or group, and aligned, a tensor has the kernel's layout already."""
    tensors, value = checkpoint(format, (8, 32 if format == "mxfp4" else k), k)
    tensors = {name: as_torch(tensor).clone() for name, tensor in tensors.items()}
    weight = gemmc.load_weight(format, **tensors)
    for tensor in tensors.values():
        tensor.zero_()
    np.testing.assert_array_equal(value_of(weight), value)


def test_known_words():
    def full(word, *shape):
        return np.full(shape, word, np.uint32).view(np.int32)

    ones, counting = np.ones((1, 8), np.float16), np.tile(np.arange(8), (8, 1))
    gptq = {"qweight": full(0x76543210, 1, 8), "qzeros": full(0, 1, 1), "scales": ones}
    np.testing.assert_array_equal(value_of(gemmc.load_weight("gptq_v2", **gptq)), counting)
    with_15s = gptq | {"qzeros": full(0x0F0F0F0F, 1, 1)}
    found = value_of(gemmc.load_weight("gptq", zero_borrows=False, **with_15s))
    np.testing.assert_array_equal(found, counting - counting.T % 2)
    awq = gptq | {"qweight": full(0x75316420, 8, 1)}
    np.testing.assert_array_equal(value_of(gemmc.load_weight("awq", **awq)), counting.T)
    symmetric = {"weight_packed": full(0x76543210, 8, 1), "weight_scale": ones.T}
    found = value_of(gemmc.load_weight("compressed-tensors", **symmetric))
    np.testing.assert_array_equal(found, counting - 8)
    blocks = np.tile(np.array([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE], "u1"), (1, 1, 2))
    found = value_of(gemmc.load_weight("mxfp4", blocks=blocks, scales=np.array([[128]], "u1")))
    np.testing.assert_array_equal(found[0], 2 * np.tile(E2M1, 2))


def zeros(*shape, dtype=np.int32):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("format", "changes", "message"),
    [
        ("gptq", {"qzeros": None}, r"'qzeros' is missing; .* \[K/g, N/8\] = \[3, 4\]"),
        ("gptq", {"qweight": None}, r"'qweight' is missing; expected i32 of shape \[K/8, N\]$"),
        ("gptq", {"qzeros": zeros(3, 5)}, r"'qzeros' is i32 of shape \[3, 5\]; .* = \[3, 4\]"),
        ("gptq", {"qzeros": zeros(3, 3)}, "the values have 3 bits; only 4 and 8 are supported"),
        ("gptq", {"qzeros": zeros(3, 2)}, "the values have 2 bits"),
        ("gptq", {"bits": 8}, "bits is 8, but 'qzeros' has 4 words for N = 32, which means 4"),
        ("gptq", {"bits": 3}, "bits is 3; only 4 and 8"),
        ("gptq", {"g_idx": np.arange(K) % 5}, "'g_idx' must hold k // g for each k, in any order"),
        ("gptq", {"block": (128, 128)}, r"block is \(128, 128\), but the tensors hold"),
        ("awq", {"bits": 8}, "bits is 8, but these values have 4"),
        ("gptq", {"g_idx": np.arange(K) % 3}, "'g_idx' reorders K.* reorder=True"),
        ("gptq", {"g_idx": np.arange(K) // 32}, "'scales' has 3 groups along K; expected 6"),
        ("gptq", {"g_idx": zeros(3)}, r"'g_idx' has shape \[3\]; expected \[K\] = \[192\]"),
        ("gptq", {"bias": zeros(N)}, "no tensor 'bias'; they are qweight, .* in the jitted"),
        ("gptq", {"group_size": 80}, "group_size is 80, but 'g_idx' has groups of 64"),
        ("gptq", {"zero_borrows": 1}, "zero_borrows is True, False or None, found 1"),
        ("gptq_v2", {"zero_borrows": True}, "only 'gptq' takes zero_borrows"),
        ("awq", {"group_size": 128}, "3 groups along K; expected 2, .* group_size is 128"),
        ("awq", {"group_size": 72}, "multiple of 16"),
        ("awq", {"group_size": 0}, "group_size is a positive integer, or -1"),
        ("mxfp4", {"group_size": 16}, "group_size is 16, but this format's is 32"),
        ("awq", {"scales": zeros(N, 3, dtype="f2")}, r"'scales' .* \[K/g, N\] = \[K/g, 32\]"),
        ("awq", {"scales": zeros(24, N, dtype="f2")}, "24 groups .* multiple of 16"),
        ("awq", {"qweight": [1]}, "'qweight': expected a PyTorch tensor or a NumPy array"),
        ("compressed-tensors", {"weight_shape": np.array([N, 200])}, r"= \[32, 192\]"),
        ("compressed-tensors", {"weight_shape": np.array([N, 191])}, "need an even K"),
        ("compressed-tensors", {"weight_shape": np.array([N + 1, K])}, r"holds \[33, 192\]"),
        ("compressed-tensors", {"weight_shape": np.array([N, 256])}, "the values have 3 bits"),
        (
            "compressed-tensors",
            {"weight_global_scale": zeros(1), "group_size": GROUP},
            "'weight_global_scale' has no meaning beside",
        ),
        ("compressed-tensors", {"input_scale": zeros(1)}, "gemmc.nn.Linear quantises activations"),
        ("fp8-block", {"block": (128, 100)}, "with columns a multiple of 16"),
        ("compressed-tensors", {"weight_g_idx": np.arange(K) % 3}, "'weight_g_idx' reorders K"),
        ("fp8-block", {"weight": zeros(FP8_N, K, dtype="u1")}, "'weight' is u8 .* expected e4m3"),
        ("fp8-block", {"weight_scale_inv": zeros(1, 1, dtype="f4")}, r"128\)\] = \[2, 2\]"),
        ("mxfp4", {"blocks": zeros(N, K // 2, dtype="u1")}, r"shape \[N, K/32, 16\]"),
    ],
)
def test_bad_tensors_are_named(format, changes, message):
    with pytest.raises(gemmc.Error, match=message) as raised:
        gemmc.load_weight(format, **checkpoint(format, shape_for(format), GROUP)[0] | changes)
    assert str(raised.value).startswith(f"{__file__}:")


def test_misuse():
    tensors, x = checkpoint("awq", (N, K), GROUP)[0], zeros(5, N, dtype=np.float16)
    with pytest.raises(gemmc.Error, match="unknown weight format 'gguf'; they are gptq, "):
        gemmc.load_weight("gguf", **tensors)
    with pytest.raises(gemmc.Error, match="'scales' is a PyTorch tensor but 'qweight' is a NumPy"):
        gemmc.load_weight("awq", **tensors | {"scales": as_torch(tensors["scales"])})
    weight = loaded("awq", tensors)
    with pytest.raises(gemmc.Error, match=r"only K can be packed.* x @ w\.T"):
        gemmc.jit(lambda x, w: x @ w)(x, weight)
    with pytest.raises(gemmc.Error, match="pass the weight as an argument"):
        gemmc.jit(lambda x: x @ weight.T)(x)


def test_a_tensors_one_zero_point_must_have_4_bits():
    tensors, _ = checkpoint("compressed-tensors", (8, 128))
    with pytest.raises(gemmc.Error, match="outside the 4-bit range"):
        gemmc.load_weight("compressed-tensors", **tensors | {"weight_zero_point": np.int8([-9])})
