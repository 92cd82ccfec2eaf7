"""With --gpu, tensors are on the GPU and Inductor generates its kernels as it does for a user."""

import logging
from functools import partial

import pytest


@pytest.fixture(scope="session")
def device(pytestconfig):
    return "cuda" if pytestconfig.getoption("--gpu") else "cpu"


@pytest.fixture(scope="session", autouse=True)
def _inductor_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("inductor")))
        yield


@pytest.fixture(autouse=True)
def _no_structured_trace(monkeypatch):
    """PyTorch takes pytest's log handler for a wish to record every graph, which is slow."""
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "addHandler", lambda handler: None)


@pytest.fixture
def compiled(device):
    """`torch.compile` with our backend. On the CPU, Inductor calls ATen to spare a C++ compile."""
    import torch

    from gemmc.frontend.torch_backend import compile_graph

    torch.compiler.reset()
    torch.manual_seed(0)
    with torch._inductor.config.patch(fallback_by_default=device == "cpu"):
        yield partial(torch.compile, backend=compile_graph, fullgraph=True)


@pytest.fixture
def evaluated(device, monkeypatch):
    """On the CPU, NumPy evaluates each kernel's IR, which spares its compile."""
    from gemmc.frontend.torch_backend import op

    def load(text):
        program, function = real(text)
        evaluate = partial(function.reference)
        evaluate.specialize, evaluate._kernels = function.specialize, function._kernels
        return program, evaluate

    real = op.load
    if device == "cpu":
        monkeypatch.setattr(op, "load", load)
