"""The hooks by which transformers leaves the quantised layers to us.

transformers builds the model and loads what is dense. This quantiser is registered under our own
name, so it acts only where `from_pretrained` asks for it.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.utils import logging
from transformers.utils.quantization_config import QuantizationConfigMixin

from gemmc.frontend.nn import shards
from gemmc.frontend.nn.checks import misfit
from gemmc.frontend.nn.replacing import Builder
from gemmc.runtime.errors import Error
from gemmc.runtime.support.notices import say_once

_METHOD = "gemmc"


@dataclass
class Request(QuantizationConfigMixin):  # type: ignore[misc]
    """Stands in for the checkpoint's config, which is `stored`, while the model loads."""

    builder: Builder
    stored: Mapping[str, Any]
    key_mapping: Mapping[str, str] | None
    quant_method: str = field(default=_METHOD, kw_only=True)

    def to_dict(self) -> dict[str, Any]:
        return dict(self.stored)


@register_quantizer(_METHOD)
class Quantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable, is_compileable = False, True
    quantization_config: Any

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Sequence[str], **_: object
    ) -> None:
        request, layers = self.quantization_config, shards.stored_layers(checkpoint_files)
        conversions = get_model_conversion_mapping(model, request.key_mapping)
        self._modules = shards.quantized_modules(model, layers, conversions)
        for name, projections in self._modules.items():
            request.builder.check(name, dense := model.get_submodule(name), projections)
            stored = (layer for each in projections.values() for layer in each.experts.values())
            _reserve(dense, sum(layer.bytes for layer in stored))
        shards.refuse_strays(model, layers, conversions, self._modules)
        _untie(model, self._modules)
        self._shapes = {name: tensor.shape for name, tensor in model.named_parameters()}
        ours = (re.escape(x.removeprefix(f"{model.base_model_prefix}.")) for x in self._modules)
        ignored = {rf"(^|\.){name}\." for name in ours} | {shards.CACHE_SCALE.pattern}
        model._keys_to_ignore_on_load_unexpected |= ignored
        if any(request.stored.get(key) for key in ("kv_cache_scheme", "kv_cache_quant_algo")):
            say_once("this checkpoint's key-value cache stays in 16 bits")

    def _process_model_after_weight_loading(self, model: Any, **_: object) -> None:
        # Under a quantiser, transformers takes a tensor of any shape.
        for key, shape in self._shapes.items():
            layer, _dot, name = key.rpartition(".")
            if problem := misfit(name, model.get_parameter(key), shape):
                raise Error(f"layer '{layer}': {problem}")
        places = {*getattr(model, "hf_device_map", {}).values()}
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise Error("the device_map offloads layers, and quantised ones must stay on a GPU")
        request = self.quantization_config
        for name in logging.tqdm([*self._modules], desc="Repacking layers"):
            dense = model.get_submodule(name)
            device = dense.reserved.device
            del dense.reserved
            module = request.builder.build(dense, self._modules.pop(name), device)
            model.set_submodule(name, module)
        # What is saved is the checkpoint again.
        model.config.quantization_config = request.to_dict()
        # The model keeps its quantiser, and the builder's closures would not pickle.
        request.builder = None


def _untie(model: Any, quantized: Collection[str]) -> None:
    """A quantised head is no longer the embedding that the config ties it to."""
    for name, each in model.named_modules():
        for target, source in [*getattr(each, "all_tied_weights_keys", {}).items()]:
            owners = (f"{name}.{key}".lstrip(".").rpartition(".")[0] for key in (target, source))
            if any(owner in quantized for owner in owners):
                del each.all_tied_weights_keys[target]
                # `tie_weights()` works the pairs out again from these.
                own = each.get_expanded_tied_weights_keys()
                each._tied_weights_keys = {k: v for k, v in own.items() if k != target}


def _reserve(dense: Any, size: int) -> None:
    """Takes a module's parameters out of the load, and asks for memory of this size instead.

    A device map then counts the quantised layer, and tells its device. The parameters stay as plain
    attributes on the meta device, since a model's initialisation reads them.
    """
    for name, parameter in [*dense.named_parameters(recurse=False)]:
        delattr(dense, name)
        setattr(dense, name, parameter.detach())
    dense.register_buffer("reserved", torch.empty(size, dtype=torch.uint8), persistent=False)
