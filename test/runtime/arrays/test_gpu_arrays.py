"""CuPy, JAX and DLPack on a GPU. A slow producer comes first, so that a missing wait shows."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.arrays.producers import Producer

import gemmc
from gemmc.runtime import device_for
from gemmc.runtime.arrays import library_of, view_of
from gemmc.runtime.devices.driver import bindings, call

pytestmark = pytest.mark.gpu

_RANDOM = np.random.default_rng(0)
A, B = (_RANDOM.integers(-2, 3, (256, 256)).astype(np.float16) for _ in range(2))
PRODUCT = A.astype(np.float32) @ B.T.astype(np.float32)
_DELAY_CYCLES = 100_000_000


@gemmc.jit
def product(a, b):
    return a @ b.T


@pytest.fixture(autouse=True)
def _compiled_beforehand():
    """A compile would outlast any producer."""
    product(A, B)


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def jax():
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no GPU")
    return jax


def late(torch, values):
    """A tensor that holds its values only a while later, on the current stream."""
    source, tensor = torch.tensor(values, device="cuda"), torch.zeros(values.shape).half().cuda()
    torch.cuda._sleep(_DELAY_CYCLES)
    return tensor.copy_(source)


def test_cupy_runs_on_its_current_stream_or_on_a_given_one(cupy, torch):
    stream = cupy.cuda.Stream(non_blocking=True)
    b = cupy.asarray(B)
    assert view_of(b).address == b.data.ptr
    product(b, b)
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)), stream:
        result = product(cupy.from_dlpack(late(torch, A)), b)
        assert isinstance(result, cupy.ndarray)
        np.testing.assert_array_equal(result.get(), PRODUCT)
        a = cupy.from_dlpack(late(torch, A))
    result = product(a, b, stream=stream)
    stream.synchronize()
    np.testing.assert_array_equal(result.get(), PRODUCT)


def test_cupys_warm_calls_take_the_fast_path(cupy, monkeypatch):
    f, a, b = gemmc.jit(product), cupy.asarray(A), cupy.asarray(B)
    f(a, b)
    monkeypatch.setattr(f, "_call_in_general", None)
    stream = cupy.cuda.Stream(non_blocking=True)
    cupy.cuda.Device().synchronize()
    with stream:
        np.testing.assert_array_equal(f(a[2:], b).get(), PRODUCT[2:])
    result = f(b, a, stream=stream)
    stream.synchronize()
    np.testing.assert_array_equal(result.get(), PRODUCT.T)


def test_cupys_strided_arrays_and_reference(cupy):
    a, b = cupy.asarray(A.repeat(2, axis=1))[:, ::2], cupy.asarray(B[::-1].copy())[::-1]
    out = cupy.zeros((256, 512), np.float32)
    product(a, b, out=out[:, ::2])
    np.testing.assert_array_equal(out.get()[:, ::2], PRODUCT)
    np.testing.assert_array_equal(product.reference(a, b).get(), PRODUCT)


def test_cupy_and_pytorch_on_their_own_streams(cupy, torch):
    a = cupy.asarray(A)
    with torch.cuda.stream(torch.cuda.Stream()):
        product(a, torch.tensor(B, device="cuda"))
        np.testing.assert_array_equal(product(a, late(torch, B)).get(), PRODUCT)


def test_a_producer_on_a_side_stream(torch):
    b = Producer(torch.tensor(B, device="cuda"))
    product(b, b)
    with torch.cuda.stream(torch.cuda.Stream()):
        result = torch.from_dlpack(product(Producer(late(torch, A)), b))
        np.testing.assert_array_equal(result.cpu(), PRODUCT)
        strided = Producer(late(torch, A.repeat(2, axis=1))[:, ::2])
        np.testing.assert_array_equal(torch.from_dlpack(product(strided, b)).cpu(), PRODUCT)


def test_jax_waits_for_the_kernel_and_the_host_does_not(jax, torch):
    a, b = jax.device_put(A), jax.device_put(B)
    assert view_of(a).address == a.unsafe_buffer_pointer()
    np.testing.assert_array_equal(product(-a, b) + 1, 1 - PRODUCT)
    torch.cuda._sleep(4 * _DELAY_CYCLES)  # On the default stream, as the kernel is.
    result = product(a, b)
    assert not torch.cuda.default_stream().query()
    assert isinstance(result, jax.Array)
    np.testing.assert_array_equal(result + 1, PRODUCT + 1)
    np.testing.assert_array_equal(product.reference(a, b), PRODUCT)


def test_the_kernel_waits_for_jax(jax):
    @jax.jit
    def slowly(x):
        return jax.lax.fori_loop(0, 4001, lambda _, value: -value, x)

    a, b = jax.device_put(A), jax.device_put(B)
    for _ in range(2):
        np.testing.assert_array_equal(product(slowly(a), b), -PRODUCT)


@pytest.fixture(params=["torch", "cupy", "jax", "dlpack"])
def shared(request, torch):
    """Gives an array of each library in the memory of a tensor that is ready."""
    if request.param == "torch":
        return lambda tensor: tensor
    if request.param == "dlpack":
        return Producer
    library = request.getfixturevalue(request.param)
    return getattr(library, "dlpack", library).from_dlpack


def values_of(array):
    return library_of(array).to_numpy(array)


@contextlib.contextmanager
def in_green_context(torch, sms):
    green = pytest.importorskip("torch.cuda.green_contexts").GreenContext.create(num_sms=sms)
    green.set_context()
    try:
        yield green
    finally:
        torch.cuda.synchronize()
        green.pop_context()


@pytest.mark.parametrize("stream", [0, 1, 2])
@pytest.mark.parametrize("step", [1, 2])
def test_the_default_streams_by_their_handles(torch, shared, stream, step):
    b = torch.tensor(B.repeat(step, axis=1), device="cuda")[:, ::step]  # A step takes a copy.
    a = shared(torch.tensor(A, device="cuda"))
    for _ in range(3):
        result = product(a, b, stream=stream)
        torch.cuda.synchronize()
        np.testing.assert_array_equal(values_of(result), PRODUCT)


def test_threads_own_streams_share_no_workspace(torch):
    split = gemmc.jit(lambda a, b: a @ b.T, config={"split_k": 4})
    a, b = torch.tensor(A, device="cuda"), torch.tensor(B, device="cuda")
    scaled = [a * factor for factor in range(4)]
    split(a, b)

    def run(x):
        results = [split(x, b, stream=2) for _ in range(200)]
        torch.cuda.synchronize()
        return torch.stack(results).cpu().numpy()

    with ThreadPoolExecutor(4) as pool:
        for factor, results in enumerate(pool.map(run, scaled)):
            assert (results == factor * PRODUCT).all()


@pytest.mark.parametrize("stream", [None, 1])
def test_a_call_in_a_green_context_waits_for_that_contexts_work(torch, shared, stream):
    a = shared(torch.tensor(A, device="cuda"))
    product(a, torch.tensor(B, device="cuda"))
    with in_green_context(torch, 16):
        context = int(call("cuCtxGetCurrent"))
        results = [product(a, late(torch, B), stream=stream) for _ in range(4)]
        assert int(call("cuCtxGetCurrent")) == context
    for result in results:
        np.testing.assert_array_equal(values_of(result), PRODUCT)


@pytest.mark.parametrize("config", [{}, {"split_k": "stream"}, {"cluster": (2, 1)}])
def test_green_contexts_come_and_go_and_each_has_its_own_sms(torch, config):
    function = gemmc.jit(lambda a, b: a @ b.T, config=config)
    a, b = (torch.tensor(np.tile(x, (8, 4)), device="cuda") for x in (A, B))
    expected = torch.tensor(np.tile(4 * PRODUCT, (8, 8)), device="cuda")
    variant = function.compile(a, b).program.variants[0]
    resident = {}
    for sms in (16, 32, 16):
        with in_green_context(torch, sms):
            for _ in range(2):
                assert torch.equal(function(a, b), expected)
                assert torch.equal(product.grouped([(a, b)])[0], expected)
            assert device_for([]).name.startswith(f"{sms} SMs of ")
            resident[sms] = device_for([]).load(variant, variant.launches[0]).resident_clusters
        assert torch.equal(function(a, b), expected)
    whole = device_for([]).load(variant, variant.launches[0]).resident_clusters
    assert resident[16] < resident[32] < whole


def test_a_green_contexts_stream_takes_the_call_there(torch):
    green = pytest.importorskip("torch.cuda.green_contexts").GreenContext.create(num_sms=16)
    a, stream = torch.tensor(A, device="cuda"), green.Stream()
    torch.cuda.synchronize()
    assert device_for([], stream.cuda_stream).name.startswith("16 SMs of ")
    with torch.cuda.stream(stream):
        for _ in range(3):
            np.testing.assert_array_equal(product(a, late(torch, B)).cpu(), PRODUCT)
    torch.cuda.empty_cache()


def test_host_arrays_run_in_contexts_that_the_caller_creates_and_destroys():
    device = call("cuDeviceGet", 0)
    options = (None, 0) if bindings().CUDA_VERSION >= 13000 else (0,)
    for _ in range(3):
        context = call("cuCtxCreate", *options, device)
        try:
            np.testing.assert_array_equal(product(A, B), PRODUCT)
            assert device_for([]).context == int(context)
        finally:
            call("cuCtxDestroy", context)
    np.testing.assert_array_equal(product(A, B), PRODUCT)
