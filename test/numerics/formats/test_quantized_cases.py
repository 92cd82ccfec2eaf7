"""Kinds of fault that GEMM libraries have shipped: scales, zero points, checkpoints, workspaces."""

import functools

import numpy as np
import pytest
from support.arrays.checkpoints import FORMATS, checkpoint
from support.arrays.quantized import as_torch, dequantized, integers, pack, powers_of_two
from support.guarded import (
    Guarded,
    Layout,
    Pitched,
    assert_equal,
    by_device,
    on_gpu,
    small_integers,
)

import gemmc

both_paths = pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
fp8_paths = pytest.mark.parametrize(
    "target", [pytest.param("sm_89", marks=pytest.mark.thorough), "sm_90a"]
)


@functools.cache
def jitted(function, target):
    """One tile on the simulator, so that sizes share a kernel and few blocks run."""
    config = None if on_gpu() else {"tile": (64, 128, 128)}
    return gemmc.jit(function, target=target, config=config)


def linear(x, w):
    return x @ w.mT


def blockwise(a, a_scales, b, b_scales):
    return gemmc.scale(a, a_scales, (1, 128)) @ gemmc.scale(b, b_scales, (128, 128)).T


def four_bit(x, q, scales, zeros):
    return x @ gemmc.scale(gemmc.unpack(q, "u4"), scales, (1, 128), zeros).T


def hamming(a, b):
    return gemmc.matmul(gemmc.unpack(a, "b1"), gemmc.unpack(b, "b1").T, op="xor_popc")


@fp8_paths
def test_fp8_ones_of_odd_sizes_with_no_gap_between_rows(target):
    n = by_device(37, 253)
    with Guarded() as arrays:
        x, w = (arrays.input(np.ones((rows, 1029)), "e4m3", Pitched(1029)) for rows in (65, n))
        out = jitted(linear, target)(x, w, out=arrays.output((65, n), "f32", Pitched(n)))
        assert_equal(out, np.full((65, n), 1029), "f32")


def blockwise_ones(target, m, n, k, a_scales, b_scales, order="row"):
    with Guarded() as arrays:
        return jitted(blockwise, target)(
            arrays.input(np.ones((m, k)), "e4m3"),
            arrays.input(a_scales, "f32", Layout(order)),
            arrays.input(np.ones((n, k)), "e4m3"),
            arrays.input(b_scales, "f32"),
        )


@fp8_paths
@pytest.mark.parametrize("order", ["row", "column"])
def test_square_scales_are_not_read_transposed(target, order):
    powers = 2.0 ** np.arange(4)[:, None]
    out = blockwise_ones(target, 4, 128, 512, powers * np.ones(4), np.ones((1, 4)), order)
    assert_equal(out, 512 * powers * np.ones(128), "f32")


@fp8_paths
def test_partial_blocks_of_scales(target):
    out = blockwise_ones(target, 5, 576, 576, np.ones((5, 5)), np.ones((5, 1)) + np.arange(5))
    assert_equal(out, np.full((5, 576), 1600), "f32")


@both_paths
def test_zero_points(target):
    def run(x, q, scales, zeros):
        with Guarded() as arrays:
            typed = zip((x, pack(q), scales, zeros), ("f16", "u8", "f16", "u8"), strict=True)
            return jitted(four_bit, target)(*(arrays.input(*each) for each in typed))

    for zero, wanted in [(0, 384), (15, -1536)]:
        out = run(np.ones((1, 128)), np.full((8, 128), 3), np.ones((8, 1)), np.full((8, 1), zero))
        assert_equal(out, np.full((1, 8), wanted), "f32")

    rng, zeros = np.random.default_rng(0), integers(0, 16, 24, 3)
    out = run(rng.standard_normal((5, 384)), zeros.repeat(128, 1), rng.random((24, 3)), zeros)
    assert_equal(out, np.zeros((5, 24)), "f32")


def loaded(format, tensors, **options):
    place = functools.partial(as_torch, device="cuda") if on_gpu() else np.asarray
    return gemmc.load_weight(format, **options, **{name: place(t) for name, t in tensors.items()})


def test_a_stored_gptq_zero_point_of_15_is_0_and_carries_nothing():
    stored = [15, 0, 15, 15, 7, 15, 14, 15]
    tensors = {
        "qweight": pack(np.full((128, 8), 3), axis=0, dtype=np.int32),
        "qzeros": pack([stored], dtype=np.int32),
        "scales": np.ones((1, 8), np.float16),
    }
    x = Guarded().input(np.ones((1, 128)), "f16")
    out = jitted(linear, "sm_90a")(x, loaded("gptq", tensors, zero_borrows=False))
    assert_equal(out, [128 * (3 - np.array([0, 1, 0, 0, 8, 0, 15, 0]))], "f32")


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("target", "dtype", "leading"),
    [("sm_80", "f16", ()), pytest.param("sm_90a", "bf16", (3,), marks=pytest.mark.thorough)],
    ids=["sm_80", "sm_90a-stacked"],
)
def test_checkpoints(format, target, dtype, leading):
    m, n, k = by_device((5, 136, 256), (77, 1000, 1152))
    tensors, value = checkpoint(format, (*leading, n, k))
    x = small_integers(*leading, m, k)
    weight = loaded(format, tensors, group_size=32 if format == "mxfp4" else 128)
    with Guarded() as arrays:
        out = jitted(linear, target)(arrays.input(x, dtype), weight)
        assert_equal(out, x @ value.swapaxes(-1, -2), "f32")


@both_paths
def test_fp8_results_saturate_and_keep_nan(target):
    function = gemmc.jit(lambda x, w, c: (x @ w.T * c).astype("e4m3"), target=target)
    with Guarded() as arrays:
        x, w = (arrays.input(np.ones((rows, 32)), "bf16") for rows in (3, 5))
        out = function(x, w, arrays.input([32, -32, np.nan, np.inf, -np.inf], "f32"))
        assert_equal(out, [[448, -448, np.nan, 448, -448]] * 3, "e4m3")


@pytest.mark.parametrize(("dtype", "result"), [("e4m3", "bf16"), ("i8", "i32"), ("f64", "f64")])
def test_blas_call_takes_narrow_and_wide_types(dtype, result):
    a, b = small_integers(9, 40), small_integers(40, 24)
    with Guarded() as arrays:
        assert_equal(gemmc.gemm(arrays.input(a, dtype), arrays.input(b, dtype)), a @ b, result)


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["sm_89", "sm_90a"])
def test_a_replayed_graph_reads_the_new_scales(target):
    torch = pytest.importorskip("torch")

    def drawn(seed):
        a, b = small_integers(300, 384, seed=seed), small_integers(264, 384, seed=seed)
        a_scales, b_scales = powers_of_two(300, 3, seed=seed), powers_of_two(3, 3, seed=seed)
        typed = zip((a, a_scales, b, b_scales), ("e4m3", "f32") * 2, strict=True)
        wanted = dequantized(a, a_scales, (1, 128)) @ dequantized(b, b_scales, (128, 128)).T
        return [Guarded().input(*each) for each in typed], wanted

    function, (tensors, _) = jitted(blockwise, target), drawn(0)
    function(*tensors)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = function(*tensors)
    for news, wanted in map(drawn, (1, 2)):
        for tensor, new in zip(tensors, news, strict=True):
            tensor.copy_(new)
        graph.replay()
        assert_equal(out, wanted, "f32")


@pytest.mark.gpu
@pytest.mark.parametrize("captured", [False, True], ids=["streams", "graphs"])
def test_two_xor_products_at_once_keep_their_bit_counts_apart(captured):
    """Each round swaps in other bits, so counts left from the round before are wrong too."""
    torch = pytest.importorskip("torch")
    function = jitted(hamming, "sm_90a")

    def drawn(seed):
        a, b = (integers(0, 2, rows, 2048, seed=seed).astype(np.float32) for rows in (300, 264))
        wanted = (a @ (1 - b).T + (1 - a) @ b.T).astype(np.int32)
        return [as_torch(array, "cuda") for array in (pack(a), pack(b), wanted)]

    def job(seed):
        """Gives a function that runs two rounds, and their running count of wrong elements."""
        rounds, wrong = [drawn(seed), drawn(seed + 1)], torch.zeros((), device="cuda")

        def run():
            for a, b, wanted in rounds:
                wrong.add_((function(a, b) != wanted).sum())

        run()
        if not captured:
            return run, wrong
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            run()
        return lambda alive=rounds: graph.replay(), wrong

    jobs = [(torch.cuda.Stream(), *job(seed)) for seed in (0, 2)]
    torch.cuda.synchronize()
    for _ in range(500):
        for stream, run, _ in jobs:
            with torch.cuda.stream(stream):
                run()
    torch.cuda.synchronize()
    assert [float(wrong) for *_, wrong in jobs] == [0, 0]
