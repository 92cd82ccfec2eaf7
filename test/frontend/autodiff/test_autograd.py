"""A jitted function among the rest of PyTorch's autograd."""

import pytest

torch = pytest.importorskip("torch")

import numpy as np  # noqa: E402
from support.arrays.layers import written  # noqa: E402
from support.fuzzing.gradients import check, jitted, random_function, tensors  # noqa: E402
from support.tools import ROOT  # noqa: E402
from torch.nn.functional import cross_entropy, silu  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

import gemmc  # noqa: E402
from gemmc.frontend.torch_backend import op  # noqa: E402

SWIGLU = "cast(cast(silu(x @ gate.T) * (x @ up.T), 'bf16') @ down.T, 'bf16')"


@gemmc.jit
def layer(x, w, bias, alpha=0.5):
    y = gemmc.silu(x @ w.T + bias) * alpha
    return y - y.mean(0)


def expected(x, w, bias, alpha=0.5):
    y = silu(x @ w.T + bias) * alpha
    return y - y.mean(0)


def data(device, rows=6, dtype=torch.float64):
    return list(tensors({"x": (rows, 16), "w": (12, 16), "bias": (12,)}, device, dtype).values())


def with_gradients(function, leaves, *others):
    y = function(*leaves, *others)
    return y, *torch.autograd.grad(y.sin().sum(), leaves)


def swiglu_data(device, rows, width, inner):
    shapes = {"x": (rows, width), "gate": (inner, width), "up": (inner, width)}
    return tensors(shapes | {"down": (width, inner)}, device, torch.bfloat16)


def saved_by(function, *arguments):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x), lambda x: x):
        function(*arguments)
    return [(x.dtype, *x.shape) for x in saved if not any(x is each for each in arguments)]


def test_kernels_train_a_fused_layer(device):
    shapes = {"x": (20, 16), "w": (24, 16), "b": (24,)}
    check("cast(gelu(x @ w.T + b), 'bf16')", tensors(shapes, device, torch.bfloat16), 2**-7)


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(4))
def test_kernels_of_random_functions(seed, device):
    dtype, library_type, tolerance = (
        ("bf16", torch.bfloat16, 3e-2),
        ("f64", torch.float64, 1e-10),
    )[seed % 2]
    text, shapes = random_function(seed, dtype)
    check(text, tensors(shapes, device, library_type), tolerance)


@pytest.mark.thorough
def test_the_guides_page():
    page, names = (ROOT / "docs" / "guide" / "9-training.md").read_text(), {}
    exec(page.partition("```python\n")[2].partition("```")[0], names)
    x, gate, up, head = leaves = [names[name] for name in ("x", "gate", "up", "head")]
    hidden = silu(x.double() @ gate.double().T) * (x.double() @ up.double().T)
    loss = cross_entropy(hidden @ head.double().T, names["labels"])
    for leaf, wanted in zip(leaves, torch.autograd.grad(loss, leaves), strict=True):
        assert (leaf.grad - wanted).norm() < 2**-6 * wanted.norm()


@pytest.mark.gpu
def test_a_large_layer_gives_the_same_bits_on_every_run(cuda_build_of_pytorch):
    arguments = swiglu_data("cuda", 3000, 1024, 1536)
    function = jitted(SWIGLU, list(arguments))
    first, *others = (check(SWIGLU, arguments, 2**-6, function=function) for _ in range(3))
    assert all(all(map(torch.equal, first, other)) for other in others)


@pytest.mark.parametrize("alpha", [0.25, 3, np.float32(2)])
def test_numbers_and_keywords(alpha, evaluated, device):
    found = with_gradients(lambda x, w, b: layer(x, alpha=alpha, bias=b, w=w), data(device))
    assert_close(found, with_gradients(expected, data(device), float(alpha)))


def test_sizes_share_their_programs(evaluated, device):
    programs = []
    for rows in (6, 7, 40):
        leaves = data(device, rows)
        assert_close(with_gradients(layer, leaves), with_gradients(expected, leaves))
        programs.append(len(op._sites))
    assert len(set(programs)) == 1


def test_what_is_saved_goes_by_cost(evaluated, device):
    def saved(text, width):
        arguments = swiglu_data(device, 4, width, 24)
        return saved_by(jitted(text, list(arguments)), *arguments.values())

    assert saved(SWIGLU, 512) == [(torch.bfloat16, 4, 24)] * 3
    assert saved(SWIGLU, 16) == []
    assert saved("cast(relu(x @ up.T), 'bf16')", 512) == [(torch.bool, 4, 24)]
    assert saved("cast(x @ up.T, 'bf16')", 512) == []


@pytest.mark.parametrize(("frozen", "products"), [("", 9), ("x", 7), ("x gate up", 4)])
def test_only_the_products_that_are_needed_run_and_count(frozen, products, evaluated, device):
    arguments = swiglu_data(device, 4, 512, 24)
    for name in frozen.split():
        arguments[name].requires_grad_(False)
    with FlopCounterMode(display=False) as counter:
        jitted(SWIGLU, list(arguments))(*arguments.values())[0].sum().backward()
    assert counter.get_total_flops() == products * 2 * 4 * 512 * 24


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(use_reentrant, evaluated, device):
    ours, theirs = data(device), data(device)
    checkpoint(layer, *ours, use_reentrant=use_reentrant).sin().sum().backward()
    expected(*theirs).sin().sum().backward()
    assert_close([x.grad for x in ours], [x.grad for x in theirs])


def test_autocast_rounds_the_operands_only_where_it_records_a_gradient(evaluated, device):
    x, w, bias = leaves = data(device, dtype=torch.float32)
    with torch.no_grad():
        exact = layer.reference(*leaves)
        rounded = expected(x.bfloat16().float(), w.bfloat16().float(), bias)
    with torch.autocast(device, torch.bfloat16):
        y, *gradients = with_gradients(layer, leaves)
        with torch.no_grad():
            assert_close(layer(*leaves), exact)
    assert_close(y, rounded)
    assert not torch.allclose(y, exact)
    assert_close(gradients, list(with_gradients(expected, leaves)[1:]), rtol=0, atol=2e-2)


@pytest.mark.gpu
def test_a_warm_call_notices_gradients(cuda_build_of_pytorch):
    leaves = data("cuda", dtype=torch.float32)
    with torch.no_grad():
        assert not any(layer(*leaves).requires_grad for _ in range(2))
    assert layer(*leaves).requires_grad


def test_an_input_that_changed_and_a_second_derivative_are_errors(evaluated, device):
    x, w, bias = data(device)
    with pytest.raises(gemmc.Error, match="no second derivative"):
        torch.autograd.grad(layer(x, w, bias).sum(), x, create_graph=True)
    y = layer(hidden := x * 2, w, bias)
    hidden += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_change_to_a_closure_reaches_the_gradient(evaluated, device):
    x, w, _ = data(device)
    function = gemmc.jit(lambda x, w: x @ w.T * factor)
    for factor in (2.0, 3.0):
        assert_close(torch.autograd.grad(function(x, w).sum(), x)[0][0], w.sum(0) * factor)


def test_one_compiled_graph_trains_at_every_size(compiled, evaluated, device):
    ours = compiled(lambda *leaves: layer(*leaves).cos(), dynamic=True)
    for rows, stance in ((6, "default"), (9, "fail_on_recompile")):
        leaves = data(device, rows)
        with torch.compiler.set_stance(stance):
            found = with_gradients(ours, leaves)
        assert_close(found, with_gradients(lambda *leaves: expected(*leaves).cos(), leaves))


@pytest.mark.thorough
def test_views_have_gradients_at_symbolic_sizes(compiled, evaluated, device):
    text = "y = x @ w; p, q = split(y, 2); y[1:, ::2].mean(), concatenate([p * q, x], 1)"
    function = jitted(text, "xw")
    ours = compiled(lambda x, w: function(x, w), backend="aot_eager", dynamic=True)
    for rows in (6, 9):
        check(text, tensors({"x": (rows, 8), "w": (8, 12)}, device), function=ours)


@pytest.mark.thorough
def test_a_compiled_graph_follows_autocast_and_checkpoints(compiled, evaluated, device):
    def model(*leaves):
        return checkpoint(lambda *values: layer(*values), *leaves, use_reentrant=False)

    leaves = data(device, dtype=torch.float32)
    ours = compiled(model, backend="aot_eager")
    for is_on in (True, False):
        with torch.autocast(device, torch.bfloat16, enabled=is_on):
            assert_close(with_gradients(ours, leaves), with_gradients(layer, leaves))
    with torch.autocast(device, torch.bfloat16), torch.no_grad():
        y = ours(*leaves)
    assert_close(y, expected(*leaves))


@pytest.mark.parametrize("name", ["gptq", "fp8-block", "nvfp4", "nf4"])
def test_a_quantised_layer_passes_gradients_to_its_input(name, evaluated, device):
    format, stored, weight = written(name, 128, 128)
    x = tensors({"x": (2, 128)}, device, torch.bfloat16)["x"]
    gemmc.nn.Linear(format, **stored).to(device)(x).sum().backward()
    wanted = weight.sum(0).expand(2, 128)
    assert (x.grad.cpu() - wanted).norm() < 2**-7 * wanted.norm()


def test_the_backward_pass_rounds_a_product_as_its_logsumexp_did(device):
    x = torch.zeros(2, 4, device=device, requires_grad=True)
    f = gemmc.jit(lambda x, w: gemmc.logsumexp((x @ w - 3e38) * 0.3, 1))
    f(x, torch.eye(4).to(x)).sum().backward()
    assert_close(x.grad, torch.full_like(x, 0.3 / 4))
