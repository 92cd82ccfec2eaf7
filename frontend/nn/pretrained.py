"""`gemmc.nn.from_pretrained`."""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import cached_file

from gemmc.frontend.errors import error_here
from gemmc.frontend.nn.counting import count_quantized_weights
from gemmc.frontend.nn.experts import Experts
from gemmc.frontend.nn.linear import Linear
from gemmc.frontend.nn.quantizer import Request
from gemmc.frontend.nn.replacing import Builder
from gemmc.frontend.nn.schemes import read_config

_HALVES = (torch.float16, torch.bfloat16)
_HUB_OPTIONS = (
    *("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder"),
    "token",
)
# Where earlier releases of ModelOpt keep their config.
_MODELOPT_FILE = "hf_quant_config.json"


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    *,
    model_class: Any = None,
    dtype: Any = None,
    quantize_activations: bool = True,
    zero_borrows: bool | None = None,
    **options: Any,
) -> Any:
    """A transformers model from a quantised checkpoint, with its layers on gemmc's kernels.

    `model_class` defaults to the checkpoint's architecture. `dtype`, of all that is not quantised,
    is float16 or bfloat16. Without `quantize_activations`, they stay in that type whatever the
    config says. `zero_borrows` is `load_weight`'s. Other options go to transformers.
    """
    for name in sorted(options.keys() & {"quantization_config", "tp_plan", "distributed_config"}):
        raise error_here(f"gemmc.nn.from_pretrained does not take {name}=")
    # Under this older name, the config would take it as the checkpoint's own type.
    torch_dtype = options.pop("torch_dtype", None)
    hub = {name: options[name] for name in _HUB_OPTIONS if name in options}
    config = options.pop("config", None)
    if not isinstance(config, transformers.PreTrainedConfig):
        given = {name: value for name, value in options.items() if name != "trust_remote_code"}
        config, unused = transformers.AutoConfig.from_pretrained(
            config or name_or_path, return_unused_kwargs=True, **options
        )
        options = {k: v for k, v in options.items() if k in {*unused, *hub} or k not in given}
    config = copy.deepcopy(config)
    stored = _take_quantization_config(name_or_path, config, hub)
    builder = Builder(read_config(stored), quantize_activations, zero_borrows)
    wants_report = options.pop("output_loading_info", False)
    model, report = (model_class or _architecture(config)).from_pretrained(
        name_or_path,
        config=config,
        quantization_config=Request(builder, stored, options.get("key_mapping")),
        dtype=_dtype(dtype or torch_dtype, config),
        output_loading_info=True,
        **options | {"use_safetensors": True},
    )
    _check_dense_tensors(model, report)
    model.requires_grad_(False).eval()
    count_quantized_weights(model)
    fused = (each for each in model.modules() if isinstance(each, Experts) and each.is_fused)
    uncalled = {stack for each in fused for stack in each.children()}
    layers = [each for each in model.modules() if isinstance(each, Linear) and each not in uncalled]
    # A model's layers repeat, and those that print alike share their kernels.
    for layer in {(repr(each), each.values.device): each for each in layers}.values():
        layer.compile_ahead(model.dtype)
    return (model, report) if wants_report else model


def _take_quantization_config(path: Any, config: Any, hub: Mapping[str, Any]) -> Any:
    """Removes it from `config`, so that transformers does not pick a quantiser of its own."""
    owners = config, config.get_text_config(decoder=True)
    for found in filter(None, [vars(each).pop("quantization_config", None) for each in owners]):
        return found.to_dict() if hasattr(found, "to_dict") else found
    file = cached_file(path, _MODELOPT_FILE, _raise_exceptions_for_missing_entries=False, **hub)
    if file is None:
        raise error_here(
            f"{path} has no quantization_config; load a dense model with transformers, and "
            'compile it with backend="gemmc"'
        )
    try:
        return {"quant_method": "modelopt", **json.loads(Path(file).read_bytes())["quantization"]}
    except (ValueError, TypeError, KeyError) as error:
        raise error_here(f"{file} must be JSON with an object 'quantization': {error}") from None


def _architecture(config: Any) -> Any:
    name = next(iter(config.architectures or ()), "")
    return getattr(transformers, name, transformers.AutoModelForCausalLM)


def _dtype(given: Any, config: Any) -> Any:
    if given in (None, "auto"):
        return config.dtype if config.dtype in _HALVES else torch.bfloat16
    if (dtype := getattr(torch, given, None) if isinstance(given, str) else given) not in _HALVES:
        raise error_here(f"a quantised model's dtype is float16 or bfloat16; found {given!r}")
    return dtype


def _check_dense_tensors(model: Any, report: Mapping[str, Any]) -> None:
    """transformers would only warn, and draw the missing ones at random."""
    modules = dict(model.named_modules(remove_duplicate=False))
    extra = (key for key in report["unexpected_keys"] if _is_of_used_part(key, modules))
    problems = (report["missing_keys"], "is missing"), (extra, "has no place in the model")
    for keys, problem in problems:
        for layer, _, name in (key.rpartition(".") for key in sorted(keys)):
            raise error_here(f"layer '{layer}': '{name}' {problem}")


def _is_of_used_part(key: str, modules: Mapping[str, Any]) -> bool:
    """A model may do without a whole head or block, but not without a piece of one that it runs."""
    owner = layer = key.rpartition(".")[0]
    while owner not in modules:
        owner = owner.rpartition(".")[0]
    if not owner or isinstance(modules[owner], torch.nn.ModuleList):
        return False
    is_in_block = any(part.isdigit() for part in owner.split("."))
    return owner == layer or is_in_block or not any(True for _ in modules[owner].children())
