"""Under `--gpu` these tests run on JAX's GPUs, and otherwise on its CPU backend."""

import pytest


@pytest.fixture(autouse=True)
def devices(request):
    jax = pytest.importorskip("jax")
    is_on_gpu = request.config.getoption("--gpu") or request.node.get_closest_marker("gpu")
    if is_on_gpu and jax.default_backend() != "gpu":
        pytest.skip("this JAX has no GPU")
    found = jax.devices("gpu" if is_on_gpu else "cpu")[:2]
    with jax.default_device(found[0]), jax.default_matmul_precision("highest"):
        yield found
