"""`gemmc.nn.Linear`, on layers that are written here, so that no maker's package is needed."""

import copy
import io
import operator

import pytest

torch = pytest.importorskip("torch")

from support.arrays.checkpoints import checkpoint  # noqa: E402
from support.arrays.layers import LAYERS, written  # noqa: E402
from support.arrays.pruned import pruned  # noqa: E402
from support.arrays.quantized import as_torch  # noqa: E402
from support.arrays.tensors import assert_close, error, randn  # noqa: E402

import gemmc  # noqa: E402
from gemmc.frontend.weights.layer import jitted_layer  # noqa: E402
from gemmc.nn import Activations, Linear  # noqa: E402

N, K = 64, 128
FP8 = torch.float8_e4m3fn


def dense(x, w, bias=0):
    return (x.float() @ w.to(x.device).mT + bias).to(x.dtype)


def gptq(*shape):
    tensors, value = checkpoint("gptq", shape, 32)
    return {name: as_torch(t) for name, t in tensors.items()}, torch.from_numpy(value).float()


@pytest.mark.parametrize(
    "name",
    [
        name
        if name in ("gptq-8-reordered", "nvfp4")
        else pytest.param(name, marks=pytest.mark.thorough)
        for name in LAYERS
    ],
)
def test_a_layer_runs_on_a_kernel(name, device):
    (format, tensors, w), bias, x = written(name, N, K), randn(N), randn(2, 3, K, device=device)
    layer = Linear(format, bias=bias, **tensors).to(device)
    assert (layer.out_features, layer.in_features) == (N, K)
    assert_close(layer(x), dense(x, w, bias.to(device)))


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.usefixtures("evaluated_layers")
def test_a_layer_moves_and_copies_and_keeps_its_weights_type(name, device):
    (format, tensors, w), x = written(name, N, K), randn(3, K, dtype=torch.float16, device=device)
    layer = Linear(format, bias=torch.zeros(N), **{k: t.to(device) for k, t in tensors.items()})
    before = [(t.dtype, t.stride()) for t in layer.buffers()]
    torch.save(layer, file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    copies = copy.deepcopy(layer).to(torch.float16), saved.type(torch.float16)
    layer.values.view(torch.uint8).zero_()
    for each in copies:
        assert [(t.dtype, t.stride()) for t in each.buffers()] == before
        assert each.bias.dtype == torch.float16
        assert_close(each(x), dense(x, w), 2e-3)
        for key, tensor in tensors.items():
            assert torch.equal(each.state_dict()[key].float(), tensor.float())
    assert all(t.is_meta for t in layer.to("meta").buffers())


@pytest.mark.usefixtures("evaluated_layers")
def test_a_state_dict_loads_into_another_layer(device):
    (tensors, w), x = gptq(N, K), randn(3, K, device=device)
    blank = {name: t if name == "g_idx" else t * 0 for name, t in tensors.items()}
    model = torch.nn.Sequential(Linear("gptq", bias=torch.zeros(N), **blank)).to(device)
    state = torch.nn.Sequential(Linear("gptq", bias=torch.ones(N), **tensors)).state_dict()
    held = [*model.buffers(), *model.parameters()]
    model.load_state_dict(state)
    assert_close(model(x), dense(x, w, 1))
    assert all(map(operator.is_, held, [*model.buffers(), *model.parameters()]))
    empty = copy.deepcopy(model).to("meta")
    empty.load_state_dict(state, assign=True)
    assert_close(empty.to(device)(x), dense(x, w, 1))
    found = model.load_state_dict({"0.bias": torch.zeros(N), "0.other": x}, strict=False)
    assert (len(found.missing_keys), found.unexpected_keys) == (4, ["0.other"])
    assert_close(model(x), dense(x, w))
    with pytest.raises(RuntimeError, match=r"'0.scales' has shape \[2, 64\]; expected \[4, 64\]"):
        model.load_state_dict(state | {"0.scales": tensors["scales"][:2]})


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.usefixtures("evaluated_layers")
def test_functional_call_takes_buffers_and_refuses_a_checkpoints_tensors(name, device):
    (format, tensors, _), (_, others, w) = (written(name, N, K, seed) for seed in (0, 1))
    layer, other = (Linear(format, **each).to(device) for each in (tensors, others))
    x = randn(3, K, device=device)
    before = layer(x)
    state = other.state_dict()
    for given in (state, *({key: tensor} for key, tensor in state.items())):
        # PyTorch itself refuses the names that start with `weight`, which is no tensor.
        with pytest.raises((gemmc.Error, TypeError, AttributeError), match=r"repacked|`weight`"):
            torch.func.functional_call(layer, given, x)
    assert_close(torch.func.functional_call(layer, dict(other.named_buffers()), x), dense(x, w))
    assert torch.equal(layer(x), before)


@pytest.mark.parametrize(
    ("name", "scheme", "message"),
    [
        ("nf4", Activations("i8"), "nf4 weight takes no quantised activations"),
        ("2:4", Activations("e4m3", group_size=16), "group_size is 16, but beside a 2:4 weight"),
    ],
)
def test_activations_that_no_kernel_takes_are_refused_at_once(name, scheme, message):
    format, tensors, _ = written(name, N, K)
    with pytest.raises(gemmc.Error, match=message):
        Linear(format, activations=scheme, **tensors)


def test_a_state_dict_cannot_change_a_layers_shape():
    """NF4's tensors have the same shapes for a matrix and for its transpose."""
    layer = Linear("nf4", **written("nf4", N, K)[1])
    with pytest.raises(RuntimeError, match=r"of shape \[128, 64\]; expected \[64, 128\]"):
        layer.load_state_dict(written("nf4", K, N)[1])
    assert layer.weight.shape == (N, K)
    with pytest.raises(RuntimeError, match=r"'weight' is of type int; expected a torch\.Tensor"):
        layer.load_state_dict({"weight": 3}, strict=False)


def test_a_layer_on_the_meta_device_lists_its_tensors():
    tensors, _ = gptq(N, K)
    layer = Linear("gptq", **tensors).to("meta")
    state = layer.state_dict()
    assert {k: t.shape for k, t in state.items()} == {k: t.shape for k, t in tensors.items()}
    assert state["qweight"].is_meta
    with pytest.raises(RuntimeError, match="is on meta, so it needs all its tensors"):
        layer.load_state_dict({"scales": tensors["scales"]}, strict=False)


@pytest.mark.usefixtures("evaluated_layers")
def test_a_bias_may_come_and_go(device):
    (tensors, w), x = gptq(N, K), randn(3, K, device=device)
    layer = Linear("gptq", **tensors, reorder=True).to(device)
    layer.bias = torch.nn.Parameter(torch.full((N,), 500.0, device=device), False)
    assert_close(layer(x), dense(x, w, 500))
    layer.bias = None
    assert_close(layer(x), dense(x, w))


@pytest.mark.thorough
def test_a_compiled_layers_bias_gets_its_gradient(device):
    layer = Linear("gptq", bias=torch.zeros(N), **gptq(N, K)[0]).to(device).requires_grad_()
    torch.compile(layer, backend="aot_eager")(randn(3, K, device=device)).sum().backward()
    assert layer.bias.grad.tolist() == [3] * N


def static(tensors, scale, zero=0):
    inputs = {"input_scale": torch.tensor(scale), "input_zero_point": torch.tensor(zero)}
    return Linear("gptq", activations=Activations("i8", static=True), **tensors, **inputs)


def quantised(x, scheme, step, zero):
    """`x` as the scheme rounds it, in plain PyTorch."""
    groups = x.float().unflatten(-1, (-1, scheme.group_size or K))
    low, high = (-128, 127) if scheme.dtype == "i8" else (-448, 448)
    if not scheme.static and scheme.symmetric:
        step = groups.abs().amax(-1, keepdim=True) / ((high - low) / 2)
    elif not scheme.static:
        least = groups.amin(-1, keepdim=True).clamp(max=0)
        step = (groups.amax(-1, keepdim=True).clamp(min=0) - least) / 255
        zero = (low - least / step).round()
    zero = 0 if scheme.symmetric else zero
    codes = (groups / step + zero).clamp(low, high)
    codes = codes.round() if scheme.dtype == "i8" else codes.to(FP8).float()
    return ((codes - zero) * step).flatten(-2)


SCHEMES = [
    ("int8", Activations("i8")),
    ("int8", Activations("i8", static=True)),
    ("int8", Activations("i8", symmetric=False)),
    ("int8", Activations("i8", static=True, symmetric=False)),
    ("fp8", Activations("e4m3")),
    ("fp8", Activations("e4m3", static=True)),
    ("fp8-block", Activations("e4m3", group_size=64)),
    ("gptq", Activations("e4m3")),
    ("gptq", Activations("i8")),
]


@pytest.mark.parametrize(("name", "scheme"), SCHEMES, ids=str)
def test_activations_are_quantised(name, scheme, device, request):
    if scheme != Activations("i8", symmetric=False):
        request.getfixturevalue("evaluated_layers")
    torch.manual_seed(0)  # A value that lies on a tie between two codes may round either way.
    (format, tensors, w), x = written(name, N, K), torch.randn(5, K, device=device) / 3 + 0.4
    inputs = {
        "input_scale": torch.tensor([2.0**-7]),
        "input_zero_point": torch.tensor([0 if scheme.symmetric else -20]).char(),
    }
    layer = Linear(format, activations=scheme, **tensors, **inputs).to(device)
    wanted = dense(quantised(x, scheme, 2.0**-7, -20), w)
    assert error(layer(x), wanted) < error(dense(x, w), wanted) / 10


def test_int8_with_zero_points_runs_on_the_int8_instruction():
    format, tensors, _ = written("int8", N, K)
    layer = Linear(format, activations=Activations("i8", symmetric=False), **tensors)
    form, arrays = layer._form_and_arrays()
    kernel = jitted_layer(form).compile(torch.randn(5, K), *arrays, target="sm_90a")
    assert ".s32.s8.s8" in kernel.program.variants[0].modules[-1].ptx


@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        ("gptq-8-reordered", None),
        ("nvfp4", None),
        ("fp8", Activations("e4m3")),
        ("int8", Activations("i8", symmetric=False)),
    ],
    ids=str,
)
@pytest.mark.usefixtures("evaluated_layers")
def test_a_stack_gives_each_group_of_rows_its_expert(name, scheme, device):
    experts = [written(name, N, K, seed) for seed in range(3)]
    stacked = {key: torch.stack([each[1][key] for each in experts]) for key in experts[0][1]}
    bias, x = torch.randn(3, N), randn(7, K, device=device)
    layer = Linear(experts[0][0], bias=bias, activations=scheme, **stacked).to(device)
    found = layer(x, torch.tensor([3, 3, 7], device=device))
    seen = quantised(x, scheme, None, None) if scheme else x
    parts = [
        dense(seen[rows], experts[i][2], bias[i].to(device))
        for i, rows in ((0, slice(3)), (2, slice(3, 7)))
    ]
    assert_close(found, torch.cat(parts).to(x.dtype))


def test_pytorchs_type_for_pairs_of_e2m1_is_kept():
    format, tensors, _ = written("nvfp4", N, K)
    pairs = tensors["weight"].view(torch.float4_e2m1fn_x2)
    found = Linear(format, **tensors | {"weight": pairs}).state_dict()["weight"]
    assert found.dtype == pairs.dtype
    assert torch.equal(found.view(torch.uint8), tensors["weight"])


@pytest.mark.usefixtures("evaluated_layers")
def test_autocast_and_no_rows(device):
    tensors, w = gptq(N, K)
    layer, x = Linear("gptq", **tensors).to(device), torch.randn(3, K, device=device)
    with torch.autocast(device, torch.bfloat16):
        found = layer(x)
    assert_close(found, dense(x.bfloat16(), w))
    assert layer(x[:0].bfloat16()).shape == (0, N)


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda t: Linear("gptq", **t | {"scales": t["scales"].numpy()}), "is of type ndarray"),
        (lambda t: Linear("gptq", bias=torch.ones(3), **t), r"bias is floats of shape \[64\]"),
        (lambda t: Linear("gptq", activations="i8", **t), "is a gemmc.nn.Activations"),
        (lambda t: Linear("gptq", activations=Activations("i4"), **t), 'to "e4m3" or "i8"'),
        (lambda t: Linear("gptq", activations=Activations("i8", True), **t), "_scale' is missing"),
        (
            lambda t: Linear("gptq", activations=Activations("i8", symmetric=False), **t),
            "need a symmetric i8 weight",
        ),
        (lambda t: static(t, 0.0), "'input_scale' is 0.0; static activations need a positive"),
        (lambda t: static(t, 0.5, 3), "'input_zero_point' is not 0, but the activations are sym"),
        (lambda t: Linear("gptq", **t)(randn(2, 64)), r"takes floats of shape \[..., 128\]"),
        (lambda t: Linear("gptq", **t)(randn(2, K), torch.tensor([2])), "one matrix without"),
        (lambda t: Linear("gptq", **t).shard(1, 0, 8), "8 parts that are multiples of 32"),
        (lambda t: Linear("gptq", **t).shard(0, 2, 2), "an index from 0 to count - 1"),
    ],
)
def test_misuse(act, message):
    with pytest.raises(gemmc.Error, match=message):
        act(gptq(N, K)[0])


@pytest.mark.usefixtures("evaluated_layers")
def test_a_pruned_layer_gives_its_weight_back_and_cuts_into_shards(device):
    w = torch.tensor(pruned(N, K) + 0.0, dtype=torch.bfloat16)
    layer, x = Linear("2:4", weight=w).to(device), randn(3, K, dtype=w.dtype, device=device)
    assert sum(each.nbytes for each in layer.buffers()) == w.nbytes * 9 // 16
    assert torch.equal(layer.state_dict()["weight"], w)
    assert_close(layer.shard(0, 1, 2)(x), dense(x, w[N // 2 :].float()))
    assert_close(layer.shard(1, 1, 2)(x[:, 64:]), dense(x[:, 64:], w[:, 64:].float()))


MIXED_HALVES = [(torch.float16, torch.bfloat16), (torch.bfloat16, torch.float16)]


def mixed_halves(weight_type, input_type, device, *stack):
    w = torch.tensor(pruned(*stack, N, K) / 3.0, dtype=weight_type)
    return w, torch.randn(7, K, device=device).to(input_type)


@pytest.mark.parametrize("types", MIXED_HALVES, ids=str)
def test_a_pruned_layer_takes_the_other_half_type(types, device):
    w, x = mixed_halves(*types, device)
    layer = Linear("2:4", weight=w).to(device, x.dtype)
    assert torch.equal(layer(x), Linear("2:4", weight=w.to(x.dtype)).to(device)(x))
    assert_close(layer(x), dense(x, w.float()))
    with torch.autocast(device, x.dtype):
        assert torch.equal(layer(x.float()), layer(x))
    assert torch.equal(layer.state_dict()["weight"], w)


def test_a_pruned_stack_of_f16_takes_bf16(device):
    w, x = mixed_halves(torch.float16, torch.bfloat16, device, 2)
    found = Linear("2:4", weight=w).to(device)(x, torch.tensor([3, 7], device=device))
    assert_close(found, torch.cat([dense(x[:3], w[0].float()), dense(x[3:], w[1].float())]))


@pytest.mark.thorough
@pytest.mark.parametrize("types", MIXED_HALVES, ids=str)
def test_a_gradient_passes_a_pruned_layer_of_the_other_half_type(types, device):
    w, x = mixed_halves(*types, device)
    cotangent = randn(len(x), N, dtype=x.dtype, device=device)
    Linear("2:4", weight=w).to(device)(x.requires_grad_()).backward(cotangent)
    assert_close(x.grad, dense(cotangent, w.float().T))
