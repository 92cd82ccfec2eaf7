"""One step of decoding a sequence with a Llama-3-8B of random 4-bit weights."""

from __future__ import annotations

import gc
import json
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bench.cases.formats import FORMATS, GROUP
from bench.timing import compare

LAYERS = 32
_LLAMA = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
_WEIGHTS = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": GROUP}
_QUANTIZATION = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"layers": {"targets": ["Linear"], "weights": _WEIGHTS}},
    "ignore": ["lm_head"],
}
_PAST_TOKENS = 255
# A layer shrinks its input to this, so that rounding errors do not grow from block to block.
_GAIN = 0.7
_DEVIATION_OF_CODES = 8 / 3
_TOLERANCE = 0.05


def llama_decoding(
    layers: int, *, is_quantised: bool
) -> Callable[[Callable[[Any], Any]], Callable[[], list[Any]]]:
    """Otherwise it is the same model, dequantised to bf16. The last layer is bf16 in both."""
    import transformers

    config = transformers.LlamaConfig(num_hidden_layers=layers, **_LLAMA)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    tensors = _draw_weights(model.requires_grad_(False).eval())
    step = _stepper(config, model.device)
    if is_quantised:
        (expected,), device = step(model), model.device
        with tempfile.TemporaryDirectory() as folder:
            size = _save(Path(folder), config, tensors)
            del model, tensors
            model = _load(folder, size, device)
        compare("the 4-bit model", step(model)[0], expected.double(), _TOLERANCE)
    return lambda compile: partial(step, compile(model))


def _draw_weights(model: Any) -> dict[str, Any]:
    """Gives the model weights that 4 bits hold, and returns its checkpoint's tensors."""
    model.get_input_embeddings().weight.normal_()
    tensors: dict[str, Any] = model.state_dict()
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and module is not model.lm_head:
            n, k = tensors.pop(f"{name}.weight").shape
            weight = FORMATS["int4"].draw(n, k, model.device)
            weight.scales.mul_(_GAIN / _DEVIATION_OF_CODES / k**0.5)
            module.weight.copy_(weight.double())
            tensors[f"{name}.weight_packed"] = weight.words()
            tensors[f"{name}.weight_scale"] = weight.scales
    return tensors


def _stepper(config: Any, device: Any) -> Callable[[Any], list[Any]]:
    """Each step decodes the same token at the same place, so that a graph can be replayed."""
    import transformers

    cache = transformers.StaticCache(config, max_cache_len=_PAST_TOKENS + 1)
    heads = config.num_key_value_heads, config.head_dim
    cache.early_initialization(1, *heads, torch.bfloat16, device)
    for layer in cache.layers:
        layer.keys.normal_()
        layer.values.normal_()
    lengths = [layer.cumulative_length for layer in cache.layers]
    starts = [torch.full_like(each, _PAST_TOKENS) for each in lengths]
    token = torch.randint(config.vocab_size, (1, 1), device=device)

    def step(model: Any) -> list[Any]:
        with torch.no_grad():
            torch._foreach_copy_(lengths, starts)
            return [model(token, past_key_values=cache).logits]

    return step


def _save(folder: Path, config: Any, tensors: Mapping[str, Any]) -> int:
    """Returns the checkpoint's bytes."""
    from safetensors.torch import save_file

    described = config.to_dict() | {"quantization_config": _QUANTIZATION}
    (folder / "config.json").write_text(json.dumps(described))
    save_file(tensors, file := folder / "model.safetensors", {"format": "pt"})
    return file.stat().st_size


def _load(folder: str, size: int, device: Any) -> Any:
    """Prints the most GPU memory that it took, with and without what PyTorch's allocator kept."""
    from gemmc.nn import from_pretrained

    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    with torch.device("cpu"):  # As it is for a user.
        model = from_pretrained(folder, device_map=device)
    peaks = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    allocated, reserved = ((peak - start) / size for peak, start in zip(peaks, before, strict=True))
    print(
        f"loading a checkpoint of {size / 1e9:.2f} GB allocated {allocated:.3f} times that at "
        f"most, and reserved {reserved:.3f}",
        flush=True,
    )
    return model
