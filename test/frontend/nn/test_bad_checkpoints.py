"""`from_pretrained` names each tensor that is missing, extra or at odds with the config."""

from functools import partial

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5.17")
pytest.importorskip("accelerate")

from support.arrays import makers  # noqa: E402
from support.arrays.layers import written  # noqa: E402
from support.arrays.models import configure, quantized_checkpoint, save, tensors_in  # noqa: E402
from support.arrays.pretrained import (  # noqa: E402
    GPTQ,
    LAYER,
    assert_same_logits,
    by,
    compressed,
    layers_of,
    written_gptq,
)

import gemmc  # noqa: E402
from gemmc.nn import from_pretrained  # noqa: E402

FP8 = torch.float8_e4m3fn
GROUPS = {"group_size": 32}


@pytest.mark.parametrize(
    ("preset", "changes", "name", "tensor"),
    [
        ("W8A8", {}, "weight_zero_point", torch.ones(128, 1).char()),
        ("W8A8", {}, "weight_scale", torch.ones(1, 1)),
        ("W8A8", {}, "weight_scale", torch.ones(128, 4)),
        ("W8A8", {}, "input_scale", torch.ones(7, 3)),
        ("W8A8", {"symmetric": False}, "weight_zero_point", torch.ones(1).char()),
        ("FP8", {}, "weight_scale", torch.ones(128, 1)),
        ("W4A16", GROUPS, "weight_zero_point", torch.ones(16, 2).int()),
        ("W4A16", GROUPS, "weight_g_idx", torch.arange(64) % 2),
        ("NVFP4", {}, "input_global_scale", torch.ones(2)),
    ],
)
def test_a_tensor_may_not_contradict_compressed_tensors(preset, changes, name, tensor, tmp_path):
    save(tmp_path, compressed(tmp_path, preset, **changes) | {f"{LAYER}.{name}": tensor})
    with pytest.raises(gemmc.Error, match=f"^layer '{LAYER}': '{name}' .* the quantization_config"):
        from_pretrained(tmp_path)


def modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm}


@pytest.mark.parametrize(
    ("config", "maker", "name"),
    [
        (GPTQ | {"sym": True}, "gptq-4", "qzeros"),
        (GPTQ | {"sym": True, "bits": 8}, "gptq-8", "qzeros"),
        (GPTQ | {"desc_act": False}, "gptq-4-reordered", "g_idx"),
        (modelopt("FP8"), "modelopt-fp8-channel", "weight_scale"),
        (modelopt("FP8_PER_CHANNEL_PER_TOKEN"), "modelopt-mxfp8", "weight_scale"),
        (modelopt("MXFP8"), "modelopt-fp8", "weight_scale"),
        ({"quant_method": "fp8"}, "modelopt-mxfp8", "weight_scale"),
    ],
)
def test_a_makers_tensors_do_not_pass_for_another_scheme(config, maker, name, tmp_path):
    quantized_checkpoint(tmp_path, "Llama", config, by(makers.MAKERS[maker]), f"{LAYER}.weight")
    with pytest.raises(gemmc.Error, match=f"^layer '{LAYER}': '{name}' .* the quantization_config"):
        from_pretrained(tmp_path, quantize_activations=False)


@pytest.mark.parametrize(("bits", "word"), [(4, 0x7777_7777), (8, 0x7F7F_7F7F)])
def test_symmetric_gptq_has_its_zero_points_in_the_middle(bits, word, tmp_path):
    config = GPTQ | {"sym": True, "desc_act": False, "bits": bits}
    quantized_checkpoint(tmp_path, "Llama", config, by(makers.autogptq, bits=bits))
    tensors = tensors_in(tmp_path).items()
    save(tmp_path, {k: torch.full_like(t, word) if "qzeros" in k else t for k, t in tensors})
    assert len(layers_of(from_pretrained(tmp_path))) == 7


def without(name, tensors):
    return {key: tensor for key, tensor in tensors.items() if not key.startswith(name)}


def with_extra(name, tensors):
    return tensors | {name: torch.ones(1)}


def halved(name, tensors):
    return tensors | {key: t[..., : t.shape[-1] // 2] for key, t in tensors.items() if name in key}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (partial(without, f"{LAYER}.qzeros"), f"^layer '{LAYER}': .*'qzeros' is missing"),
        (partial(without, f"{LAYER}.qweight"), f"'{LAYER}': .*'qweight' is missing"),
        (partial(without, LAYER), f"'{LAYER}': 'weight' is missing"),
        (partial(without, "model.norm"), "'model.norm': 'weight' is missing"),
        (partial(halved, f"{LAYER}.scales"), rf"'{LAYER}': .*'scales' is f16 of shape \[2, 64\]"),
        (partial(halved, "model.norm"), r"'model.norm': 'weight' has shape \[32\]; expected \[64"),
        (lambda t: t | {f"{LAYER}.other": torch.ones(1)}, f"'{LAYER}': .*no tensor 'other'"),
        (lambda t: t | {f"{LAYER}.bias": torch.ones(128)}, f"'{LAYER}': it has a 'bias'"),
        (lambda t: t | {"model.experts.up": torch.ones(1).to(FP8)}, "'up' is F8_E4M3, and fp8 is"),
        (lambda t: t | {"model.norm.other": torch.ones(1)}, "'model.norm': 'other' has no place"),
        *(
            (partial(with_extra, f"{layer}.weight"), f"'{layer}': 'weight' has no place")
            for layer in (f"{LAYER}.lora_A", "model.norm.inner", "model.layers.0.self_attn.q_norm")
        ),
        (partial(with_extra, "model.layers.0.mlp.side.qweight"), "side': 'qweight' has no place"),
        (
            lambda t: t | {k.replace("down_", "up_"): x for k, x in t.items() if "down_" in k},
            rf"'{LAYER}': .* of shape \[64, 128\]; expected \[128, 64\]",
        ),
        (
            lambda t: t | {"model.embed_tokens.weight_scale": torch.ones(1)},
            "'model.embed_tokens': a quantised Embedding is not supported",
        ),
    ],
)
def test_a_bad_tensor_is_named_with_its_layer(folder, change, message):
    save(folder, change(tensors_in(folder)))
    with pytest.raises(gemmc.Error, match=message):
        from_pretrained(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bits": 8}, "bits is 8, but 'qzeros'"),
        ({"dynamic": {r"-:.*\.up_proj": {}}}, f"'{LAYER}': the quantization_config leaves it"),
        ({"dynamic": {r"+:.*\.up_proj": {"group_size": 64}}}, f"'{LAYER}': .*group_size is 64"),
    ],
)
def test_the_config_must_agree_with_the_tensors(folder, changes, message):
    configure(folder, quantization_config=GPTQ | changes)
    with pytest.raises(gemmc.Error, match=message):
        from_pretrained(folder)


@pytest.mark.parametrize(
    ("stored", "method", "kind"),
    [
        ("int8", "fp8", "float"),
        ("int8", "compressed-tensors", "float"),
        ("fp8", "compressed-tensors", "int"),
    ],
)
def test_integers_and_floats_do_not_pass_for_each_other(stored, method, kind, tmp_path):
    groups = {"all": {"targets": ["Linear"], "weights": {"type": kind}}}
    config = {"quant_method": method, "format": "naive-quantized", "config_groups": groups}
    quantized_checkpoint(tmp_path, "Llama", config, lambda _, w: written(stored, *w.shape)[1:])
    with pytest.raises(gemmc.Error, match=f"down_proj': its values are .* says {kind}"):
        from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("change", "name", "message"),
    [
        (with_extra, "smooth", "experts': 'smooth' has no place"),
        (with_extra, "1.w4.weight", "experts.1.w4': 'weight' has no place"),
        (without, "1.w3", "'1.w3' has no quantised tensors; there are 3 experts"),
        (
            without,
            "2.w2.scales",
            r"experts.2.w2': 'scales' is missing, but in '.*experts.0.w2' it is F16",
        ),
    ],
)
def test_a_missing_or_extra_tensor_of_experts_is_named(change, name, message, tmp_path):
    quantized_checkpoint(tmp_path, "Mixtral", GPTQ, written_gptq)
    save(tmp_path, change(f"model.layers.0.block_sparse_moe.experts.{name}", tensors_in(tmp_path)))
    with pytest.raises(gemmc.Error, match=message):
        from_pretrained(tmp_path)


@pytest.mark.usefixtures("evaluated_layers", "evaluated_experts")
def test_experts_take_other_tensors_and_name_the_bad_ones(tmp_path):
    def quantize(name, w):
        tensors, value = written("gptq-8-reordered", *w.shape)[1:]
        return tensors | {"scales": tensors["scales"] / 16}, value / 16

    config = GPTQ | {"bits": 8, "format": "gptq_v2"}
    oracle = quantized_checkpoint(tmp_path, "Mixtral", config, quantize)
    state = from_pretrained(tmp_path).state_dict()
    save(tmp_path, {k: t.sort()[0] if "g_idx" in k else t for k, t in tensors_in(tmp_path).items()})
    model = from_pretrained(tmp_path)
    assert model.model.layers[0].mlp.experts.is_fused
    model.load_state_dict(state)
    assert_same_logits(model, oracle)

    key = "model.layers.0.mlp.experts.1.w1.scales"
    found = model.load_state_dict(without(key, state), strict=False)
    assert (found.missing_keys, found.unexpected_keys) == ([key], [])
    model.load_state_dict({key: state[key] * 2}, strict=False)
    assert torch.equal(model.state_dict()[key], state[key] * 2)
    with pytest.raises(RuntimeError, match=rf"'{key}' has shape \[1, 128\]; expected \[2, 128"):
        model.load_state_dict(state | {key: state[key][:1]})
    with pytest.raises(RuntimeError, match=f"'{key}' is of type int; expected a torch"):
        model.load_state_dict(state | {key: 3})


def test_misuse(folder):
    (folder / "model-0.safetensors").write_bytes(b"version https://git-lfs")
    with pytest.raises(gemmc.Error, match=r"model-0\.safetensors is no readable"):
        from_pretrained(folder)
