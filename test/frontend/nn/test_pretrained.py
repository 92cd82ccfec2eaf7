"""`from_pretrained` gives the logits of the dense model with the makers' dequantised weights."""

import copy
import json
import pickle
import re
import shutil
import weakref
from functools import partial

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5.17")
pytest.importorskip("accelerate")

from support.arrays import makers, models  # noqa: E402
from support.arrays.layers import written  # noqa: E402
from support.arrays.models import configure, quantized_checkpoint, save, tensors_in  # noqa: E402
from support.arrays.tensors import assert_close, error  # noqa: E402
from support.tools import ROOT  # noqa: E402

import gemmc  # noqa: E402
from gemmc.nn import Activations, Linear, from_pretrained  # noqa: E402

TOKENS = torch.tensor([[1, 5, 9, 60, 33], [7, 7, 2, 41, 18]])
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head", "*gate"]}
FP8 = torch.float8_e4m3fn
LAYER = "model.layers.0.mlp.up_proj"


def by(maker, **options):
    return lambda name, w: maker(w.contiguous(), **options)[1:3]


def written_gptq(name, w):
    _, tensors, value = written("gptq", *w.shape)
    return tensors | {"scales": tensors["scales"] / 128}, value / 128


def assert_same_logits(model, oracle, tolerance=5e-3):
    found = model(TOKENS.to(next(model.parameters()).device)).logits
    assert_close(found.float().cpu(), oracle(TOKENS).logits, tolerance)


def layers_of(model):
    return {name: each for name, each in model.named_modules() if isinstance(each, Linear)}


def assert_saves_as_it_was(model, folder):
    model.save_pretrained(again := folder / "again")
    before, after = tensors_in(folder), tensors_in(again)
    assert before.keys() == after.keys()
    assert all(torch.equal(before[key].float(), after[key].float()) for key in before)
    configs = [json.loads((each / "config.json").read_text()) for each in (folder, again)]
    assert configs[0]["quantization_config"] == configs[1]["quantization_config"]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, quantized_checkpoint(folder, "Llama", GPTQ, written_gptq)


@pytest.fixture
def folder(llama, tmp_path):
    return shutil.copytree(llama[0], tmp_path / "copy")


@pytest.mark.thorough
def test_a_model_runs_on_kernels(llama, device):
    model = from_pretrained(llama[0], device_map=device)
    assert_same_logits(model, llama[1])


@pytest.mark.usefixtures("evaluated_layers")
def test_the_manuals_example_generates(llama, device):
    page = (ROOT / "docs" / "reference" / "models.md").read_text()
    (example,) = re.findall(r"(?ms)^```python\n(.*?)^```$", page)
    prompt = {"input_ids": TOKENS.to(device), "max_new_tokens": 1}
    names = {"gemmc": gemmc, "path_or_name": llama[0], "prompt": prompt}
    exec(example.replace('"cuda"', repr(str(device))), names)
    assert names["tokens"].tolist() == llama[1].generate(TOKENS, max_new_tokens=1).tolist()


@pytest.mark.usefixtures("evaluated_layers")
def test_a_model_generates_and_copies(llama, device):
    model = copy.deepcopy(from_pretrained(str(llama[0]), attn_implementation="eager").to(device))
    assert model.config._attn_implementation == "eager"
    assert len(layers_of(model)) == 7
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert len(layers_of(from_pretrained(llama[0], model_class=transformers.AutoModel))) == 7
    found, wanted = (m.generate(TOKENS.to(m.device), max_new_tokens=2) for m in (model, llama[1]))
    assert found.tolist() == wanted.tolist()


@pytest.mark.parametrize(
    ("family", "config", "quantize"),
    [
        ("Qwen2", GPTQ | {"desc_act": True}, by(makers.autogptq, desc_act=True)),
        ("GPT2", GPTQ | {"bits": 8}, by(makers.autogptq, bits=8)),
        ("Llama", GPTQ | {"quant_method": "awq", "version": "GEMM"}, by(makers.autoawq)),
        ("Llama", NF4, by(makers.bitsandbytes, compress_statistics=True)),
        ("Mixtral", GPTQ | {"desc_act": True}, by(makers.autogptq, desc_act=True)),
        ("Qwen3Moe", NVFP4, by(makers.modelopt, algorithm="NVFP4")),
    ],
    ids=["gptq", "conv1d", "awq", "nf4", "gptq-experts", "nvfp4-experts"],
)
@pytest.mark.usefixtures("evaluated_layers", "evaluated_experts")
def test_each_makers_checkpoint_loads_and_saves(family, config, quantize, tmp_path, device):
    # In Qwen3Moe's second layer, all stays dense.
    which = rf"(?!.*layers\.1\.){models.LINEAR}"
    oracle = quantized_checkpoint(tmp_path, family, config, quantize, which)
    model = from_pretrained(tmp_path, device_map=device)
    model.load_state_dict(model.state_dict())
    assert_same_logits(model, oracle)
    assert_saves_as_it_was(model, tmp_path)
    assert model.num_parameters() == oracle.num_parameters()


def test_a_model_counts_its_parameters_as_the_dense_one_does(llama):
    def counts(model):
        return [
            model.base_model.num_parameters(),
            model.num_parameters(only_trainable=True),
            model.num_parameters(exclude_embeddings=True),
        ]

    model = from_pretrained(llama[0])
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    model.model.layers = torch.nn.ModuleList()
    assert model.num_parameters(exclude_embeddings=True) == model.model.norm.weight.numel()
    assert [counts(each) for each in copies] == [counts(llama[1])] * 2
    reference = weakref.ref(copies[0])
    del copies
    assert reference() is None


@pytest.mark.usefixtures("evaluated_layers")
def test_a_quantised_head_is_not_tied_to_the_embedding(llama, folder, device):
    oracle = copy.deepcopy(llama[1])
    head, value = written_gptq("lm_head", oracle.lm_head.weight)
    oracle.lm_head.weight = torch.nn.Parameter(value.float(), False)
    save(folder, tensors_in(folder) | {f"lm_head.{name}": each for name, each in head.items()})
    model = from_pretrained(folder, device_map=device)
    model.tie_weights()
    assert_same_logits(model, oracle)
    assert_saves_as_it_was(model, folder)


@pytest.mark.usefixtures("evaluated_layers", "evaluated_experts")
def test_the_stacked_experts_of_gpt_oss(tmp_path, device):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    oracle = models.dense_model("GptOss")
    oracle.save_pretrained(tmp_path)
    tensors = {key: tensor.half() for key, tensor in tensors_in(tmp_path).items()}
    for key in [key for key in tensors if key.endswith("_proj")]:
        count, k, n = tensors.pop(key).shape
        blocks = torch.randint(256, (count, n, k // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 124, (count, n, k // 32), dtype=torch.uint8)
        tensors |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
        oracle.get_parameter(key).copy_(convert_moe_packed_tensors(blocks, scales))
    save(tmp_path, tensors)
    config = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}
    configure(tmp_path, quantization_config=config)
    model = from_pretrained(tmp_path, dtype="float16", device_map=device)
    model.load_state_dict(model.state_dict())
    with pytest.raises(gemmc.Error, match=r"_proj_\w+' was repacked"):
        torch.func.functional_call(model, model.state_dict(), TOKENS.to(device))
    assert_same_logits(model, oracle)
    assert_saves_as_it_was(model, tmp_path)


@pytest.mark.usefixtures("evaluated")
def test_experts_compile_whole_as_one_fused_layer(compiled, tmp_path, device):
    oracle = quantized_checkpoint(tmp_path, "Mixtral", GPTQ, written_gptq)
    block = from_pretrained(tmp_path, device_map=device).model.layers[0].mlp
    x = torch.randn(2, 5, 64).half()
    found = compiled(block)(x.to(device))
    assert_close(found.float().cpu(), oracle.model.layers[0].mlp(x.float()), 5e-3)
    assert block.experts.is_fused


def compress(folder, groups, ignored):
    """compressed-tensors fits the scales, and writes the checkpoint and its config."""
    import compressed_tensors as ct

    model = models.dense_model("Qwen2")
    config = ct.QuantizationConfig(config_groups=groups, ignore=ignored)
    ct.quantization.apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "quantization_scheme"):
            makers.calibrate(layer)
    compressor = ct.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


@pytest.mark.parametrize("preset", ["W8A8", "FP8_DYNAMIC"])
@pytest.mark.usefixtures("evaluated_layers")
def test_8_bit_activations_stray_no_further_than_the_makers_own(preset, tmp_path, device):
    """A rounding to 16 bits tips some activations over to the next code, in its run as in ours."""
    ct = pytest.importorskip("compressed_tensors")
    scheme = ct.quantization.preset_name_to_scheme(preset, ["Linear"])
    compress(tmp_path, {"all": scheme}, ["lm_head"])
    tokens, load = torch.randint(64, (8, 16)), transformers.AutoModelForCausalLM.from_pretrained
    with torch.no_grad():
        exact, theirs = (load(tmp_path, dtype=x)(tokens).logits for x in ("float64", "float16"))
    ours = from_pretrained(tmp_path, dtype="float16", device_map=device)(tokens.to(device)).logits
    assert error(ours.cpu(), exact) < 1.2 * error(theirs, exact)


@pytest.mark.usefixtures("evaluated_layers")
def test_compressed_tensors_writes_a_mixed_model_and_reads_it_as_we_do(tmp_path, device):
    """Its own code fits the scales, writes the config, and then runs under plain transformers."""
    ct = pytest.importorskip("compressed_tensors")
    scheme = ct.quantization.preset_name_to_scheme
    groups = {
        "class": scheme("W4A16_ASYM", ["Linear"]),
        "pattern": scheme("FP8", ["re:.*mlp.*"]),
        "name": scheme("FP8_DYNAMIC", [LAYER]),
    }
    groups["class"].weights.group_size = 32
    compress(tmp_path, groups, ["lm_head", "re:.*k_proj"])

    ours = from_pretrained(tmp_path, dtype=torch.float16, device_map=device)
    assert {name.rpartition(".")[2]: x.activations for name, x in layers_of(ours).items()} == {
        **dict.fromkeys(("q_proj", "v_proj", "o_proj")),
        **dict.fromkeys(("gate_proj", "down_proj"), Activations("e4m3", static=True)),
        "up_proj": Activations("e4m3"),
    }
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert not layers_of(theirs)
    with torch.no_grad():
        # A rounding to 16 bits tips a few activations over to the next e4m3.
        assert_same_logits(ours, theirs, 2e-2)
        x = torch.randn(5, 64).half()
        for name in (LAYER, LAYER.replace("up", "gate")):
            found = ours.get_submodule(name)(x.to(device))
            assert_close(found.float().cpu(), theirs.get_submodule(name)(x.float()), 2e-3)
    plain = from_pretrained(tmp_path, quantize_activations=False)
    assert plain.dtype == torch.bfloat16
    assert {layer.activations for layer in layers_of(plain).values()} == {None}


@pytest.mark.usefixtures("evaluated_layers")
def test_modelopts_file_of_its_own_and_a_caches_scales(tmp_path, capsys):
    def quantize(name, w):
        tensors, value = by(makers.modelopt, algorithm="FP8")(name, w)
        cache = {"k_scale": torch.tensor(1.0)} if name.endswith("k_proj") else {}
        return tensors | cache | {"input_scale": torch.tensor(1 / 64)}, value

    oracle = quantized_checkpoint(tmp_path, "Llama", None, quantize)
    with pytest.raises(gemmc.Error, match="has no quantization_config"):
        from_pretrained(tmp_path)
    config = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    text = json.dumps({"quantization": config})
    (tmp_path / "hf_quant_config.json").write_text(text, encoding="utf-8-sig")
    assert from_pretrained(tmp_path).get_submodule(LAYER).activations.static
    assert_same_logits(from_pretrained(tmp_path, quantize_activations=False), oracle)
    assert "key-value cache stays in 16 bits" in capsys.readouterr().err


def test_a_target_may_have_the_name_that_transformers_gives_a_layer(tmp_path):
    def group(target, inputs=None):
        return {"targets": [target], "weights": {"num_bits": 8}, "input_activations": inputs}

    groups = {
        "class": group("Linear"),
        "linear": group("model.layers.0.self_attn.q_proj", {"dynamic": True}),
        "experts": group(r"re:.*\.mlp\.experts\.\d\.w2", {"dynamic": True}),
    }
    config = {"quant_method": "compressed-tensors", "format": "int-quantized"}
    quantize = lambda name, w: written("int8", *w.shape)[1:]  # noqa: E731
    quantized_checkpoint(tmp_path, "Mixtral", config | {"config_groups": groups}, quantize)
    save(tmp_path, {key.removeprefix("model."): t for key, t in tensors_in(tmp_path).items()})
    layers = layers_of(from_pretrained(tmp_path))
    assert {name.rpartition(".")[2] for name, x in layers.items() if x.activations} == {
        "q_proj",
        "w2",
    }


def compressed(folder, preset, **changes):
    ct = pytest.importorskip("compressed_tensors")
    scheme = ct.quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = ct.quantization.QuantizationArgs(**scheme.weights.model_dump() | changes)
    compress(folder, {"all": scheme}, ["lm_head"])
    return {key: tensor.clone() for key, tensor in tensors_in(folder).items()}


@pytest.mark.usefixtures("evaluated_layers")
def test_4_bit_values_that_are_stored_in_bytes_are_packed(tmp_path, device):
    compressed(tmp_path, "W4AFP8", group_size=32)
    ours = from_pretrained(tmp_path, dtype=torch.float16, device_map=device)
    assert {each.weight.encoding.element for each in layers_of(ours).values()} == {"u4"}
    theirs, x = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path),
        torch.randn(5, 64).half(),
    )
    with torch.no_grad():
        theirs(TOKENS)  # Its first call decompresses it.
        found = ours.get_submodule(LAYER)(x.to(device))
        assert_close(found.float().cpu(), theirs.get_submodule(LAYER)(x.float()), 4e-3)
    stored = tensors_in(tmp_path)[f"{LAYER}.weight"]
    assert torch.equal(ours.state_dict()[f"{LAYER}.weight"], stored)


@pytest.mark.parametrize("preset", ["W8A8", "FP8_DYNAMIC"])
@pytest.mark.usefixtures("evaluated_layers")
def test_a_symmetric_scheme_may_have_zero_points_of_0(preset, tmp_path, device):
    tensors = compressed(tmp_path, preset)
    wanted = from_pretrained(tmp_path, device_map=device)(TOKENS.to(device)).logits
    zeros = torch.zeros(128, 1).to(tensors[f"{LAYER}.weight"].dtype)
    save(tmp_path, tensors | {f"{LAYER}.weight_zero_point": zeros})
    assert torch.equal(
        from_pretrained(tmp_path, device_map=device)(TOKENS.to(device)).logits, wanted
    )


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


def test_a_head_or_block_that_the_model_lacks_is_passed_over(folder):
    names = "score.weight", "model.pooler.dense.weight", "model.layers.1.mlp.up_proj.qweight"
    save(folder, tensors_in(folder) | {name: torch.ones(1) for name in names})
    assert len(layers_of(from_pretrained(folder))) == 7


@pytest.mark.parametrize("option", ["dtype", "torch_dtype"])
def test_the_type_is_the_checkpoints_or_the_one_asked_for(llama, option):
    assert from_pretrained(llama[0], **{option: "auto"}).dtype == torch.float16
    assert from_pretrained(llama[0], **{option: "bfloat16"}).dtype == torch.bfloat16
    with pytest.raises(gemmc.Error, match="dtype is float16 or bfloat16"):
        from_pretrained(llama[0], **{option: torch.float32})


def test_misuse(folder):
    (folder / "model-0.safetensors").write_bytes(b"version https://git-lfs")
    with pytest.raises(gemmc.Error, match=r"model-0\.safetensors is no readable"):
        from_pretrained(folder)
