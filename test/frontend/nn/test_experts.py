"""`gemmc.nn.experts` against a loop over the experts, and transformers' models against eager."""

from functools import partial

import pytest

torch = pytest.importorskip("torch")

from support.arrays.checkpoints import checkpoint  # noqa: E402
from support.arrays.quantized import as_torch  # noqa: E402
from support.arrays.tensors import assert_close, randn  # noqa: E402
from support.guarded import by_device  # noqa: E402
from torch.nn import functional  # noqa: E402

import gemmc  # noqa: E402
from gemmc.frontend.nn import experts_interface, routing  # noqa: E402
from gemmc.nn import Activations, experts  # noqa: E402

T, E, TOP, H, INNER = 5, 3, 2, 32, 16


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def swiglu(y):
    gate, value = y.chunk(2, -1)
    return functional.silu(gate) * value


def looped(x, up, down, ids, weights, between=swiglu, up_bias=None, down_bias=None):
    """In f64."""
    result = torch.zeros_like(x, dtype=torch.float64)
    for expert in range(len(down)):
        y = x.double() @ up[expert].double().T + (0 if up_bias is None else up_bias[expert])
        y = between(y) @ down[expert].double().T + (0 if down_bias is None else down_bias[expert])
        result = result + y * torch.where(ids == expert, weights, 0).sum(-1, keepdim=True)
    return result.to(x.dtype)


def layer(device, tokens=(T,), count=E, top=TOP, parts=2, width=H, inner=INNER):
    new = partial(randn, device=device)
    ids = torch.rand(*tokens, count, device=device).topk(top).indices
    weights = torch.rand(*tokens, top, device=device)
    stacks = new(count, parts * inner, width), new(count, width, inner)
    return [new(*tokens, width), *stacks, ids, weights]


def loaded(format, shape, device):
    tensors, value = checkpoint(format, shape)
    tensors = {name: as_torch(array).to(device) for name, array in tensors.items()}
    return gemmc.load_weight(format, **tensors), torch.tensor(value, device=device)


SKEWS = {
    "uniform": lambda ids: ids,
    "one expert has all": lambda ids: torch.ones_like(ids),
    "the ends are empty": lambda ids: ids.clamp(1, E - 2),
    "some are padding": lambda ids: torch.where(ids == 0, -1, torch.where(ids == 1, E, ids)),
    "far out of range": lambda ids: torch.where(ids == 0, 2**32 + 1, ids - 2**16 * (ids == 1)),
    "all are padding": lambda ids: torch.full_like(ids, -1),
}


@pytest.mark.parametrize("skew", SKEWS)
def test_any_routing_is_right_and_gives_the_same_bits_again(skew, device):
    sizes = by_device({}, {"tokens": (3000,), "width": 1096, "inner": 384})
    x, up, down, ids, weights = layer(device, **sizes)
    ids = SKEWS[skew](ids)
    weights[(ids < 0) | (ids >= E)] = torch.nan
    found = experts(x, up, down, ids, weights)
    assert_close(found, looped(x, up, down, ids, weights))
    assert torch.equal(found, experts(x, up, down, ids, weights))


@pytest.mark.parametrize(
    ("shape", "count", "dtype"),
    [
        ((9, 3), 5, torch.int64),
        pytest.param((1, 1), 1, torch.int64, marks=pytest.mark.thorough),
        pytest.param((1, 8), 256, torch.uint8, marks=pytest.mark.thorough),
        pytest.param((33, 1), 200, torch.int8, marks=pytest.mark.thorough),
        pytest.param((128, 8), 128, torch.int32, marks=pytest.mark.thorough),
    ],
)
def test_counting_and_sorting_both_give_a_stable_sort(shape, count, dtype, device):
    wide = torch.randint(-1, count + 2, (shape[0], 2 * shape[1]), device=device)
    ids = torch.where(wide == 1, 2**32 + 1, wide).to(dtype)[:, ::2]
    keys = [each if 0 <= each < count else count for each in ids.flatten().tolist()]
    choice = sorted(range(len(keys)), key=keys.__getitem__)
    for method in (routing.by_counting, routing.by_sorting):
        found = method(ids, count)
        assert [each.dtype for each in found] == [torch.int32, *[torch.int64] * 3]
        assert found.ends.tolist() == [sum(key <= e for key in keys) for e in range(count)]
        assert found.choice.tolist() == choice
        assert found.token.tolist() == [each // shape[1] for each in choice]
        assert found.choice[found.place].equal(torch.arange(len(keys), device=device).view(shape))


def test_one_token_over_256_experts(device):
    arrays = layer(device, tokens=(1,), count=256, top=by_device(TOP, 8))
    assert_close(experts(*arrays), looped(*arrays))


@pytest.mark.usefixtures("evaluated_experts")
def test_gemmcs_own_activation_applies_to_the_gate(device):
    arrays = layer(device)
    assert_close(experts(*arrays, activation=gemmc.silu), looped(*arrays))


@pytest.mark.usefixtures("evaluated_experts")
@pytest.mark.parametrize("tokens", [(0,), (), (2, 3)])
def test_tokens_may_have_any_shape(tokens, device):
    arrays = layer(device, tokens)
    assert_close(experts(*arrays), looped(*arrays))


@pytest.mark.usefixtures("evaluated_experts")
@pytest.mark.parametrize(
    ("activation", "meaning"),
    [
        ("gelu", functional.gelu),
        ("gelu_tanh", partial(functional.gelu, approximate="tanh")),
        ("relu", functional.relu),
        ("relu2", lambda y: y.relu() ** 2),
        (gemmc.tanh, torch.tanh),
    ],
)
def test_an_activation_without_a_gate(activation, meaning, device):
    arrays = layer(device, parts=1)
    assert_close(experts(*arrays, activation=activation), looped(*arrays, meaning))


@pytest.mark.usefixtures("evaluated_experts")
@pytest.mark.parametrize("form", ["halves", "interleaved", "pair"])
def test_each_form_of_gate_with_biases(form, device):
    x, up, *others = layer(device)
    bias, down_bias = randn(E, 2 * INNER, device=device), randn(E, H, device=device)
    given, given_bias = (
        {
            "halves": each,
            "interleaved": torch.stack(each.chunk(2, 1), 2).flatten(1, 2),
            "pair": each.chunk(2, 1),
        }[form]
        for each in (up, bias)
    )
    options = {"up_bias": given_bias, "down_bias": down_bias, "interleaved": form == "interleaved"}
    expected = looped(x, up, *others, up_bias=bias, down_bias=down_bias)
    assert_close(experts(x, given, *others, **options), expected)


@pytest.mark.parametrize(
    ("format", "scheme", "tolerance"),
    [
        ("fp8-block", Activations("e4m3", group_size=128), 0.08),
        pytest.param("gptq", None, 0.01, marks=pytest.mark.thorough),
        pytest.param("mxfp4", None, 0.01, marks=pytest.mark.thorough),
        pytest.param("fp8-block", None, 0.01, marks=pytest.mark.thorough),
        pytest.param("fp8-block", Activations("e4m3"), 0.08, marks=pytest.mark.thorough),
    ],
)
def test_quantised_stacks(format, scheme, tolerance, device):
    count, width = by_device((2, 128), (E, 512))
    x, _, _, *chosen = layer(device, by_device((T,), (700,)), count, width=width)
    up, real_up = loaded(format, (count, 2 * width, width), device)
    down, real_down = loaded(format, (count, width, width), device)
    found = experts(x / 32, up, down, *chosen, quantize=scheme)
    assert_close(found, looped(x / 32, real_up, real_down, *chosen), tolerance)


def check_gradients(function, arrays, **biases):
    """Some choices are of no expert, and their weights are NaN."""
    x, up, down, ids, weights = arrays
    ids[::3, 0], weights[::3, 0] = -1, torch.nan
    leaves = [each.requires_grad_() for each in (x, up, down, weights, *biases.values())]
    seed = randn(*x.shape, device=x.device)
    results = [f(*arrays, **biases) for f in (function, looped)]
    assert_close(*([y, *torch.autograd.grad(y, leaves, seed)] for y in results), 2e-2)


@pytest.mark.thorough
@pytest.mark.parametrize("top", [1, 2])
def test_gradients(top, device):
    sizes = by_device({}, {"tokens": (3000,), "width": 1096, "inner": 384})
    check_gradients(experts, layer(device, top=top, **sizes))


@pytest.mark.usefixtures("evaluated")
def test_gradients_with_biases(device):
    up_bias, down_bias = randn(E, 2 * INNER, device=device), randn(E, H, device=device)
    check_gradients(experts, layer(device), up_bias=up_bias, down_bias=down_bias)


@pytest.mark.thorough
@pytest.mark.usefixtures("evaluated")
def test_one_compiled_graph_trains_at_every_size(compiled, device):
    function = compiled(experts, backend="aot_eager", dynamic=True)
    check_gradients(function, layer(device))
    with torch.compiler.set_stance("fail_on_recompile"):
        check_gradients(function, layer(device, (7,)))


@pytest.mark.thorough
@pytest.mark.usefixtures("evaluated")
def test_it_compiles_as_one_graph(compiled, device):
    arrays = layer(device)
    assert_close(compiled(experts, dynamic=True)(*arrays), looped(*arrays))


@pytest.mark.gpu
@pytest.mark.usefixtures("cuda_build_of_pytorch")
def test_a_captured_layer_follows_new_routing():
    arrays = layer("cuda")
    experts(*arrays)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = experts(*arrays)
    arrays[3].copy_(SKEWS["some are padding"](arrays[3]))
    graph.replay()
    assert_close(found, looped(*arrays))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": torch.ones(T, H, dtype=torch.int32)}, "x is a tensor of floats"),
        ({"x": randn(T, H + 8)}, rf"with H = {H + 8}, down is \[E, H, I\]"),
        ({"up": randn(E, H, 3 * INNER)}, r"up is \[E, 2 \* I, H\], \[E, I, H\] or a pair"),
        ({"up": [randn(E, INNER, H)]}, "up is one stack, or a pair"),
        ({"down": randn(H, INNER)}, "down is a stack of matrices"),
        ({"expert_ids": torch.ones(T, TOP)}, "expert_ids are integers"),
        ({"expert_ids": torch.ones(T + 1, TOP, dtype=torch.int32)}, "expert_ids are integers"),
        ({"expert_weights": torch.ones(T)}, "expert_weights are floats of the ids' shape"),
        ({"up_bias": randn(E, INNER)}, rf"up_bias is floats of shape \[{E}, {2 * INNER}\]"),
        ({"up_bias": (randn(E, INNER),) * 2}, "up_bias is a pair if up is one"),
        ({"activation": "swish"}, "activation is one of silu, gelu"),
        ({"activation": lambda gate, value: 1}, "must return a traced value, found int"),
        ({"activation": torch.nn.SiLU()}, "activation is one of silu, gelu"),
        ({"up": randn(E, INNER, H), "interleaved": True}, "interleaved is for an up of"),
        ({"activation": lambda gate, value: gate.sum(1)}, "a row for each row, found rank 1"),
        ({"interleaved": "no"}, "interleaved is True or False"),
        ({"down": randn(E, H, INNER).to("meta")}, "down is on meta, but x is on cpu"),
        ({"quantize": "e4m3"}, "quantize is a gemmc.nn.Activations or None"),
        ({"quantize": Activations("i8", static=True)}, "quantize is symmetric and not static"),
    ],
)
def test_misuse(changes, message):
    names = "x", "up", "down", "expert_ids", "expert_weights"
    given = dict(zip(names, layer("cpu"), strict=True))
    with pytest.raises(gemmc.Error, match=message):
        experts(**given | changes)


@pytest.mark.usefixtures("evaluated_experts")
@pytest.mark.parametrize(
    ("family", "activation"),
    [("Mixtral", None), ("Qwen3Moe", None), ("GptOss", None), ("Mixtral", torch.nn.Mish())],
)
def test_a_transformers_model_gives_its_own_logits(family, activation, device, tmp_path):
    transformers = pytest.importorskip("transformers", minversion="5.17")
    from support.arrays.models import dense_model

    dense_model(family).save_pretrained(tmp_path)
    tokens, logits = torch.tensor([[1, 5, 9, 60, 33], [7, 7, 2, 41, 18]], device=device), []
    for implementation in ("gemmc", "eager"):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path, experts_implementation=implementation
        ).to(device)
        block = model.model.layers[0].mlp.experts
        if activation:
            block.act_fn = activation
        assert bool(experts_interface.fused_gate(block)) == (activation is None)
        with torch.no_grad():
            logits.append(model(tokens).logits)
    assert_close(*logits, 1e-4)


@pytest.mark.parametrize("family", ["Mixtral", "GptOss"])
def test_a_compiled_models_experts_are_one_op(family):
    pytest.importorskip("transformers", minversion="5.17")
    from support.arrays.models import dense_model

    model = dense_model(family)
    model.set_experts_implementation("gemmc")
    x, _, _, ids, weights = layer("cpu", width=64)
    targets = []

    def backend(graph, _):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return lambda *arguments: (x,)

    torch.compiler.reset()
    block = model.model.layers[0].mlp.experts
    torch.compile(block, backend=backend, fullgraph=True)(x.float(), ids, weights)
    assert targets.count("gemmc.run.default") == 1


def test_sparse_experts_refuse_groups_that_their_instruction_cannot_scale(device):
    x, up, down, ids, weights = layer(device)
    sparse = gemmc.load_weight("2:4", weight=torch.zeros_like(up))
    with pytest.raises(gemmc.Error, match="group_size is 16, but beside a 2:4 weight"):
        experts(x, sparse, down, ids, weights, quantize=Activations("i8", group_size=16))
