"""Decides where kernels run and how many, and keeps the tests out of the user's cache."""

import gc
import os
import re

import pytest

# Parallel workers that each start a pool of BLAS threads spend their time spinning.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# JAX reads these once: `shard_map` needs two devices, and other libraries need the GPU's memory.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def pytest_addoption(parser):
    parser.addoption(
        "--gpu",
        action="store_true",
        help="run every kernel on the GPU; by default only the tests marked gpu use it",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA GPU, and is skipped without one")
    config.addinivalue_line("markers", "thorough: runs only under --gpu, or when -m names it")
    config.addinivalue_line("markers", "cutlass: runs only when -m names it")
    if config.getoption("--gpu") and (reason := _gpu_unavailable_reason()):
        raise pytest.UsageError(f"--gpu needs a GPU: {reason}")


def pytest_collection_modifyitems(config, items):
    for marker in ("cutlass",) if config.getoption("--gpu") else ("cutlass", "thorough"):
        if marker not in config.getoption("markexpr"):
            config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker(marker)])
            items[:] = [item for item in items if not item.get_closest_marker(marker)]


def pytest_collection_finish():
    # A simulated kernel is 100,000 closures, and each full collection would walk PyTorch too.
    gc.freeze()
    gc.set_threshold(200_000, 5, 5)


def pytest_unconfigure():
    gc.unfreeze()  # Or bindings report what was frozen as leaks.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := _gpu_unavailable_reason()):
        pytest.skip(f"no GPU: {reason}")


def _gpu_unavailable_reason():
    from gemmc.runtime import gpu_unavailable_reason

    return gpu_unavailable_reason()


@pytest.fixture(scope="session", autouse=True)
def _session_environment(pytestconfig, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        if not os.environ.get("GEMMC_CACHE_DIR"):
            patch.setenv("GEMMC_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("GEMMC_COMPILE_AHEAD", "0")
        # The tests are for a GPU's own target, also where that would fail its check.
        patch.setenv("GEMMC_NATIVE", os.environ.get("GEMMC_NATIVE") or "1")
        patch.setenv("GEMMC_DEVICE", "cuda" if pytestconfig.getoption("--gpu") else "simulator")
        yield


@pytest.fixture(autouse=True)
def _gpu_tests_use_the_gpu(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.node.get_closest_marker("gpu"):
            patch.setenv("GEMMC_DEVICE", "cuda")
        yield


@pytest.fixture(autouse=True)
def _kernels_keep_to_proven_forms(monkeypatch):
    from support.foreign.proven import require_proven

    from gemmc.simulator import Module

    launch = Module.launch

    def launch_and_check(module, *arguments, **options):
        launch(module, *arguments, **options)
        require_proven(module.forms)

    monkeypatch.setattr(Module, "launch", launch_and_check)


@pytest.fixture(autouse=True)
def _exact_targets_need_their_own_gpu(request):
    target = getattr(request.node, "callspec", None) and request.node.callspec.params.get("target")
    if request.config.getoption("--gpu") and re.fullmatch(r"sm_\d+a", str(target)):
        from gemmc.runtime.devices import device_for

        if f"({target.removesuffix('a')})" not in device_for([]).name:
            pytest.skip(f"this GPU does not run {target}")


@pytest.fixture
def cuda_build_of_pytorch():
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
