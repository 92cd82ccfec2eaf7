"""Warm calls, tuning and groups on PyTorch's CUDA tensors."""

import json

import pytest

import gemmc
from gemmc.frontend.cache import tuning_store
from gemmc.frontend.jit import tuning
from gemmc.frontend.jit.function import Jitted
from gemmc.passes.planning import row_class

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cuda_build_of_pytorch")]


def numbers(*shape):
    """So small that every sum is exact."""
    return torch.randint(-3, 4, shape, device="cuda").half()


def add(x, w, c, alpha):
    return alpha * (x @ w.T) + c


def expected(x, w, c, alpha):
    return add(x.double(), w.double(), c.double(), alpha).float()


def test_warm_calls_at_new_rows_and_addresses(monkeypatch):
    f, w = gemmc.jit(add), numbers(256, 512)
    rows = [m for m in range(2, 256) if row_class(m) == row_class(100)]
    rows = [100, rows[-1], rows[0], rows[-2], 100]
    calls = [(numbers(m, 512), w, numbers(m, 256).float(), m / 4) for m in rows]
    for args in calls[:1]:
        f(*args)
        f(*args, out=torch.empty_like(args[2]))
    monkeypatch.setattr(Jitted, "_call_in_general", None)
    side = torch.cuda.Stream()
    for args in calls * 2:
        wanted = expected(*args)
        assert torch.equal(f(*args), wanted)
        side.wait_stream(torch.cuda.current_stream())
        result = f(*args, stream=side)
        side.synchronize()
        assert torch.equal(result, wanted)
        assert torch.equal(f(*args, out=args[2]), wanted)


def test_a_warm_call_in_a_graph_and_in_inference_mode():
    f, args = gemmc.jit(add), (numbers(16, 4096), numbers(512, 4096), numbers(512), 1.0)
    f(*args)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = f(*args)
    for _ in range(2):
        args[0].copy_(numbers(16, 4096))
        graph.replay()
        assert torch.equal(result, expected(*args))
    with torch.inference_mode():
        assert torch.equal(f(*args), expected(*args))


def test_several_kernels_warm_in_a_graph_and_tuned(monkeypatch, tmp_path):
    def chain(x, v, w):
        h = gemmc.clip((x - x.max(-1, keepdims=True)).astype("f16") @ v.T, -8, 8)
        return x + h.astype("f16") @ w.T

    def wanted(x, v, w):
        h = ((x - x.amax(-1, keepdim=True)).double() @ v.double().T).clamp(-8, 8)
        return (x + h @ w.double().T).float()

    f, args = gemmc.jit(chain), (numbers(16, 4096), numbers(1024, 4096), numbers(4096, 1024))
    assert torch.equal(f(*args), wanted(*args))
    graph = torch.cuda.CUDAGraph()
    with monkeypatch.context() as patch, torch.cuda.graph(graph):
        patch.setattr(Jitted, "_call_in_general", None)
        result = f(*args)
    for _ in range(20):
        args[0].copy_(numbers(16, 4096))
        graph.replay()
        assert torch.equal(result, wanted(*args))
    monkeypatch.setenv("GEMMC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "CANDIDATES", 2)
    assert torch.equal(gemmc.jit(chain, tune=True)(*args), wanted(*args))
    assert len(json.loads(tuning_store.path().read_text())["winners"]) == 2


def test_tuning_in_place(monkeypatch, tmp_path):
    monkeypatch.setenv("GEMMC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "CANDIDATES", 4)
    x, w, c, _ = args = numbers(200, 1024), numbers(768, 1024), numbers(200, 768).float(), 2.0
    before, wanted = (x.clone(), w.clone()), expected(*args)
    assert torch.equal(gemmc.jit(add, tune=True)(*args, out=c), wanted)
    assert all(map(torch.equal, (x, w), before))
    (entry,) = json.loads(tuning_store.path().read_text())["winners"]
    assert 1 < entry["microseconds"] < 500
    assert json.loads(json.dumps(gemmc.jit(add).compile(*args).config)) == entry["config"]


def test_a_group_eagerly_and_in_a_graph():
    f, sizes = gemmc.jit(add), [(300, 256, 512), (0, 64, 64), (1, 520, 64), (129, 8, 1024)]
    problems = [(numbers(m, k), numbers(n, k), numbers(n), 0.5) for m, n, k in sizes]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = f.grouped(problems)
    for _ in range(2):
        problems[0][0].copy_(numbers(300, 512))
        eager = f.grouped(problems[::-1])[::-1]
        graph.replay()
        for args, *results in zip(problems, captured, eager, strict=True):
            assert all(torch.equal(result, expected(*args)) for result in results)
