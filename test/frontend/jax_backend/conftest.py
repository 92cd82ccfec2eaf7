"""Under `--gpu` these tests run on JAX's GPUs, and otherwise on its CPU backend."""

import numpy as np
import pytest

from gemmc.frontend.jit.reference import evaluate_reference


@pytest.fixture(autouse=True)
def devices(request):
    jax = pytest.importorskip("jax")
    is_on_gpu = request.config.getoption("--gpu") or request.node.get_closest_marker("gpu")
    if is_on_gpu and jax.default_backend() != "gpu":
        pytest.skip("this JAX has no GPU")
    found = jax.devices("gpu" if is_on_gpu else "cpu")[:2]
    with jax.default_device(found[0]), jax.default_matmul_precision("highest"):
        yield found


@pytest.fixture
def evaluated(monkeypatch):
    """The primitive runs on the NumPy evaluator, so that many programs cost no compile."""
    import jax

    from gemmc.frontend.jax_backend.primitive import RUN

    def impl(*arrays, program):
        values = program.arguments(list(map(np.array, arrays)))
        return list(map(jax.numpy.asarray, evaluate_reference(program.specialize(arrays), values)))

    monkeypatch.setattr(RUN, "impl", impl)
    with jax.disable_jit(), jax.enable_x64():
        yield
