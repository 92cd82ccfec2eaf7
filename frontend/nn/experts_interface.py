"""transformers' `experts_implementation="gemmc"`."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from gemmc.frontend.nn.mixture import experts, projection
from gemmc.frontend.nn.routing import around, route
from gemmc.frontend.tracing import functions
from gemmc.frontend.tracing.tracer import Tracer

# The activations that a kernel has, by the names of their classes in transformers and PyTorch.
_ACTIVATIONS = {
    **dict.fromkeys(("SiLUActivation", "SiLU"), "silu"),
    **dict.fromkeys(("GELUTanh", "NewGELUActivation"), "gelu_tanh"),
    "GELUActivation": "gelu",
    "ReLU": "relu",
    "ReLUSquaredActivation": "relu2",
}
_GPT_OSS_ALPHA, _GPT_OSS_LIMIT = 1.702, 7.0


def register_with_transformers() -> None:
    with suppress(ImportError):  # It may be missing, or too old to have the interface.
        from transformers.integrations.moe import ExpertsInterface

        ExpertsInterface.register("gemmc", forward)


def forward(self: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    """Stands for the `forward` of a model's experts."""
    name = "gate_up_proj" if self.has_gate else "up_proj"
    up, down = getattr(self, name), self.down_proj
    if self.is_transposed:
        up, down = up.mT, down.mT
    up_bias = getattr(self, f"{name}_bias") if self.has_bias else None
    down_bias = self.down_proj_bias if self.has_bias else None
    if options := fused_gate(self):
        arrays = hidden_states, up, down, top_k_index, top_k_weights
        return experts(*arrays, up_bias=up_bias, down_bias=down_bias, **options)

    def products(rows: Any, ends: Any) -> Any:
        gate = self._apply_gate if self.has_gate else self.act_fn
        return projection(gate(projection(rows, ends, up, up_bias)), ends, down, down_bias)

    return around(products, hidden_states, top_k_weights, route(top_k_index, down.shape[0]))


def fused_gate(module: Any) -> dict[str, Any]:
    """The options with which `experts` does what a module does between its products, if any do."""
    if not module.has_gate or _has_gate_of(module, "transformers.integrations.moe"):
        kind = type(module.act_fn)
        is_stock = kind.__module__.startswith(("torch.nn.", "transformers.activations"))
        is_known = is_stock and kind.__name__ in _ACTIVATIONS
        return {"activation": _ACTIVATIONS[kind.__name__]} if is_known else {}
    is_gpt_oss = _has_gate_of(module, "transformers.models.gpt_oss.modeling_gpt_oss")
    if is_gpt_oss and (module.alpha, module.limit) == (_GPT_OSS_ALPHA, _GPT_OSS_LIMIT):
        return {"activation": clamped_swiglu, "interleaved": True}
    return {}


def clamped_swiglu(gate: Tracer, value: Tracer) -> Tracer:
    """The gate of gpt-oss."""
    gate = functions.minimum(gate, _GPT_OSS_LIMIT)
    value = functions.clip(value, -_GPT_OSS_LIMIT, _GPT_OSS_LIMIT)
    return gate * functions.sigmoid(gate * _GPT_OSS_ALPHA) * (value + 1)


def _has_gate_of(module: Any, source: str) -> bool:
    """Whether its gate is the one that a file defines. Dynamo cannot compare `__qualname__`."""
    return type(module)._apply_gate.__module__ == source and "_apply_gate" not in module.__dict__
