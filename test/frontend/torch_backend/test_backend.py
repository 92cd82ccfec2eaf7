"""`torch.compile` with our backend, from end to end."""

import importlib.metadata
import re
import subprocess
import sys
from functools import partial

import pytest

torch = pytest.importorskip("torch")

from support.arrays.tensors import assert_close, randn  # noqa: E402
from support.tools import ROOT  # noqa: E402
from torch._dynamo.utils import counters  # noqa: E402
from torch.nn.functional import gelu, linear  # noqa: E402

import gemmc  # noqa: E402
from gemmc.frontend.torch_backend import compile_graph, op, reporting  # noqa: E402
from gemmc.frontend.torch_backend.graph_pass import FuseProducts  # noqa: E402


def layer(x, w, bias):
    return gelu(linear(x, w, bias))


@pytest.fixture
def arguments(device):
    return [randn(*shape, device=device) for shape in [(2, 8, 32), (32, 32), (32,)]]


def with_gradients(function, arguments):
    leaves = [argument.detach().requires_grad_() for argument in arguments]
    result = function(*leaves)
    weights = torch.linspace(-1, 2, result.numel()).to(result).view_as(result)
    return result, torch.autograd.grad(result, leaves, weights)


def test_the_manuals_example_finds_the_backend_by_its_name(compiled, evaluated, capsys):
    if "gemmc" not in importlib.metadata.entry_points(group="torch_dynamo_backends").names:
        pytest.skip("gemmc is not installed")
    page = (ROOT / "docs" / "guide" / "5-pytorch.md").read_text()
    example, printed = re.findall(r"(?ms)^```(?:python|text)\n(.*?)^```$", page)[:2]
    exec(compile(example, "model.py", "exec"), {})
    unlocated = partial(re.sub, r"  at .*\n", "")
    assert unlocated(capsys.readouterr().out) == unlocated(printed)


def test_inductor_compiles_the_rest(compiled, arguments):
    def model(x, w, bias):
        return layer(x.flip(0), w, bias).sum(-1)

    options = {"fallback_by_default": False, "cpp.simdlen": 0, "cpp.vec_isa_ok": False}
    with reporting() as report:
        assert_close(compiled(model, options=options)(*arguments), model(*arguments))
    assert "1 x fused addmm of bf16[16, 32] and bf16[32, 32]" in str(report)
    assert report.fused[0].site == f"{__file__}:{layer.__code__.co_firstlineno + 1}"


def test_one_graph_trains_at_every_size_under_autocast(compiled, evaluated, device):
    model = torch.autocast(device, torch.bfloat16)(layer)
    ours = compiled(model, dynamic=True)
    with reporting() as report:
        for rows in [(2, 8), (3, 5)]:
            shapes = [(*rows, 32), (48, 32), (48,)]
            tensors = [randn(*shape, dtype=torch.float32, device=device) for shape in shapes]
            assert_close(with_gradients(ours, tensors), with_gradients(model, tensors))
    assert (len(report.fused), report.left) == (3, [])


def test_a_size_may_depend_on_data(compiled, evaluated, arguments):
    def model(x, w, bias):
        return layer(x[x[..., 0] > 0], w, bias)

    with reporting() as report:
        assert_close(compiled(model)(*arguments), model(*arguments))
    assert "erf" in report.fused[0].epilogue


def test_a_cached_graph_needs_nothing_of_the_process_that_made_it(compiled, arguments):
    expected = compiled(layer)(*arguments)
    torch.compiler.reset()
    op.load.cache_clear()
    hits = counters["inductor"]["fxgraph_cache_hit"]
    assert torch.equal(compiled(layer)(*arguments), expected)
    assert counters["inductor"]["fxgraph_cache_hit"] == hits + 1
    torch.compiler.reset()
    with reporting() as report:
        compiled(layer)(*arguments)
    assert len(report.fused) == 1


def test_reduce_overhead_replays_the_kernels(compiled, evaluated, arguments, device):
    ours = compiled(layer, mode="reduce-overhead")
    skips = counters["inductor"]["cudagraph_skips"]
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        arguments[0] = torch.randn_like(arguments[0])
        assert_close(with_gradients(ours, arguments), with_gradients(layer, arguments))
    if device == "cuda":
        from torch._inductor.cudagraph_trees import get_manager

        assert counters["inductor"]["cudagraph_skips"] == skips
        assert list(get_manager(0, create_if_none_exists=False).get_roots())


def test_a_pass_that_was_in_the_hook_runs_first(compiled, arguments):
    seen = []
    options = {
        "post_grad_custom_pre_pass": lambda graph: seen.extend(n.target for n in graph.nodes)
    }
    assert_close(compiled(layer, options=options)(*arguments), layer(*arguments))
    assert torch.ops.aten.addmm.default in seen


def test_a_pass_in_the_hook_learns_whether_the_graph_is_for_inference(
    compiled, evaluated, arguments
):
    base = getattr(torch._inductor.custom_graph_pass, "CustomInferenceAwareGraphPass", None)
    if base is None:
        pytest.skip("this PyTorch has no such passes")
    seen = []

    class Pass(base):
        def __call__(self, graph, is_inference):
            seen.append(is_inference)

        def uuid(self):
            return None

    ours = compiled(layer, options={"post_grad_custom_pre_pass": Pass()})
    assert_close(ours(*arguments), layer(*arguments))
    ours(*(argument.requires_grad_() for argument in arguments))
    assert seen == [True, False]


@pytest.mark.thorough
def test_the_cpp_wrapper_calls_kernels_of_one_result_and_of_several(compiled, arguments):
    scaled = gemmc.jit(lambda x, w, scale: (x @ w * scale).astype("bf16"))

    def model(x, w, bias):
        y = linear(layer(x, w, bias), w)
        return y, y.relu(), scaled(x, w, 0.5)

    with reporting() as report:
        assert_close(compiled(model, options={"cpp_wrapper": True})(*arguments), model(*arguments))
    assert [kernel.results for kernel in report.fused] == [1, 2]


@pytest.mark.parametrize("backend", ["inductor", "gemmc"])
def test_ops_for_the_cpp_wrapper_have_no_quotes_and_no_list_of_one(evaluated, arguments, backend):
    """Ours does without Inductor's patterns, which `pattern_matcher=False` turns off."""
    from torch._inductor.fx_passes.post_grad import pass_patterns
    from torch.fx.experimental.proxy_tensor import make_fx

    one, two = gemmc.jit(lambda x, w: x @ w), gemmc.jit(lambda x, w: (x @ w, -(x @ w)))
    module = make_fx(lambda x, w: (one(x, w), *two(x, w)), tracing_mode="fake")(*arguments[:2])
    expected = module(*arguments[:2])
    with torch._inductor.config.patch(cpp_wrapper=True):
        (FuseProducts(None) if backend == "gemmc" else pass_patterns[0].apply)(module.graph)
    module.recompile()
    assert re.findall(r"gemmc\.(\w+)", module.code) == ["run_one", "run_several"]
    assert '"' not in module.code
    assert_close(module(*arguments[:2]), expected, 0)


def test_a_gpus_kernels_compile_in_the_background(compiled, arguments, monkeypatch, tmp_path):
    from gemmc.dialect.hardware.targets import DEFAULT_TARGET
    from gemmc.frontend.torch_backend.aten import products
    from gemmc.runtime import device_for

    def in_this_process(*_):
        raise AssertionError("the first call compiled its kernel")

    monkeypatch.setenv("GEMMC_CACHE_DIR", str(tmp_path))
    target_of = products.target_of
    monkeypatch.setattr(products, "target_of", lambda node: target_of(node) or DEFAULT_TARGET)
    monkeypatch.setattr(op, "gpu_of", lambda _: device_for([]))
    monkeypatch.setattr("gemmc.passes.pipeline.compile_module", in_this_process)
    op.load.cache_clear()
    with reporting():
        assert_close(compiled(layer, dynamic=True)(*arguments), layer(*arguments))


def test_a_process_can_still_fork_for_cuda_after_the_import():
    script = """if True:
        import torch
        torch.cuda.is_available = torch.cuda.init = None
        import gemmc.frontend.torch_backend.jitted
        assert torch.ops.gemmc.run and torch.ops.gemmc.linear and torch.ops.gemmc.run_one
    """
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def test_an_unknown_option_is_refused():
    with pytest.raises(gemmc.Error, match="it has no 'max_autotuna'"):
        compile_graph(None, [], options={"max-autotuna": True})
