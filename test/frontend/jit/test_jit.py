"""Whole calls, from a Python function to a kernel that runs."""

import copy
import math
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from support.traced import array, assert_like_numpy

import gemmc
from gemmc.dialect.plan.config import SCHEDULES
from gemmc.frontend.compile import isolation
from gemmc.frontend.jit import kernels
from gemmc.passes import pipeline
from gemmc.runtime.devices import simulated

X, W, BIAS = array(5, 16), array(24, 16), array(24)
EXPECTED = X.astype(np.float32) @ W.astype(np.float32).T + BIAS


def linear(x, w, bias):
    return x @ w.T + bias


@gemmc.jit
def product(x, w):
    return x @ w.T


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    """The modules that this process compiles, starting from an empty cache."""
    modules, compile_module = [], pipeline.compile_module
    monkeypatch.setenv("GEMMC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(
        pipeline, "compile_module", lambda m, *how: modules.append(m) or compile_module(m, *how)
    )
    return modules


def test_a_folded_call_with_a_mask_a_number_and_two_results():
    def function(x, w, mask, scale):
        y = x @ w.T * scale * mask
        return y, y > 0

    assert_like_numpy(function, array(2, 5, 16), W, array(2, 5, 1, dtype=bool), 0.5, run="kernel")


def test_torch_tensors_come_back_as_tensors():
    torch = pytest.importorskip("torch")
    f = gemmc.jit(lambda x, w, bias: linear(x, w, bias).astype(torch.bfloat16))
    args = [torch.from_numpy(a).bfloat16() for a in (X, W, BIAS)]
    for y in (f(*args), f.reference(*args)):
        torch.testing.assert_close(y, torch.from_numpy(EXPECTED).bfloat16(), rtol=0, atol=0)
    with pytest.raises(gemmc.Error, match=r"argument 'w': .* requires a gradient"):
        f(args[0], args[1].requires_grad_(), args[2], out=y)
    with pytest.raises(gemmc.Error, match="not one of its arguments"):
        gemmc.jit(lambda x: args[0] @ x)(args[0].T)
    assert f.compile(*(a.to("meta") for a in args)).ptx


def test_arrays_that_no_view_serves_go_through_copies():
    buffer = np.zeros((5, 48), np.float32)
    out = buffer[:, ::2]
    assert gemmc.jit(linear)(X[::-1], W, BIAS, out=out) is out
    np.testing.assert_array_equal(out, EXPECTED[::-1])
    assert not buffer[:, 1::2].any()


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (np.empty((5, 24), np.float16), r"out is f16 of shape \(5, 24\), but the result is f32"),
        (np.empty((1, 24), np.float32), r"the result is f32 of shape \(5, 24\)"),
        ((EXPECTED, EXPECTED), "out= needs 1 arrays"),
        (3, "out= takes an array"),
        (np.broadcast_to(np.float32(0), (5, 24)), "read-only"),
    ],
)
def test_a_wrong_out(out, message):
    with pytest.raises(gemmc.Error, match=message):
        gemmc.jit(linear)(X, W, BIAS, out=out)


def test_a_saved_kernel_takes_the_functions_arrays_at_other_sizes(tmp_path):
    f = gemmc.jit(lambda x, w, scale: x @ w * scale)
    f.compile(array(2, 1, 16), W.T, array(2, 1, 1), target="sm_80").save(tmp_path / "k.gemm")
    kernel = gemmc.runtime.load(tmp_path / "k.gemm")
    args = array(3, 7, 32), array(8, 32).T, array(3, 7, 1)
    assert ".target sm_80" in kernel.ptx
    np.testing.assert_array_equal(kernel(*args), f.reference(*args))
    with pytest.raises(gemmc.Error, match="scale has shape"):
        kernel(*args[:2], array(3, 6, 1))


def test_compile_refuses_an_array_that_a_call_would_copy():
    with pytest.raises(gemmc.Error, match="'x' must be made contiguous"):
        gemmc.jit(linear).compile(X[::-1], W, BIAS)


def test_options_reach_the_kernel():
    f = gemmc.jit(target="sm_89", config={"stages": 2}, max_sms=3)(linear)
    kernel = f.compile(X, W, BIAS)
    assert (kernel.config["stages"], kernel.max_sms) == (2, 3)
    assert ".target sm_89" in kernel.ptx


def test_threads_and_other_sizes_share_one_compilation(compilations):
    f = gemmc.jit(linear)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda rows: f(X[:rows], W, BIAS), [1, 3, 5]))
    for result in results:
        np.testing.assert_array_equal(result, EXPECTED[: len(result)])
    f.compile(np.empty((8, 16), np.float16), W, BIAS)
    assert len(compilations) == 1


def test_a_warm_call_sees_a_changed_closure_value():
    scale = 2
    f = gemmc.jit(lambda x, w, bias: linear(x, w, bias) * scale)
    np.testing.assert_array_equal(f(X, W, BIAS), EXPECTED * 2)
    scale = 3
    np.testing.assert_array_equal(f(X, W, BIAS), EXPECTED * 3)


def test_precompile_leaves_nothing_to_compile(compilations):
    gemmc.jit(linear).precompile(X, W, BIAS, m=[1, 2, 50_000])
    f = gemmc.jit(linear)
    f.compile(np.empty((50_000, 16), np.float16), W, BIAS)
    np.testing.assert_array_equal(f(X[:1], W, BIAS), EXPECTED[:1])
    assert not compilations
    with pytest.raises(gemmc.Error, match="m= takes numbers of rows"):
        f.precompile(X, W, BIAS, m=[-1])


def test_precompile_refuses_one_row_where_it_leaves_a_choice(compilations):
    gemmc.jit(linear).precompile(X[:1], W, BIAS, m=[1, 2])
    np.testing.assert_array_equal(gemmc.jit(linear)(X[:2], W, BIAS), EXPECTED[:2])
    assert not compilations
    with pytest.raises(gemmc.Error, match=r"which of 'x', 'bias' grow .* two rows or more"):
        gemmc.jit(linear).precompile(X[:1], W, BIAS[None], m=[1, 2])


@pytest.mark.parametrize("leading", [(), (3,)])
def test_a_sweep_of_rows_needs_at_most_32_kernels_and_precompile_has_them_all(
    monkeypatch, tmp_path, leading
):
    """Only the jobs count, so one program stands in for all."""
    program = gemmc.jit(linear).compile(X, W, BIAS).program
    monkeypatch.setenv("GEMMC_CACHE_DIR", str(tmp_path))
    batches = []
    monkeypatch.setattr(
        isolation, "run_all", lambda jobs, _: batches.append(jobs) or [program] * len(jobs)
    )
    w, bias = np.empty((1024, 2048), np.float16), np.empty(1024, np.float16)
    x, f = np.empty((3 * 16384, 2048), np.float16), gemmc.jit(linear)

    def rows(m):
        return x[: m * math.prod(leading)].reshape(*leading, m, -1)

    most = 16384 // math.prod(leading)
    f.precompile(rows(7), w, bias, m=range(1, most + 1))
    (jobs,) = batches
    assert 1 < len(jobs) <= 32
    monkeypatch.setattr(kernels, "_compile", None)
    monkeypatch.setattr(kernels.TuningKey, "planned", None)
    for m in (
        *range(1, 70),
        *range(70, most, 331),
        *(2**i + d for i in range(most.bit_length() - 1) for d in (0, 1)),
    ):
        f.compile(rows(m), w, bias)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_max_sms_bounds_every_schedule(monkeypatch, schedule):
    monkeypatch.setenv("GEMMC_DEVICE", "simulator")
    grids = []
    monkeypatch.setattr(simulated, "RESIDENT_CLUSTERS", 132)
    monkeypatch.setattr(simulated._SimulatedCall, "run", lambda _, launches: grids.extend(launches))
    gemmc.jit(linear, config={"schedule": schedule}, max_sms=5)(array(4096, 16), W, BIAS)
    assert [3 < launch.ctas <= 5 for launch in grids] == [True]


def test_a_jitted_function_is_copied_and_pickled_like_a_plain_one():
    assert copy.deepcopy(product) is product
    assert pickle.loads(pickle.dumps(product)) is product


def test_the_function_may_go_by_keyword_and_float_names_f64():
    f = gemmc.jit(f=lambda x, w, bias: linear(x, w, bias).astype(float))
    np.testing.assert_array_equal(f.reference(X, W, BIAS), EXPECTED.astype(float), strict=True)


def test_any_kind_of_function_is_an_argument():
    f = gemmc.jit(lambda x, w, bias, activation: activation(linear(x, w, bias)))
    for activation, expected in [
        (abs, abs(EXPECTED)),
        (partial(gemmc.maximum, 2), np.maximum(EXPECTED, 2)),
        (gemmc.jit(lambda y: -y), -EXPECTED),
    ]:
        np.testing.assert_array_equal(f.reference(X, W, BIAS, activation), expected)


def test_a_tuple_of_integers_is_specialised_on():
    f = gemmc.jit(lambda x, w, bias, limits=(0, None): gemmc.clip(linear(x, w, bias), *limits))
    np.testing.assert_array_equal(f(X, W, BIAS), np.maximum(EXPECTED, 0))
    np.testing.assert_array_equal(f(X, W, BIAS, (-1, 2)), np.clip(EXPECTED, -1, 2))
    with pytest.raises(gemmc.Error, match=r"argument 'limits': .* a tuple of integers"):
        f(X, W, BIAS, (0.5, 2))


def test_gemm_never_reads_c_when_beta_is_zero():
    ones, c = np.ones((8, 4), np.float16), np.full((8, 8), np.nan, np.float16)
    np.testing.assert_array_equal(
        gemmc.gemm(ones, ones.T, c, beta=0), np.full_like(c, 4), strict=True
    )


def test_gemm_lets_no_nan_of_the_product_through_when_alpha_is_zero():
    a, c = np.resize(np.float16([1, np.nan, np.inf]), (8, 4)), np.full(8, -0.0, np.float16)
    assert gemmc.gemm(a, a.T, c, alpha=0, beta=1).tobytes() == np.tile(c, 8).tobytes()
    np.testing.assert_array_equal(gemmc.gemm(a, a.T, alpha=0.0), np.zeros((8, 8)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
def test_gemm_takes_its_type_from_out(dtype):
    ones, total = np.ones((8, 4), np.float16), np.full((8, 8), 2**24 + 2, dtype)
    assert gemmc.gemm(ones, ones.T, total, alpha=0.75, beta=1, out=total) is total
    np.testing.assert_array_equal(total, dtype(2**24 + 5))


def test_gemm_in_place_with_run_time_factors(compilations):
    ones, c = np.ones((8, 64), np.float16), np.ones((8, 8), np.float32)
    assert gemmc.gemm(ones, ones.T, c, beta=1, out_dtype="f32", out=c) is c
    assert (c == 65).all()
    gemmc.gemm(ones, ones.T, c, alpha=0.5, beta=-2, out_dtype=np.float32, out=c)
    assert (c == 32 - 130).all()
    assert len(compilations) <= 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"beta": 1}, "with beta=1, c must be an array"),
        ({"c": BIAS}, "c needs a beta"),
        ({"alpha": "2"}, "alpha must be a real number"),
        ({"c": BIAS[:5], "beta": 0}, r"c has shape \(5,\), which does not broadcast"),
        ({"c": BIAS[:5], "beta": 1}, r"test_jit.py:\d+: shapes .* do not broadcast"),
    ],
)
def test_gemm_refuses(arguments, message):
    with pytest.raises(gemmc.Error, match=message):
        gemmc.gemm(X, W.T, **arguments)


@pytest.mark.parametrize(
    ("statement", "absent"),
    [
        ("import gemmc", {"mlir", "torch", "ml_dtypes", "numpy"}),
        ("import gemmc.runtime", {"mlir", "torch", "gemmc.frontend", "gemmc.dialect"}),
        ("from gemmc import Error, gelu, gemm, jit", {"mlir", "torch", "ml_dtypes"}),
    ],
)
def test_imports_are_lean(statement, absent):
    script = f"import sys; {statement}; print(*sys.modules)"
    assert not absent & set(
        subprocess.check_output([sys.executable, "-c", script], text=True).split()
    )


def test_every_public_name_resolves():
    assert all(hasattr(gemmc, name) for name in gemmc.__all__)


@pytest.mark.gpu
def test_copies_run_on_the_given_stream():
    torch = pytest.importorskip("torch")
    f = gemmc.jit(linear)
    w, bias = torch.from_numpy(W).cuda(), torch.from_numpy(BIAS).cuda()
    x = torch.zeros(5, 32, dtype=torch.float16, device="cuda")[:, ::2]
    out = torch.zeros(5, 48, device="cuda")[:, ::2]
    values, stream = torch.from_numpy(X).cuda(), torch.cuda.Stream()
    f(x, w, bias, out=out)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**7)  # A copy on any other stream would now read zeros.
        x.copy_(values)
    f(x, w, bias, out=out, stream=stream)
    stream.synchronize()
    np.testing.assert_array_equal(out.cpu().numpy(), EXPECTED)
