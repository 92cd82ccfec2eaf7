"""Builds the module that takes the place of a dense one, and checks it against that."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from gemmc.dialect.rules.axes import count_blocks
from gemmc.frontend.errors import current_site
from gemmc.frontend.nn.checks import check_weight
from gemmc.frontend.nn.experts import Experts
from gemmc.frontend.nn.linear import Linear
from gemmc.frontend.nn.schemes import Scheme, Schemes
from gemmc.frontend.nn.shards import Projection, StoredLayer
from gemmc.frontend.weights.checkpoints import INPUT_NAMES
from gemmc.runtime.errors import Error
from gemmc.runtime.support.notices import say_once
from gemmc.runtime.weights import Weight

_EXPERTS = ({"gate_up_proj", "down_proj"}, {"up_proj", "down_proj"})


@dataclass(frozen=True)
class Builder:
    """The other fields are what the caller of `from_pretrained` states."""

    schemes: Schemes
    quantize_activations: bool
    zero_borrows: bool | None

    def check(self, name: str, dense: Any, projections: Mapping[str, Projection]) -> None:
        """Asks all that can be asked before any tensor is read."""
        with _naming(name):
            if "" in projections:
                if type(dense).forward not in (torch.nn.Linear.forward, Conv1D.forward):
                    raise Error(f"a quantised {type(dense).__name__} is not supported")
            else:
                _check_experts(dense, projections)
        for projection in projections.values():
            self._scheme([*projection.experts.values()])

    def build(self, dense: Any, projections: Mapping[str, Projection], device: Any) -> Any:
        if "" in projections:
            shape = dense.weight.shape[::-1] if isinstance(dense, Conv1D) else dense.weight.shape
            return self._linear(projections[""], shape, dense.bias, dense.weight.dtype, device)
        stacks = {}
        for name, each in sorted(projections.items(), key=lambda x: _place(x[1])):
            whole = getattr(dense, each.parameter)
            count, n, k = whole.mT.shape if dense.is_transposed else whole.shape
            bias = getattr(dense, f"{each.parameter}_bias", None)
            stacks[name] = self._linear(
                each, (count, n // each.parts, k), bias, whole.dtype, device
            )
        return Experts(dense, stacks, each.experts[0].is_stacked)

    def _scheme(self, layers: Sequence[StoredLayer]) -> Scheme:
        """The one scheme of a layer, or of all the experts of a projection."""
        first, *_ = schemes = [self.schemes(each.name, each.name_in_model) for each in layers]
        for layer, scheme in zip(layers, schemes, strict=True):
            with _naming(layer.name):
                if scheme is None:
                    raise Error(
                        f"the quantization_config leaves it dense, but it has the tensors "
                        f"{', '.join(layer.tensors)}"
                    )
                if scheme != first:
                    raise Error(f"its scheme is not that of '{layers[0].name}', the first expert")
                for name in sorted({*scheme.required} - layer.tensors.keys()):
                    raise Error(f"'{name}' is missing, and the quantization_config calls for it")
        assert first is not None
        return first

    def _linear(
        self, projection: Projection, shape: Sequence[int], bias: Any, dtype: Any, device: Any
    ) -> Linear:
        layers = [layer for _, layer in sorted(projection.experts.items())]
        scheme, is_stack = self._scheme(layers), len(shape) == 3
        stacks = is_stack and not layers[0].is_stacked
        tensors = _stacked(layers) if stacks else {k: t[...] for k, t in layers[0].tensors.items()}
        activations = scheme.activations if self.quantize_activations else None
        if is_stack and activations and activations.static:
            say_once("the experts' activations have static scales, so they stay in 16 bits")
            activations = None
        options = scheme.options._replace(reorder=True)._asdict()
        options["zero_borrows"] = self.zero_borrows if scheme.format == "gptq" else None
        with _naming(layers[0].name):
            if "bias" in tensors:
                tensors["bias"] = tensors["bias"].to(dtype)
                # Some GPTQ packers give every layer a bias.
                if bias is None and tensors["bias"].any():
                    raise Error("it has a 'bias', and the model has none there")
            elif bias is not None:
                raise Error("'bias' is missing")
            for name in sorted(tensors.keys() & {*options, "format", "activations"}):
                raise Error(f"there is no tensor '{name}' in any format")
            # Some writers leave a symmetric scheme its zero points, which would only slow it.
            zeros = tensors.get("weight_zero_point")
            if scheme.is_symmetric and zeros is not None and not zeros.float().any():
                del tensors["weight_zero_point"]
            moved = {name: tensor.to(device) for name, tensor in tensors.items()}
            linear = Linear(scheme.format, activations=activations, **options, **moved)
            check_weight(linear.weight, tensors, shape)
            for found, stated in _contradictions(scheme, linear.weight, tensors):
                raise Error(f"{found}, but the quantization_config {stated}")
        return linear


def _contradictions(
    scheme: Scheme, weight: Weight, tensors: Mapping[str, Any]
) -> Iterator[tuple[str, str]]:
    """What the tensors hold and what the config says instead, as a format reads many schemes."""
    (*stack, n, k), encoding = weight.shape, weight.encoding
    is_gptq = "qweight" in tensors
    if scheme.kind not in (None, "int" if encoding.element in ("i8", "u4") else "float"):
        yield f"its values are {encoding.element}", f"says {scheme.kind}"
    if scheme.is_symmetric and encoding.zero is None:
        zeros = weight.arrays[encoding.parts.index("zeros")]
        if (zeros != (8 if encoding.element == "u4" else 0)).any():
            name = "qzeros" if is_gptq else "weight_zero_point"
            yield f"'{name}' is off the middle of the range", "says that the weight is symmetric"
    if scheme.is_in_order and weight.order is not None:
        yield f"'{'g_idx' if is_gptq else 'weight_g_idx'}' reorders K", "has no reordering"
    scales = [[count_blocks(n, r or n), count_blocks(k, c or k)] for r, c in scheme.blocks]
    wanted = dict.fromkeys(("weight_scale", "weight_zero_point"), scales)
    for name, tensor in tensors.items():
        shape = [*tensor.shape[len(stack) :]]
        found = f"'{name}' has shape {shape}"
        # Activations that need no stored scale may still have the one from their calibration.
        if name in INPUT_NAMES and math.prod(shape) > 1:
            yield found, "allows only one number"
        # Zero points that are packed in words have fewer rows.
        shapes = wanted.get(name) if tensor.dtype != torch.int32 else None
        if shapes and _squeezed(shape) not in map(_squeezed, shapes):
            yield found, f"calls for {' or '.join(map(str, shapes))}"


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [extent for extent in shape if extent != 1]


def _place(projection: Projection) -> tuple[bool, int]:
    return projection.parameter == "down_proj", projection.part


def _check_experts(dense: Any, projections: Mapping[str, Projection]) -> None:
    if not hasattr(dense, "_apply_gate"):
        raise Error(f"a quantised {type(dense).__name__} is not supported")
    found = {(each.parameter, each.part) for each in projections.values()}
    wanted = {(each.parameter, part) for each in projections.values() for part in range(each.parts)}
    if found != wanted or {parameter for parameter, _ in found} not in _EXPERTS:
        raise Error(f"of its experts' projections, only {', '.join(projections)} are quantised")
    for name, each in projections.items():
        is_stacked = next(iter(each.experts.values())).is_stacked
        wanted_experts = {0} if is_stacked else {*range(dense.num_experts)}
        for expert in sorted(wanted_experts ^ each.experts.keys()):
            problem = "is one too many" if expert in each.experts else "has no quantised tensors"
            raise Error(f"'{expert}.{name}' {problem}; there are {dense.num_experts} experts")


def _stacked(layers: Sequence[StoredLayer]) -> dict[str, Any]:
    def forms(layer: StoredLayer) -> dict[str, str]:
        return {k: f"{t.get_dtype()} of shape {t.get_shape()}" for k, t in layer.tensors.items()}

    first = forms(layers[0])
    for layer in layers:
        for name, _ in sorted(forms(layer).items() ^ first.items()):
            with _naming(layer.name):
                raise Error(
                    f"'{name}' is {forms(layer).get(name, 'missing')}, but in "
                    f"'{layers[0].name}' it is {first.get(name, 'missing')}"
                )
    return {name: torch.stack([layer.tensors[name][...] for layer in layers]) for name in first}


@contextmanager
def _naming(layer: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        # The innermost line that is not ours is one of transformers', which would not help.
        site = current_site()
        message = str(error).removeprefix(f"{site.file}:{site.line}: " if site else "")
        raise Error(f"layer '{layer}': {message}") from None
