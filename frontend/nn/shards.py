"""Finds the quantised layers among a checkpoint's safetensors, and the module that each is for."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from safetensors import SafetensorError, safe_open
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from gemmc.runtime.errors import Error

# gpt-oss stores its experts as stacks, with names like `experts.down_proj_blocks`.
_STACKED = re.compile(r"(.*\.experts\.\w+_proj)_(blocks|scales|bias)")
# bitsandbytes puts a layer's scales under its `weight`.
_OF_LAYER = re.compile(r"(.*?)\.(weight\..*|[^.]*)")
CACHE_SCALE = re.compile(r"(^|\.)(q|k|v|kv)_(scale|zero_point)$")
_DENSE_TYPES = ("F16", "BF16", "F32", "F64")
_PACKED_NAMES = ("qweight", "qzeros", "weight_packed", "weight_scale", "blocks", "weight.absmax")
_EXPERT_NUMBER = re.compile(r"\.(\d+)\.(\w+)$")
_STACKING = ("MergeModulelist", "Concatenate")


@dataclass
class StoredLayer:
    """A layer's tensors, which are still on disk, under their names within it.

    `name` is the checkpoint's, and `name_in_model` is what transformers renames that to, once
    the layer has been given to a quantised module.
    """

    name: str
    is_stacked: bool
    name_in_model: str = ""
    tensors: dict[str, Any] = field(default_factory=dict)

    @property
    def is_dense(self) -> bool:
        """Whether it has nothing to dequantise, whatever the config says of it."""
        if "weight" not in self.tensors:
            return self.tensors.keys().isdisjoint(_PACKED_NAMES)
        is_wide = self.tensors["weight"].get_dtype() in _DENSE_TYPES
        return is_wide and not any(name.startswith(("weight_", "weight.")) for name in self.tensors)

    @property
    def bytes(self) -> int:
        def size(tensor: Any) -> int:
            bits = re.search(r"\d+", tensor.get_dtype())
            return math.prod(tensor.get_shape()) * int(bits[0] if bits else 8) // 8

        return sum(map(size, self.tensors.values()))


@dataclass
class Projection:
    """The layers that fill one part of a module's `parameter`: one, or one for each expert."""

    parameter: str
    part: int = 0
    parts: int = 1
    experts: dict[int, StoredLayer] = field(default_factory=dict)


def stored_layers(files: Iterable[str]) -> list[StoredLayer]:
    layers: dict[str, StoredLayer] = {}
    for path in files:
        try:
            file: Any = safe_open(path, "pt")
        except (SafetensorError, OSError) as error:
            raise Error(f"{path} is no readable safetensors file: {error}") from None
        for key in file.keys():  # noqa: SIM118 (it is no dictionary)
            stacked = _STACKED.fullmatch(key)
            if (found := stacked or _OF_LAYER.fullmatch(key)) and not CACHE_SCALE.search(key):
                layer = layers.setdefault(found[1], StoredLayer(found[1], bool(stacked)))
                layer.tensors[found[2]] = file.get_slice(key)
    return list(layers.values())


def quantized_modules(
    model: Any, layers: Iterable[StoredLayer], conversions: Sequence[Any]
) -> dict[str, dict[str, Projection]]:
    """Each module's projections by their names in the checkpoint. A linear layer's has none.

    transformers' own `conversions` say which parameter a layer would fill if it were dense. A layer
    that the model has no use for, such as another task's head, is passed over.
    """
    parameters = dict(model.named_parameters(remove_duplicate=False))
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    modules: dict[str, dict[str, Projection]] = {}
    for layer in layers:
        if layer.is_dense:
            _refuse_fp8(layer)
            continue
        key = layer.name if layer.is_stacked else f"{layer.name}.weight"
        target, pattern = rename_source_key(
            key,
            renamings,
            [] if layer.is_stacked else converters,
            model.base_model_prefix,
            parameters,
        )
        if target not in parameters:
            continue
        module, _, parameter = target.rpartition(".")
        projection, expert, name = Projection(parameter), 0, parameter * layer.is_stacked
        if pattern is not None:
            expert, name, projection = _of_expert(layer, parameter, pattern, converters)
        parts = (module, str(expert), name) if pattern is not None else (module, name)
        layer.name_in_model = ".".join(filter(None, parts))
        modules.setdefault(module, {}).setdefault(name, projection).experts[expert] = layer
    return modules


def refuse_strays(
    model: Any, layers: Iterable[StoredLayer], conversions: Sequence[Any], modules: Collection[str]
) -> None:
    """transformers is told to overlook all within these `modules`, so it would not report these."""
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    prefix = f"{model.base_model_prefix}."
    ours = tuple(f"{name}.".removeprefix(prefix) for name in modules)
    known = {key.removeprefix(prefix) for key in model.state_dict()}
    for layer in (each for each in layers if not each.name_in_model):
        for name in layer.tensors:
            key = rename_source_key(f"{layer.name}.{name}", renamings, [])[0].removeprefix(prefix)
            if key.startswith(ours) and key not in known:
                raise Error(f"layer '{layer.name}': '{name}' has no place in the model")


def _refuse_fp8(layer: StoredLayer) -> None:
    """transformers would widen it without its scales."""
    for name, tensor in layer.tensors.items():
        if tensor.get_dtype().startswith("F8"):
            raise Error(
                f"layer '{layer.name}': '{name}' is {tensor.get_dtype()}, and fp8 is supported "
                "only as the weight of a linear layer or of one expert"
            )


def _of_expert(
    layer: StoredLayer, parameter: str, pattern: str, converters: Sequence[Any]
) -> tuple[int, str, Projection]:
    converter = next(each for each in converters if pattern in each.source_patterns)
    steps = tuple(type(step).__name__ for step in converter.operations)
    found = _EXPERT_NUMBER.search(layer.name)
    if not found or steps not in (_STACKING, _STACKING[:1]):
        raise Error(
            f"layer '{layer.name}': transformers would load it through {' and '.join(steps)}, "
            "which is not supported for quantised tensors"
        )
    sources = converter.source_patterns
    return int(found[1]), found[2], Projection(parameter, sources.index(pattern), len(sources))
