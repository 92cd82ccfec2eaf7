"""Kinds of fault that GEMM libraries have shipped: BLAS's rules, threads, graphs and huge sizes."""

import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.guarded import Guarded, assert_equal, by_device, small_integers, to_numpy

import gemmc

both_paths = pytest.mark.parametrize("target", ["sm_80", "sm_90a"])


def linear(x, w):
    return x @ w.mT


def test_beta_of_zero_never_reads_c():
    with Guarded() as arrays:
        a, b = arrays.input(np.ones((24, 4)), "f16"), arrays.input(np.ones((4, 40)), "f16")
        c = arrays.input(np.full((24, 40), np.nan), "f16")
        assert_equal(gemmc.gemm(a, b, c, beta=0), np.full((24, 40), 4), "f16")


def test_the_output_may_be_c_on_the_first_call():
    with Guarded() as arrays:
        a, b = arrays.input(np.ones((24, 64)), "f16"), arrays.input(np.ones((64, 40)), "f16")
        c = arrays.output((24, 40), "f16", values=np.ones((24, 40)))
        gemmc.gemm(a, b, c, beta=1, out=c)
        assert_equal(c, np.full((24, 40), 65), "f16")


def test_the_first_call_comes_from_a_new_thread():
    x, w = small_integers(24, 32), small_integers(40, 32)
    with Guarded() as arrays, ThreadPoolExecutor(1) as thread:
        call = thread.submit(gemmc.jit(linear), arrays.input(x, "f16"), arrays.input(w, "f16"))
        assert_equal(call.result(), x @ w.T, "f32")


def test_the_first_call_comes_from_backward():
    torch = pytest.importorskip("torch")
    x, w = small_integers(24, 32), small_integers(40, 32)
    operands = [torch.as_tensor(Guarded().input(values, "f16")) for values in (x, w)]

    class ProductAsGradient(torch.autograd.Function):
        @staticmethod
        def forward(_, leaf):
            return leaf.clone()

        @staticmethod
        def backward(_, gradient):
            return gemmc.jit(linear)(*operands)

    leaf = torch.zeros(24, 40, device=operands[0].device, requires_grad=True)
    ProductAsGradient.apply(leaf).sum().backward()
    assert_equal(leaf.grad, x @ w.T, "f32")


def sparse_matrix(shape, dtype, pitch):
    """Only the pages that are touched take memory."""
    itemsize = np.dtype(dtype).itemsize
    flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0)
    memory = mmap.mmap(-1, ((shape[0] - 1) * pitch + shape[1]) * itemsize, flags)
    return np.ndarray(shape, dtype, memory, strides=(pitch * itemsize, itemsize))


@both_paths
@pytest.mark.parametrize("skew", [0, 1], ids=["aligned", "unaligned"])
def test_offsets_past_2_to_the_31_through_a_huge_pitch(target, skew, monkeypatch):
    monkeypatch.setenv("GEMMC_DEVICE", "simulator")
    m, n, k = 18, 19, 20
    x, w, c, out = (
        sparse_matrix(shape, np.float16, pitch=2**27 + skew)
        for shape in [(m, k), (n, k), (m, n), (m, n)]
    )
    x[...], w[...], c[...] = (small_integers(*array.shape) for array in (x, w, c))
    out[...] = np.nan
    gemmc.jit(lambda x, w, c: (x @ w.T + c).astype("f16"), target=target)(x, w, c, out=out)
    assert_equal(out, x.astype(np.float64) @ w.T + c, "f16")


@pytest.mark.gpu
@both_paths
@pytest.mark.parametrize("n", [128256, 128257], ids=["aligned", "unaligned"])
def test_a_result_of_more_than_2_to_the_31_elements(target, n):
    torch = pytest.importorskip("torch")
    x, w = (torch.ones(rows, 64, dtype=torch.bfloat16, device="cuda") for rows in (16800, n))
    out = torch.full((16800, n), torch.nan, dtype=torch.bfloat16, device="cuda")
    gemmc.jit(lambda x, w: (x @ w.T).astype("bf16"), target=target)(x, w, out=out)
    extremes = [float(extreme) for extreme in out.aminmax()]
    del out
    torch.cuda.empty_cache()
    assert extremes == [64, 64]


@pytest.mark.gpu
@both_paths
def test_an_operand_of_more_than_2_to_the_31_elements(target):
    torch = pytest.importorskip("torch")
    m, k = 2**19 + 77, 4096
    factors = torch.arange(m, device="cuda") % 7
    x = factors.half()[:, None].repeat(1, k)
    out = gemmc.jit(linear, target=target)(x, torch.ones(8, k, dtype=torch.half, device="cuda"))
    del x
    torch.cuda.empty_cache()
    assert_equal(out, np.broadcast_to(to_numpy(factors.int())[:, None] * k, (m, 8)), "f32")


@pytest.mark.gpu
@both_paths
def test_a_batch_past_the_grid_limit(target):
    torch = pytest.importorskip("torch")
    factors = (torch.arange(70000, device="cuda") % 7)[:, None, None]
    x = factors.half().repeat(1, 16, 16)
    out = torch.full(x.shape, torch.nan, device="cuda")
    gemmc.jit(linear, target=target)(x, torch.ones_like(x), out=out)
    assert bool((out == 16 * factors).all())


@pytest.mark.gpu
@both_paths
def test_a_replayed_graph_reads_the_new_inputs(target):
    torch = pytest.importorskip("torch")
    function = gemmc.jit(lambda x, w, scales: x @ w.T * scales, target=target)
    shapes = (300, 200), (264, 200), (264,)
    tensors = [torch.ones(shape, dtype=torch.half, device="cuda") for shape in shapes]
    function(*tensors)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = function(*tensors)
    for seed in range(2):
        x, w, scales = values = [small_integers(*shape, seed=seed) for shape in shapes]
        for tensor, new in zip(tensors, values, strict=True):
            tensor.copy_(torch.from_numpy(new))
        graph.replay()
        assert_equal(out, x @ w.T * scales, "f32")


@both_paths
@pytest.mark.parametrize("dtype", ["bf16", pytest.param("e4m3", marks=pytest.mark.gpu)])
def test_a_batch_invariant_row_has_the_same_bits_at_any_m_and_position(target, dtype):
    """Few columns and a deep K invite a split."""
    m, n, k = by_device((70, 16, 520), (4500, 512, 4096))
    draw, arrays = np.random.default_rng(0).standard_normal, Guarded()
    x, w = (arrays.input(draw((rows, k)), dtype) for rows in (m, n))
    function = gemmc.jit(linear, target=target, batch_invariant=True)
    whole = to_numpy(function(x, w))
    for rows in by_device([1, 17], [1, 2, 7, 16, 17, 64, 65, 129, 300, 1024, 2049, 4096]):
        for first in (3, m - rows):
            assert_equal(function(x[first : first + rows], w), whole[first : first + rows], "f32")


@both_paths
@pytest.mark.parametrize("order", [pytest.param("C", marks=pytest.mark.thorough), "F"])
def test_one_batch_invariant_row_hides_its_order_and_what_broadcasts(target, order):
    def normalised(x, w, bias, factor):
        y = x @ w.T
        return y * gemmc.rsqrt((y * y).mean(-1, keepdims=True) + factor) + bias

    draw = np.random.default_rng(0).standard_normal
    x, w = (draw((rows, 512)).astype(np.float16) for rows in (16, 128))
    others = w, draw((1, 128), np.float32), np.ones((1, 1), np.float32)
    function = gemmc.jit(normalised, target=target, batch_invariant=True)
    whole = function(np.asarray(x, order=order), *others)
    rows = [function(x[row : row + 1], *others) for row in range(16)]
    np.testing.assert_array_equal(np.concatenate(rows), whole)


def test_the_fields_that_batch_invariant_leaves_free_change_no_bit():
    def centred(x, w):
        y = x @ w.T
        return y - y.mean(-1, keepdims=True)

    draw = np.random.default_rng(0).standard_normal
    x, w = (draw((rows, 136)).astype(np.float16) for rows in (70, by_device(136, 4488)))
    fixed = {"tile": (64, 16, 64), "warps": (4, 1), "schedule": "cooperative", "split_k": 1}
    free = [
        {"cluster": cluster, "stages": stages, "raster": stages - 1}
        for stages, cluster in enumerate([(1, 1), (1, 2), (2, 1)], 2)
    ]
    first, *others = (gemmc.jit(centred, target="sm_90a", config=fixed | c)(x, w) for c in free)
    for other in others:
        np.testing.assert_array_equal(other, first)


@pytest.mark.parametrize("rows", [1, 0])
def test_a_preset_that_needs_alignment_takes_any_rows_of_an_aligned_matrix(rows):
    """The rows' length is odd and their pitch is not."""
    function = gemmc.jit(linear, target="sm_90a", config={"tile": (64, 32, 32), "cluster": (2, 1)})
    x, w = small_integers(8, 31), small_integers(32, 31)
    with Guarded() as arrays:
        out = function(arrays.input(x, "f16")[:rows], arrays.input(w, "f16"))
        assert_equal(out, x[:rows] @ w.T, "f32")


@pytest.mark.gpu
@pytest.mark.parametrize("config", [{}, {"cluster": (2, 1)}, {"split_k": 2}, {"split_k": "stream"}])
@pytest.mark.parametrize("rows", [3, 200])
def test_a_kernel_that_starts_early_waits_for_the_one_before(rows, config):
    """Each call reads what the last one wrote, and overwrites what that one read."""
    torch = pytest.importorskip("torch")
    step = gemmc.jit(lambda x, shift: (x @ shift.T + 1).astype("f16"), config=config)
    shift = torch.eye(1024, dtype=torch.float16, device="cuda").roll(100, 0)
    start = torch.randint(-500, 500, (rows, 1024), device="cuda").half()
    here, there = start.clone(), torch.empty_like(start)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(50):
            step(here, shift, out=there)
            step(there, shift, out=here)
    for _ in range(10):
        graph.replay()
    assert torch.equal(here, start.roll(100 * 1000, 1) + 1000)
