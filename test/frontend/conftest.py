"""With --gpu, tensors are on the GPU and Inductor generates its kernels as it does for a user."""

import logging
import sys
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


@pytest.fixture
def fuse(device, evaluated):
    """Each argument is a tensor, or the shape of one in bf16."""
    import torch
    from support.arrays.tensors import randn
    from support.fusion import Fusion

    def run(function, *arguments, expected=None, **options):
        tensors = [(randn(*x) if type(x) is tuple else x).to(device) for x in arguments]
        return Fusion(
            function, tensors, None if expected is None else expected.to(device), **options
        )

    torch.manual_seed(0)
    return run


@pytest.fixture
def evaluated_layers(device, monkeypatch):
    """The same for `gemmc.nn.Linear`, outside a graph or under another backend."""
    from gemmc.frontend.nn import linear
    from gemmc.frontend.weights.layer import jitted_layer

    for module in (linear, sys.modules.get("gemmc.frontend.torch_backend.linear_op")):
        if module and device == "cpu":
            monkeypatch.setattr(module, "jitted_layer", lambda form: jitted_layer(form).reference)
