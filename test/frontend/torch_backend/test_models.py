"""Models that others wrote give eager mode's results, with every linear layer on our kernels."""

import copy

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from support.arrays.tensors import assert_close, error  # noqa: E402

from gemmc.frontend.torch_backend import reporting  # noqa: E402

SIZES = {"vocab_size": 64, "hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
MLP = {"intermediate_size": 64}
# Each with the number of its linear layers.
MODELS = {
    "gpt2": (transformers.GPT2LMHeadModel, {"bos_token_id": 0, "eos_token_id": 0}, 5),
    "bert": (transformers.BertForMaskedLM, MLP, 8),
    "llama": (transformers.LlamaForCausalLM, MLP, 8),
}


def products_in(report):
    assert report.left == []
    return sum(len(kernel.products) for kernel in report.fused)


def training_step(forward, model, tokens, before_backward=lambda: None):
    logits = forward(input_ids=tokens, use_cache=False).logits
    loss = torch.nn.functional.cross_entropy(logits.float().mT, tokens.roll(1))
    before_backward()
    return logits, *torch.autograd.grad(loss, list(model.parameters()))


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


@pytest.mark.parametrize("name", [x if x == "llama" else thorough(x) for x in MODELS])
def test_a_training_step_is_as_close_to_f32_as_eager_modes(compiled, device, name, request):
    kind, settings, layers = MODELS[name]
    # Evaluation mode only turns dropout off, whose numbers are Inductor's own.
    model = kind(kind.config_class(**SIZES, **settings)).to(device, torch.bfloat16).eval()
    exact = copy.deepcopy(model).float()
    tokens = torch.randint(64, (2, 8), device=device)

    def spare_compiles():
        if name != "llama":
            request.getfixturevalue("evaluated")

    with reporting() as report:
        ours = training_step(compiled(model), model, tokens, spare_compiles)
    eager, expected = training_step(model, model, tokens), training_step(exact, exact, tokens)
    assert products_in(report) >= 3 * layers
    assert any(len(kernel.products) == 2 for kernel in report.fused) == (name != "gpt2")
    # Softmax ignores the keys' bias, so its gradient is rounding noise.
    for found, peer, truth in zip(ours, eager, expected, strict=True):
        assert truth.norm() < 1e-7 or error(found, truth) <= 2 * error(peer, truth) + 2**-8


DECODER = SIZES | MLP | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "experts_implementation": "grouped_mm"}


def decoder(family, device, **settings):
    config = getattr(transformers, f"{family}Config")(**DECODER | settings, pad_token_id=0)
    model = getattr(transformers, f"{family}ForCausalLM")(config).requires_grad_(False)
    # A norm's gain starts at 1, which would hide its loss.
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter) / 16)
    return model.to(device, torch.bfloat16).eval()


@pytest.mark.parametrize("family", ["Llama", *map(thorough, ["Qwen2", "Qwen3", "Gemma2", "Phi3"])])
@pytest.mark.usefixtures("evaluated")
def test_a_decoders_norms_and_its_loss_join_its_products(compiled, device, family):
    model, tokens = decoder(family, device), torch.randint(64, (2, 8), device=device)
    labels = tokens.where(tokens > 9, -100)

    def loss(tokens, labels):
        return model(tokens, labels=labels, use_cache=False).loss

    with reporting() as report:
        assert_close(compiled(loss)(tokens, labels), loss(tokens, labels), 2e-3)
    # PyTorch 2.11 leaves the rotary angles a product, of f32.
    *attention, _, gate, _, head = (x for x in report.fused if "bf16" in x.products[0])
    assert [len(kernel.products) for kernel in attention] == ([1] if family == "Phi3" else [1, 2])
    # There it comes after the first layer's queries, which therefore cannot take their rotation.
    rotating = attention if torch.__version__ >= "2.13" else attention[-1:]
    assert all(("heads" in kernel.epilogue) == (family != "Phi3") for kernel in rotating)
    assert ("rsqrt" in gate.prologue, "rsqrt" in head.prologue) == (True, True)
    assert ("log_softmax" in head.epilogue, head.results, report.left) == (True, 1, [])


@pytest.mark.thorough
@pytest.mark.usefixtures("evaluated")
def test_greedy_decoding_stores_no_logits(compiled, device):
    model = decoder("Llama", device, num_hidden_layers=2)

    def scores(tokens):
        return model(tokens, use_cache=False, logits_to_keep=1).logits[:, -1].float()

    choose = compiled(lambda tokens: scores(tokens).argmax(-1, keepdim=True), dynamic=True)
    with reporting() as report:
        for shape in [(2, 8), (3, 5)]:
            eager = scores(tokens := torch.randint(64, shape, device=device))
            # Eager mode may prefer another by a rounding.
            assert_close(eager.gather(-1, choose(tokens)), eager.amax(-1, keepdim=True))
    rotating = 4 if torch.__version__ >= "2.13" else 3
    assert sum("heads" in kernel.epilogue for kernel in report.fused) == rotating
    assert (report.fused[-1].epilogue[-1], report.fused[-1].results) == ("argmax", 1)


@pytest.mark.thorough
@pytest.mark.parametrize("in_f32", [True, False])
@pytest.mark.usefixtures("evaluated")
def test_pefts_adapters_are_added_by_the_layers_beside_them(compiled, device, in_f32):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(decoder("Llama", device), config, autocast_adapter_dtype=in_f32)
    exact, tokens = copy.deepcopy(model).float(), torch.randint(64, (2, 8), device=device)

    def step(forward, model):
        result = forward(input_ids=tokens, labels=tokens, use_cache=False)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return result.logits, *torch.autograd.grad(result.loss, trained)

    with reporting() as report:
        ours = step(compiled(model), model)
    for found, peer, truth in zip(ours, step(model, model), step(exact, exact), strict=True):
        assert error(found, truth) <= 2 * error(peer, truth) + 2**-8
    assert report.left == []
    assert any(len(kernel.products) == 2 and "exp" in kernel.epilogue for kernel in report.fused)


@pytest.mark.thorough
@pytest.mark.parametrize("family", ["Mixtral", "GptOss"])
@pytest.mark.usefixtures("evaluated")
def test_stock_experts_keep_their_gate(compiled, device, family):
    layer = decoder(family, device, **EXPERTS).model.layers[0].mlp
    x = torch.randn(2, 8, 32, device=device, dtype=torch.bfloat16)
    with reporting() as report:
        assert_close(compiled(layer)(x), layer(x), 2e-2)
    _, up, _ = report.fused
    assert (up.products[0].startswith("_grouped_mm"), up.epilogue[-1], up.stops) == (
        True,
        "mul",
        (),
    )


def test_a_real_layer_of_distilgpt2(compiled, device):
    try:
        model = transformers.AutoModel.from_pretrained("distilbert/distilgpt2", dtype="bfloat16")
    except OSError as reason:
        pytest.skip(f"the model cannot be loaded: {reason}")
    block = model.to(device).h[0]
    with torch.no_grad(), reporting() as report:
        hidden = block.ln_2(model.wte.weight[1000:1008] + model.wpe.weight[:8])
        layer = torch.nn.Sequential(block.mlp.c_fc, block.mlp.act)
        assert_close(compiled(layer)(hidden), layer(hidden))
    (kernel,) = report.fused
    assert kernel.products == ("addmm of bf16[8, 768] and bf16[768, 3072]",)
    assert "tanh" in kernel.epilogue
