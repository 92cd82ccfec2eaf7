"""2:4 sparse weights, against NumPy's product of the pruned matrices that they were made from."""

from dataclasses import replace

import numpy as np
import pytest
from support.arrays.pruned import placed, pruned, sparse_weight
from support.busy import assert_repeats
from support.guarded import (
    COLUMN_MAJOR,
    ROW_MAJOR,
    Guarded,
    Layout,
    assert_equal,
    by_device,
    converted,
    small_integers,
    to_numpy,
)

import gemmc

HOPPER, AMPERE, ADA = "sm_90a", "sm_80", "sm_89"


def linear(x, w):
    return x @ w.mT


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


def sizes():
    """Each ends inside a tile and a block of metadata."""
    return by_device((19, 72, 224), (300, 520, 1440))


@pytest.mark.parametrize(
    ("target", "atom", "dtype"),
    [
        (HOPPER, "wgmma", "bf16"),
        slow(HOPPER, "wgmma", "i8"),
        slow(AMPERE, "mma", "f16"),
        (AMPERE, "mma", "i8"),
        slow(HOPPER, "wgmma", "e4m3"),
        slow(HOPPER, "mma", "bf16"),
        slow(ADA, "mma", "e4m3"),
    ],
)
def test_each_nibble_of_metadata_serves_the_four_elements_that_it_should(target, atom, dtype):
    """Multiplying by the identity shows where the instruction puts each kept element.

    A call has one bit of each nibble's own number in it: 1 keeps the last two of its four elements.
    """
    kept = np.arange(16 * 32).reshape(16, 32) % 15 + 1
    dense = np.concatenate([kept.reshape(16, 16, 2), np.zeros((16, 16, 2))], -1).reshape(16, 64)
    weight, identity = sparse_weight(dense, dtype), placed(np.eye(64), dtype)
    function = gemmc.jit(lambda w, x: w @ x.T, target=target, config={"atom": atom})

    def seen(keeps_last):
        nibbles = np.where(keeps_last, 0b1110, 0b0100).astype(np.uint8) ^ 0b0100
        words = (nibbles[0::2] | nibbles[1::2] << 4).view(np.int32)[None]
        probe = replace(weight, arrays=(weight.arrays[0], placed(words, "i32")))
        return to_numpy(function(probe, identity))

    numbers, plain = np.arange(256), seen(np.zeros(256))
    found = sum(
        (seen(numbers >> bit & 1).reshape(16, 16, 4)[..., 2:] != 0).any(-1) << bit
        for bit in range(8)
    )
    row, run = np.indices((16, 16))
    wanted = 8 * (row % 8 * 4 + run // 4) + row // 8 * 4 + run % 4
    with np.printoptions(linewidth=250, threshold=2000):
        assert np.array_equal(found, wanted) and np.array_equal(plain, dense), (
            f"By row and by four of K, 8 * word + nibble of the metadata that served:\n{found}\n"
            f"Expected:\n{wanted}\nWith positions 0 and 1 everywhere, where kept element (r, c) "
            f"is (32 * r + c) % 15 + 1, the matrix was:\n{plain.astype(int)}"
        )


def tile(*shape, **fields):
    return {"tile": shape, **fields}


@pytest.mark.parametrize(
    ("target", "activations", "dtype", "config"),
    [
        (HOPPER, "bf16", "bf16", tile(256, 16, 64, warps=(8, 1), cluster=(1, 2))),
        (HOPPER, "e4m3", "e4m3", tile(64, 16, 128, schedule="pingpong", cluster=(2, 1))),
        (HOPPER, "bf16", "i8", tile(64, 16, 128, split_k=2)),
        (AMPERE, "bf16", "bf16", tile(64, 32, 64, warps=(2, 2))),
        ("sm_120a", "e4m3", "e4m3", None),
        *(slow(HOPPER, x, x, None) for x in ("f16", "bf16", "e4m3", "e5m2", "i8")),
        *(slow(AMPERE, x, x, None) for x in ("f16", "e4m3", "i8")),
        slow(HOPPER, "u8", "i8", tile(128, 32, 64)),
        slow(HOPPER, "i8", "i8", tile(256, 128, 128, cluster=(2, 1))),
        slow(HOPPER, "e5m2", "e4m3", tile(128, 128, 256, cluster=(1, 2))),
        slow(HOPPER, "bf16", "bf16", tile(128, 256, 64, cluster=(2, 1))),
        slow(HOPPER, "f16", "f16", tile(128, 128, 128, schedule="pingpong")),
        slow(HOPPER, "f16", "f16", tile(64, 64, 192, warps=(4, 2), split_k="stream")),
        slow(HOPPER, "f16", "f16", tile(64, 32, 64, schedule="multistage")),
        slow(HOPPER, "f16", "e4m3", None),
        slow(HOPPER, "e4m3", "bf16", None),
        slow(HOPPER, "i8", "i8", {"atom": "mma"}),
        slow(AMPERE, "bf16", "i8", tile(16, 8, 128, warps=(1, 1))),
        slow(ADA, "e4m3", "e4m3", None),
        slow("sm_100a", "bf16", "bf16", None),
        slow("sm_103a", "i8", "i8", None),
    ],
)
def test_types_and_configs_are_exact(target, activations, dtype, config):
    m, n, k = sizes()
    x, w = converted(small_integers(m, k), activations).astype(float), pruned(n, k)
    is_integer = {activations, dtype} <= {"i8", "u8"}
    function = gemmc.jit(linear, target=target, config=config)
    with Guarded() as arrays:
        out = arrays.output((m, n), "i32" if is_integer else "f32")
        function(arrays.input(x, activations), sparse_weight(w, dtype), out=out)
    assert_equal(out, x @ w.T)


@pytest.mark.parametrize(
    ("target", "dtype", "layout", "k"),
    [
        (HOPPER, "f16", COLUMN_MAJOR, 136),
        slow(HOPPER, "bf16", COLUMN_MAJOR, 256),
        slow(HOPPER, "i8", COLUMN_MAJOR, 128),
        slow(HOPPER, "i8", ROW_MAJOR, 132),
        slow(HOPPER, "bf16", Layout(align=2), 4),
        slow(HOPPER, "bf16", Layout(align=4), 192),
        slow(AMPERE, "i8", ROW_MAJOR, 68),
        slow(AMPERE, "f16", COLUMN_MAJOR, 72),
        slow(HOPPER, "f16", ROW_MAJOR, 0),
    ],
)
def test_any_layout_of_activations_and_any_multiple_of_four(target, dtype, layout, k):
    m, n, _ = sizes()
    x, w = small_integers(m, k), pruned(n - 3, k)
    with Guarded() as arrays:
        out = gemmc.jit(linear, target=target)(
            arrays.input(x, dtype, layout), sparse_weight(w, dtype)
        )
    assert_equal(out, x @ w.T)


@pytest.mark.parametrize(
    ("target", "activations", "dtype", "block", "config"),
    [
        (HOPPER, "e4m3", "e4m3", (128, 128), None),
        (HOPPER, "bf16", "i8", (1, 32), tile(64, 64, 64)),
        slow(HOPPER, "bf16", "i8", (1, 32), tile(64, 8, 128)),
        slow(HOPPER, "f16", "e4m3", (1, 96), tile(64, 16, 192)),
        slow(HOPPER, "i8", "i8", (1, 64), None),
        slow(HOPPER, "i8", "i8", (1, None), None),
        slow(HOPPER, "i8", "i8", (1, 32), None),
        slow(AMPERE, "f16", "i8", (1, 32), None),
        slow(AMPERE, "i8", "i8", (1, 128), None),
    ],
)
def test_a_weight_has_scales(target, activations, dtype, block, config):
    (m, n, k), (rows, depth) = sizes(), block
    x, w, depth = small_integers(m, k), pruned(n, k), depth or k
    scales = 2 ** small_integers(-(-n // rows), -(-k // depth)).clip(-1, 1)
    weight = sparse_weight(w, dtype, scales, block=block if block[1] else None)
    out = gemmc.jit(linear, target=target, config=config)(placed(x, activations), weight)
    assert_equal(out, x @ (w * scales.repeat(rows, 0)[:n].repeat(depth, 1)[:, :k]).T)


@pytest.mark.parametrize(
    ("dtype", "config"),
    [
        ("bf16", tile(64, 16, 128, schedule="pingpong", stages=2)),
        slow("bf16", tile(128, 128, 128, schedule="pingpong", cluster=(2, 1))),
        slow("bf16", tile(256, 128, 64, warps=(8, 1), cluster=(1, 2))),
        slow("i8", tile(256, 128, 128, warps=(8, 1))),
        slow("i8", tile(64, 16, 256, split_k=3)),
    ],
)
def test_metadata_is_not_replaced_while_an_instruction_holds_it(dtype, config):
    m, n, k = by_device((20, 136, 640), (2300, 2560, 1280))
    x, w = small_integers(m, k), pruned(n, k)
    arguments = placed(x, dtype), sparse_weight(w, dtype)
    function = gemmc.jit(linear, target=HOPPER, config=config)
    assert_equal(first := function(*arguments), x @ w.T)
    assert_repeats(lambda: function(*arguments), first, 0.3)


def test_gates_are_parts_of_one_weight_or_several_weights():
    m, n, k = by_device((9, 48, 64), (300, 528, 1440))
    x, w, bias = small_integers(m, k), pruned(2 * n, k), small_integers(n)
    wanted = np.maximum(x @ w[:n].T + bias, 0) * (x @ w[n:].T)

    @gemmc.jit
    def split(x, w, bias):
        gate, value = gemmc.split(x @ w.T, 2)
        return gemmc.relu(gate + bias) * value

    apart = gemmc.jit(lambda x, v, w, bias: gemmc.relu(x @ v.T + bias) * (x @ w.T))
    x, bias = placed(x, "f16"), placed(bias, "f32")
    assert_equal(split(x, sparse_weight(w, "f16"), bias), wanted)
    assert_equal(apart(x, *(sparse_weight(v, "f16") for v in np.split(w, 2)), bias), wanted)


EPILOGUES = {
    "statistics": lambda y: (y, y.sum(axis=1), y.max(axis=0)),
    "steps": lambda y: (y[:, 0::2] - y[:, 1::2],),
    "normalised": lambda y: (y - y.max(axis=1, keepdims=True),),
}


@pytest.mark.parametrize("name", ["statistics", slow("steps"), slow("normalised")])
def test_an_epilogue_reduces_and_slices(name):
    m, n, k = sizes()
    x, w = small_integers(m, k), pruned(n, k)
    function = gemmc.jit(lambda x, w: EPILOGUES[name](x @ w.T))
    found = function(placed(x, "bf16"), sparse_weight(w, "bf16"))
    for each, wanted in zip(found, EPILOGUES[name](x @ w.T), strict=True):
        assert_equal(each, wanted)


@pytest.mark.parametrize("target", [HOPPER, slow(AMPERE)])
def test_a_stack_serves_groups_of_gathered_rows(target):
    m, n, k = sizes()
    x, w, ends = small_integers(m, k), pruned(3, n, k), [m // 3, m // 3, m]
    index = np.arange(m)[::-1]
    function = gemmc.jit(lambda x, i, w, ends: gemmc.matmul(x[i], w.mT, ends=ends), target=target)
    arrays = placed(x, "f16"), placed(index, "i32"), sparse_weight(w, "f16"), placed(ends, "i32")
    groups = zip(np.split(x[index], ends[:-1]), w, strict=True)
    assert_equal(function(*arrays), np.concatenate([rows @ each.T for rows, each in groups]))


@pytest.mark.thorough
@pytest.mark.parametrize("shape", [(2, 5), (5,), ()])
def test_a_stack_serves_a_batch(shape):
    x, w = small_integers(*shape, 64), pruned(2, 24, 64)
    out = gemmc.jit(linear)(placed(x, "f16"), sparse_weight(w, "f16"))
    assert_equal(out, x @ w.swapaxes(1, 2))


@pytest.mark.thorough
def test_two_layers_quantise_their_activations():
    x, up, down = np.sign(small_integers(9, 128)), pruned(128, 128), pruned(40, 128)

    @gemmc.jit
    def layers(x, up, down):
        return gemmc.maximum(x @ up.T, 0).astype("i8") @ down.T

    out = layers(placed(x, "i8"), sparse_weight(up, "i8"), sparse_weight(down, "i8"))
    assert_equal(out, (x @ up.T).clip(0, 127) @ down.T)


@pytest.mark.thorough
@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_second_product_is_added(is_sparse):
    x, w, h, v = small_integers(9, 128), pruned(48, 128), small_integers(9, 16), pruned(48, 16)
    other = (sparse_weight if is_sparse else placed)(v, "f16")
    function = gemmc.jit(lambda x, w, h, v: x @ w.T + h @ v.T)
    out = function(placed(x, "f16"), sparse_weight(w, "f16"), placed(h, "f16"), other)
    assert_equal(out, x @ w.T + h @ v.T)


def test_the_evaluator_decompresses():
    x, w = small_integers(2, 5, 132), pruned(2, 21, 132)
    weight = gemmc.load_weight("2:4", weight=converted(w, "e4m3"))
    out = gemmc.jit(linear).reference(converted(x, "f16"), weight)
    assert_equal(out, x @ w.swapaxes(1, 2))


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda x, w, i: x @ w, {}, "must be summed over, as in x @ w.T"),
        (lambda x, w, i: w @ w.T, {}, "only with an operand that is dense"),
        (lambda x, w, i: x @ w.T + w, {}, "reads a sparse value"),
        (lambda x, w, i: x @ w[:16].T, {}, "only whole"),
        (lambda x, w, i: x @ w[i].T, {}, "cannot pick from a 2:4 sparse weight"),
        (lambda x, w, i: gemmc.matmul(x, w.T, ends=i), {}, "a matrix for each group"),
        (lambda x, w, i: x @ gemmc.scale(w, 2, (None, None), 1).T, {}, "takes no zero points"),
        (lambda x, w, i: x.astype("f64") @ w.T, {}, "give the other operand its type"),
        (lambda x, w, i: gemmc.split(x @ w.T, 2)[0] * gemmc.split(x @ w.T, 2)[1], {}, "of 16"),
        (lambda x, w, i: x @ w.T, {"swap_ab": False}, "sparse operand on its left"),
        (lambda x, w, i: x @ w.T, tile(64, 16, 96), "a tile's K of a multiple of 64"),
    ],
)
def test_what_cannot_be_built_is_refused(function, options, message):
    arrays = placed(small_integers(48, 48), "f16"), sparse_weight(pruned(48, 48), "f16")
    with pytest.raises(gemmc.Error, match=message):
        gemmc.jit(function, target=HOPPER, config=options)(*arrays, placed([48], "i32"))


def test_arrays_that_were_laid_out_anew_are_refused():
    x, weight = np.ones((8, 64), "f2"), gemmc.load_weight("2:4", weight=np.zeros((32, 64), "f2"))
    turned = replace(weight, arrays=tuple(map(np.asfortranarray, weight.arrays)))
    with pytest.raises(gemmc.Error, match="must stay row-major"):
        gemmc.jit(linear).compile(x, turned)


def test_a_kernel_refuses_activations_that_are_one_longer():
    weight = sparse_weight(pruned(16, 48), "f16")
    kernel = gemmc.jit(linear).compile(placed(small_integers(1, 48), "f16"), weight)
    with Guarded() as arrays, pytest.raises(gemmc.Error, match="k is a multiple of 4"):
        kernel(arrays.input(small_integers(1, 49), "f16"), weight)
