"""`from_pretrained` gives the logits of the dense model with the makers' dequantised weights."""

import copy
import json
import pickle
import re
import weakref

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5.17")
pytest.importorskip("accelerate")

from support.arrays import makers, models  # noqa: E402
from support.arrays.layers import written  # noqa: E402
from support.arrays.models import configure, quantized_checkpoint, save, tensors_in  # noqa: E402
from support.arrays.pretrained import (  # noqa: E402
    GPTQ,
    LAYER,
    TOKENS,
    assert_same_logits,
    by,
    compress,
    compressed,
    layers_of,
    written_gptq,
)
from support.arrays.tensors import assert_close, error  # noqa: E402
from support.tools import ROOT  # noqa: E402

import gemmc  # noqa: E402
from gemmc.nn import Activations, from_pretrained  # noqa: E402

NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head", "*gate"]}


def assert_saves_as_it_was(model, folder):
    model.save_pretrained(again := folder / "again")
    before, after = tensors_in(folder), tensors_in(again)
    assert before.keys() == after.keys()
    assert all(torch.equal(before[key].float(), after[key].float()) for key in before)
    configs = [json.loads((each / "config.json").read_text()) for each in (folder, again)]
    assert configs[0]["quantization_config"] == configs[1]["quantization_config"]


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
