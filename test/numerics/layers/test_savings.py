"""Kernels that only save time: repacked operands, and products that are stored."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn
from support.fuzzing.layers import random_layer
from support.traced import array, specialization_of, widened

import gemmc
from gemmc.dialect.rules.cuts import REPACKED, SPREAD_BACK
from gemmc.frontend.specialize import savings
from gemmc.frontend.specialize.sequence import KernelSequence
from gemmc.runtime.views import aligned_bytes


def linear(x, w):
    return x @ w.T


def centred(x, w, c):
    y = x @ w.T + c
    return y - y.max(-1, keepdims=True)


def empty(rows, columns, dtype=bfloat16):
    return aligned_bytes(rows * columns * np.dtype(dtype).itemsize).view(dtype).reshape(rows, -1)


def sweeps(function, *arrays):
    """The reason for each, and its argument or None."""
    form = specialization_of(function, *arrays)
    segments = form.cuts.segments if isinstance(form, KernelSequence) else []
    # A bundle of repacks sweeps each of its inputs.
    swept = ((x, x.inputs if x.reason == REPACKED else [x.swept]) for x in segments if x.reason)
    found = [(x.reason, form.graph.nodes[number]) for x, numbers in swept for number in numbers]
    return {(reason, None if node.operands else node.detail) for reason, node in found}


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(savings, "_LEAST_WORK", 1)
    monkeypatch.setattr(savings, "_COPY_COST", 1)


@pytest.mark.parametrize(
    ("x", "w", "repacked"),
    [
        (empty(1024, 1023), empty(1024, 1023), [0, 1]),
        (empty(1024, 1022), empty(1024, 1022), []),
        (empty(1024, 1023).T, empty(1024, 1024), [0]),
        (empty(64, 2047), empty(4096, 2047), [0]),
        (empty(65, 2047), empty(4096, 2047), [0, 1]),
        (empty(256, 255), empty(256, 255), []),
        (empty(1024, 1024, np.int8).T, empty(1024, 1024, np.int8).T, [0, 1]),
        (empty(512, 1024), empty(1024, 1024, np.int8).T, []),
        (np.broadcast_to(empty(1, 1023), (1024, 1023)), empty(1024, 1024)[:, :-1], []),
    ],
)
def test_an_operand_is_repacked_if_it_is_slow_and_read_often(x, w, repacked):
    assert sweeps(linear, x, w) == {(REPACKED, position) for position in repacked}


@pytest.mark.parametrize("prepared", [lambda x: x, lambda x: (x + x).astype("bf16")])
def test_reordered_columns_are_stored_even_for_one_row(prepared):
    def reordered(x, w, order):
        return prepared(x)[:, order] @ w.T

    found = sweeps(reordered, empty(1, 4096), empty(4096, 4096), np.arange(4096))
    assert REPACKED in {reason for reason, _ in found}


@pytest.mark.parametrize(
    ("rows", "depth", "is_stored"), [(2048, 1024, True), (2048, 512, False), (16, 512, True)]
)
def test_a_product_is_stored_if_that_is_faster_than_computing_it_again(rows, depth, is_stored):
    arrays = empty(rows, depth), empty(4096, depth), empty(1, 4096)
    assert sweeps(centred, *arrays) == ({(SPREAD_BACK, None)} if is_stored else set())
    assert not sweeps(lambda x, w, c: centred(x, w, c).sum(-1), *arrays)


@pytest.mark.parametrize("options", [{"config": {"stages": 3}}, {"batch_invariant": True}])
def test_options_that_fix_the_kernel_keep_it(options, at_any_size):
    f, x = gemmc.jit(linear, **options), array(8, 15)
    assert sweeps(linear, x, x)
    assert not isinstance(f._specialize(f._trace((x, x), (), None)), KernelSequence)


@pytest.mark.parametrize(
    ("target", "x", "w"),
    [
        ("sm_80", array(9, 37), array(37, 24).T),
        ("sm_90a", array(32, 48, dtype=float8_e4m3fn), array(48, 16, dtype=float8_e4m3fn).T),
    ],
)
def test_repacked_operands(target, x, w, at_any_size, capsys):
    f = gemmc.jit(linear, target=target)
    np.testing.assert_array_equal(f(x, w), widened(x) @ widened(w).T)
    f.explain(x, w)
    assert "2 kernels" in capsys.readouterr().out


def test_a_compiled_kernel_takes_longer_rows_than_its_example(at_any_size):
    kernel = gemmc.jit(centred).compile(array(6, 16), array(24, 16), array(6, 24))
    arrays = array(6, 16), array(72, 16), array(6, 72)
    np.testing.assert_array_equal(kernel(*arrays), centred(*map(widened, arrays)))


def test_no_saving_takes_vast_memory():
    x, w, c = empty(16384, 1024), empty(32768, 1024), empty(1, 32768)
    assert sweeps(centred, x[:8192], w, c) and not sweeps(centred, x, w, c)
    assert sweeps(linear, empty(1024, 32767), empty(32768, 32767)) == {(REPACKED, 0)}
    # A repack must not have the logits stored.
    arrays = empty(2048, 1023), empty(4096, 1023), empty(1, 4096)
    assert not sweeps(lambda x, w, c: centred(x, w, c).sum(-1), *arrays)


def test_a_repack_does_not_part_gates():
    x, w, c = empty(1024, 1023), empty(1024, 1023), empty(1024, 1024)
    assert sweeps(lambda x, v, w, c: (x @ v.T + c) * (x @ w.T), x, w, w, c)
    assert not sweeps(lambda x, u, v, w, c: (x @ u.T, x @ v.T + c, x @ w.T * c), x, w, w, w, c)


def test_a_product_over_groups_is_not_stored():
    def shifted(x, w, ends, c):
        return gemmc.matmul(x, w, ends=ends).sum(0) + c

    w, ends = empty(2048, 1024).reshape(2, 1024, 1024), np.array([2, 5], np.int32)
    assert not sweeps(shifted, empty(1024, 1024), w, ends, empty(1024, 1024))


@pytest.mark.parametrize("depth", [1024, 40000, 40001])
def test_an_integer_product_that_could_wrap_is_not_stored(depth):
    x = empty(512, depth, np.uint8)
    assert bool(sweeps(lambda x: (y := x @ x.T) / y.max(-1, keepdims=True), x)) == (depth == 1024)


def test_a_stored_product_still_works_in_place(at_any_size):
    x, w, c = array(6, 16), array(24, 16), array(6, 24, dtype=np.float32)
    wanted = centred(*map(widened, (x, w, c)))
    assert sweeps(centred, x, w, c)
    np.testing.assert_array_equal(gemmc.jit(centred)(x, w, c, out=c), wanted)


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(8))
def test_random_layers_of_unaligned_arrays(seed, at_any_size):
    layer = random_layer(seed, products=1 + seed % 2)
    layer.arguments = [np.pad(x, 1)[(slice(1, -1),) * x.ndim] for x in layer.arguments]
    layer.check(layer.jitted(target="sm_90a")(*layer.arguments))


def test_integer_sums_that_pass_between_kernels_never_wrap_unseen():
    def centred_twice(x, w, v, dtype):
        y = (x @ w.T).astype(dtype)
        return ((y - y.max(-1, keepdims=True) // 2) / 2**32).astype("f16") @ v

    function, v = gemmc.jit(centred_twice), np.eye(8, dtype=np.float16)
    short, long = (np.full((8, k), 255, np.uint8) for k in (64, 40000))
    with pytest.raises(gemmc.Error, match=r'above K = 33025, and K is 40000; write .*"i64"'):
        function.reference(long, long, v, "i32")
    with pytest.raises(gemmc.Error, match="33025"):
        function.compile(short, short, v, "i32")(long, long, v)
    wanted = np.float16(255 * 255 * 20000 / 2**32)
    assert (function.reference(long, long, v, "i64") == wanted).all()


@pytest.mark.parametrize(
    ("rows", "columns", "is_stored"), [(1024, 4096, True), (512, 4096, False), (1024, 2048, False)]
)
def test_gathered_rows_are_stored_for_a_wide_product_of_large_groups(rows, columns, is_stored):
    def experts(x, w, ends, token):
        return gemmc.matmul(x[token], w.mT, ends=ends)

    w = empty(4 * columns, 256).reshape(4, columns, 256)
    arrays = empty(64, 256), w, np.zeros(4, np.int32), np.zeros(rows, np.int32)
    assert bool(sweeps(experts, *arrays)) == is_stored
