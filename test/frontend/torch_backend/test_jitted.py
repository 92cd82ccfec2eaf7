"""A jitted function inside a compiled model. `fullgraph=True` makes any graph break an error."""

import sys

import pytest

torch = pytest.importorskip("torch")

from support.arrays.tensors import assert_close, randn  # noqa: E402

import gemmc  # noqa: E402
from gemmc.frontend.torch_backend import op  # noqa: E402
from gemmc.frontend.torch_backend.program import TracedProgram  # noqa: E402


@gemmc.jit(config={"tile": (64, 64, 64)})
def linear(x, w, alpha=1.0, *, activation=gemmc.relu, dtype="bf16"):
    return (activation(x @ w.T) * alpha).astype(dtype)


@pytest.fixture
def x(device):
    return randn(2, 8, 32, device=device)


@pytest.fixture
def w(device):
    return randn(48, 32, device=device)


@pytest.fixture
def traced():
    """Compiles with Dynamo alone, and keeps the graphs in `.graphs`."""

    def backend(module, inputs):
        compile.graphs.append(module.graph)
        return module

    def compile(function, **options):
        return torch.compile(function, backend=backend, **{"fullgraph": True, **options})

    torch.compiler.reset()
    compile.graphs = []
    return compile


def programs_in(graph):
    return [node.args[0] for node in graph.nodes if node.target is op.RUN]


def test_it_runs_in_a_graph_of_any_size(compiled, x, w):
    def model(x, w, alpha):
        return linear(x + 1, w, alpha, activation=gemmc.relu, dtype=torch.bfloat16) * 2

    ours = compiled(model, dynamic=True)
    for rows, alpha in [(8, 0.5), (5, 3.0)]:
        part = x[:, :rows].contiguous()
        assert_close(ours(part, w, alpha), model(part, w, alpha), 0)


def test_the_op_is_sound_and_keeps_the_options(traced, x, w):
    traced(lambda x, w: linear(x, w, 2.0))(x, w)
    (text,) = programs_in(*traced.graphs)
    assert TracedProgram.parse(text).options == {"config": {"tile": [64, 64, 64]}}
    torch.library.opcheck(op.RUN, (text, [x, w], [2.0]))
    with pytest.raises(gemmc.Error, match="has version 1, not 2"):
        op.RUN(text.replace('"version":2', '"version":1'), [x, w], [2.0])
    with pytest.raises(gemmc.Error, match="traced for arguments of other types"):
        op.RUN(text, [x.half(), w], [2.0])


def test_a_change_to_what_the_function_reads_takes_effect(traced, evaluated, x, w):
    def scaled_by(factor):
        return gemmc.jit(lambda x, w: (x @ w.T) * factor[0])

    factor = [2.0]
    first, second = scaled_by(factor), scaled_by([-1.0])
    model = traced(lambda function: function(x, w))
    product = x.float() @ w.float().T
    assert_close(model(first), 2 * product)
    assert_close(model(second), -product)
    assert_close(model(first), 2 * product)
    assert len(traced.graphs) == 2
    factor[0] = 3.0
    assert_close(model(first), 3 * product)


def test_results_of_other_shapes_follow_symbolic_sizes(traced, evaluated, x, w):
    @gemmc.jit
    def statistics(x, w):
        y = x @ w.T
        return gemmc.pool(y, (2, 2), "max"), y.sum(axis=-1)

    def model(x, w):
        pooled, sums = statistics(x, w)
        return pooled.new_ones(pooled.shape) + pooled, sums.view(sums.shape)

    ours = traced(model, dynamic=True)
    for rows in (x[0], x[:, :6].reshape(12, 32)):
        pooled, sums = statistics.reference(rows, w)
        assert_close(ours(rows.clone(), w), (pooled + 1, sums))
    assert len(traced.graphs) == 1


def test_a_quantised_weight_and_out(traced, evaluated, x, device):
    codes = torch.randint(-(2**31), 2**31, (48, 4), dtype=torch.int32, device=device)
    scales = randn(48, 2, device=device)
    weight = gemmc.load_weight("compressed-tensors", weight_packed=codes, weight_scale=scales)
    out = x.new_empty(2, 8, 48)
    assert traced(lambda x: linear(x, weight, out=out))(x) is out
    assert_close(out, linear.reference(x, weight))


def test_blass_call(traced, evaluated, x, w):
    ours = traced(lambda x, w: gemmc.gemm(x[0], w.T, w[:, 0], alpha=2, beta=1))(x, w)
    assert_close(ours, 2 * x[0] @ w.T + w[:, 0])


def test_other_calls_break_the_graph_and_are_not_traced(traced, x, w):
    kernel = linear.compile(x, w)

    def model(x):
        return kernel(x, w, 1.0) + linear.reference(x, w)

    assert_close(traced(model, fullgraph=False)(x), model(x), 0)
    assert len(traced.graphs) == 1


def test_a_wrong_call_raises_what_it_does_in_eager_mode(traced, x, w):
    model = traced(lambda x, w, **options: linear(x, w, **options), fullgraph=False)
    with pytest.raises(gemmc.Error, match="requires a gradient"):
        model(x, w.clone().requires_grad_(), out=linear(x, w))
    with pytest.raises(gemmc.Error, match="unknown element type 'f17'"):
        model(x, w, dtype="f17")
    with pytest.raises(gemmc.Error, match=r"out is bf16 of shape \(2, 8, 32\)"):
        model(x, w, out=x.clone())


def times(factor):
    return lambda y: y * factor


@pytest.mark.parametrize("wrapped", [False, True])
def test_closures_of_one_code_are_told_apart(traced, x, w, wrapped):
    def model(x, w, activation):
        return linear(x, w, activation=(lambda y: activation(y)) if wrapped else activation)

    ours = traced(model)
    for factor in (2, 4):
        assert_close(ours(x, w, times(factor)), linear(x, w, activation=times(factor)), 0)


class Scaled(torch.nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    @gemmc.jit(config={"tile": (64, 64, 64)})
    def product(self, x, w):
        return x @ w.T * self.scale

    def forward(self, x, w):
        self.last = x  # The method does not read this.
        return self.product(x, w)


def test_a_method_follows_its_module(traced, x, w):
    first, second = Scaled(2), Scaled(4)
    once = Scaled(1).product(x, w)
    for module in (first, second):
        assert_close(traced(module)(x, w), module.scale * once, 0)
    first.scale = 4
    assert_close(traced(first)(x, w), 4 * once, 0)
    reference = traced(lambda x, w: first.product.reference(x, w), fullgraph=False)
    assert_close(reference(x, w), first.product.reference(x, w), 0)


GAIN = 1


def test_what_the_compiled_code_assigns_reaches_the_function(traced, x, w, monkeypatch):
    monkeypatch.setitem(globals(), "GAIN", 1)
    module, gained = Scaled(1), gemmc.jit(lambda x, w: module.product(x, w) * GAIN)
    once = module.product(x, w)

    def by_attribute(x, w):
        module.scale = 2
        return module.product(x, w)

    def by_global(x, w):
        global GAIN
        GAIN = 2
        return gained(x, w)

    assert_close(traced(by_attribute, fullgraph=False)(x, w), 2 * once, 0)
    assert_close(traced(by_global, fullgraph=False)(x, w), 4 * once, 0)


def test_tracing_a_call_never_walks_the_imported_modules(monkeypatch):
    """Dynamo fails if an import changes them meanwhile, as one on another thread may."""
    from torch._dynamo.variables.builder import VariableBuilder

    wrapped, wrap = [], VariableBuilder._wrap
    monkeypatch.setattr(VariableBuilder, "_wrap", lambda b, x: wrapped.append(x) or wrap(b, x))
    x = torch.ones(8, 16, dtype=torch.float16)
    torch._dynamo.export(lambda x: gemmc.gemm(x, x.T))(x)
    assert wrapped and not any(each is sys.modules for each in wrapped)
