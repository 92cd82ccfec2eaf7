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


@pytest.mark.parametrize("name", MODELS)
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
    assert any(len(kernel.products) == 2 for kernel in report.fused) == (name == "llama")
    # Softmax ignores the keys' bias, so its gradient is rounding noise.
    for found, peer, truth in zip(ours, eager, expected, strict=True):
        assert truth.norm() < 1e-7 or error(found, truth) <= 2 * error(peer, truth) + 2**-8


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
