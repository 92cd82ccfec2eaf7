"""What follows a `gemmc.nn.Linear` fuses as it does after a dense layer."""

import pytest

torch = pytest.importorskip("torch")

from support.arrays.layers import written  # noqa: E402
from support.arrays.pruned import pruned  # noqa: E402
from support.arrays.tensors import assert_close, randn  # noqa: E402
from torch.nn.functional import gelu, rms_norm, silu  # noqa: E402
from torch.utils._python_dispatch import _disable_current_modes  # noqa: E402

from gemmc.frontend.specialize.sequence import kernels_of  # noqa: E402
from gemmc.frontend.torch_backend import op, reporting  # noqa: E402
from gemmc.frontend.torch_backend.linear_op import LINEAR  # noqa: E402
from gemmc.nn import Activations, Linear  # noqa: E402

D = 64


def layer_of(name, device, seed=0, **options):
    format, tensors, w = written(name, D, D, seed)
    return Linear(format, **tensors, **options).to(device), w.to(device)


@pytest.mark.thorough
def test_a_gate_and_a_residual_are_two_kernels(compiled, device):
    (gate, g), (up, u), (down, d) = (layer_of("nvfp4", device, seed) for seed in range(3))
    x = randn(2, 4, D, device=device)
    with reporting() as report:
        found = compiled(lambda x: x + down(silu(gate(x)) * up(x)))(x)
    wide = x.float()
    assert_close(found, (wide + (silu(wide @ g.T) * (wide @ u.T)) @ d.T).to(x.dtype))
    assert [(len(k.products), k.epilogue[-1]) for k in report.fused] == [(2, "mul"), (1, "add")]
    assert (
        report.fused[1]
        .products[0]
        .startswith("linear of bf16[8, 64] and interleaved e2m1 in blocks")
    )
    assert report.left == []


@pytest.mark.parametrize(
    ("name", "activations", "products"),
    [
        ("gptq-8-reordered", None, [1, 1]),
        ("fp8", Activations("e4m3"), [2]),
        ("fp8", Activations("e4m3", static=True), [1, 1]),
    ],
    ids=str,
)
@pytest.mark.usefixtures("evaluated", "evaluated_layers")
def test_layers_are_a_gate_only_if_they_read_the_same(
    compiled, device, name, activations, products
):
    def scaled(seed):
        inputs = {"bias": randn(D), "input_scale": torch.tensor(0.01 * (1 + seed))}
        return layer_of(name, device, seed, activations=activations, **inputs)[0]

    def block(x):
        return gelu(gate(x)) * up(x)

    gate, up = scaled(0), scaled(1)
    function = compiled(block, dynamic=True)
    with reporting() as report:
        for rows in (3, 5):
            assert_close(function(x := randn(2, rows, D, device=device)), block(x))
    assert [len(kernel.products) for kernel in report.fused] == products
    assert "erf" in report.fused[0].epilogue


@pytest.mark.usefixtures("evaluated_layers")
def test_the_op_serves_other_backends(device):
    (layer, w), x = layer_of("gptq", device), randn(3, D, device=device)
    form, _ = layer._form_and_arrays()
    arguments = x, layer.values, [layer.scales, layer.zeros], form
    torch.library.opcheck(LINEAR, arguments, test_utils=("test_schema", "test_faketensor"))
    found = torch.compile(layer, backend="aot_eager", fullgraph=True)(x)
    assert_close(found, (x.float() @ w.T).to(x.dtype))


def test_a_layer_whose_input_needs_a_gradient_breaks_no_graph(device):
    (layer, w), x = layer_of("gptq", device), randn(3, D, device=device).requires_grad_()
    torch.compile(layer, backend="aot_eager", fullgraph=True)(x).sum().backward()
    assert_close(x.grad, w.sum(0).expand_as(x).to(x.dtype))


@pytest.mark.parametrize("group_size", [None, 32])
@pytest.mark.usefixtures("evaluated", "evaluated_layers")
def test_layers_quantise_their_input_once_in_the_sweep_of_its_norm(
    compiled, device, monkeypatch, group_size
):
    def block(x):
        h = rms_norm(x + first(x), [D])
        return [layer(h) for layer in others]

    first, _ = layer_of("fp8", device)
    activations = Activations("e4m3", group_size=group_size)
    others = [layer_of("fp8", device, seed, activations=activations)[0] for seed in range(3)]
    forms, check = [], op.check

    def noting(function, tensors, target):
        check(function, tensors, target)
        with _disable_current_modes():
            dense = (torch.empty(shape, dtype=dtype, device="meta") for dtype, shape in tensors)
            forms.append(function.specialize(*dense))

    monkeypatch.setattr(op, "check", noting)
    with reporting():
        assert_close(compiled(block)(x := randn(8, D, device=device)), block(x), 3e-2)
    (form,) = forms
    assert [kernel.problem.is_sweep for kernel in kernels_of(form)] == [False, True, False, False]


def test_a_pruned_layer_of_f16_fuses_in_bf16(compiled, device):
    w, x = torch.tensor(pruned(D, D) / 3.0, dtype=torch.float16), randn(3, D, device=device)
    layer = Linear("2:4", weight=w).to(device)
    with reporting() as report:
        found = compiled(lambda x: silu(layer(x)))(x)
    assert_close(found, silu(x.float() @ w.float().to(device).T).to(x.dtype))
    assert report.fused
    assert report.left == []
