"""CuPy, JAX and DLPack on a GPU. A slow producer comes first, so that a missing wait shows."""

import os

import numpy as np
import pytest
from support.producers import Producer

import gemmc
from gemmc.runtime.arrays import view_of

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
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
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
