"""Quantised activations, beside those of compressed-tensors."""

import pytest

torch = pytest.importorskip("torch")
ct = pytest.importorskip("compressed_tensors")

from support.arrays.layers import written  # noqa: E402
from support.arrays.tensors import assert_close  # noqa: E402

import gemmc  # noqa: E402
from gemmc.frontend.weights.layer import Form  # noqa: E402
from gemmc.frontend.weights.layer import layer as traced_layer  # noqa: E402
from gemmc.nn import Activations, Linear, experts  # noqa: E402

N, K = 32, 64
INPUTS = {"input_scale": torch.tensor([0.02]), "input_zero_point": torch.tensor([-20]).char()}
SCHEMES = [
    Activations("i8"),
    Activations("i8", group_size=32),
    Activations("i8", symmetric=False),
    Activations("i8", static=True),
    Activations("i8", static=True, symmetric=False),
    Activations("e4m3"),
    Activations("e4m3", group_size=32),
    Activations("e4m3", static=True),
]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def layer_of(scheme, device, **others):
    format, tensors, w = written("int8" if scheme.dtype == "i8" else "fp8", N, K)
    inputs = {"input_scale": INPUTS["input_scale"]} if scheme.symmetric else INPUTS
    return Linear(format, activations=scheme, **tensors, **inputs, **others).to(device), w


def by_the_maker(x, scheme):
    from compressed_tensors.quantization.lifecycle.forward import forward_quantize

    args = ct.quantization.QuantizationArgs(
        type="int" if scheme.dtype == "i8" else "float",
        strategy="tensor" if scheme.static else "group" if scheme.group_size else "token",
        dynamic=not scheme.static,
        group_size=scheme.group_size,
        symmetric=scheme.symmetric,
    )
    module = torch.nn.Module()
    module.quantization_status = ct.quantization.QuantizationStatus.FROZEN
    module.input_scale = INPUTS["input_scale"]
    module.input_zero_point = None if scheme.symmetric else INPUTS["input_zero_point"]
    return forward_quantize(module, x[None], "input", args)[0]


def untied(x):
    """Each run's largest magnitude is positive. At -127.5, the maker itself rounds either way."""
    runs = x.unflatten(-1, (-1, 32))
    return (runs * runs.gather(-1, runs.abs().argmax(-1, keepdim=True)).sign()).flatten(-2)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.usefixtures("evaluated_layers")
def test_a_layer_rounds_its_input_as_the_maker_does(scheme, device):
    (layer, w), x = layer_of(scheme, device), untied(torch.randn(8, K))
    # A GPU sums fp8 in fewer bits.
    tolerance = 1e-3 if (device, scheme.dtype) == ("cuda", "e4m3") else 1e-5
    assert_close(layer(x.to(device)).cpu(), by_the_maker(x, scheme) @ w.T, tolerance)


@pytest.mark.parametrize(
    "scheme",
    [
        each
        if each == Activations("i8", static=True, symmetric=False)
        else pytest.param(each, marks=pytest.mark.thorough)
        for each in SCHEMES
    ],
    ids=str,
)
def test_a_gradient_goes_straight_through_the_rounding(scheme, device):
    layer, w = layer_of(scheme, device, bias=torch.zeros(N))
    x, seed = torch.randn(3, K, device=device).requires_grad_(), torch.randn(3, N)
    y = layer.requires_grad_()(x)
    assert_close(y.cpu(), by_the_maker(x.detach().cpu(), scheme) @ w.T)
    y.mul_(2).backward(seed.to(device))
    assert_close([x.grad.cpu(), layer.bias.grad.cpu()], [2 * seed @ w, 2 * seed.sum(0)])


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_nans_and_infinities_reach_the_rows_that_the_makers_do(scheme, device, request):
    if scheme != Activations("i8", static=True, symmetric=False):
        request.getfixturevalue("evaluated_layers")
    (layer, w), x = layer_of(scheme, device), torch.randn(5, K).half()
    x[1, 40], x[2, 3], x[3, 63] = torch.nan, torch.inf, -torch.inf
    found, wanted = layer(x.to(device)).cpu().float(), by_the_maker(x.float(), scheme) @ w.T
    assert found[1].isnan().all()
    assert torch.equal(found.isfinite(), wanted.isfinite())
    assert_close(found[found.isfinite()], wanted[wanted.isfinite()])


def test_a_nan_from_the_product_before_reaches_its_row(device):
    form, arrays = layer_of(Activations("i8", static=True), device)[0]._form_and_arrays()
    chain = gemmc.jit(lambda x, w, *rest: traced_layer(Form.parse(form), x @ w.T, *rest))
    x, w = (torch.randn(rows, K, device=device).half() for rows in (3, K))
    x[1, 5] = torch.nan
    assert chain(x, w, *arrays).isnan().sum(-1).tolist() == [0, N, 0]


@pytest.mark.usefixtures("evaluated_layers")
def test_only_a_tie_at_the_low_end_of_i8_may_get_another_code(device):
    identity = {"weight": torch.eye(K).char(), "weight_scale": torch.ones(K, 1)}
    layer = Linear("compressed-tensors", activations=Activations("i8"), **identity).to(device)
    x = torch.randn(16, K)
    largest = x.abs().amax(-1, keepdim=True)
    codes, wanted = (
        (each / largest * 127.5).round()
        for each in (layer(x.to(device)).cpu(), by_the_maker(x, layer.activations))
    )
    is_tie = x == -largest
    assert torch.equal(codes[~is_tie], wanted[~is_tie])
    assert {*codes[is_tie].tolist()} <= {-128, -127}


@pytest.mark.usefixtures("evaluated_experts")
def test_experts_round_both_inputs_as_the_maker_does(device):
    # Integer weights keep the sums exact, and after relu no largest magnitude is negative.
    up, down = (torch.randint(-4, 5, (1, K, K)).half() for _ in range(2))
    x, scheme = untied(torch.randn(8, K)), Activations("i8")
    arrays = x, up, down, torch.zeros(8, 1).int(), torch.ones(8, 1)
    found = experts(*(each.to(device) for each in arrays), activation="relu", quantize=scheme)
    hidden = (by_the_maker(x, scheme) @ up[0].float().T).relu()
    assert_close(found.cpu(), by_the_maker(hidden, scheme) @ down[0].float().T, 1e-5)
