"""Tiny transformers models, saved as quantised checkpoints."""

import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file

SIZES = {"vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
WIDTHS = {"intermediate_size": 128, "num_key_value_heads": 1, "head_dim": 32}
ROUTING = {"num_experts_per_tok": 2, "num_local_experts": 3}
SETTINGS = {
    "Llama": WIDTHS | {"tie_word_embeddings": True},
    "Qwen2": WIDTHS,
    "Mixtral": WIDTHS | ROUTING,
    "Qwen3Moe": WIDTHS | ROUTING | {"moe_intermediate_size": 64, "num_hidden_layers": 2},
    "GptOss": WIDTHS | ROUTING | {"intermediate_size": 64},
    "GPT2": {"bos_token_id": 0, "eos_token_id": 0},
}
LINEAR = r".*(_proj|\.w[123]|c_attn|c_fc)\.weight"


def dense_model(family):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**SIZES | SETTINGS[family])
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if not re.search(r"norm|ln_", name):
            parameter.copy_((torch.randn_like(parameter) / 8).half())
    return model


def save(folder, tensors):
    """In two shards, which part the tensors of every layer."""
    files = {key: f"model-{i % 2}.safetensors" for i, key in enumerate(sorted(tensors))}
    for file in set(files.values()):
        shard = {key: t.contiguous().clone() for key, t in tensors.items() if files[key] == file}
        save_file(shard, folder / file, {"format": "pt"})
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "model.safetensors").unlink(missing_ok=True)


def tensors_in(folder):
    return {k: t for file in folder.glob("*.safetensors") for k, t in load_file(file).items()}


def configure(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def quantized_checkpoint(folder, family, config, quantize, which=LINEAR):
    """Saves one, and returns the model in f32 with the weights that `quantize` says it holds.

    That takes a layer's name and its `[N, K]` weight, and gives its tensors and their value.
    """
    dense_model(family).save_pretrained(folder)
    plain, stored = tensors_in(folder), {}
    turn = torch.t if family == "GPT2" else lambda w: w
    for key, tensor in plain.items():
        if re.fullmatch(which, key):
            tensors, value = quantize(layer := key.removesuffix(".weight"), turn(tensor))
            stored |= {f"{layer}.{name}": each for name, each in tensors.items()}
            plain[key] = turn(value.float())
        else:
            stored[key] = tensor.half()
    save(folder, plain)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(folder, disable_mmap=True)
    save(folder, stored)
    configure(folder, quantization_config=config, dtype="float16")
    return oracle.requires_grad_(False)
