"""The custom call on fake GPUs. test_fake_driver.py runs this in a process of its own.

JAX lowers for its CPU backend by the rule for GPUs, and a stand-in carries XLA's buffers there.
"""

from types import SimpleNamespace

import numpy as np
import pytest
from support.fake import driver
from support.fake.arrays import clean_driver, logged  # noqa: F401 (a fixture)
from support.traced import array

import gemmc
from gemmc.runtime.arrays.dlpack_arrays import DLPackArrays

jax = pytest.importorskip("jax")

from jax.experimental.buffer_callback import buffer_callback  # noqa: E402
from jax.interpreters import mlir  # noqa: E402

from gemmc.frontend.jax_backend import custom_call, primitive  # noqa: E402

STREAM = 0x60
X, W = array(40, 256), array(8, 256)
PRODUCT = X.astype(np.float32) @ W.astype(np.float32).T


@pytest.fixture(autouse=True)
def devices(monkeypatch):
    """The GPUs that JAX has. The call runs on the last."""
    ordinals, library = [0], DLPackArrays(None)

    def through_a_gpu(callback, types):
        def run(_, results, *inputs):
            inputs, outputs = (
                [library.from_numpy(np.asarray(x), ordinals[-1]).adopted(None) for x in each]
                for each in (inputs, results)
            )
            driver.log.clear()
            callback(SimpleNamespace(stream=STREAM), outputs, *inputs)
            log = driver.log[:]
            for result, output in zip(results, outputs, strict=True):
                np.asarray(result)[...] = library.to_numpy(output)
            driver.log[:] = log

        return buffer_callback(run, types)

    monkeypatch.setattr(custom_call, "buffer_callback", through_a_gpu)
    monkeypatch.setattr(custom_call, "_local_gpus", lambda: ordinals)
    mlir.register_lowering(primitive.RUN, mlir.lower_fun(custom_call.on_gpus), platform="cpu")
    return ordinals


def test_a_run_only_launches_and_on_xlas_stream():
    f = jax.jit(gemmc.jit(lambda x, w: x @ w.T * 2.0, config={"split_k": 1}))
    for sign in (1, -1):
        np.testing.assert_array_equal(f(sign * X, W), 2 * sign * PRODUCT)
        assert {name for name, _ in driver.log} <= {"launch", "tensor map"}
        assert [launch["stream"] for launch in logged("launch")] == [STREAM]


def test_the_workspace_is_xlas_on_whichever_gpu_runs_the_call(devices):
    @gemmc.jit(target="sm_80", config={"split_k": 2})
    def f(x, w):
        y = x @ w.T
        return y - y.max(axis=0, keepdims=True)

    devices.append(1)
    np.testing.assert_array_equal(jax.jit(f)(X, W), PRODUCT - PRODUCT.max(axis=0))
    assert {(x["stream"], x["context"]) for x in logged("launch")} == {(STREAM, 101)}
    assert not logged("load")


def test_tuning_waits_for_real_arrays(capsys):
    f = gemmc.jit(lambda x, w: x @ w.T, tune=True, config={"split_k": 1})
    np.testing.assert_array_equal(jax.jit(f)(X, W), PRODUCT)
    assert "no data to measure on" in capsys.readouterr().err


def test_a_kernel_that_the_gpu_cannot_run_is_refused_while_jax_lowers(devices):
    devices[0] = 1
    f = gemmc.jit(lambda x, w: x @ w.T, target="sm_90a", config={"split_k": 1})
    with pytest.raises(gemmc.Error, match="compile for sm_80"):
        jax.jit(f).lower(X, W)
