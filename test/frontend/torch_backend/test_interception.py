"""Whatever intercepts PyTorch's ops sees a jitted call as one, or the call is an error."""

import io

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from support.arrays.tensors import assert_close, randn  # noqa: E402
from torch._subclasses import FakeTensorMode  # noqa: E402
from torch.autograd import forward_ad  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

import gemmc  # noqa: E402
from gemmc.frontend.torch_backend import op  # noqa: E402


@gemmc.jit
def linear(x, w, scale=2.0):
    return x @ w.T * scale


def expected(x, w, scale=2.0):
    return x.float() @ w.float().T * scale


@pytest.fixture
def x(device):
    return randn(8, 32, device=device)


@pytest.fixture
def w(device, x):
    """The calls are warm, so that on a GPU they have shortcuts."""
    w = randn(16, 32, device=device)
    linear(x, w)
    return w


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, w):
        return self.function(x, w)


def saved_and_loaded(function, *arguments):
    file = io.BytesIO()
    torch.export.save(torch.export.export(Model(function), arguments, strict=False), file)
    return torch.export.load(file).module()


TRACERS = {
    "make_fx": lambda f, *given: make_fx(f)(*given),
    "pre-dispatch": lambda f, *given: make_fx(f, pre_dispatch=True)(*given),
    "symbolic": lambda f, *given: make_fx(f, tracing_mode="symbolic")(*given),
    "functionalize": lambda f, *given: make_fx(torch.func.functionalize(f))(*given),
    "export": saved_and_loaded,
}


@pytest.mark.parametrize("trace", TRACERS.values(), ids=TRACERS)
def test_a_traced_graph_holds_the_kernels(trace, x, w):
    def model(x, w):
        out = x.new_empty(8, 16, dtype=torch.float32)
        linear(x, w, out=out)
        return out, linear(w=w, x=x, scale=3.0), *linear.grouped([(x, w), (x[:4], w)])

    graph = trace(model, x, w)
    assert [node.target for node in graph.graph.nodes].count(op.RUN) == 4
    x = x + 1
    assert_close(graph(x, w), [expected(x, w, s)[:n] for s, n in [(2, 8), (3, 8), (2, 8), (2, 4)]])


def test_numbers_may_be_symbolic_or_numpys(evaluated, x, w):
    def model(x, w):
        return linear(x, w, x.shape[0]), linear(x, w, np.float32(3)), gemmc.gemm(x, w.T, alpha=2)

    graph, x = make_fx(model, tracing_mode="symbolic")(x, w), x[:5]
    assert_close(graph(x, w), [expected(x, w, 5), expected(x, w, 3), expected(x, w).bfloat16()])


def test_an_exported_call_may_have_both_kinds_of_number(evaluated, x, w):
    affine = gemmc.jit(lambda x, w, scale, shift: x @ w.T * scale + shift)
    model = saved_and_loaded(lambda x, w: affine(x, w, 0.5, 3), x, w)
    assert_close(model(x, w), expected(x, w, 0.5) + 3)


def test_a_mode_sees_one_op_and_numpys_calls_pass_it_by(x, w):
    seen = []

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    arrays = [gemmc.runtime.arrays.library_of(each).to_numpy(each) for each in (x, w)]
    with Mode():
        found, on_host = linear(x, w), linear(*arrays)
    assert seen == [op.RUN]
    assert_close((found.cpu(), torch.from_numpy(on_host)), [expected(x, w).cpu()] * 2)


def test_fake_tensors_give_a_fake_result(x, w):
    with FakeTensorMode() as mode:
        result = linear(mode.from_tensor(x), mode.from_tensor(w))
    assert (result.fake_mode, result.shape, result.dtype) == (mode, (8, 16), torch.float32)


def test_what_is_no_op_is_refused_while_pytorch_traces(x, w):
    kernel = linear.compile(x, w)
    kernel(x, w, 2.0)
    calls = [
        lambda x: kernel(x, w, 2.0),
        lambda x: linear(x, w, stream=0),
        lambda x: linear.reference(x, w),
    ]
    for call in calls:
        with pytest.raises(gemmc.Error, match="would not see this use"):
            make_fx(call)(x)
    with pytest.raises(gemmc.Error, match="out= must be"):
        make_fx(lambda x: linear(x, w, out=x))(x)
    with pytest.raises(gemmc.Error, match="the tensor requires a gradient"):
        make_fx(lambda x: linear(x, w, stream=0))(x.requires_grad_())


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_torchscripts_tracer_is_refused(x, w):
    with pytest.raises(gemmc.Error, match=r"use torch\.export"):
        torch.jit.trace(lambda x: linear(x, w), x)


@torch.fx.wrap
def wrapped(x, w):
    return linear(x, w)


def test_symbolic_tracing_is_refused_unless_the_call_is_wrapped(x, w):
    for call in (lambda x: linear(x, w), lambda scale: linear(x, w, scale)):
        with pytest.raises(gemmc.Error, match=r"torch\.fx\.wrap"):
            torch.fx.symbolic_trace(call)
    assert_close(torch.fx.symbolic_trace(lambda x, w: wrapped(x, w))(x, w), expected(x, w))


def test_a_tangent_is_never_dropped(x, w):
    kernel = linear.compile(x, w)
    calls = [linear, lambda x, w: kernel(x, w, 2.0), lambda *args: linear.grouped([args])[0]]
    for call in [*calls, make_fx(lambda x, w: linear(x, w))(x, w)]:
        with forward_ad.dual_level():
            assert_close(call(x, w), expected(x, w))
        call(x, w)
        with forward_ad.dual_level(), pytest.raises(gemmc.Error, match="has a tangent"):
            call(forward_ad.make_dual(x, x), w)


TRANSFORMS = {
    "vmap": lambda f, x: torch.vmap(f)(x[None]),
    "grad": lambda f, x: torch.func.grad(lambda x: f(x).sum())(x),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x,)),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_transform_may_reach_around_a_call_but_not_through_it(transform, x, w):
    for call in (linear, make_fx(lambda x, w: linear(x, w))(x, w)):
        with pytest.raises(gemmc.Error, match=r"cannot map|does not compute"):
            transform(lambda x, call=call: call(x, w), x)
    around = [transform(lambda y, f=f: y.sum() * f(x, w), x) for f in (linear, expected)]
    assert_close(*around)


def test_a_tensor_whose_memory_is_not_its_values_is_refused(x, w):
    class Doubled(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
            raise AssertionError("no op is needed")

    class Tagged(torch.Tensor):
        pass

    with pytest.raises(gemmc.Error, match="a Doubled defines its own ops"):
        linear(torch.Tensor._make_subclass(Doubled, x), w)
    with pytest.raises(gemmc.Error, match="resolve_neg"):
        linear(torch.complex(x.float(), x.float()).conj().imag, w)
    assert_close(linear(x.as_subclass(Tagged), w), expected(x, w))
